"""Known covariates and holidays, through the regression."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hf_tsfm
from hf_tsfm.data.tables import TableOptions, read_panel
from hf_tsfm.forecasting.covariates import adjustment
from hf_tsfm.forecasting.forecaster import Forecaster
from hf_tsfm.models import ARCHITECTURES
from hf_tsfm.utils.messages import TsfmWarning
from tests.tiny import tiny_model

HORIZON = 14
WEEK = np.array([0.0, 2, 3, 3, 5, 9, -4])
KNOWN = ["temperature", "promotion"]


def make_sales(days=400, seed=0, noise=0.1):
    """Return sales with a weekly season, a U-shaped response to temperature, and two kinds of promotion."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"date": pd.date_range("2022-01-03", periods=days)})
    table["temperature"] = rng.uniform(0, 30, days)
    table["promotion"] = rng.choice(["none", "flyer", "television"], days, p=[0.7, 0.15, 0.15])
    lift = table["promotion"].map({"none": 0, "flyer": 8, "television": 25})
    u_shape = (table["temperature"] - 18) ** 2 / 10
    table["y"] = 100 + np.resize(WEEK, days) + u_shape + lift + rng.normal(0, noise, days)
    return table


def forecast_tail(table, known, horizon=HORIZON, model="seasonal-naive", **options):
    """Forecast a table's last rows from the others, given the known columns."""
    past, future = table.iloc[:-horizon], table.iloc[-horizon:]
    future = future[["date", *known]] if known else None
    return hf_tsfm.forecast(past[["date", "y", *known]], horizon, model=model, future=future, **options)


def compute_mae(table, known, horizon=HORIZON, **options):
    forecast = forecast_tail(table, known, horizon, **options)["forecast"]
    return np.abs(forecast.to_numpy() - table["y"].tail(horizon).to_numpy()).mean()


def make_forecaster(table, model="seasonal-naive", **keywords):
    options = TableOptions.from_keywords(**keywords)
    return Forecaster(hf_tsfm.load(model) if isinstance(model, str) else model, read_panel(table, options), options)


def test_a_curved_effect_and_a_categorical_one_are_recovered():
    assert compute_mae(make_sales(), []) > 5
    assert compute_mae(make_sales(), KNOWN) < 0.2


def test_an_effect_with_no_noise_is_recovered_exactly():
    assert compute_mae(make_sales(noise=0), KNOWN) < 1e-3


@pytest.mark.parametrize(
    "name",
    [name for name, model in ARCHITECTURES.items() if model.config_class().capabilities.covariates != "in_context"],
)
def test_every_model_without_in_context_covariates_gets_the_effect(name):
    assert (
        compute_mae(
            make_sales(noise=0).assign(y=lambda rows: 80 - 2 * rows["temperature"]), KNOWN, model=tiny_model(name)
        )
        < 1e-3
    )


def test_quantiles_move_with_the_effect_and_narrow():
    table = make_sales()
    result, plain = forecast_tail(table, KNOWN), forecast_tail(table, [])
    np.testing.assert_allclose(result["q0.5"], result["forecast"])
    assert ((result["q0.9"] - result["q0.1"]) < 0.1 * (plain["q0.9"] - plain["q0.1"])).all()


def test_trailing_blank_rows_serve_as_the_future():
    table = make_sales()
    blanked = table.assign(y=table["y"].mask(table.index >= len(table) - HORIZON))
    result = hf_tsfm.forecast(blanked, HORIZON, model="seasonal-naive", covariates=KNOWN)
    pd.testing.assert_frame_equal(result, forecast_tail(table, KNOWN))


@pytest.mark.parametrize("jitter", [0, 1e-9, 1e-3, 1e-2])
@pytest.mark.parametrize("seed", range(4))
def test_trend_and_season_are_not_taken_for_an_effect(seed, jitter):
    rng, table = np.random.default_rng(seed), make_sales()
    season, trend = np.resize(WEEK, 400), np.arange(400.0)
    table["y"] = 100 + season + trend / 4 + rng.normal(0, 1, 400)
    table["rising"], table["weekly"] = trend + rng.normal(0, jitter, 400), season + rng.normal(0, jitter, 400)
    # Both follow the series closely so far. If either were credited with it, breaking off would move the forecast.
    table.loc[400 - HORIZON :, ["rising", "weekly"]] = [200.0, 0.0]
    for model in ("naive", "seasonal-naive"):
        with_them, plain = (forecast_tail(table, known, model=model) for known in (["rising", "weekly"], []))
        assert (with_them["forecast"] - plain["forecast"]).abs().max() < 1


