"""Forecasts of series with few sales, against the distributions that generated them."""

import numpy as np
import pandas as pd
import pytest

import hf_tsfm

LENGTH, HORIZON = 126, 14
STEPS = np.arange(LENGTH + HORIZON)
DAYS = pd.date_range("2024-01-01", periods=len(STEPS))


@pytest.fixture(scope="module")
def nano():
    return hf_tsfm.load("nano")


def draw_sales(probabilities, series_count):
    """Return a wide table. A sale has a mean of 2 units."""
    random, shape = np.random.default_rng(0), (series_count, len(STEPS))
    sales = (random.random(shape) < probabilities) * (1 + random.poisson(1, shape))
    return pd.DataFrame(sales.T, index=DAYS).add_prefix("item ")[:LENGTH]


def forecast_mean_by_step(table, model, **options):
    return hf_tsfm.forecast(table, HORIZON, model, **options).groupby("timestamp")["forecast"].mean().to_numpy()


@pytest.mark.parametrize("probability", [0.03, 0.1])
def test_the_total_is_unbiased(nano, probability):
    table = draw_sales(probability, 60)
    assert forecast_mean_by_step(table, nano).mean() == pytest.approx(table.to_numpy().mean(), rel=0.1)


def test_the_total_is_unbiased_after_a_short_history_with_sales_on_a_third_of_its_steps(nano):
    table = draw_sales(0.33, 300)[:30]
    assert forecast_mean_by_step(table, nano).mean() == pytest.approx(table.to_numpy().mean(), rel=0.07)


@pytest.mark.parametrize(("before", "after"), [(0, 0.4), (0.2, 0)])
def test_the_mean_follows_a_launch_or_a_discontinuation(nano, before, after):
    table = draw_sales(np.where(STEPS < 70, before, after), 30)
    assert forecast_mean_by_step(table, nano).mean() == pytest.approx(2 * after, rel=0.15, abs=0.05)


@pytest.mark.parametrize("probability", [0.5, 1])
def test_sales_on_one_weekday_stay_on_it(nano, probability):
    means = forecast_mean_by_step(draw_sales(probability * (STEPS % 7 == 5), 20), nano)
    assert means[[5, 12]].mean() == pytest.approx(2 * probability, rel=0.25)
    assert np.delete(means, [5, 12]).mean() < 0.05 * 2 * probability


def test_a_promotion_keeps_its_lift(nano):
    promotion = np.random.default_rng(1).random(len(STEPS)) < 0.15
    promotion[LENGTH:] = STEPS[LENGTH:] % 2
    table = draw_sales(np.where(promotion, 0.6, 0.05), 30)
    future = pd.DataFrame({"date": DAYS, "promotion": promotion.astype(int)})
    means = forecast_mean_by_step(table.rename_axis("date"), nano, future=future)
    assert means[1::2].mean() == pytest.approx(1.2, rel=0.3)
    assert means[::2].mean() == pytest.approx(0.1, abs=0.05)


@pytest.mark.filterwarnings("ignore:.*left out of sMAPE")
def test_the_mean_reads_nothing_after_its_cutoff_or_of_another_series(nano):
    table = draw_sales(0.1, 3)
    run = hf_tsfm.backtest(table, HORIZON, {"nano": nano}, windows=2)
    scored = run.forecasts.query("model == 'nano' and target == 'item 1'")
    expected = hf_tsfm.forecast(table[["item 1"]][: -2 * HORIZON], HORIZON, nano)
    np.testing.assert_allclose(scored["forecast"][:HORIZON], expected["forecast"], atol=1e-6)


def test_upper_quantiles_stay_on_the_scale_of_the_history(nano):
    table = pd.DataFrame({"one sale": [1] + [0] * 32, "three sales": [1, 0, 1] + [0] * 25 + [4, 0, 0, 0, 0]})
    highest = hf_tsfm.forecast(table, 6, nano, quantile_levels=[0.99]).groupby("target")["q0.99"].max()
    assert (highest <= 3 * table.max()).all()
