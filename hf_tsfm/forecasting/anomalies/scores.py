"""Anomaly scores: each value's error against a forecast from before it, with earlier anomalies masked."""

from dataclasses import replace

import numpy as np

from ...data.tables import Panel
from ...utils.arrays import concatenate_ranges
from ..calibration.rolling_forecasts import RECENT_WINDOW, Intervals, MeanAbsoluteDifference, predict_from_origins
from ..forecaster import Forecaster
from .masking import find_anomaly_runs, find_early_spikes, find_rare_covariate_steps
from .thresholds import CLEAR_ANOMALY_SCORE, Scores, compute_thresholds

# This many consecutive errors on one side of the forecast are a level shift.
LEVEL_SHIFT_LENGTH = 3
DEFAULT_NETWORK_STEP = 8
# A seasonal naive forecast within one season is the same from every origin, so few origins in a season suffice.
NAIVE_ORIGINS_PER_SEASON = 24
MIN_HISTORY_LENGTH = 8
MIN_NAIVE_CONTEXT = 256
MAX_ROUND_COUNT = 6
# After exact forecasts, an error below this fraction of the error scale is still no anomaly.
MIN_THRESHOLD = 0.01
MIN_RELATIVE_SCALE = 1e-12


def compute_anomaly_scores(forecaster: Forecaster, rate: float, step: int | None) -> Scores:
    """Score every series of the forecaster's panel.

    A spike in the context widens the model's intervals, and a seasonal model repeats it. So the anomalies of one
    round are missing values in the next, whose forecasts may reveal further anomalies.
    """
    panel, model, options, groups = forecaster.panel, forecaster.model, forecaster.options, forecaster.groups
    if forecaster.capabilities.is_naive:
        season = forecaster.capabilities.season_length or 1
        step = step or max(season // NAIVE_ORIGINS_PER_SEASON, 1)
        if not (options.context_length or panel.covariates or options.holidays):
            options = replace(options, context_length=max(MIN_NAIVE_CONTEXT, 4 * season))
    step = step or DEFAULT_NETWORK_STEP

    scores = _score_round(Forecaster(model, panel, options), panel, rate, step)
    can_mask = ~find_rare_covariate_steps(panel, options)
    is_masked = is_new = (find_anomaly_runs(panel, scores) | find_early_spikes(panel, scores)) & can_mask
    for _ in range(MAX_ROUND_COUNT - 1):
        has_changed = np.logical_or.reduceat(is_new, panel.offsets[groups.offsets[:-1]]).repeat(groups.sizes)
        if not has_changed.any():
            break
        selected, actual, previous = has_changed.repeat(panel.lengths), panel.select(has_changed), scores.score.copy()
        masked = replace(actual, values=np.where(is_masked[selected], np.nan, actual.values))
        for array, update in zip(
            scores, _score_round(Forecaster(model, masked, options), actual, rate, step), strict=True
        ):
            array[selected] = update
        # Each round has new marginal anomalies by chance, so only a clear rise in a score earns another round.
        is_new = (scores.score > np.maximum(previous + CLEAR_ANOMALY_SCORE - 1, 1)) & can_mask & ~is_masked
        is_masked = is_masked | is_new
    return scores


def _score_round(forecaster: Forecaster, actual: Panel, rate: float, step: int) -> Scores:
    """Score the values of `actual` against forecasts from the forecaster's panel, in which some are masked."""
    forecast, scale = _predict_each_value(forecaster, actual, step)
    scored = np.flatnonzero(~np.isnan(forecast))
    series = np.searchsorted(actual.offsets, scored, "right") - 1
    values, expected, scale = actual.values[scored], forecast[scored], scale[scored]
    # The history is constant, apart from its masked values.
    if len(constant := np.flatnonzero(scale == 0)):
        lengths = scored[constant] + 1 - actual.offsets[series[constant]]
        scale[constant] = MeanAbsoluteDifference(actual).compute_before(series[constant], lengths)
    scale = np.maximum(scale, np.maximum(MIN_RELATIVE_SCALE * np.abs(expected), np.finfo(float).tiny))

    shifted = expected + _estimate_level_shift(values - expected, series)
    low, high = np.minimum(expected, shifted), np.maximum(expected, shifted)
    errors = np.abs(values - np.clip(values, low, high)) / scale
    thresholds = np.maximum(compute_thresholds(errors, np.bincount(series), rate), MIN_THRESHOLD)
    results = np.full((3, len(forecast)), np.nan)
    results[:, scored] = low - thresholds * scale, high + thresholds * scale, errors / thresholds
    return Scores(np.where(np.isnan(results[-1]), np.nan, forecast), *results)


def _predict_each_value(forecaster: Forecaster, actual: Panel, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each value's forecast from the last origin before it, and the scale of that forecast's errors."""
    # Errors from the shortest histories are large, and would raise the thresholds that are learned from them.
    skipped = (MIN_HISTORY_LENGTH + (forecaster.capabilities.season_length or 1) - 2) // step
    panel, counts = forecaster.panel, np.maximum((actual.lengths - 1) // step - skipped, 0)
    series = np.arange(len(panel)).repeat(counts)
    origins = step * concatenate_ranges(np.full_like(counts, skipped + 1), counts)
    starts, lengths = panel.offsets[series] + origins, np.minimum(panel.lengths[series] - origins, step)
    differences, no_levels = MeanAbsoluteDifference(panel), np.empty(0)
    if forecaster.capabilities.supports_prefix_sharing and step > 1:
        # An origin just after a missing value could not share a forward pass.
        forecaster = Forecaster(forecaster.model, _fill_forward(panel, series, starts - 1), forecaster.options)

    forecast, scale = np.full((2, len(panel.values)), np.nan)
    # Covariates need not be known past a series' end.
    horizons = lengths if panel.covariates else np.full_like(lengths, step)
    for horizon in np.unique(horizons).tolist():
        selected = np.flatnonzero(horizons == horizon)
        is_valid, result = predict_from_origins(forecaster, series[selected], origins[selected], horizon, no_levels)
        selected = selected[is_valid]
        pairs = series[selected], origins[selected]
        width = Intervals.from_forecast(result, no_levels, differences.compute_before(*pairs, RECENT_WINDOW)).width
        is_inside = np.arange(horizon) < lengths[selected, None]
        indices = concatenate_ranges(starts[selected], lengths[selected])
        forecast[indices] = result.point[is_inside]
        scale[indices] = (width + differences.compute_before(*pairs)[:, None])[is_inside]
    forecast[np.isnan(actual.values)] = np.nan
    return forecast, scale


def _fill_forward(panel: Panel, series: np.ndarray, indices: np.ndarray) -> Panel:
    """Fill the missing values at these indices with the last observed value of their series."""
    observed = np.append(-1, np.flatnonzero(~np.isnan(panel.values)))
    sources = observed[np.searchsorted(observed, indices, "right") - 1]
    has_source, values = sources >= panel.offsets[series], panel.values.copy()
    values[indices[has_source]] = values[sources[has_source]]
    return replace(panel, values=values)


def _estimate_level_shift(errors: np.ndarray, series: np.ndarray) -> np.ndarray:
    """Return how far the level may have moved where the last few errors have one sign, and zero elsewhere."""
    shift, count = np.zeros(len(errors)), max(len(errors) - LEVEL_SHIFT_LENGTH, 0)
    recent = [errors[lag : lag + count] for lag in range(LEVEL_SHIFT_LENGTH)]
    minimum, maximum = np.minimum.reduce(recent), np.maximum.reduce(recent)
    up, down = np.clip(2 * minimum, 0, np.abs(maximum)), np.clip(2 * maximum, -np.abs(minimum), 0)
    shift[LEVEL_SHIFT_LENGTH:] = np.where(series[LEVEL_SHIFT_LENGTH:] == series[:count], up + down, 0)
    return shift
