"""Calendars and covariates, from a table to the models that take them."""

import json

import numpy as np
import pandas as pd
import pytest

import hf_tsfm
from hf_tsfm.forecasting.covariates.native import build_calendar_features
from hf_tsfm.training.trainer import TsfmTrainer
from tests.tiny import assert_close, tiny_model
from tests.training.tables import QUICK, have_equal_weights, record, shops

# The past covariate's name sorts after that of the known first.
ROLES = {"covariates": "offer", "past_covariates": "secret_visits", "static_covariates": ["kind", "size"]}
SMALL = {"context_length": 16, "hidden_size": 16, "dropout": 0.0, "quantile_levels": [0.1, 0.5, 0.9]}
FITTED_ROWS = 160
pytestmark = pytest.mark.filterwarnings("ignore:.*(loses to seasonal naive|did not beat)")


def make_store_table(length=200, seed=0):
    """An offer raises a mall's sales and lowers a kiosk's. Visits are the next day's surprise."""
    random, frames = np.random.default_rng(seed), []
    for index in range(6):
        offer, surprise = random.random(length) < 0.3, random.normal(size=length + 1)
        columns = {
            "shop": f"s{index}",
            "date": pd.date_range("2024-01-01", periods=length),
            "size": 100 * (index // 2),
        }
        columns |= {"kind": ["secret_mall", "kiosk"][index % 2], "offer": np.where(offer, "tv", "none")}
        sales = 50 + 6 * (-1) ** index * offer + 2 * surprise[:-1]
        frames.append(pd.DataFrame(columns | {"secret_visits": 900 + 40 * surprise[1:], "sales": sales}))
    return pd.concat(frames)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    directory, config = tmp_path_factory.mktemp("tft") / "run", hf_tsfm.TsfmTFTConfig(**SMALL, prediction_length=2)
    settings = {"max_steps": 300, "batch_size": 32, "learning_rate": 0.01, "seed": 4}
    hf_tsfm.fit(
        make_store_table().loc[lambda rows: rows.index < FITTED_ROWS], 2, config, directory, **settings, **ROLES
    )
    return directory


def run_backtest(table, model, horizon=1, **options):
    return hf_tsfm.backtest(table, horizon, model, **({"windows": 30} | ROLES | options)).forecasts


def compute_mae(rows):
    return (rows["forecast"] - rows["actual"]).abs().mean()


def test_tft_learns_from_every_kind_of_covariate_and_requires_them(fitted):
    table = make_store_table()
    # Without the visits the minimum MAE is 1.6, and without the offer or the kind it is higher.
    assert compute_mae(run_backtest(table, fitted)) < 1.2
    for role, name in zip(ROLES, ["offer", "secret_visits", "kind"], strict=True):
        with pytest.raises(ValueError, match=rf"fitted with covariates.*{name}"):
            run_backtest(table, fitted, target="sales", id_column="shop", **{role: None})
    assert np.isfinite(hf_tsfm.load(fitted).forecast([table["sales"][:50]], 9).quantiles).all()


def test_only_the_vocabulary_file_depends_on_column_and_category_names(tmp_path):
    table = make_store_table(60)
    for name in ("first", "second"):
        renamed = table.assign(kind=table["kind"] + name).rename(columns={"offer": name})
        hf_tsfm.fit(renamed, 2, "tft", tmp_path / name, **QUICK, **ROLES | {"covariates": name})
    first, second = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("first", "second"))
    # The scores depend on the order of the categories' embeddings.
    for config in (first, second):
        del config["provenance"]["fits"]
    assert first == second
    assert [file.name for file in (tmp_path / "first").iterdir() if b"secret" in file.read_bytes()] == [
        "vocabulary.json"
    ]