@pytest.mark.parametrize("seed", range(8))
def test_a_chance_effect_of_cents_is_not_multiplied_into_dollars(seed):
    rng, table = np.random.default_rng(seed), make_sales()
    table["y"] = 100 + rng.normal(0, 1, 400)
    table["price"] = np.where(table.index < 400 - HORIZON, rng.normal(10, 0.002, 400), 7)
    assert (forecast_tail(table, ["price"])["forecast"] - forecast_tail(table, [])["forecast"]).abs().max() < 1


def test_spikes_in_the_history_do_not_bias_the_effect():
    table = make_sales()
    table.loc[[50, 51, 200], "y"] += 3000
    assert compute_mae(table, KNOWN) < 0.5


def test_missing_values_in_the_history_do_not_bias_the_effect():
    table = make_sales().drop(index=range(100, 110))
    table.loc[[0, 1, 40, 250], "temperature"] = table.loc[[60, 300], "y"] = np.nan
    assert compute_mae(table, KNOWN) < 0.3


@pytest.mark.parametrize("days", [1, 2, 5, 13])
def test_a_very_short_history_stays_near_its_values(days):
    result = forecast_tail(make_sales(days + HORIZON), KNOWN, freq="D", target="y")
    assert result["forecast"].between(70, 200).all()


def test_a_series_does_not_depend_on_the_other_series(monkeypatch):
    small, large = make_sales().assign(shop="small"), make_sales(500, seed=1).assign(shop="large")
    large[["y", "temperature"]] *= 1000
    large["promotion"] = large["promotion"].replace("flyer", "coupon")

    def forecast_small_shop(table):
        table = table.assign(y=table["y"].mask(table.groupby("shop").cumcount(ascending=False) < HORIZON))
        result = hf_tsfm.forecast(table, HORIZON, model="seasonal-naive", covariates=KNOWN, id_column="shop")
        return result[result["id"] == "small"].reset_index(drop=True)

    alone, both = forecast_small_shop(small), pd.concat([large, small], ignore_index=True)
    pd.testing.assert_frame_equal(forecast_small_shop(both), alone, rtol=1e-8)
    monkeypatch.setattr(adjustment, "BATCH_VALUE_COUNT", 1)
    pd.testing.assert_frame_equal(forecast_small_shop(both), alone, rtol=1e-8)


@given(st.sampled_from([1e-9, 1, 1e12]), st.sampled_from([1e-6, -1.8, 1e9]), st.floats(-1000, 1000))
def test_units_do_not_matter(target_scale, covariate_scale, shift):
    table = make_sales(120, noise=2)
    other = table.assign(y=table["y"] * target_scale, temperature=(table["temperature"] + shift) * covariate_scale)
    np.testing.assert_allclose(
        forecast_tail(other, KNOWN)["q0.9"] / target_scale, forecast_tail(table, KNOWN)["q0.9"], rtol=1e-6
    )


@pytest.mark.parametrize("name", ["timesfm", "timesfmx"])
@pytest.mark.parametrize("share_fits", [False, True])
def test_nothing_after_a_cutoff_reaches_its_forecast(share_fits, name):
    table, model, cutoffs = make_sales(noise=2), tiny_model(name, context_length=512), np.array([210, 242, 380])
    corrupt = table.copy()
    corrupt.loc[210:, "y"] *= -1000
    corrupt.loc[210 + HORIZON :, KNOWN] = [1e6, "closed"]
    clean, corrupted = (
        make_forecaster(each, model, covariates=KNOWN).predict_at_cutoffs(
            np.zeros(3, int), cutoffs, HORIZON, share_fits=share_fits
        )
        for each in (table, corrupt)
    )
    np.testing.assert_allclose(corrupted.quantiles[0], clean.quantiles[0], atol=1e-3)
    assert not np.allclose(corrupted.quantiles[1], clean.quantiles[1], atol=1)


@pytest.mark.parametrize("context_length", [None, 100])
def test_cutoffs_in_one_call_equal_separate_forecasts(context_length):
    table, model, cutoffs = make_sales(noise=2), tiny_model("timesfm"), np.array([380, 90, 242, 90])
    together = make_forecaster(table, model, covariates=KNOWN, context_length=context_length)
    for cutoff, point in zip(
        cutoffs, together.predict_at_cutoffs(np.zeros(4, int), cutoffs, HORIZON).point, strict=True
    ):
        alone = forecast_tail(table.head(cutoff + HORIZON), KNOWN, model=model, context_length=context_length)
        np.testing.assert_allclose(point, alone["forecast"], atol=1e-3)


