import numpy as np
import pandas as pd
import pytest
from pytest import approx

import hf_tsfm
from hf_tsfm.data.tables import read_panel
from hf_tsfm.evaluation import score
from hf_tsfm.evaluation.windows import plan_windows
from hf_tsfm.utils.messages import TsfmWarning
from tests.evaluation.tables import shops
from tests.tiny import assert_close, tiny_model

VALUE_COLUMNS = ["forecast", "q0.1", "q0.5", "q0.9"]
MODELS = {
    "timesfm": lambda: tiny_model("timesfm"),
    "timesfm, interpolating": lambda: tiny_model("timesfm", missing="interpolate"),
    "patchtst": lambda: tiny_model("patchtst"),
    "seasonal-naive": lambda: "seasonal-naive",
}


@pytest.fixture(scope="module")
def run():
    return hf_tsfm.backtest(shops(), 7, [tiny_model("timesfm"), "naive"], windows=6)


def test_the_last_window_ends_at_each_series_last_row(run):
    table, forecasts = shops(), run.forecasts
    assert list(forecasts) == ["id", "target", "timestamp", *VALUE_COLUMNS, "model", "cutoff", "actual"]
    assert list(forecasts["model"].unique()) == ["timesfm", "naive"] and len(forecasts) == 2 * 2 * 6 * 7
    for shop, end in table.groupby("shop")["date"].max().items():
        cutoffs = forecasts.loc[forecasts["id"] == shop, "cutoff"].unique()
        assert list(end - cutoffs) == [pd.Timedelta(weeks=weeks) for weeks in range(6, 0, -1)]
    truth = table.set_index(["shop", "date"])["y"]
    assert list(forecasts["actual"]) == list(truth[list(zip(forecasts["id"], forecasts["timestamp"], strict=True))])


def test_scores_follow_from_the_forecasts_overall_by_series_and_by_step(run):
    table, forecasts = shops(), run.forecasts.query("model == 'timesfm'")

    def score_rows(rows):
        windows = rows.groupby(["id", "cutoff"])
        history = [table.loc[(table["shop"] == shop) & (table["date"] <= day), "y"] for shop, day in windows.groups]
        actual, point, *quantiles = rows[["actual", *VALUE_COLUMNS]].to_numpy().T.reshape(5, len(history), -1)
        return score(actual, point, np.stack(quantiles, axis=-1), [0.1, 0.5, 0.9], history, 7)

    third_steps = forecasts[forecasts["timestamp"] - forecasts["cutoff"] == pd.Timedelta(days=3)]
    for actual_rows, expected in [
        (run.scores, score_rows(forecasts)),
        (run.by_series.query("id == 's1'"), score_rows(forecasts.query("id == 's1'"))),
        (run.by_step.query("step == 3"), {k: v for k, v in score_rows(third_steps).items() if k != "rmsse"}),
    ]:
        assert actual_rows.set_index("model").loc["timesfm", list(expected)].to_dict() == approx(expected)


def test_scores_rank_every_model_and_record_what_was_scored(run):
    scores = run.scores.set_index("model")
    assert set(scores.index) == {"timesfm", "naive", "seasonal-naive"} and scores["mase"].is_monotonic_increasing
    metadata = {"units": "original", "horizon": 7, "step": 7, "context": 96, "windows": 12, "points": 84, "cutoffs": 6}
    assert scores.loc["timesfm", list(metadata)].to_dict() == metadata


def test_differences_are_paired_by_cutoff_however_many_series_share_it(run):
    errors = run.forecasts.assign(error=lambda rows: (rows["forecast"] - rows["actual"]).abs())
    by_cutoff = errors["error"].to_numpy().reshape(2, 2, 6, 7).mean(axis=(1, 3))
    row = run.differences.query("against != 'seasonal-naive' and metric == 'mae'").squeeze()
    gaps = np.subtract(*by_cutoff) * (1 if row["model"] == "timesfm" else -1)
    half = 2.570582 * gaps.std(ddof=1) / np.sqrt(6)
    assert [row["low"], row["high"]] == approx([gaps.mean() - half, gaps.mean() + half], rel=1e-5)
    assert len(run.differences.query("metric == 'mae'")) == 3


