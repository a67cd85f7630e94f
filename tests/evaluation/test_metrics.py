import evaluate
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from hf_tsfm.evaluation import METRIC_PATH, load_metric, score

ACTUAL, FORECAST, HISTORY = [10, 20, 30, 40], [12, 18, 33, 40], [1, 2, 3, 6, 9]
BANDS = {"quantiles": [[11, 13], [15, 20], [29, 35], [38, 39]], "quantile_levels": [0.25, 0.75]}
# The history changes by 2, 4 and 6 over two steps. The pinball losses add up to 2.75 at each level.
BY_HAND = {
    "mae": 7 / 4,
    "mse": 17 / 4,
    "rmse": (17 / 4) ** 0.5,
    "bias": 3 / 4,
    "smape": (4 / 22 + 4 / 38 + 6 / 63) / 4,
    "mase": 7 / 4 / 4,
    "rmsse": (17 / 4 / (56 / 3)) ** 0.5,
    "wql": (2.75 + 2.75) / 100,
    "crps": (2.75 + 2.75) / 4,
    "coverage": 2 / 4,
}


def test_every_metric_matches_a_worked_example():
    result = score(ACTUAL, FORECAST, history=HISTORY, season_length=2, **BANDS)
    assert {name: result[name] for name in BY_HAND} == approx(BY_HAND)


@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(1, 7))
def test_scaled_errors_match_a_plain_loop_at_any_mix_of_sizes(seed, count, season):
    random = np.random.default_rng(seed)
    sizes = 10.0 ** random.integers(-9, 12, count)
    history = [size * random.normal(size=random.integers(2, 20)) for size in sizes]
    actual, forecast = sizes[:, None] * random.normal(size=(2, count, 3))
    lags = [season if len(past) > season else 1 for past in history]
    changes = [past[lag:] - past[:-lag] for past, lag in zip(history, lags, strict=True)]
    pairs = list(zip(forecast - actual, changes, strict=True))
    result = score(actual, forecast, history=history, season_length=season)
    assert result["mase"] == approx(np.mean([abs(e).mean() / abs(c).mean() for e, c in pairs]))
    assert result["rmsse"] == approx(np.mean([np.sqrt((e**2).mean() / (c**2).mean()) for e, c in pairs]))


def test_crps_of_many_quantiles_nears_the_closed_form():
    levels = np.arange(0.005, 1, 0.01)
    # A uniform forecast on [0, 1] has a CRPS of y² - y + 1/3.
    assert score([0.2], [0.5], [levels], levels)["crps"] == approx(0.04 - 0.2 + 1 / 3, abs=1e-4)


def test_a_point_forecast_has_a_crps_but_no_coverage():
    result = score(ACTUAL, FORECAST)
    assert result["crps"] == approx(7 / 4) and np.isnan(result["coverage"])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_forecast_that_is_not_finite_is_an_error_even_where_the_actual_is_missing(bad):
    with pytest.raises(ValueError, match="NaN or infinite"):
        score([1, 2], [bad, bad])
    with pytest.raises(ValueError, match="NaN or infinite"):
        score([1, np.nan], [1, 2], [[0, 2], [1, bad]], [0.1, 0.9])


def test_undefined_cases_are_counted_and_left_out():
    result = score([[0, 0, np.nan], [1, 2, 3]], [[0, 1, 5], [2, 3, 4]], history=[[7, 7, 7], [0, 2, 4]])
    assert result["mase"] == result["rmsse"] == approx(0.5)
    assert result["smape"] == approx((2 + 2 / 3 + 2 / 5 + 2 / 7) / 4)
    assert [result[count] for count in ("points", "missing", "undefined_mase", "undefined_smape")] == [5, 1, 2, 1]
    zeros = score([0, 0], [1, 1], history=[3, 3])
    assert np.isnan(zeros["wql"]) and np.isnan(zeros["mase"]) and zeros["undefined_wql"] == 2


def test_rounding_noise_is_no_scale_but_small_moves_at_a_high_level_are():
    assert score([1], [2], history=np.sin(np.arange(99) * np.pi / 6), season_length=12)["undefined_mase"] == 1
    assert score([1e9], [1e9 + 2], history=1e9 + np.arange(9))["mase"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"forecast": [[1], [2]]}, "must both be"),
        ({"quantiles": [[1, 2], [1, 2]]}, "quantile_levels"),
        ({"history": [[1, 2], [3, 4]]}, "one 1-D series for each"),
        ({"history": [1, np.inf]}, "history is infinite"),
        ({"history": [1, 2], "season_length": 1.5}, "season_length must be"),
        ({"actual": [1, np.inf]}, "actual value is infinite"),
    ],
)
def test_bad_arrays_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        score(**{"actual": [1, 2], "forecast": [1, 2], **arguments})


def test_evaluate_metrics_load_offline_and_agree(monkeypatch, tmp_path):
    monkeypatch.setattr(evaluate.config, "HF_EVALUATE_OFFLINE", True)
    monkeypatch.setattr(evaluate.config, "HF_METRICS_CACHE", tmp_path)
    metric = evaluate.load(METRIC_PATH, "mase")
    for row in range(2):
        metric.add_batch(predictions=[FORECAST], references=[ACTUAL if row else [*ACTUAL[:3], np.nan]])
    result = metric.compute(history=[HISTORY] * 2, season_length=2)
    assert result == approx({"mase": 2 / 4, "points": 7, "missing": 1, "undefined_mase": 0})

    result = load_metric().compute(predictions=FORECAST, references=ACTUAL, history=HISTORY, season_length=2, **BANDS)
    assert {name: result[name] for name in BY_HAND} == approx(BY_HAND)
    with pytest.raises(ValueError, match="requires the argument history"):
        load_metric("rmsse").compute(predictions=FORECAST, references=ACTUAL)