def test_a_long_backtest_shares_fits_where_cutoffs_share_a_forward_pass(monkeypatch):
    table, model, fit_counts = make_sales(800), tiny_model("timesfm", context_length=1024), []
    estimate = adjustment.estimate_covariate_effect
    monkeypatch.setattr(
        adjustment, "estimate_covariate_effect", lambda *inputs: fit_counts.append(len(inputs[0])) or estimate(*inputs)
    )
    run = hf_tsfm.backtest(table, 8, model, windows=12, covariates=KNOWN)
    assert fit_counts == [1]
    first_window = forecast_tail(table.head(800 - 11 * 8), KNOWN, horizon=8, model=model)
    np.testing.assert_allclose(run.forecasts["forecast"].head(8), first_window["forecast"], atol=1e-3)


@pytest.mark.parametrize("average_with_regression", [False, True])
def test_a_long_backtest_shares_passes_with_categories_in_context(average_with_regression):
    table, model, shapes = make_sales(800), tiny_model("timesfmx", context_length=1024), []
    model.config.average_with_regression = average_with_regression
    with model.network.embedding.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape)):
        run = hf_tsfm.backtest(table, 8, model, windows=6, step=16, covariates=KNOWN)
    assert [shape[0] for shape in shapes] == [1 + len(KNOWN)] * (1 + average_with_regression)
    first_window = forecast_tail(table.head(800 - 5 * 16), KNOWN, horizon=8, model=model)
    np.testing.assert_allclose(run.forecasts["forecast"].head(8), first_window["forecast"], atol=1e-2)


@pytest.mark.parametrize("name", ["timesfm", "timesfmx"])
@pytest.mark.parametrize("change", ["new category", "first change of a number", "end of a gap"])
def test_a_backtest_refits_if_the_shared_fit_is_stale(name, change):
    table, model = make_sales(800), tiny_model(name, context_length=1024)
    if change == "new category":
        table.loc[:719, "promotion"] = table["promotion"].replace("television", "none")
    elif change == "first change of a number":
        table.loc[:719, "temperature"] = 18
    else:
        table.loc[1:700, "y"] = np.nan
    run = hf_tsfm.backtest(table, 16, model, windows=5, covariates=KNOWN)
    expected = forecast_tail(table, KNOWN, horizon=16, model=model)["forecast"]
    np.testing.assert_allclose(run.forecasts["forecast"].tail(16), expected, atol=1e-2)


def test_an_ensemble_encodes_categories_from_within_each_context():
    table, cutoffs = make_sales(1300), np.array([1270, 1286])
    forecaster = make_forecaster(table, hf_tsfm.Ensemble([tiny_model("timesfmx")]), covariates=KNOWN)
    shared, separate = (
        forecaster.predict_at_cutoffs(np.zeros(2, int), cutoffs, HORIZON, share_fits=share_fits).point
        for share_fits in (True, False)
    )
    np.testing.assert_allclose(shared, separate, atol=1e-2)


def test_shared_fits_still_find_the_effect():
    table, cutoffs = make_sales(), np.arange(100, 380, 9)
    result = make_forecaster(table, covariates=KNOWN).predict_at_cutoffs(
        np.zeros_like(cutoffs), cutoffs, 7, share_fits=True
    )
    assert np.abs(result.point - table["y"].to_numpy()[cutoffs[:, None] + np.arange(7)]).mean() < 0.3


def test_each_channel_of_a_multichannel_model_gets_its_own_effect():
    table = make_sales()
    lift = 1.0 * (table["promotion"] == "flyer")
    table = table.assign(y=5 + 3 * lift, z=(50 - 7 * lift).mask(table.index < 30))
    model = tiny_model("patchtst", num_input_channels=2)
    both = make_forecaster(table, model, target=["y", "z"], covariates="promotion")
    result = both.predict_at_cutoffs(np.array([1, 0]), np.array([270, 300]), HORIZON)
    np.testing.assert_allclose(result.point, table.loc[300 : 299 + HORIZON, ["z", "y"]].T, atol=1e-3)


@pytest.mark.parametrize(("choice", "last"), [("auto", 0), ("yes", 0), ("no", -20)])
def test_the_clamp_applies_to_the_series_and_not_to_what_the_regression_leaves(choice, last):
    price = np.append(np.random.default_rng(0).uniform(1, 9, 60), [2, 12])
    table = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=62), "price": price, "y": 100 - 10 * price})
    result = forecast_tail(table, ["price"], horizon=2, non_negative=choice)
    np.testing.assert_allclose(result["forecast"], [80, last], atol=0.01)


def test_a_missing_future_value_is_refused_by_name():
    table = make_sales()
    table.loc[390, "temperature"] = np.nan
    with pytest.raises(ValueError, match="'y' has no value of the covariate 'temperature' for 2023-01-28, step 5"):
        forecast_tail(table, KNOWN)
    with pytest.raises(ValueError, match="covariate 'promotion' for 2023-02-07, step 1 of 3"):
        hf_tsfm.forecast(table, 3, model="naive", covariates="promotion")


