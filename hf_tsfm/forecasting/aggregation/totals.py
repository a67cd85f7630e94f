"""Forecast running totals over the horizon, and the reconciled totals of a hierarchy."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from ...data.panel import Panel
from ...data.scales import compute_history_scales
from ...models import Forecast
from ..forecaster import DEFAULT_LEVELS, Forecaster
from ..tails import compute_quantiles
from .copula import validate_path_size
from .dependence import iter_earlier_errors
from .hierarchy import Hierarchy, HierarchyLevels, build_hierarchy, select_current_series
from .marginals import Marginals, predict_marginals
from .reconciliation import reconcile_forecasts
from .running_totals import compute_total_quantiles

MIN_SCORES_PER_LEVEL = 16
MAX_SERIES_PER_LEVEL = 64
HALF_LIFE_HORIZONS = 1.5
MIN_SCALE = 0.25


def forecast_totals(
    forecaster: Forecaster,
    horizon: int,
    calibrate: bool = False,
    cumulative: bool = False,
    hierarchy: HierarchyLevels | None = None,
) -> tuple[Panel, np.ndarray, Forecast]:
    """Forecast from the end of each series. Return the panel with its totals, indices into it, and their forecasts."""
    panel, options, structure = forecaster.panel, forecaster.options, None
    validate_path_size(len(panel), horizon * cumulative)
    if hierarchy is not None:
        panel = select_current_series(panel, options.on_error == "skip")
        forecaster = Forecaster(forecaster.model, panel, options)
    series = np.flatnonzero(forecaster.validate_series(np.arange(len(panel)), panel.lengths, horizon))
    if hierarchy is not None:
        structure = build_hierarchy(panel if len(series) == len(panel) else panel.select(series), hierarchy)
        forecaster = Forecaster(forecaster.model, structure.bottom, options)
        panel, series = structure.panel, np.arange(len(structure.panel))
    cutoffs = panel.lengths[series]
    return panel, series, predict_totals(forecaster, series, cutoffs, horizon, calibrate, cumulative, structure)


def predict_totals(
    forecaster: Forecaster,
    series: np.ndarray,
    cutoffs: np.ndarray,
    horizon: int,
    calibrate: bool,
    cumulative: bool,
    hierarchy: Hierarchy | None,
) -> Forecast:
    """Forecast (series, cutoff) pairs, using no value after their cutoff times.

    With a `hierarchy`, `series` index its `panel`, and `forecaster` is that of its `bottom` series.
    """
    validate_path_size(len(series), horizon * cumulative)
    levels = (forecaster.options.quantile_levels or DEFAULT_LEVELS) if calibrate else forecaster.levels
    if levels and not calibrate and not forecaster.model.capabilities.quantile_levels:
        raise ValueError(f"quantile_levels={list(levels)} needs calibrate=True, as this model has no quantiles.")

    def compute_level_quantiles(
        source: Forecaster, pairs: tuple[np.ndarray, np.ndarray], marginals: Marginals
    ) -> np.ndarray:
        """Return the quantiles at `levels`, (pairs, horizon, levels)."""
        quantiles = np.empty((*marginals.point.shape, len(levels)))
        if levels and cumulative:
            for errors in iter_earlier_errors(source, *pairs, horizon):
                quantiles[errors.pairs] = compute_total_quantiles(marginals, errors, levels, correct=not calibrate)
        elif levels:
            scales = np.ones(len(quantiles)) if calibrate else _estimate_scales(source, *pairs, horizon)
            probabilities = ndtr((scales[:, None, None] * ndtri(levels)).clip(-7, 7))
            quantiles = compute_quantiles(marginals.quantiles, marginals.levels, probabilities)
        return np.maximum(quantiles, marginals.lower_bounds[:, None, None])

    if hierarchy is None:
        marginals = predict_marginals(forecaster, series, cutoffs, horizon, calibrate)
        point, quantiles = marginals.point, compute_level_quantiles(forecaster, (series, cutoffs), marginals)
    else:
        # Every series is forecast at every cutoff time, since all of them enter the reconciliation.
        total_count = len(hierarchy.totals)
        lags, lag_indices = np.unique(hierarchy.panel.lengths[series] - cutoffs, return_inverse=True)
        point = np.zeros((len(hierarchy.panel), len(lags), horizon))
        weights, bounds = np.zeros((2, *point.shape[:2]))
        parts = []
        for source, first in ((_build_total_forecaster(forecaster, hierarchy), 0), (forecaster, total_count)):
            all_cutoffs = source.panel.lengths[:, None] - lags
            rows, columns = np.nonzero(all_cutoffs > 0)
            is_valid = source.find_valid_pairs(rows, all_cutoffs[rows, columns], horizon)
            rows, columns = rows[is_valid], columns[is_valid]
            pairs, cells = (rows, all_cutoffs[rows, columns]), (first + rows, columns)
            marginals = predict_marginals(source, *pairs, horizon, calibrate)
            point[cells], bounds[cells] = marginals.point, marginals.lower_bounds
            weights[cells] = _compute_weights(source.panel, *pairs)
            parts.append((source, pairs, cells, marginals))
        bounds[:total_count] = hierarchy.matrix @ bounds[total_count:]
        for column in range(len(lags)):
            bottom = reconcile_forecasts(hierarchy.matrix, point[:, column], weights[:, column])
            bottom = np.maximum(bottom, bounds[total_count:, column, None])
            point[:, column] = np.vstack([hierarchy.matrix @ bottom, bottom])
        quantiles = np.full((*point.shape, len(levels)), np.nan)
        for source, pairs, cells, marginals in parts:
            quantiles[cells] = compute_level_quantiles(
                source, pairs, replace(marginals, lower_bounds=bounds[cells]).move_to(point[cells])
            )
        point, quantiles = point[series, lag_indices], quantiles[series, lag_indices]
    point = point.cumsum(axis=1) if cumulative else point
    return Forecast(point, point, quantiles if levels else None, list(levels) or None)


def _build_total_forecaster(forecaster: Forecaster, hierarchy: Hierarchy) -> Forecaster:
    """Give the totals only the kinds of covariates that `forecaster` has."""
    bottom, totals = forecaster.panel, hierarchy.totals
    panel = replace(
        totals,
        covariates=bottom.covariates and totals.covariates,
        past_covariates=bottom.past_covariates and totals.past_covariates,
        static_covariates=bottom.static_covariates and totals.static_covariates,
    )
    return Forecaster(forecaster.model, panel, forecaster.options)


def _get_level_indices(panel: Panel) -> np.ndarray:
    """Return each series' level. Only a panel of totals has several."""
    return pd.factorize(panel.keys["level"])[0] if panel.keys.columns[0] == "level" else np.zeros(len(panel), int)


