"""Sample paths and running totals."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.stats import norm, poisson

import hf_tsfm
from hf_tsfm.forecasting.aggregation.paths import sample_paths
from tests.forecasting.aggregation.tables import build_normal_model, build_sales, build_table, simulate_autoregression
from tests.tiny import tiny_model


def draw_array(table, horizon, model, num_samples=2_000, **options):
    """Return (series, horizon, samples)."""
    paths = sample_paths(table, horizon, num_samples, model=model, **options)
    return paths["value"].to_numpy().reshape(-1, horizon, num_samples)


@pytest.mark.parametrize("has_deciles_only", [False, True])
def test_each_step_follows_the_models_quantiles_and_tails(has_deciles_only):
    table, levels = build_table(50 + simulate_autoregression(0.5, (2, 30))), [0.025, 0.1, 0.5, 0.9, 0.975]
    model = tiny_model("timesfm") if has_deciles_only else hf_tsfm.load("nano")
    forecast = hf_tsfm.forecast(table, 3, model, quantile_levels=levels).filter(like="q0.").to_numpy()
    paths = draw_array(table, 3, model, 20_000).reshape(6, -1)
    # An untrained model has equal quantiles at several levels.
    below, through = ((paths[:, None] < forecast[..., None] + margin).mean(axis=-1) for margin in (-1e-9, 1e-9))
    assert np.clip(levels, below, through) == approx(np.tile(levels, (6, 1)), abs=0.01)


@pytest.mark.parametrize("coefficient", [-0.6, 0, 0.8])
def test_steps_are_correlated_as_the_earlier_errors_were(coefficient):
    paths = draw_array(build_table(simulate_autoregression(coefficient, (30, 300))), 6, build_normal_model(), 500)
    for lag in (1, 3):
        assert np.corrcoef(paths[:, lag:].ravel(), paths[:, :-lag].ravel())[0, 1] == approx(coefficient**lag, abs=0.07)


def test_series_are_correlated_as_the_earlier_errors_were():
    first, second, third = simulate_autoregression(0, (3, 400))
    table = build_table([first, 0.8 * first + 0.6 * second, -first, third])
    correlations = np.corrcoef(draw_array(table, 10, build_normal_model()).reshape(4, -1))
    assert correlations[0, 1:] == approx([0.8, -1, 0], abs=0.13)


@pytest.mark.parametrize("other_end", [300, 250])
def test_a_short_series_takes_the_correlation_of_the_others(other_end):
    values = simulate_autoregression(0.8, (30, 300))
    values[0, :-4] = values[1:, other_end:] = np.nan
    paths = sample_paths(build_table(values), 6, 2_000, model=build_normal_model()).query("id == 's0'")
    assert np.corrcoef(paths["value"].to_numpy().reshape(6, -1))[0, 1] == approx(0.8, abs=0.08)


def test_values_after_a_series_end_do_not_change_its_paths():
    values = simulate_autoregression(0.5, (4, 200))
    values[0, :95] = values[0, 100:] = np.nan
    changed = values.copy()
    changed[1:, 100:] = simulate_autoregression(-0.9, (3, 100), seed=1)
    first, second = (draw_array(build_table(each), 6, build_normal_model(), 20)[0] for each in (values, changed))
    assert np.array_equal(first, second)


def test_paths_are_seeded_whole_non_negative_and_independent_of_row_order():
    table = build_sales()
    paths = sample_paths(table, 5, 30, model="seasonal-naive")
    assert list(paths.columns[-4:]) == ["target", "timestamp", "sample", "value"] and len(paths) == 8 * 5 * 30
    assert paths["value"].min() == 0 and (paths["value"] % 1 == 0).all()
    pd.testing.assert_frame_equal(
        sample_paths(table.sample(frac=1, random_state=0), 5, 30, 0, "seasonal-naive"), paths
    )
    assert not sample_paths(table, 5, 30, seed=1, model="seasonal-naive").equals(paths)


def test_rounding_keeps_a_mean_of_less_than_one():
    table = build_table(np.random.default_rng(0).poisson(0.2, (1, 100)))
    assert draw_array(table, 5, build_normal_model(0.2, 0.01)).mean() == approx(0.2, abs=0.02)


@pytest.mark.parametrize("length", [1, 3, 40])
def test_a_constant_or_tiny_history_gives_finite_paths(length):
    assert np.isfinite(draw_array(build_table([np.full(length, 5.0)]), 4, "naive", 10, freq="D")).all()


def test_a_point_model_needs_calibration():
    table, model = build_table(simulate_autoregression(0.5, (2, 200))), tiny_model("patchtst", quantile_levels=None)
    with pytest.raises(ValueError, match="calibrate=True"):
        sample_paths(table, 3, model=model)
    assert draw_array(table, 3, model, 500, calibrate=True).std(axis=-1).min() > 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_samples": 10**7}, r"^horizon=24 × num_samples=10000000 is 240,000,000 values for each series"),
        ({"num_samples": 10**6}, r"is 192,000,000 values for 8 series, and the limit is 100,000,000"),
        ({"num_samples": 0}, "num_samples must be"),
        ({"seed": -1}, "seed must be"),
        ({"horizon": 2_001}, "horizon=2001 exceeds 2,000"),
    ],
)
def test_invalid_arguments_are_refused_before_the_model_loads(arguments, message):
    with pytest.raises(ValueError, match=message):
        sample_paths(build_sales(), model="./absent", **arguments)


@pytest.mark.parametrize("coefficient", [0, 0.8])
def test_running_totals_have_the_quantiles_of_the_true_sum(coefficient):
    table, lags = build_table(10 + simulate_autoregression(coefficient, (40, 400))), np.arange(8)
    forecast = hf_tsfm.forecast(table, 8, build_normal_model(10), cumulative=True, quantile_levels=[0.05, 0.5, 0.95])
    by_step = forecast.groupby("timestamp")[["forecast", "q0.05", "q0.5", "q0.95"]].mean().to_numpy().T
    covariance = coefficient ** np.abs(lags[:, None] - lags)
    std = np.sqrt([covariance[:step, :step].sum() for step in lags + 1])
    assert by_step[0] == approx(10 * (lags + 1))
    assert (by_step[1:] - by_step[0]) / std == approx(norm.ppf([[0.05], [0.5], [0.95]]).repeat(8, 1), abs=0.25)


@pytest.mark.parametrize(("std", "first_coverage"), [(0.5, 0.48), (2, 0.99)])
def test_totals_are_corrected_if_the_models_intervals_were_too_narrow_or_too_wide(std, first_coverage):
    table = build_table(10 + simulate_autoregression(0, (40, 400)))
    run = hf_tsfm.backtest(table, 5, build_normal_model(10, std), 5, cumulative=True)
    coverage = run.by_step.query("model == 'normal'")["coverage"].iloc[[0, -1]]
    assert coverage.tolist() == approx([first_coverage, 0.82], abs=0.07)


def test_totals_of_sparse_counts_are_shrunk_if_the_model_follows_noise():
    """Every series has the rate 0.5, and the model takes the mean of the last four values for the rate."""

    def predict_quantiles(series, horizon, quantile_levels):
        rates = np.array([values[-4:].mean() + 0.01 for values in series])
        return poisson.ppf(quantile_levels, rates[:, None, None]).repeat(horizon, axis=1)

    table, model = (
        build_table(np.random.default_rng(0).poisson(0.5, (100, 120))),
        hf_tsfm.ExternalModel(predict_quantiles),
    )
    totals = hf_tsfm.forecast(table, 6, model, cumulative=True, quantile_levels=[0.95]).groupby("id")["q0.95"].last()
    assert totals.mean() == approx(poisson.ppf(0.95, 3), abs=1) and totals.std() < 2


def test_totals_of_counts_are_whole_ordered_and_non_decreasing():
    forecast = hf_tsfm.forecast(build_sales(), 9, "seasonal-naive", cumulative=True, quantile_levels=[0.01, 0.5, 0.99])
    quantiles = forecast.filter(like="q0.").to_numpy().reshape(8, 9, 3)
    assert (quantiles % 1 == 0).all() and np.diff(quantiles, axis=1).min() >= 0 and np.diff(quantiles).min() >= 0


def test_a_planned_promotion_raises_the_total():
    table = build_table(20 + simulate_autoregression(0, (1, 205))).assign(promotion=np.arange(205) % 11 // 10)
    table = table.assign(y=table["y"] + 30 * table["promotion"])
    future = table[200:].drop(columns="y").assign(promotion=[0, 1, 0, 1, 0])
    forecast = hf_tsfm.forecast(table[:200], 5, "naive", future, cumulative=True)
    assert np.diff(forecast["q0.5"].to_numpy(), 2)[1:] == approx([30, -30], abs=3)