@pytest.mark.parametrize(
    ("name", "covariates"), [*((name, ()) for name in MODELS), ("timesfm", "price"), ("seasonal-naive", "price")]
)
def test_a_backtest_equals_separate_forecasts_and_ignores_all_after_a_cutoff(name, covariates):
    """The context is 96, so the later histories outgrow it. A run of missing values crosses the second cutoff."""
    model, table = MODELS[name](), shops()
    table.loc[[*range(68, 75), 40], "y"] = np.nan
    cutoffs = table["date"][[55, 71, 87, 140]]
    options = {"model": model, "cutoffs": cutoffs, "gap": 3, "covariates": covariates}
    together = hf_tsfm.backtest(table, 17, **options).forecasts
    for cutoff in cutoffs:
        seen, actual_rows = table["date"] <= cutoff, together[together["cutoff"] == cutoff]
        future = table[~seen].drop(columns="y") if covariates else None
        # To `forecast`, trailing blanks beside covariates are rows to be forecast, and no part of the history.
        if not covariates or cutoff != cutoffs[71]:
            alone = hf_tsfm.forecast(table[seen], 20, model, future).groupby("id").tail(17)
            assert list(actual_rows["timestamp"]) == list(alone["timestamp"])
            assert_close(actual_rows[VALUE_COLUMNS], alone[VALUE_COLUMNS], table["y"].std())

        corrupted = hf_tsfm.backtest(
            table.assign(y=table["y"].where(seen, -1e3 * table["y"])), 17, **options
        ).forecasts
        assert_close(corrupted.loc[actual_rows.index, VALUE_COLUMNS], actual_rows[VALUE_COLUMNS], table["y"].std())


def test_the_baseline_knows_no_covariates():
    plain = hf_tsfm.backtest(shops(), 7, "seasonal-naive").scores
    with_covariates = hf_tsfm.backtest(shops(), 7, "seasonal-naive", covariates="price").scores
    assert list(with_covariates["model"]) == ["seasonal-naive", "seasonal-naive (no covariates)"]
    assert with_covariates["mae"][1] == plain["mae"].item()


def test_calibration_changes_only_the_quantiles_and_reads_nothing_after_a_cutoff():
    table, options = shops([400]), {"model": "naive", "windows": 3, "gap": 2}
    plain, calibrated = (
        hf_tsfm.backtest(table, 5, calibrate=calibrate, **options).forecasts for calibrate in (False, True)
    )
    assert_close(calibrated["forecast"], plain["forecast"])
    assert (calibrated["q0.9"] - calibrated["q0.1"]).mean() < 0.8 * (plain["q0.9"] - plain["q0.1"]).mean()
    table.loc[table["date"] > calibrated["cutoff"][0], "y"] *= 1_000
    assert_close(
        hf_tsfm.backtest(table, 5, calibrate=True, **options).forecasts[VALUE_COLUMNS][:5],
        calibrated[VALUE_COLUMNS][:5],
    )


def test_default_windows_leave_room_to_calibrate():
    """A horizon of 12 takes 50 days to calibrate."""
    assert list(hf_tsfm.backtest(shops([100]), 12, "naive", calibrate=True).windows.cutoffs) == [52, 64, 76, 88]


def test_calibrated_intervals_cover_a_growing_series(data_root):
    path = data_root / "wild/international-airline-passengers.csv"
    run = hf_tsfm.backtest(path, 12, "naive", windows=60, step=1, calibrate=True)
    assert run.compute_interval("naive", "coverage").value == approx(0.8, abs=0.05)


def test_models_with_other_levels_are_scored_on_those_that_all_have():
    models = [tiny_model("cats", quantile_levels=[0.25, 0.5, 0.75]), "naive"]
    scores = hf_tsfm.backtest(shops(), 7, models).scores.set_index("model")
    alone = hf_tsfm.backtest(shops(), 7, "naive", quantile_levels=[0.25, 0.5, 0.75]).scores.set_index("model")
    assert set(scores["nominal_coverage"]) == {0.5}
    assert list(scores["crps"][alone.index]) == list(alone["crps"])


