"""Running totals after a history with too few earlier totals to correct them by."""

import numpy as np
import pytest
from scipy.stats import norm

import hf_tsfm
from tests.forecasting.aggregation.tables import build_normal_model, build_table


@pytest.mark.parametrize("length", [10, 16, 24])
def test_a_correct_quantile_of_the_total_keeps_its_coverage(length):
    model, histories = build_normal_model(50, 4), np.random.default_rng(0).normal(50, 4, (20, 1, length))
    quantiles = [
        hf_tsfm.forecast(build_table(values), 7, model, cumulative=True, quantile_levels=[0.95])["q0.95"].iloc[-1]
        for values in histories
    ]
    assert norm.cdf(quantiles, 7 * 50, 4 * 7**0.5).mean() > 0.9
