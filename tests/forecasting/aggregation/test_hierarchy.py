"""Totals over series, and their reconciliation."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import sparse

import hf_tsfm
from hf_tsfm.forecasting.aggregation.reconciliation import reconcile_forecasts
from hf_tsfm.utils.messages import TsfmWarning
from tests.forecasting.aggregation.tables import build_sales, build_table, simulate_autoregression
from tests.tiny import tiny_model

LEVELS = [[], ["state"], ["item"], ["state", "item"]]
VALUE_COLUMNS = ["forecast", "q0.1", "q0.5", "q0.9"]
# From hierarchicalforecast 1.5.3: MinTrace with the methods ols, wls_struct and wls_var.
REFERENCE_RESULTS = [
    (
        np.ones(10),
        [
            [11.523809524, 10.095238095],
            [19.142857143, 17.571428571],
            [29.142857143, 25.571428571],
            [19.238095238, 15.952380952],
            [23.857142857, 20.428571429],
        ],
    ),
    (
        [5, 3, 2, 2, 3, 1, 1, 1, 1, 1],
        [
            [11.141608392, 9.609090909],
            [19.365384615, 17.7],
            [29.365384615, 25.7],
            [18.826923077, 15.7],
            [24.050699301, 20.790909091],
        ],
    ),
    (
        [9, 4, 7, 3, 6, 1, 2, 5, 2, 3],
        [
            [10.782114496, 9.473349772],
            [19.539578195, 17.94029033],
            [28.848945494, 25.850725826],
            [19.426732401, 15.630950425],
            [24.103122431, 20.436811832],
        ],
    ),
]


@pytest.fixture(scope="module")
def model():
    return tiny_model("timesfm")


@pytest.mark.parametrize(("weights", "expected"), REFERENCE_RESULTS)
def test_reconciliation_agrees_with_hierarchicalforecast(weights, expected):
    matrix = sparse.csr_array([[1.0, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 0, 1, 1], [1, 0, 0, 1, 0], [0, 1, 1, 0, 1]])
    forecasts = np.array([[104.0, 58, 41, 33, 72, 10, 20, 30, 18, 25], [90, 55, 38, 25, 61, 9, 18, 26, 15, 21]]).T
    assert reconcile_forecasts(matrix, forecasts, np.array(weights, float)) == approx(np.array(expected), abs=1e-6)


@pytest.mark.parametrize("cumulative", [False, True])
def test_a_crossed_hierarchy_adds_up_and_is_non_negative(model, cumulative):
    forecast = hf_tsfm.forecast(build_sales(), 6, model, hierarchy=LEVELS, cumulative=cumulative)
    sizes = forecast.groupby("level", sort=False)["id"].nunique().to_dict()
    assert sizes == {"total": 1, "state": 2, "item": 2, "state/item": 4, "state/store/item": 8}
    bottom = forecast[forecast["level"] == "state/store/item"]
    for columns in LEVELS:
        totals = forecast[forecast["level"] == ("/".join(columns) or "total")].set_index([*columns, "timestamp"])
        expected = bottom.groupby([*columns, "timestamp"])["forecast"].sum()
        assert totals["forecast"].sort_index().to_numpy() == approx(expected.to_numpy(), abs=1e-9, rel=0)
        assert (totals["q0.1"] < totals["q0.9"]).any()
    assert forecast[VALUE_COLUMNS].min().min() >= 0 and np.diff(forecast[VALUE_COLUMNS[1:]]).min() >= 0


def test_the_forecast_of_a_total_moves_its_series(model):
    table = build_sales()
    total = hf_tsfm.forecast(table.groupby("date", as_index=False)["y"].sum(), 4, model, point="mean")["forecast"]
    bottom_up = hf_tsfm.forecast(table, 4, model, point="mean").groupby("timestamp")["forecast"].sum().to_numpy()
    reconciled = hf_tsfm.forecast(table, 4, model, hierarchy=[[]]).query("level == 'total'")["forecast"]
    fractions = (reconciled - bottom_up) / (total - bottom_up)
    assert fractions.between(0.5, 0.95).all()


@pytest.mark.parametrize("seed", range(3))
def test_reconciling_does_not_increase_the_squared_scaled_error_averaged_over_levels(model, seed):
    table = build_sales(60, seed)
    options = {"non_negative": "no", "point": "mean", "quantile_levels": []}
    run = hf_tsfm.backtest(table, 5, {"model": model}, 1, hierarchy=LEVELS, **options)
    plan = run.windows
    histories = [values[:-5] for values in np.split(plan.panel.values, plan.panel.offsets[1:-1])]
    unreconciled, reconciled = (
        pd.Series(np.square(point - plan.actual).mean(axis=1) / plan.scales.squared)
        .groupby(plan.panel.keys["level"])
        .mean()
        .mean()
        for point in (model.forecast(histories, 5, non_negative="no").mean, run.entries["model"].forecast.point)
    )
    assert reconciled < unreconciled


def test_reconciled_means_follow_a_sharp_season_about_as_well_as_the_medians():
    generator, steps = np.random.default_rng(0), np.arange(372)
    season = np.tile([0.97, 0.9, 0.98, 0.95, 0.99, 0.96, 0.99, 0.99, 0.98, 1.02, 1.05, 1.35], 31)
    values = 100 * np.exp(0.005 * steps) * season * generator.normal(1, 0.004, (4, len(steps)))
    plain, reconciled = (
        hf_tsfm.forecast(build_table(values[:, :-12]), 12, "nano", hierarchy=hierarchy)["forecast"].to_numpy()[-48:]
        for hierarchy in (None, [[]])
    )
    plain_error, error = (np.abs(forecast - values[:, -12:].ravel()).mean() for forecast in (plain, reconciled))
    assert error < 1.2 * plain_error


def test_each_level_has_its_own_calibrated_interval():
    """Naive intervals assume a random walk, so on white noise they are far too wide."""
    table = build_table(100 + simulate_autoregression(0, (4, 600)))
    run = hf_tsfm.backtest(table, 8, "naive", 30, hierarchy=[[]])
    coverage = run.by_level.query("model == 'naive'").set_index("level")["coverage"]
    assert coverage.tolist() == approx([0.8, 0.8], abs=0.07)


@pytest.mark.parametrize(
    "options", [{"hierarchy": LEVELS}, {"cumulative": True}, {"hierarchy": [["item"]], "cumulative": True}]
)
def test_a_backtest_equals_separate_forecasts_and_scores_the_true_totals(model, options):
    table = build_sales()[30:]
    run = hf_tsfm.backtest(table, 4, model, 2, gap=1, **options)
    history = table[table["date"] <= run.forecasts["cutoff"].min()]
    first = run.forecasts[run.forecasts["cutoff"] == history["date"].max()]
    alone = hf_tsfm.forecast(history, 5, model, **options)
    alone = alone[alone["timestamp"] > alone["timestamp"].min()]
    assert first[VALUE_COLUMNS].to_numpy() == approx(alone[VALUE_COLUMNS].to_numpy(), abs=1e-3)

    later = table.drop(history.index).query("item == 'tea'").groupby("date")["y"].sum()
    expected = (later.cumsum() if options.get("cumulative") else later)[1:5]
    tea = first.query("item == 'tea' and level == 'item'" if "hierarchy" in options else "item == 'tea'")
    assert tea.groupby("timestamp")["actual"].sum().tolist() == expected.tolist()


@pytest.mark.slow
def test_scores_by_level_follow_from_the_forecasts_and_reach_the_report(tmp_path):
    run = hf_tsfm.backtest(build_sales(), 4, "naive", hierarchy=LEVELS, report=tmp_path / "report.html")
    errors = (run.forecasts["forecast"] - run.forecasts["actual"]).abs().groupby(run.forecasts["level"]).mean()
    assert run.by_level.query("model == 'naive'").set_index("level")["mae"].to_dict() == approx(errors.to_dict())
    page = (tmp_path / "report.html").read_text()
    assert "By level" in page and "state/item" in page and "Chart: total · y" in page


def test_each_target_has_its_own_totals_and_a_missing_value_counts_as_the_last_one():
    table = pd.DataFrame(
        {"shop": list("aaaabbb"), "date": pd.date_range("2024-01-01", periods=4)[[0, 1, 2, 3, 1, 2, 3]]}
    )
    table = table.assign(tea=[1, 2, 3, 4, 10, 20, np.nan], jam=[5, 5, 5, 6, 7, 7, 8])
    forecast = hf_tsfm.forecast(table, 1, "naive", hierarchy=[[]]).query("level == 'total'")
    assert forecast.set_index("target")["forecast"].to_dict() == approx({"tea": 24, "jam": 14})


@pytest.mark.parametrize("labels", [[0, 1], ["no", "yes"]])
def test_totals_respond_to_planned_covariates(labels):
    table = build_sales(204)
    is_promoted = (table["date"].dt.day_of_year % 11 == 5).to_numpy()
    table = table.assign(y=table["y"] + 50 * is_promoted, promotion=np.take(labels, is_promoted.astype(int)))
    is_past = table["date"].dt.day_of_year <= 200
    future = table[~is_past].drop(columns="y")
    forecast = hf_tsfm.forecast(table[is_past], 4, "naive", future, hierarchy=[[]]).query("level == 'total'")
    assert np.diff(forecast["forecast"]) == approx([0, 400, -400], abs=40)


def test_a_point_model_is_reconciled_without_quantiles():
    forecast = hf_tsfm.forecast(build_sales(), 2, tiny_model("patchtst", quantile_levels=None), hierarchy=[[]])
    assert "q0.5" not in forecast and forecast["forecast"][:2].sum() == approx(forecast["forecast"][2:].sum())


def test_a_series_that_ends_early_is_refused_skipped_or_filled():
    table = build_sales()[:-3]
    with pytest.raises(ValueError, match=r"end at the same time.*S2/jam.*2023-04-27.*fill.*on_error"):
        hf_tsfm.forecast(table, 2, "naive", hierarchy=[[]])
    with pytest.warns(TsfmWarning, match="part of no total"):
        skipped = hf_tsfm.forecast(table, 2, "naive", hierarchy=[[]], on_error="skip")
    filled = hf_tsfm.forecast(table, 2, "naive", hierarchy=[[]], fill="zero")
    last_total = table.loc[table["date"] == table["date"].max(), "y"].sum()
    assert (len(skipped), len(filled)) == (16, 18) and filled["forecast"][0] == approx(last_total)


@pytest.mark.parametrize(
    ("hierarchy", "message"),
    [
        ([["stat"]], "Did you mean 'state'"),
        (["state"], "list of lists"),
        ([], "list of lists"),
        ([["store", "item"]], "adds no total"),
    ],
)
def test_an_invalid_hierarchy_is_refused(hierarchy, message):
    with pytest.raises(ValueError, match=message):
        hf_tsfm.forecast(build_sales(), 2, "naive", hierarchy=hierarchy)


def test_levels_with_the_same_ids_are_not_forecast_as_one_group():
    table = build_sales(60).drop(columns="state").assign(store=lambda rows: rows["store"].factorize()[0].astype(str))
    options = {"hierarchy": [["store"], ["item"]], "multivariate": True, "id_column": ["store", "item"]}
    colliding, distinct = (
        hf_tsfm.forecast(table.replace({"item": names}), 3, tiny_model("timesfmx"), **options)[VALUE_COLUMNS]
        for names in ({"tea": "0", "jam": "1"}, {"tea": "a", "jam": "b"})
    )
    np.testing.assert_allclose(colliding, distinct, atol=1e-3)


def test_a_series_that_starts_after_a_cutoff_does_not_change_its_backtest():
    values = 50 + 5 * simulate_autoregression(0.5, (4, 80)).cumsum(axis=1)
    values[3, :72] = np.nan
    table, model = build_table(values), tiny_model("timesfm")
    forecasts = hf_tsfm.backtest(table, 5, model, windows=3, step=5, hierarchy=[[]]).forecasts
    first = forecasts[(forecasts["cutoff"] == forecasts["cutoff"].min()) & (forecasts["id"] == "total")]
    expected = hf_tsfm.forecast(build_table(values[:3, :65]), 5, model, hierarchy=[[]])
    np.testing.assert_allclose(first["forecast"][:5], expected["forecast"][:5], atol=1e-3)


@pytest.mark.parametrize("function", [hf_tsfm.forecast, hf_tsfm.backtest])
@pytest.mark.parametrize(
    ("column", "other_columns", "options", "role"),
    [
        ("date", [], {}, "the time column"),
        ("date", [], {"freq": "D", "fill": "zero"}, "the time column"),
        ("sales", [], {}, "an inferred target"),
        ("sales", [], {"freq": "W", "aggregate": "sum"}, "an inferred target"),
        ("sales", ["price"], {"fill": "zero"}, "an inferred target"),
        ("sales", ["price"], {"target": "sales"}, "a target"),
        ("price", ["price"], {"covariates": "price"}, "a covariate"),
        ("price", ["price"], {"past_covariates": "price"}, "a past covariate"),
    ],
)
def test_a_hierarchy_column_with_another_role_is_refused(function, column, other_columns, options, role):
    table = build_sales(28).rename(columns={"y": "sales"})
    table = table.assign(**{name: 1.5 + np.arange(len(table)) % 3 for name in other_columns})
    with pytest.raises(ValueError, match=f"hierarchy names '{column}', which is {role}"):
        function(table, 2, "naive", hierarchy=[["state", column]], **options)


@pytest.mark.parametrize("options", [{}, {"id_column": "item"}, {"freq": "W", "aggregate": "sum"}])
def test_numeric_codes_are_hierarchy_columns(options):
    table = build_sales(29).rename(columns={"y": "sales"})
    expected = hf_tsfm.forecast(table, 2, "naive", hierarchy=[["state"], ["store"]], **options)
    coded = table.assign(zone=pd.factorize(table["state"])[0], outlet_type=pd.factorize(table["store"])[0])
    coded = coded.drop(columns=["state", "store"])
    result = hf_tsfm.forecast(coded, 2, "naive", hierarchy=[["zone"], ["outlet_type"]], **options)
    assert sorted(result["forecast"]) == approx(sorted(expected["forecast"]))


@pytest.mark.parametrize(("stores", "region"), [("abc", 7), ("abc", "7"), ("a", 7), ("abc", [7] * 20 + [8] * 10)])
def test_a_numeric_code_that_is_the_same_for_all_series_is_a_hierarchy_column(stores, region):
    days = pd.date_range("2024-01-01", periods=30)
    table = pd.concat(
        pd.DataFrame({"date": days, "store": store, "region": region, "sales": np.arange(30)}) for store in stores
    )
    result = hf_tsfm.forecast(table, 2, "naive", hierarchy=[[], ["region"]], fill="zero", point="median")
    assert result.query("level == 'total'")["forecast"].tolist() == pytest.approx([29 * len(stores)] * 2)