def test_a_short_context_does_not_weaken_the_baseline():
    short = hf_tsfm.backtest(shops(), 7, "seasonal-naive", context_length=3)
    assert short.compute_interval(short.baseline).value == approx(
        hf_tsfm.backtest(shops(), 7, "seasonal-naive").scores["mase"][0]
    )


@pytest.mark.parametrize("row", [250, 330, 369])
def test_a_series_with_an_infinite_value_is_named_or_skipped(row):
    table = shops()
    table.loc[row, "y"] = np.inf
    with pytest.raises(ValueError, match=r"'s1' \(y\) has an infinite value.*on_error"):
        hf_tsfm.backtest(table, 7, "naive")
    skipped = hf_tsfm.backtest(table, 7, "naive", on_error="skip")
    assert skipped.scores.equals(hf_tsfm.backtest(table[:200], 7, "naive").scores)
    with pytest.raises(ValueError, match="No series can be scored"):
        hf_tsfm.backtest(table[200:], 7, "naive", on_error="skip")


def test_windows_with_nothing_to_score_do_not_count_as_blocks():
    table = shops([200])
    table.loc[137:178, "y"] = np.nan
    run = hf_tsfm.backtest(table, 7, "naive")
    assert len(run.windows) == 10 and "too few" in run.verdict and run.intervals["low"].isna().all()


def test_a_model_of_several_channels_and_a_point_model_can_share_a_list():
    table = shops([150]).drop(columns="shop").rename(columns={"y": "sales"})
    models = {"joint": tiny_model("cats", num_input_channels=2), "point": tiny_model("patchtst", quantile_levels=None)}
    run = hf_tsfm.backtest(table, 5, models, quantile_levels=[0.3, 0.7])
    scores = run.scores.set_index("model")
    assert scores.loc["joint", "nominal_coverage"] == 0.4 and np.isnan(scores.loc["point", "coverage"])
    assert run.forecasts.groupby("model")["q0.3"].count().to_dict() == {"joint": 100, "point": 0}


def test_short_series_get_fewer_windows_and_those_with_none_are_refused_or_skipped():
    table = shops([200, 30, 7])
    with pytest.raises(ValueError, match=r"'s2' \(y\) has no room.*on_error"):
        hf_tsfm.backtest(table, 7, "naive")
    with pytest.warns(TsfmWarning, match="scored on fewer"), pytest.warns(TsfmWarning, match="Skipped 1 series: 's2'"):
        run = hf_tsfm.backtest(table, 7, "naive", on_error="skip")
    assert run.forecasts.groupby("id")["cutoff"].nunique().to_dict() == {"s0": 10, "s1": 3}


def test_unscored_points_are_counted_and_warned_about():
    table = shops([100, 100])
    table.loc[table["shop"] == "s0", "y"] = 0
    table.loc[190:192, "y"] = np.nan
    with pytest.warns(TsfmWarning) as warnings:
        run = hf_tsfm.backtest(table, 7, "naive")
    assert run.scores.loc[0, ["points", "missing", "undefined_mase", "undefined_smape"]].tolist() == [137, 3, 70, 70]
    assert any("70 of 140 points are left out of MASE" in str(warning.message) for warning in warnings)
    assert "MAE 0.00 against 0.00" in hf_tsfm.backtest(table[:100], 7, "naive").verdict


def test_the_verdict_follows_the_significance_test():
    weekly = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=140), "y": np.tile(np.arange(7.0), 20)})
    weekly["y"] += np.random.default_rng(0).normal(0, 0.1, 140)
    assert hf_tsfm.backtest(weekly, 7, "naive").verdict.startswith("naive loses to seasonal naive")
    assert hf_tsfm.backtest(weekly.assign(y=weekly["y"].cumsum()), 7, "naive").verdict.startswith("naive beats")
    assert hf_tsfm.backtest(shops(), 7, "naive").verdict.startswith("naive cannot be told apart")
    assert "lead over naive (2) is not significant" in hf_tsfm.backtest(shops(), 7, ["naive", "naive"]).verdict
    overlapping = hf_tsfm.backtest(weekly, 7, "naive", windows=30, step=1)
    assert "too few" in overlapping.verdict and overlapping.intervals["low"].isna().all()


