"""Prediction intervals that a model cannot give by itself: beyond its levels, and from very short histories."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import logistic, norm

import hf_tsfm
from hf_tsfm.forecasting.tails import compute_quantiles
from tests.tiny import LEVELS, tiny_model, wave


def make_table(series):
    """Return daily series that all end on the same day."""
    frames = [
        pd.DataFrame({"id": name, "date": pd.date_range(end="2024-12-31", periods=len(values)), "y": values})
        for name, values in series.items()
    ]
    return pd.concat(frames)


def get_widths(result, name):
    return (result["q0.9"] - result["q0.1"])[result["id"] == name].to_numpy()


def test_the_tails_of_a_logistic_distribution_are_exact():
    probabilities = [1e-6, 0.025, 0.1, 0.5, 0.99]
    actual = compute_quantiles(logistic.ppf(LEVELS, 7, 3), LEVELS, probabilities)
    np.testing.assert_allclose(actual, logistic.ppf(probabilities, 7, 3))


@given(st.integers(0, 1000))
def test_the_quantile_function_is_monotonic_and_interpolates_each_distribution(seed):
    random = np.random.default_rng(seed)
    quantiles, probabilities = np.sort(random.standard_t(2, (3, 4, 5))), np.sort(random.random((3, 4, 50)))
    actual = compute_quantiles(quantiles, LEVELS, probabilities)
    assert (np.diff(actual) >= 0).all()
    inside = (probabilities[1, 2] > 0.1) & (probabilities[1, 2] < 0.9)
    np.testing.assert_allclose(actual[1, 2][inside], np.interp(probabilities[1, 2][inside], LEVELS, quantiles[1, 2]))


def test_levels_beyond_the_models_are_extrapolated_and_clamped():
    model, table = tiny_model("timesfm"), make_table({"signed": wave(50), "positive": np.abs(wave(50)) ** 3})
    native = hf_tsfm.forecast(table, 6, model)
    result = hf_tsfm.forecast(table, 6, model, quantile_levels=[0.001, 0.1, 0.975])
    np.testing.assert_allclose(result[["forecast", "q0.1"]], native[["forecast", "q0.1"]], atol=1e-6)
    expected = native["q0.9"] + (native["q0.9"] - native["q0.5"]) * (np.log(39) / np.log(9) - 1) * (1.15 + 24 / 50)
    np.testing.assert_allclose(result["q0.975"], expected, atol=1e-5)
    assert result.groupby("id")["q0.001"].min().map(np.sign).to_dict() == {"positive": 0, "signed": -1}


def test_tails_are_heavier_after_a_shorter_history():
    table = make_table({f"s{length:03}": wave(length) for length in (20, 60, 500)})
    result = hf_tsfm.forecast(table, 8, tiny_model("timesfm"), quantile_levels=[0.5, 0.9, 0.975], non_negative="no")
    result = result.groupby("id").sum(numeric_only=True)
    ratios = ((result["q0.975"] - result["q0.5"]) / (result["q0.9"] - result["q0.5"])).to_numpy()
    assert ratios[0] > ratios[1] > ratios[2] > np.log(39) / np.log(9)


def test_a_naive_model_keeps_its_normal_tails():
    result = hf_tsfm.forecast(make_table({"a": wave(50)}), 1, "naive", quantile_levels=[0.5, 0.9, 0.999])
    median, high, highest = result.iloc[0, -3:]
    assert (highest - median) / (high - median) == pytest.approx(norm.ppf(0.999) / norm.ppf(0.9))


@pytest.mark.parametrize("history", [[50.0], [30.0, 30.0]])
@pytest.mark.parametrize("noise", [0.02, 0.2])
def test_a_short_constant_history_borrows_the_relative_scale_of_the_other_series(history, noise):
    random = np.random.default_rng(0)
    series = {f"s{power}": 10.0**power * random.normal(1, noise, 100) for power in range(7)}
    widths = get_widths(hf_tsfm.forecast(make_table(series | {"new": history}), 5, "naive"), "new")
    np.testing.assert_allclose(widths, 2 * norm.ppf(0.9) * np.sqrt(2) * noise * history[0], rtol=0.1)


@pytest.mark.parametrize("history", [[5.0], [3.0, 3.0], [0.0]])
@pytest.mark.parametrize("model_name", ["naive", "timesfm", "point"])
def test_a_short_constant_history_gets_a_calibrated_interval(history, model_name):
    models = {"timesfm": tiny_model("timesfm"), "point": tiny_model("dlinear", quantile_levels=None)}
    table = make_table({f"s{seed}": 5 + wave(60, seed) for seed in range(4)} | {"new": history})
    result = hf_tsfm.forecast(table, 3, models.get(model_name, model_name), calibrate=True)
    assert (get_widths(result, "new") > 0.2).all()


def test_a_single_short_series_has_a_positive_width_and_a_long_constant_one_has_none():
    result = hf_tsfm.forecast(make_table({"short": [3.0, 3.0], "long": np.full(60, 7.0)}), 2, "naive")
    assert (get_widths(result, "short") > 1).all()
    assert (get_widths(result, "long") == 0).all()