@pytest.mark.parametrize("architecture", ["chronos2", "timesfmx"])
def test_an_in_context_model_trains_on_groups_with_roles(architecture, monkeypatch):
    table, batches = make_store_table(100).assign(returns=lambda rows: -rows["sales"]), []
    training_step = TsfmTrainer.training_step

    def record_batch(trainer, model, batch, *args):
        batches.append(batch)
        return training_step(trainer, model, batch, *args)

    monkeypatch.setattr(TsfmTrainer, "training_step", record_batch)
    options = {"target": ["sales", "returns"], "covariates": "offer", "past_covariates": "secret_visits"}
    options |= {"id_column": "shop", "multivariate": True}
    model = hf_tsfm.fit(table, 10, tiny_model(architecture), max_steps=8, batch_size=8, learning_rate=0.004, **options)
    assert batches[0]["variate_roles"].tolist() == [[0, 0, 1, 2]] * 8
    sales, returns, visits, offer = batches[0]["past_values"][:, -1].T
    assert (sales == -returns).all() and (visits > 700).all() and offer.isfinite().all()

    # Each series has one validation window, its last ten rows.
    history, future = table[table.index < 90], table[table.index >= 90]
    forecast = hf_tsfm.forecast(
        history, 10, model, future=future[["shop", "date", "offer"]], point="median", **options
    )
    actual = future.set_index(["shop", "date"])[["sales", "returns"]].stack()
    errors = forecast.set_index(["id", "timestamp", "target"])["forecast"] - actual.rename_axis(
        ["id", "timestamp", "target"]
    )
    scales = history.groupby("shop")["sales"].apply(lambda sales: sales.diff(7).abs().mean())
    assert record(model)["steps"] == 8
    assert record(model)["validation"]["after"]["mase"] == pytest.approx(
        (errors.abs().groupby("id").mean() / scales).mean(), rel=1e-4
    )


@pytest.mark.parametrize("options", [{}, {"calibrate": True}, {"holidays": "US"}])
def test_no_later_value_of_a_past_covariate_reaches_a_forecast(fitted, options):
    table = make_store_table()
    options = {"horizon": 7, "windows": None, "cutoffs": ["2024-06-28", "2024-07-05"], **options}
    later = table["date"] > "2024-06-28"
    changed = table.assign(secret_visits=table["secret_visits"].mask(later, 20 * table["sales"]))
    first, second = (run_backtest(each, fitted, **options) for each in (table, changed))
    is_first_window = first["cutoff"] == "2024-06-28"
    pd.testing.assert_frame_equal(first[is_first_window], second[is_first_window])
    assert not np.allclose(first["forecast"][~is_first_window], second["forecast"][~is_first_window])


def test_a_past_covariate_that_copies_the_target_teaches_nothing_of_the_future():
    table = make_store_table(300).assign(sales=lambda rows: np.random.default_rng(1).normal(size=len(rows)))
    table["secret_visits"] = table["sales"]
    config = hf_tsfm.TsfmTFTConfig(**SMALL)
    model = hf_tsfm.fit(table, 2, config, max_steps=60, batch_size=32, learning_rate=0.015, **ROLES)
    # For noise, the best there is comes to 0.71 of seasonal naive's error.
    assert record(model)["validation"]["after"]["mase"] > 0.6
    assert model.config.feature_counts == (len(model.config.calendar) + 1, 1, 2)


def test_validation_rows_of_covariates_do_not_train():
    table = make_store_table(100)
    changed = table.assign(secret_visits=table["secret_visits"] + 50 * (table.index >= 90))
    changed.loc[95, "offer"] = "radio"
    first, second = (
        hf_tsfm.fit(each, 10, "tft", max_steps=4, context_length=16, **ROLES) for each in (table, changed)
    )
    assert record(first)["steps"] == record(second)["steps"] == 4
    assert have_equal_weights(first, second)


def test_columns_and_categories_are_matched_by_name(fitted):
    table = make_store_table()
    history, plan = table[table.index < 190], table[table.index >= 190]
    expected = hf_tsfm.forecast(history, 3, fitted, future=plan, **ROLES)
    # One kind alone is numbered anew, and the future table's visits are not known ahead.
    options = ROLES | {"static_covariates": ["SIZE", "kind"], "covariates": None, "id_column": "shop"}
    future = plan.drop(columns="sales").assign(secret_visits=0)
    alone = hf_tsfm.forecast(history[history["shop"] == "s2"].iloc[:, ::-1], 3, fitted, future=future, **options)
    assert_close(alone["forecast"], expected["forecast"][expected["id"] == "s2"])