def test_cutoffs_are_read_in_the_tables_time_zone():
    hours = pd.date_range("2024-03-29", periods=100, freq="h", tz="Europe/Berlin")
    table = pd.DataFrame({"time": hours, "y": np.arange(100.0)})
    run = hf_tsfm.backtest(table, 1, "naive", cutoffs=["2024-03-31T12:30", "2024-03-31 12:00", "2024-03-30T00:00Z"])
    assert list(run.forecasts["cutoff"]) == [hours[25], hours[59]] and list(run.forecasts["forecast"]) == [25, 59]
    by_row = hf_tsfm.backtest(table[["y"]] ** 2, 1, "naive", cutoffs=[9]).forecasts
    assert by_row[["cutoff", "forecast", "actual"]].squeeze().tolist() == [9, 81, 100]
    with pytest.raises(ValueError, match="a row or step number"):
        hf_tsfm.backtest(table[["y"]] ** 2, 1, "naive", cutoffs={9, 10**30})


@pytest.mark.parametrize(("sparse_count", "metric"), [(3, "rmsse"), (2, "rmsse"), (1, "mase")])
def test_mostly_intermittent_tables_are_ranked_by_rmsse(sparse_count, metric):
    table = shops([100, 100, 100])
    table.loc[: 100 * sparse_count - 1, "y"] = np.random.default_rng(0).poisson(0.4, 100 * sparse_count)
    run = hf_tsfm.backtest(table, 7, "naive")
    assert metric.upper() in run.verdict and run.scores[metric].is_monotonic_increasing
    assert hf_tsfm.backtest(table, 7, "naive", metric="mae").metric == "mae"


def test_shared_cutoffs_keep_every_training_row_before_every_scored_row():
    panel = read_panel(shops([200, 170, 170, 165, 60]).drop(columns="price"))
    with pytest.warns(TsfmWarning, match="scored on fewer"), pytest.warns(TsfmWarning, match="not scored: 's4'"):
        plan = plan_windows(panel, 7, windows=3, shared_cutoffs=True)
    assert plan.series.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3]
    assert plan.cutoffs.tolist() == [149, 156, 163] * 3 + [149, 156]
    assert plan.training_lengths.tolist() == [149, 149, 149, 149, 60]


def test_an_id_column_called_model_is_kept():
    table = pd.concat([shops().assign(model=name) for name in ("golf", "polo")])
    run = hf_tsfm.backtest(table, 7, "naive", id_column=["shop", "model"])
    assert set(run.forecasts["model_id"]) == set(run.by_series["model_id"]) == {"golf", "polo"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"windows": 29}, "room for 28 windows"),
        ({"windows": 10**30}, "room for 28 windows"),
        ({"windows": 0}, "windows must be"),
        ({"step": 1.5}, "step must be"),
        ({"gap": -1}, "gap must be"),
        ({"gap": 10**30}, "longest series has 200"),
        ({"gap": 10**30, "calibrate": True}, "longest series has 200"),
        ({"cutoffs": "2024-03-01", "windows": 3}, "windows=3 cannot be combined"),
        ({"cutoffs": []}, "cutoffs is empty"),
        ({"cutoffs": ["03/04/2024"]}, "not a time such as"),
        ({"cutoffs": [100]}, "not a time such as"),
        ({"cutoffs": ["2024-03-01", "2024-07-15"]}, "cutoff 2024-07-15.*from 2024-01-01 to 2024-07-11"),
        ({"metric": "coverage"}, "metric='coverage' is not supported"),
        ({"model": []}, "empty"),
        ({"model": {"seasonal-naive": "naive"}}, "reserved for that baseline"),
        ({"report": "out.pdf"}, "html"),
    ],
)
def test_bad_requests_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        hf_tsfm.backtest(shops(), **{"horizon": 7, "model": "naive", **arguments})