def _count_level_sizes(panel: Panel, series: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
    """Return how many pairs share each pair's level and cutoff time. A series that starts later is not counted."""
    keys = [_get_level_indices(panel)[series], panel.lengths[series] - cutoffs]
    _, inverse, counts = np.unique(keys, axis=1, return_inverse=True, return_counts=True)
    return counts[inverse]


def _compute_weights(panel: Panel, series: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
    """Return reconciliation weights: the scale of RMSSE, squared, times the number of series in the level.

    Reconciliation is then an orthogonal projection under the mean squared scaled error, averaged over the levels.
    Since the actual values are coherent, it cannot increase that error.
    """
    order, squared_scales = np.lexsort([cutoffs, series]), np.empty(len(series))
    scales = compute_history_scales(panel.values, panel.offsets, series[order], cutoffs[order], panel.season_length)
    squared_scales[order] = np.nan_to_num(scales.squared)
    return squared_scales * _count_level_sizes(panel, series, cutoffs)


def _estimate_scales(forecaster: Forecaster, series: np.ndarray, cutoffs: np.ndarray, horizon: int) -> np.ndarray:
    """Return the factors on normal scores with which each level's 80% intervals would recently have covered 80%."""
    all_levels, lags = _get_level_indices(forecaster.panel), forecaster.panel.lengths[series] - cutoffs
    levels, scales = all_levels[series], np.ones(len(series))
    strides = -(-_count_level_sizes(forecaster.panel, series, cutoffs) // MAX_SERIES_PER_LEVEL)
    sample = np.flatnonzero(pd.Series(series).groupby(lags).cumcount().to_numpy() % strides == 0)
    if not len(sample):
        return scales
    for errors in iter_earlier_errors(forecaster, series[sample], cutoffs[sample], horizon):
        earlier, pairs = errors.forecasts, sample[errors.pairs]
        for level in np.unique(levels[pairs]):
            indices = errors.indices[levels[pairs] == level]
            origins, used = np.nonzero(indices >= 0)[1], indices[indices >= 0]
            scores = np.abs(earlier.scores[used])
            # An interval that reaches the lower bound says little about its width.
            is_scored = earlier.marginals.quantiles[used, :, 0] > earlier.marginals.lower_bounds[used, None]
            if np.count_nonzero(is_scored := is_scored & np.isfinite(scores)) < MIN_SCORES_PER_LEVEL:
                continue
            half_life = max(
                HALF_LIFE_HORIZONS * horizon / errors.stride, 2, MIN_SCORES_PER_LEVEL / horizon / len(indices)
            )
            weights = np.broadcast_to(0.5 ** (origins[:, None] / half_life), scores.shape)[is_scored]
            scale = np.quantile(scores[is_scored], 0.8, weights=weights, method="inverted_cdf") / ndtri(0.9)
            # Few independent errors can be small by chance, so a trained model takes the root of a scale below 1.
            scale = scale if forecaster.capabilities.is_naive else max(scale, scale**0.5)
            scales[(levels == level) & (lags == lags[pairs[0]])] = max(scale, MIN_SCALE)
    return scales
