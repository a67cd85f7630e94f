"""Nonconformity scores: the origins that a cutoff learns from, their errors, and the conformal quantile of those."""

from math import gcd
from typing import NamedTuple, Self

import numpy as np
from scipy.ndimage import median_filter
from scipy.special import ndtri

from ...utils.arrays import concatenate_ranges
from ..forecaster import Forecaster
from .rolling_forecasts import RECENT_WINDOW, Intervals, MeanAbsoluteDifference, compute_growth, predict_from_origins

# Multiples or divisors of the patch length, for a model with prefix sharing.
PATCH_STRIDES = (1, 2, 4, 8, 16, 32)
# Otherwise, strides that visit every phase of the season, and of any pattern of gaps.
PRIME_STRIDES = (1, 3, 5, 7, 11, 17, 23, 31)
# The maximum number of origins of a cutoff, over the minimum that it aims for.
MAX_ORIGIN_RATIO = 3.2
SMOOTHING_WINDOW = 9
# The t statistic of an offset's gain from which the offset is applied in full.
FULL_OFFSET_T = 2
# A growing series' differences at the cutoff would dominate its early intervals' widths, so they count less.
GROWTH_FLOOR_FACTOR = 0.25


class Origins(NamedTuple):
    """For each cutoff, the `counts` origins at `latest`, `latest - strides` and so on.

    They lie on a grid from the series' start, so that the cutoffs of a series share them.
    """

    series: np.ndarray
    cutoffs: np.ndarray
    latest: np.ndarray
    strides: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_cutoffs(
        cls,
        series: np.ndarray,
        cutoffs: np.ndarray,
        horizon: int,
        min_count: np.ndarray | int,
        season: int,
        shares_prefixes: bool,
    ) -> Self:
        """Choose the largest stride at which `min_count` origins have their whole horizon before the cutoff."""
        choices = np.array(PATCH_STRIDES if shares_prefixes else [s for s in PRIME_STRIDES if gcd(s, season) == 1])
        first = get_first_origins(cutoffs, season)
        strides = choices[
            np.maximum(np.searchsorted(choices, (cutoffs - first - horizon) // min_count, "right") - 1, 0)
        ]
        latest = (cutoffs - 1) // strides * strides
        max_count = np.ceil(MAX_ORIGIN_RATIO * min_count).astype(np.int64) + horizon // strides
        return cls(series, cutoffs, latest, strides, np.clip((latest - first) // strides + 1, 0, max_count))

    def select(self, indices: np.ndarray) -> Self:
        return type(self)(*(array[indices] for array in self))


def get_first_origins(cutoffs: np.ndarray, season: int) -> np.ndarray:
    """Errors from a much shorter history, or from less than two seasons, say little about those at the cutoff."""
    return np.maximum(np.maximum(cutoffs // 8, np.minimum(2 * season, cutoffs // 3)), 2)


def count_disjoint_windows(cutoffs: np.ndarray, horizon: int, season: int) -> np.ndarray:
    """Count the earlier forecasts that could be scored on disjoint rows."""
    return np.maximum(cutoffs - get_first_origins(cutoffs, season), 0) // horizon


class NonconformityScores:
    """How far each actual value fell outside each quantile of the forecasts from some origins."""

    def __init__(
        self,
        forecaster: Forecaster,
        differences: MeanAbsoluteDifference,
        origins: Origins,
        horizon: int,
        levels: np.ndarray,
        include_after_gaps: bool,
        follow_growth: bool,
    ) -> None:
        panel, counts = forecaster.panel, origins.counts
        self._origins, self._floors = origins, differences.compute_before(origins.series, origins.cutoffs)
        self._floors *= GROWTH_FLOOR_FACTOR if follow_growth else 1
        self._offsets = counts.cumsum() - counts
        lags = concatenate_ranges(np.zeros_like(counts), counts) * origins.strides.repeat(counts)
        value_indices = (panel.offsets[origins.series] + origins.latest).repeat(counts) - lags
        value_indices, self._rows = np.unique(value_indices, return_inverse=True)
        self._errors = np.full((len(value_indices) + 1, horizon, len(levels)), np.nan)
        self._widths = np.zeros((len(value_indices) + 1, horizon))

        # An origin just after a missing value cannot share a forward pass.
        rows = np.flatnonzero(include_after_gaps | ~np.isnan(panel.values[value_indices - 1]))
        if not len(rows):
            return
        series = np.searchsorted(panel.offsets, value_indices[rows], "right") - 1
        steps = value_indices[rows] - panel.offsets[series]
        is_valid, forecast = predict_from_origins(forecaster, series, steps, horizon, levels)
        rows, series, steps = rows[is_valid], series[is_valid], steps[is_valid]
        intervals = Intervals.from_forecast(forecast, levels, differences.compute_before(series, steps, RECENT_WINDOW))
        if follow_growth:
            intervals = intervals.widen(compute_growth(forecaster, differences, series, steps))
        actual = panel.values.take(value_indices[rows, None] + np.arange(horizon), mode="clip")
        actual[np.isinf(actual)] = np.nan
        self._errors[rows] = (actual[..., None] - intervals.quantiles) * np.sign(levels - 0.5)
        self._widths[rows] = intervals.width

    def select(self, indices: np.ndarray) -> np.ndarray:
        """Return the (steps, levels, cutoffs, origins) scores known at these cutoffs, and NaN for the others."""
        origins, horizon = self._origins.select(indices), self._widths.shape[1]
        ages = np.arange(max(origins.counts.max(), 1))
        rows = np.full((len(indices), len(ages)), -1)
        rows[ages < origins.counts[:, None]] = self._rows[concatenate_ranges(self._offsets[indices], origins.counts)]
        # An interval's width may be near zero, so the series' mean absolute difference is added to it.
        scales = self._widths[rows] + self._floors[indices, None, None]
        known_steps = (origins.cutoffs - origins.latest)[:, None] + ages * origins.strides[:, None]
        scales[scales == 0] = np.inf
        scales[np.arange(horizon) >= known_steps[..., None]] = np.nan
        return (self._errors[rows] / scales[..., None]).transpose(2, 3, 0, 1)


def get_min_score_count(levels: np.ndarray) -> int:
    """The largest of n scores is exceeded with probability 1 / (n + 1), so a rarer tail needs more."""
    return int(np.ceil(np.round(1 / np.minimum(levels, 1 - levels).min(), 6))) - 1


def compute_conformal_offsets(
    scores: np.ndarray, levels: np.ndarray, is_short: np.ndarray, shrink: bool
) -> np.ndarray:
    """Reduce (steps, levels, cutoffs, origins) scores to (cutoffs, steps, levels) quantiles; NaN if too few.

    For n independent scores, the rank is level * (n + 1). Overlapping forecasts have correlated errors, in runs of
    about k, and then the rank is that of n / k scores, each repeated k times.

    A few runs often lie to one side by chance. So at a cutoff that `is_short`, a level that n / k scores could not
    support may widen the model's interval, but not narrow it. With `shrink`, an offset whose gain may be chance is
    shrunk toward 0, which is the model's own quantile.
    """
    scores = np.ascontiguousarray(scores)
    ordered, count = np.sort(scores), np.count_nonzero(~np.isnan(scores), axis=-1)
    median = _interpolate_rank(ordered, (count + 1) / 2)
    run_length = _estimate_run_length(scores - median[..., None], count)
    coverage = np.maximum(levels, 1 - levels)[:, None]
    offsets = _interpolate_rank(ordered, np.minimum(coverage * (count + run_length) - (run_length - 1) / 2, count))
    # Where that rank is beyond the largest score, extrapolate with a normal tail.
    max_coverage = np.maximum((count + (run_length - 1) / 2) / (count + run_length), 0.6)
    offsets += (offsets - median) * np.maximum(ndtri(coverage) / ndtri(max_coverage) - 1, 0)
    offsets[is_short & ((count / run_length + 1) * (1 - coverage) < 1) & (offsets < 0)] = 0
    # One old outlier lies at a different step of each origin, and would spike the interval at each of those steps.
    offsets = median_filter(np.where(np.isnan(offsets), np.inf, offsets), SMOOTHING_WINDOW, mode="nearest", axes=(0,))
    offsets[(count < get_min_score_count(levels)) | np.isinf(offsets)] = np.nan
    if shrink:
        offsets *= np.clip(_compute_gain_statistic(scores, offsets, coverage, run_length) / FULL_OFFSET_T, 0, 1)
    return offsets.transpose(2, 0, 1)


def _compute_gain_statistic(
    scores: np.ndarray, offsets: np.ndarray, coverage: np.ndarray, run_length: np.ndarray
) -> np.ndarray:
    """Return the (levels, cutoffs) t statistic, over origins, of the pinball loss that `offsets` would have saved."""
    shifts = offsets[..., None]
    gains = np.nansum(scores.clip(min=0) - (scores - shifts).clip(min=0) - (1 - coverage[..., None]) * shifts, axis=0)
    total, origin_count = gains.sum(axis=-1), np.count_nonzero(~np.isnan(scores).all(axis=0), axis=-1)
    variance = (np.square(gains).sum(axis=-1) - total**2 / np.maximum(origin_count, 1)) * run_length.mean(axis=0)
    return total / np.sqrt(np.maximum(variance, 1e-24))


def _interpolate_rank(ordered: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    position = np.maximum(ranks - 1, 0)[..., None]
    low, high = (np.take_along_axis(ordered, bound(position).astype(np.int64), -1) for bound in (np.floor, np.ceil))
    return (low + (high - low) * (position % 1))[..., 0]


def _estimate_run_length(centered: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Sums over k steps, one step apart, have the correlation 1 - 1/k. Sign changes estimate it robustly."""
    above, below = centered > 0, centered < 0
    sign_changes = np.count_nonzero(above[..., 1:] & below[..., :-1] | below[..., 1:] & above[..., :-1], axis=-1)
    has_sign = above | below
    pair_count = np.count_nonzero(has_sign[..., 1:] & has_sign[..., :-1], axis=-1)
    correlation = np.cos(np.pi * (sign_changes + 1) / (pair_count + 2))
    # A run longer than the forecasts' overlap is drift, which the dispersion of the scores already shows.
    overlap = np.arange(1, len(centered) + 1)[:, None, None]
    return np.clip(1 / (1 - correlation), 1, np.minimum(overlap, np.maximum(count / 2, 1)))