def test_a_series_whose_future_stops_short_can_be_skipped():
    table = pd.concat([make_sales(60).assign(shop="full"), make_sales(58).assign(shop="short")], ignore_index=True)
    table.loc[table["date"] >= "2022-02-27", "y"] = np.nan
    with pytest.raises(ValueError, match=r"'short' \(y\).*2022-03-02, step 4 of 5"):
        hf_tsfm.forecast(table, 5, model="naive", covariates=KNOWN)
    with pytest.warns(TsfmWarning, match="Skipped 1 series: 'short'"):
        result = hf_tsfm.forecast(table, 5, model="naive", covariates=KNOWN, on_error="skip")
    assert set(result["id"]) == {"full"}


def test_too_many_covariates_are_refused():
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 201))).add_prefix("x")
    with pytest.raises(ValueError, match=r"201 covariates make 1,005 regression terms, and the limit is 1,000"):
        forecast_tail(make_sales(30).join(noise), list(noise))


def test_holidays_have_effects_of_their_own():
    days = pd.date_range("2019-01-07", "2024-01-02")
    baseline = 100 + np.resize(WEEK, len(days)) + np.random.default_rng(0).normal(0, 0.2, len(days))
    change = days.strftime("%m-%d").map({"12-25": -60, "12-26": 20, "01-01": -30}).fillna(0)
    table = pd.DataFrame({"date": days, "y": baseline + change})
    assert compute_mae(table, []) > 7
    assert compute_mae(table, [], holidays="de-by") < 0.6


@pytest.mark.parametrize("label", ["start_time", "end_time"])
def test_holidays_fall_in_their_week_whichever_end_labels_it(label):
    easters = pd.to_datetime(["2019-04-21", "2020-04-12", "2021-04-04", "2022-04-17", "2023-04-09", "2024-03-31"])
    weeks = pd.period_range("2019-01-07", "2024-04-14", freq="W")
    y = 100 + 40 * weeks.isin(easters.to_period("W")) + np.random.default_rng(0).normal(0, 0.2, len(weeks))
    table = pd.DataFrame({"date": getattr(weeks, label).normalize(), "y": y})
    assert compute_mae(table, [], horizon=5, model="naive", holidays="DE") < 1


def test_holidays_follow_the_local_clock():
    hours = pd.date_range("2022-12-01", "2023-12-25 23:00", freq="h", tz="Pacific/Auckland")
    table = pd.DataFrame({"date": hours, "y": 100.0 - 50 * (hours.strftime("%m-%d") == "12-25")})
    assert compute_mae(table, [], horizon=48, holidays="NZ") < 0.1


@pytest.mark.parametrize("name", ["DE-Augsburg", "de-AUGSBURG"])
def test_a_subdivision_is_matched_in_any_letter_case(name):
    days = pd.date_range("2021-01-04", "2024-08-10")
    table = pd.DataFrame({"date": days, "y": 100.0 - 50 * (days.strftime("%m-%d") == "08-08")})
    assert compute_mae(table, [], horizon=5, holidays=name) < 0.5
    assert compute_mae(table, [], horizon=5, holidays="DE-BY") > 9
    with pytest.raises(ValueError, match=r"'DE-Atlantis'. The subdivisions of DE are: BB, .*Augsburg"):
        forecast_tail(table, [], holidays="DE-Atlantis")


def test_holidays_need_a_known_country_and_dates():
    with pytest.raises(ValueError, match="no holiday calendar for 'Atlantis'"):
        forecast_tail(make_sales(), [], holidays="Atlantis")
    with pytest.raises(ValueError, match="holidays='US' needs dates"):
        hf_tsfm.forecast(make_sales()[["y"]], 3, model="naive", holidays="US")


@pytest.mark.parametrize("model", ["seasonal-naive", pytest.param("nano", marks=pytest.mark.slow)])
def test_covariates_lower_the_error_on_electricity_prices_and_noise_costs_little(data_root, model):
    table = pd.read_csv(data_root / "wild" / "electricity-short-with-ex-vars.csv")
    known, model = list(table.columns[3:]), hf_tsfm.load(model)
    table["noise"] = np.random.default_rng(0).normal(size=len(table))
    series, cutoffs = np.arange(4).repeat(14), np.tile(np.arange(1344, 1680, 24), 4)
    actual = table["y"].to_numpy().reshape(4, -1)[:, 1344:].reshape(-1, 24)

    def compute_day_ahead_mae(columns):
        return np.abs(
            make_forecaster(table, model, covariates=columns).predict_at_cutoffs(series, cutoffs, 24).point - actual
        ).mean()

    plain = compute_day_ahead_mae([])
    assert compute_day_ahead_mae(known) < plain
    assert compute_day_ahead_mae(["noise"]) < 1.02 * plain
