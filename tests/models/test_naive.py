"""The naive and seasonal naive models."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hf_tsfm
from tests.tiny import assert_close, wave

NAIVE, SEASONAL = hf_tsfm.load("naive"), hf_tsfm.load("seasonal-naive")
Z_90 = 1.2815515655


def test_naive_repeats_the_last_value_with_a_random_walks_interval():
    result = NAIVE.with_season(7).forecast([[-1, 1, -1, 1]], 4, quantile_levels=[0.1, 0.9])
    assert result.point.tolist() == [[1, 1, 1, 1]]
    assert_close(result.quantiles[0], 1 + np.outer(2 * np.sqrt([1, 2, 3, 4]), [-Z_90, Z_90]))


@given(length=st.integers(1, 60), season=st.integers(1, 14), horizon=st.integers(1, 40))
def test_seasonal_naive_repeats_each_observed_phase_and_otherwise_the_last_value(length, season, horizon):
    values = wave(length)
    point = SEASONAL.with_season(season).forecast([values, wave(70)], horizon).point[0]
    last_season = np.concatenate([np.full(season, values[-1]), values])[-season:]
    assert point.tolist() == np.resize(last_season, horizon).tolist()


def test_a_partial_year_of_weeks_is_repeated_a_year_later():
    weeks = 100 + np.arange(39.0)
    assert SEASONAL.with_season(52).forecast([weeks], 20).point[0].tolist() == [138] * 13 + weeks[:7].tolist()


def test_a_gap_takes_the_season_before_and_a_wider_interval():
    result = SEASONAL.with_season(2).forecast([[10, 20, 11, 21, 12, np.nan]], 3, quantile_levels=[0.9])
    assert result.point.tolist() == [[12, 21, 12]]
    assert_close(result.quantiles[0, :, 0] - result.point[0], Z_90 * np.sqrt([1, 2, 2]))


@pytest.mark.parametrize("season", [2, 7, 24, 168])
def test_the_season_of_an_array_is_detected(season):
    pattern = np.random.default_rng(season).normal(size=season)
    smooth = np.sin(2 * np.pi * (np.arange(season) + 0.25) / season)
    series = [np.tile(pattern, 4), np.tile(smooth, 3), np.arange(50.0), [5.0]]
    expected = [pattern, smooth, np.full(season, 49), np.full(season, 5)]
    assert_close(SEASONAL.forecast(series, season).point, expected)


def test_the_interval_has_its_nominal_coverage_on_random_walks():
    walks = np.random.default_rng(0).normal(size=(2000, 220)).cumsum(1)
    quantiles = NAIVE.forecast(walks[:, :200], 20, [0.025, 0.975], non_negative="no").quantiles
    inside = (quantiles[..., 0] < walks[:, 200:]) & (walks[:, 200:] < quantiles[..., 1])
    assert inside.mean() == pytest.approx(0.95, abs=0.01)
