"""Properties of the covariate regression, each over many seeds: one series for each seed."""

import numpy as np
import pandas as pd
import pytest

import hf_tsfm

SEED_COUNT, DAYS = 40, 364


def forecast_scenarios(sales, covariate, scenarios):
    """Return (seeds, scenarios) last-value forecasts, which differ between scenarios only by the effect."""
    future = np.tile(np.array(scenarios, dtype=covariate.dtype), (len(sales), 1))
    values = np.hstack([sales, np.full(future.shape, np.nan)])
    table = pd.DataFrame(
        {
            "seed": np.arange(len(sales)).repeat(values.shape[1]),
            "date": np.tile(pd.date_range("2023-01-02", periods=values.shape[1]), len(sales)),
            "y": values.ravel(),
            "x": np.hstack([covariate, future]).ravel(),
        }
    )
    result = hf_tsfm.forecast(table, len(scenarios), "naive", id_column="seed", covariates="x", non_negative="no")
    return (
        result.sort_values("id", key=lambda ids: ids.astype(int), kind="stable")["forecast"]
        .to_numpy()
        .reshape(future.shape)
    )


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_sales_keep_falling_at_prices_above_those_observed(random):
    prices = random.choice([10.0, 10, 10, 9, 8, 7], (SEED_COUNT, DAYS // 7)).repeat(7, axis=1)
    sales = random.poisson(50 * (prices / 10) ** -2.5)
    forecasts = forecast_scenarios(sales, prices, [10, 11, 12, 15, 100, 7, 6])
    assert (np.diff(forecasts[:, [6, 5, 0, 1, 2, 3, 4]]) < 0).all()
    assert (forecasts > 0).all()
    ratios = forecasts[:, 1:3] / forecasts[:, :1]
    np.testing.assert_allclose(ratios, np.tile(np.array([1.1, 1.2]) ** -2.5, (SEED_COUNT, 1)), atol=0.12)


@pytest.mark.parametrize("slow_sales", [10, 70])
def test_three_rows_do_not_support_a_large_extrapolation(random, slow_sales):
    is_slow = random.permuted(np.tile(np.arange(DAYS) < 3, (SEED_COUNT, 1)), axis=1)
    sales = random.poisson(np.where(is_slow, slow_sales, 100))
    forecasts = forecast_scenarios(sales, np.where(is_slow, 49.8, 49.9), [49.9, 65.9, 1e9])
    assert (np.abs(forecasts / forecasts[:, :1] - 1) < 0.3).all()


def test_a_u_shaped_effect_continues_outward_at_both_ends_and_is_bounded(random):
    temperature = random.uniform(0, 30, (SEED_COUNT, DAYS))
    load = (temperature - 18) ** 2 / 10 + random.normal(size=temperature.shape)
    forecasts = forecast_scenarios(load, temperature, [18, 30, 35, 1e9, 0, -5, -1e9])
    assert (np.diff(forecasts[:, :4]) > 0).all()
    assert (np.diff(forecasts[:, [0, 4, 5, 6]]) > 0).all()
    assert forecasts.max() < 200


@pytest.mark.parametrize("form", ["multiplicative", "additive"])
def test_the_form_of_an_effect_on_a_growing_series_is_identified(random, form):
    level, promotion = np.linspace(20, 200, DAYS), 1.0 * (random.random((SEED_COUNT, DAYS)) < 0.15)
    mean = level * (1 + promotion) if form == "multiplicative" else level + 50 * promotion
    forecasts = forecast_scenarios(random.normal(mean, 2), promotion, [0, 1])
    np.testing.assert_allclose(np.diff(forecasts), 200 if form == "multiplicative" else 50, rtol=0.06)


def test_the_effect_on_an_intermittent_series_is_that_on_its_mean(random):
    promotion = 1.0 * (random.random((SEED_COUNT, 3 * DAYS)) < 0.2)
    forecasts = forecast_scenarios(random.poisson(0.1 + 0.4 * promotion), promotion, [0, 1])
    assert np.diff(forecasts).mean() == pytest.approx(0.4, rel=0.1)


@pytest.mark.parametrize(("effect_std", "max_error"), [(10, 1.0), (0, 0.2)])
def test_hundreds_of_categories_get_their_effects_and_no_spurious_ones(random, effect_std, max_error):
    effects, codes = random.normal(0, effect_std, 500), random.integers(500, size=(3, 5000))
    names = np.char.add("event ", np.arange(500).astype(str))
    forecasts = forecast_scenarios(random.normal(effects[codes]), names[codes], names)
    assert (forecasts - effects).std(axis=1).max() < max_error
