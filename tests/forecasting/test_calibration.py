"""Coverage, leaks and limits of `calibrate=True`."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hf_tsfm
from hf_tsfm.data.fingerprint import add_fingerprint
from hf_tsfm.data.tables import TableOptions, read_panel
from hf_tsfm.forecasting.calibration.conformal import forecast_calibrated, get_min_history_length
from hf_tsfm.forecasting.forecaster import Forecaster
from hf_tsfm.utils.messages import TsfmWarning
from tests.forecasting.aggregation.tables import build_normal_model
from tests.tiny import tiny_model, wave

NAIVE = hf_tsfm.load("naive")
WIDE_LEVELS = [0.025, 0.1, 0.5, 0.9, 0.975]
MODELS = {
    "naive": NAIVE,
    "seasonal-naive": hf_tsfm.load("seasonal-naive"),
    "timesfm": tiny_model("timesfm"),
    "point": tiny_model("patchtst", quantile_levels=None),
}


def make_table(series, starts=None):
    """Return daily series, each starting after its index of days in `starts`."""
    starts = [0] * len(series) if starts is None else starts
    days = np.concatenate([start + np.arange(len(values)) for start, values in zip(starts, series, strict=True)])
    ids = np.repeat([f"s{index:04}" for index in range(len(series))], [len(values) for values in series])
    times = pd.Timestamp("2020") + pd.to_timedelta(days, "D")
    return pd.DataFrame({"id": ids, "time": times, "y": np.concatenate(series)})


def calibrate_series(series, horizon, model=NAIVE, levels=(0.1, 0.9), **options):
    frame = hf_tsfm.forecast(make_table(series), horizon, model, calibrate=True, quantile_levels=levels, **options)
    return frame.filter(regex=r"^q0").to_numpy().reshape(len(series), horizon, -1)


def calibrate_at_cutoffs(table, model, series, cutoffs, horizon=6, **options):
    options = TableOptions(**options)
    forecaster = Forecaster(model, read_panel(table, options), options)
    return forecast_calibrated(forecaster, np.array(series), np.array(cutoffs), horizon, [0.1, 0.5, 0.9]).quantiles


@pytest.mark.parametrize("length", [30, 250], ids=["pooled", "own"])
@pytest.mark.parametrize("walks", [False, True], ids=["noise", "walks"])
def test_every_level_holds_at_the_first_and_last_steps(length, walks):
    random = np.random.default_rng(0)
    values = random.standard_t(3, (1200, length + 8))
    values = (values.cumsum(axis=1) if walks else values) * 10 ** random.uniform(-3, 3, (1200, 1))
    quantiles = calibrate_series(values[:, :length], 8, levels=WIDE_LEVELS, non_negative="no")
    below = (values[:, length:, None] <= quantiles).mean(axis=0)[[0, -1]]
    assert (np.abs(below - WIDE_LEVELS) < [0.02, 0.04, 0.05, 0.04, 0.02]).all()


def measure_coverage(series, horizon, model=NAIVE, **options):
    """Return the coverage at each step, with each series in a table of its own and its last steps held out."""
    quantiles = np.concatenate([calibrate_series([values[:-horizon]], horizon, model, **options) for values in series])
    return ((quantiles[..., 0] <= series[:, -horizon:]) & (series[:, -horizon:] <= quantiles[..., 1])).mean(axis=0)


def test_the_shortest_single_random_walk_that_is_accepted_is_covered_to_its_last_step():
    walks = np.random.default_rng(5).normal(size=(120, 50 + 12)).cumsum(axis=1)
    assert (measure_coverage(walks, 12, non_negative="no")[-4:] > 0.74).all()
    with pytest.raises(ValueError, match=r"3 of them on disjoint rows\. This series has 49 steps .* need 50 "):
        calibrate_series([walks[0, :49]], 12)


@given(st.integers(1, 30), st.sampled_from([0.1, 0.4]), st.sampled_from([1, 7, 24]))
def test_the_shortest_history_is_enough_and_one_step_less_is_not(horizon, level, season):
    values = wave(get_min_history_length(horizon, [level], season))
    assert np.isfinite(calibrate_series([values], horizon, levels=[level], season_length=season)).all()
    with pytest.raises(ValueError, match="too little history"):
        calibrate_series([values[1:]], horizon, levels=[level], season_length=season)


def test_an_interval_keeps_up_with_a_series_that_grows():
    values = np.exp(0.012 * np.arange(204) + 0.1 * np.random.default_rng(6).normal(size=(300, 204)))
    low, high = calibrate_series(values[:, :200], 4).transpose(2, 0, 1)
    assert np.mean((low <= values[:, 200:]) & (values[:, 200:] <= high)) == pytest.approx(0.8, abs=0.05)


def test_a_point_model_gets_intervals_that_hold():
    values = np.array([wave(212, seed) for seed in range(250)])
    model = tiny_model("dlinear", quantile_levels=None)
    for parameter in model.parameters():
        parameter.data.zero_()
    low, high = calibrate_series(values[:, :200], 12, model, season_length=12).transpose(2, 0, 1)
    assert np.mean((low <= values[:, 200:]) & (values[:, 200:] <= high)) == pytest.approx(0.8, abs=0.02)


def test_each_long_series_learns_its_own_growth_by_step():
    noise = np.random.default_rng(1).normal(size=(2, 30, 4000))
    widths = (
        np.diff(calibrate_series([*noise[0], *noise[1].cumsum(axis=1)], 16, non_negative="no"))
        .reshape(2, 30, 16)
        .mean(axis=1)
    )
    expected = 2 * 1.2816 * np.sqrt([np.full(16, 2), np.arange(1, 17)])
    np.testing.assert_allclose(widths, expected, rtol=0.08)


@pytest.mark.parametrize(("std", "max_relative_error"), [(1, 0.035), (0.5, 0.2), (2, 0.2)])
def test_a_correct_interval_is_nearly_unchanged_and_a_wrong_one_is_corrected(std, max_relative_error):
    values = np.random.default_rng(7).normal(size=(40, 200))
    quantiles = calibrate_series(values, 8, build_normal_model(0, std), [0.025, 0.975], non_negative="no")
    assert np.abs(np.abs(quantiles) / 1.96 - 1).mean() < max_relative_error


def test_skewed_errors_give_a_skewed_interval():
    steps = np.random.default_rng(2).exponential(size=(50, 400)) - 1
    quantiles = calibrate_series(steps.cumsum(axis=1), 1, non_negative="no")[:, 0] - steps.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(quantiles.mean(axis=0), -np.log([0.9, 0.1]) - 1, atol=0.2)


@pytest.mark.parametrize("name", MODELS)
def test_the_forecast_itself_is_unchanged(name):
    table = make_table([wave(200)])
    plain = hf_tsfm.forecast(table, 5, MODELS[name])
    result = hf_tsfm.forecast(table, 5, MODELS[name], calibrate=True, quantile_levels=WIDE_LEVELS)
    np.testing.assert_allclose(result[["forecast", "q0.5"]], plain[["forecast", "forecast"]], atol=1e-6)
    assert (result["q0.025"] < result["q0.1"]).all()
    assert (result["q0.9"] < result["q0.975"]).all()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("day", [70, 260], ids=["pooled", "own"])
def test_an_interval_is_that_of_the_table_cut_at_its_time(name, day):
    # The second series starts 40 days later, so its step numbers lag its times.
    table = make_table([wave(320, 0), wave(280, 1)], starts=[0, 40])
    together = calibrate_at_cutoffs(table, MODELS[name], [0, 1, 0, 1], [day, day - 40, 310, 270])
    past = table[table["time"] < pd.Timestamp("2020") + pd.Timedelta(day, "D")]
    alone = hf_tsfm.forecast(past, 6, MODELS[name], calibrate=True)
    np.testing.assert_allclose(together[:2].reshape(-1, 3), alone[["q0.1", "q0.5", "q0.9"]], atol=1e-4)


def test_a_pool_learns_from_others_only_up_to_the_cutoffs_time():
    series = [wave(150, 0), wave(8, 1), wave(100, 2)]

    def calibrate_short_series():
        return calibrate_at_cutoffs(make_table(series, starts=[0, 100, 105]), NAIVE, [1], [8])

    before = calibrate_short_series()
    series[0][108:], series[2][3:] = 1e6, -1e6
    np.testing.assert_array_equal(calibrate_short_series(), before)
    series[0][:108] = np.sign(series[0][:108])
    assert not np.allclose(calibrate_short_series(), before)


@pytest.mark.parametrize("calibrate", [False, True])
def test_later_values_of_one_series_change_no_backtest_forecast_of_another(calibrate):
    # The last series has two equal values at the cutoff, and the first ends long after the others.
    series, starts = [10 + wave(150, 0), 10 + wave(60, 1), np.array([3.0, 3, 4, 5, 6])], [0, 20, 68]

    def get_forecasts():
        run = hf_tsfm.backtest(make_table(series, starts), 3, NAIVE, cutoffs=["2020-03-10"], calibrate=calibrate)
        return run.forecasts[["forecast", "q0.1", "q0.9"]]

    expected = get_forecasts()
    assert (expected["q0.1"] < expected["q0.9"]).all()
    series[0][70:] *= 1000
    pd.testing.assert_frame_equal(get_forecasts(), expected)


def test_covariates_narrow_the_interval_and_leak_nothing():
    random = np.random.default_rng(3)
    price = random.normal(size=400)
    table = make_table([10 * price + random.normal(size=400)]).assign(price=price)
    known = calibrate_at_cutoffs(table, MODELS["timesfm"], [0], [300], covariates="price")
    assert 2 < np.mean(known[..., 2] - known[..., 0]) < 5
    table.loc[300:, "y"] = 1e6
    np.testing.assert_allclose(calibrate_at_cutoffs(table, MODELS["timesfm"], [0], [300], covariates="price"), known)


def test_a_model_of_several_channels_is_calibrated_for_each():
    table = pd.DataFrame({"a": wave(300), "b": 100 * wave(300, 1)}, index=pd.date_range("2020", periods=300))
    table.iloc[:60, 1] = np.nan
    result = hf_tsfm.forecast(table, 4, tiny_model("cats", num_input_channels=2), calibrate=True)
    widths = (result["q0.9"] - result["q0.1"]).groupby(result["target"]).mean()
    assert 50 < widths["b"] / widths["a"] < 200


@pytest.mark.parametrize("horizon", [96, 192])
def test_timesfm_calibrates_2048_points_with_at_most_twice_the_tokens_of_a_forecast(horizon):
    model = tiny_model(
        "timesfm",
        context_length=4096,
        patch_length=32,
        prediction_length=128,
        quantile_horizon=256,
        flip_invariance=False,
    )
    token_counts = []
    for network in (module for module in model.modules() if hasattr(module, "apply_point_head")):
        network.register_forward_pre_hook(lambda _, inputs: token_counts.append(len(inputs[0])))
    model.forecast([wave(2048)], horizon)
    plain_count = sum(token_counts)
    calibrate_series([wave(2048)], horizon, model, WIDE_LEVELS)
    assert 1 < (sum(token_counts) - plain_count) / plain_count <= 2


def test_regular_gaps_leave_no_step_uncalibrated():
    values = wave(801)
    values[1::2] = np.nan
    low, high = calibrate_series([values], 4, MODELS["timesfm"], freq="D")[0].T
    assert (low < high).all()


def test_one_old_outlier_does_not_spike_the_interval():
    values = wave(700)
    values[400] = 100
    assert calibrate_series([values], 48, MODELS["timesfm"], WIDE_LEVELS)[0, 1:-1, -1].max() < 10


def test_widened_intervals_stop_at_zero_unless_non_negative_is_no():
    counts = np.append(np.random.default_rng(4).poisson(1.0, 300), 0.0)
    assert calibrate_series([counts], 3, levels=WIDE_LEVELS).min() == 0
    assert calibrate_series([counts], 3, levels=WIDE_LEVELS, non_negative="no").min() < 0


def test_a_constant_series_keeps_a_zero_width_interval():
    np.testing.assert_array_equal(calibrate_series([np.full(200, 7.0)], 3), 7)


def test_a_tail_that_the_history_cannot_support_is_extrapolated_with_a_warning():
    with pytest.warns(TsfmWarning, match=r"takes 39 earlier forecasts, and there are fewer for 's0000'"):
        lowest, low, median, high, highest = calibrate_series([wave(50)], 12, levels=WIDE_LEVELS)[0].T
    np.testing.assert_allclose(np.stack([low, high], axis=-1), calibrate_series([wave(50)], 12)[0])
    ratio = np.log(39) / np.log(9)
    np.testing.assert_allclose([lowest, highest], median + ratio * ([low, high] - median))


def test_a_history_shorter_than_the_horizon_is_refused():
    with pytest.raises(ValueError, match=r"'s0000'.* too little history to calibrate. That takes 9 "):
        calibrate_series([wave(12)], 24, levels=WIDE_LEVELS)


def test_other_series_support_a_tail_that_one_cannot():
    assert np.isfinite(calibrate_series([wave(300, seed) for seed in range(8)], 6, levels=[0.001, 0.999])).all()


@settings(max_examples=15)
@given(st.integers(50, 300), st.integers(1, 12), st.integers(-9, 12), st.sampled_from(list(MODELS)))
def test_intervals_are_ordered_and_follow_the_units(length, horizon, power, name):
    values, scale = wave(length, seed=length), 10.0**power
    values[5 : length - 1 : 11] = np.nan
    levels = [0.1, 0.3, 0.5, 0.85]
    plain, scaled = calibrate_series([values, scale * (values + 3)], horizon, MODELS[name], levels, non_negative="no")
    assert (np.diff(plain) >= 0).all()
    np.testing.assert_allclose(scaled / scale - 3, plain, atol=1e-3)


def test_errors_on_fitted_rows_never_narrow_an_interval():
    # Rare jumps make the naive model's own interval far too wide.
    series = [np.cumsum(np.random.default_rng(0).normal(size=400) * np.where(np.arange(400) % 50, 1, 50))]
    uncalibrated = hf_tsfm.forecast(make_table(series), 1, NAIVE)[["q0.1", "q0.9"]].to_numpy()
    assert np.ptp(calibrate_series(series, 1)) < 0.6 * np.ptp(uncalibrated)
    fitted = hf_tsfm.load("naive")
    fitted.config.provenance = add_fingerprint(None, read_panel(make_table(series)))
    with pytest.warns(TsfmWarning, match="fitted on most of the rows"):
        assert np.ptp(calibrate_series(series, 1, fitted)) >= np.ptp(uncalibrated)
