"""Estimate the correlation of a model's errors across steps and series, from its forecasts before each cutoff."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from ...models import Forecast
from ..calibration.rolling_forecasts import predict_from_origins
from ..forecaster import Forecaster
from .marginals import Marginals, build_marginals, get_marginal_levels

MIN_ORIGINS, MAX_ORIGINS = 2, 24
MAX_EARLIER_FORECASTS = 8_192
"""For one cutoff. A larger table gets fewer origins for each series, down to `MIN_ORIGINS`."""
MIN_POOL_SIZE, MAX_POOL_SIZE = 24, 8_192
MAX_SCORE = 3
MAX_FACTORS = 256
# The weight of each shrinkage target, as a number of observed errors.
POOL_WEIGHT, PRIOR_WEIGHT, COMMON_FACTOR_WEIGHT = 24, 2, 4


class EarlierForecasts(NamedTuple):
    """Forecasts from before the cutoffs. `actual` and its standard normal `scores` are (forecasts, horizon)."""

    marginals: Marginals
    actual: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True)
class EarlierErrors:
    """The earlier errors of the series that share a cutoff time.

    Args:
        pairs: (series,), indices of (series, cutoff) pairs, sorted by name so that row order has no effect.
        indices: (series, origins), into `forecasts`, or -1. Each origin is at the same time for all series.
        stride: The number of steps between origins, of which the first is the latest.
        pool: Indices into `forecasts` that are scored by this time and represent the whole table.
    """

    pairs: np.ndarray
    indices: np.ndarray
    stride: int
    pool: np.ndarray
    forecasts: EarlierForecasts

    @cached_property
    def scores(self) -> np.ndarray:
        """(series, origins, horizon), NaN where unobserved."""
        scores = np.full((*self.indices.shape, self.forecasts.scores.shape[1]), np.nan)
        scores[self.indices >= 0] = self.forecasts.scores[self.indices[self.indices >= 0]]
        return scores

    def compute_step_factors(self, rows: np.ndarray) -> np.ndarray:
        """Return the Cholesky factors of some series' correlation across steps, (rows, horizon, horizon).

        Moments are not centered, because a persistent bias widens a total just as correlated noise does.
        """
        scores = np.nan_to_num(self.scores[rows])
        return np.linalg.cholesky(_normalize(scores.mT @ scores + POOL_WEIGHT * self._pooled_correlation))

    def compute_series_loadings(self) -> np.ndarray:
        """Return loadings, (series, factors), whose inner products are the correlations across series."""
        scores = self.scores.reshape(len(self.pairs), -1)
        scores = scores[:, np.linspace(0, scores.shape[1] - 1, min(scores.shape[1], MAX_FACTORS)).astype(int)]
        counts, scores = np.isfinite(scores).sum(axis=1, keepdims=True), np.nan_to_num(scores)
        loadings = scores / np.maximum(np.linalg.norm(scores, axis=1, keepdims=True), 1e-9)
        weights = counts / (counts + COMMON_FACTOR_WEIGHT)
        return weights * loadings + (1 - weights) * loadings.sum(axis=0) / max(np.count_nonzero(counts), 1)

    @cached_property
    def _pooled_correlation(self) -> np.ndarray:
        pool = np.nan_to_num(self.forecasts.scores[self.pool])
        steps = np.arange(1, pool.shape[1] + 1)
        random_walk = np.sqrt(np.minimum.outer(steps, steps) / np.maximum.outer(steps, steps))
        return _normalize(pool.T @ pool + PRIOR_WEIGHT * (random_walk + np.eye(len(steps))) / 2)


def iter_earlier_errors(
    forecaster: Forecaster, series: np.ndarray, cutoffs: np.ndarray, horizon: int
) -> Iterator[EarlierErrors]:
    """Yield the errors for each cutoff time of the (series, cutoff) pairs. None uses a value after that time."""
    panel = forecaster.panel
    time_ranks = pd.factorize(panel.get_timestamps(series, cutoffs - 1), sort=True)[0]
    name_ranks = [pd.factorize(panel.keys[key], sort=True)[0][series] for key in ("target", "id")]
    groups = np.split(np.lexsort([*name_ranks, time_ranks]), np.bincount(time_ranks).cumsum()[:-1])

    origin_count = int(np.clip(MAX_EARLIER_FORECASTS // len(np.unique(series)), MIN_ORIGINS, MAX_ORIGINS))
    origins = np.empty((len(series), origin_count), dtype=np.int64)
    strides = [_select_stride(forecaster, cutoffs[pairs], horizon, origin_count) for pairs in groups]
    for pairs, stride in zip(groups, strides, strict=True):
        origins[pairs] = cutoffs[pairs, None] - horizon - stride * np.arange(origin_count)
    # Forecasts from a much shorter context are not representative.
    is_used = origins > np.maximum(cutoffs[:, None] // 4, 1)
    positions, inverse = np.unique((panel.offsets[series, None] + origins)[is_used], return_inverse=True)
    earlier_series = np.searchsorted(panel.offsets, positions, "right") - 1
    earlier_cutoffs = positions - panel.offsets[earlier_series]
    levels = np.array(get_marginal_levels(forecaster))
    is_valid, forecast = predict_from_origins(forecaster, earlier_series, earlier_cutoffs, horizon, levels)
    forecasts = _score_forecasts(forecaster, earlier_series[is_valid], earlier_cutoffs[is_valid], forecast)
    indices = np.full(origins.shape, -1)
    indices[is_used] = np.where(is_valid, is_valid.cumsum() - 1, -1)[inverse]

    known_indices = np.empty(0, dtype=np.int64)
    for pairs, stride in zip(groups, strides, strict=True):
        pool = indices[pairs][indices[pairs] >= 0]
        known_indices = np.concatenate([pool, known_indices])[:MAX_POOL_SIZE]
        pool = pool if len(pool) >= MIN_POOL_SIZE else known_indices
        yield EarlierErrors(pairs, indices[pairs], stride, pool, forecasts)


def _select_stride(forecaster: Forecaster, cutoffs: np.ndarray, horizon: int, origin_count: int) -> int:
    """Space origins a horizon apart if they fit, or so that one forward pass serves them all if half of them do.

    Otherwise the stride is rounded up to a divisor of the model's prefix stride, so that a few passes serve them.
    """
    available_steps = int(np.median(cutoffs)) * 3 // 4 - horizon
    prefix_stride = forecaster.model.capabilities.prefix_stride
    if prefix_stride and 2 * available_steps >= prefix_stride * origin_count:
        return prefix_stride
    stride = int(np.clip(available_steps // origin_count, 1, horizon))
    while prefix_stride and prefix_stride % stride:
        stride += 1
    return stride


def _score_forecasts(
    forecaster: Forecaster, series: np.ndarray, origins: np.ndarray, forecast: Forecast
) -> EarlierForecasts:
    panel, marginals = forecaster.panel, build_marginals(forecaster, series, origins, forecast)
    actual = panel.values[(panel.offsets[series] + origins)[:, None] + np.arange(forecast.point.shape[1])]
    if len(marginals.levels) > 1:
        scores = ndtri(marginals.compute_probabilities(actual).clip(ndtr(-MAX_SCORE), ndtr(MAX_SCORE)))
    else:
        # A point model's errors are scaled by the mean absolute change in the 32 steps before their origin.
        steps = np.maximum(origins[:, None] + np.arange(-33, 0), 0)
        changes = np.nan_to_num(np.abs(np.diff(panel.values[panel.offsets[series, None] + steps])))
        scales = changes.sum(axis=1, keepdims=True) / np.minimum(origins[:, None] - 1, 32)
        scores = np.arcsinh((actual - marginals.point) / np.where(scales > 0, scales, np.nan))
    return EarlierForecasts(marginals, actual, np.asarray(scores))


def _normalize(moments: np.ndarray) -> np.ndarray:
    """Scale second moments, (..., horizon, horizon), to a unit diagonal."""
    std = np.sqrt(np.diagonal(moments, axis1=-2, axis2=-1))
    return moments / std[..., :, None] / std[..., None, :]