def test_variable_weights_name_the_columns_that_matter(fitted):
    weights = hf_tsfm.variable_weights(make_store_table(), fitted, **ROLES).set_index(["input", "variable"])["weight"]
    assert_close(weights.groupby("input").sum(), 1)
    assert list(weights["past"].index) == ["(target)", "(day_of_week)", "(day)", "offer", "secret_visits"]
    assert (weights["future"].idxmax(), weights["static"].idxmax()) == ("offer", "kind")


def test_variable_weights_need_a_tft_but_no_covariates():
    weights = hf_tsfm.variable_weights(shops(30, 5), tiny_model("tft", context_length=8))
    assert list(weights["variable"]) == ["(target)", "(position)", "(position)"]
    with pytest.raises(ValueError, match="Only a tft"):
        hf_tsfm.variable_weights(shops(30), "naive")


def test_an_id_may_be_a_static_covariate_too():
    model = hf_tsfm.fit(shops(60, 60, 60), 2, "tft", id_column="shop", static_covariates="shop", **QUICK)
    assert model.config.num_categories[-1] == 3


def test_a_fitted_tft_works_in_the_other_commands(fitted):
    table = make_store_table()
    table.iloc[180, -1] += 15
    actual = hf_tsfm.detect_anomalies(table, fitted, **ROLES)
    assert actual["score"].idxmax() == 180
    tuned = hf_tsfm.fit(make_store_table(seed=1), 5, fitted, lora=True, **QUICK, **ROLES)
    assert tuned.config.num_past_features == 1 and len(run_backtest(table, tuned, 5, windows=1)) == 6 * 5
    with pytest.warns(UserWarning, match="naive cannot use past_covariates, static_covariates"):
        comparison = hf_tsfm.compare(
            make_store_table(60), 2, ["tft", "naive"], max_steps=2, context_length=16, **ROLES
        )
    assert {*comparison.scores["model"]} == {"tft", "naive", "ensemble", "seasonal-naive"}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"size": lambda rows: rows.index}, {}, "'size', which changes within id 's0'"),
        ({"offer": 2.5}, {}, "'offer' holds numbers, but the model was fitted on categories"),
        ({"rain": 1.5}, {"past_covariates": "rain", "target": "sales"}, r"cannot use past_covariates \(rain\)"),
        ({}, {}, "no value of the covariate 'offer'"),
    ],
)
def test_covariates_that_do_not_fit_are_refused(fitted, change, options, message):
    with pytest.raises(ValueError, match=message):
        hf_tsfm.forecast(make_store_table().assign(**change), 2, fitted, **(ROLES | options))


def test_calendar_features_are_the_papers():
    actual = build_calendar_features(
        pd.DatetimeIndex(["2016-07-01 23:00"]), ["hour", "day_of_week", "day", "day_of_year"]
    )
    assert_close(actual, [[0.5, 4 / 6 - 0.5, -0.5, 182 / 365 - 0.5]])


@pytest.mark.parametrize(
    ("freq", "calendar"), [("h", ["hour"]), ("D", ["day_of_week", "day"]), ("MS", ["day_of_year"]), ("YS", [])]
)
def test_a_calendar_has_the_parts_that_move_and_repeat(freq, calendar):
    table = shops(200).assign(date=pd.date_range("1900-01-01", periods=200, freq=freq))
    assert hf_tsfm.fit(table, 4, "autoformer", context_length=8, **QUICK).config.calendar == calendar


@pytest.mark.parametrize("config_class", [hf_tsfm.TsfmAutoformerConfig, hf_tsfm.TsfmFEDformerConfig])
def test_the_calendar_tells_what_a_short_history_cannot(config_class):
    table = shops(400)
    table["sales"] = table["date"].dt.day_of_week + np.random.default_rng(0).normal(size=400) / 10
    config = config_class(context_length=4, hidden_size=16, intermediate_size=16, calendar=["day_of_week"])
    model = hf_tsfm.fit(table[:350], 4, config, max_steps=60, batch_size=32, learning_rate=0.02)
    dated = hf_tsfm.backtest(table, 4, model, windows=7).forecasts
    bare = hf_tsfm.backtest(table.drop(columns="date"), 4, model, windows=7).forecasts
    assert compute_mae(dated) < 0.8 * compute_mae(bare) < 2
