"""Anomaly thresholds: at each point, a conformal quantile of the series' earlier errors."""

from typing import NamedTuple

import numpy as np

from ...utils.arrays import compute_offsets

MIN_ERROR_COUNT = 16
# The window of earlier errors has at least this many errors, and this many expected false alarms.
MIN_WINDOW_LENGTH, MIN_WINDOW_ALARMS = 2048, 10
# Thresholds are updated each time that this fraction of the window is new.
UPDATE_FRACTION = 1 / 16
# An outlier is winsorized to this multiple of the quantile that it exceeded: it keeps its rank, and masks nothing.
WINSORIZING_FACTOR = 1.3
# The first errors have no threshold yet, and are winsorized to this multiple of their upper quartile.
EARLY_WINSORIZING_FACTOR = 3
# The exponent of the extrapolated tail lies between the normal's (about 0.6) and the exponential's (1).
TAIL_EXPONENT = 0.75
COMMON_OUTLIER_RATE = 0.03
CLEAR_ANOMALY_SCORE = 1.5


class Scores(NamedTuple):
    """An entry for each of a panel's values, or NaN. A `score` above 1 lies outside `lower` to `upper`."""

    forecast: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    score: np.ndarray


def compute_thresholds(errors: np.ndarray, counts: np.ndarray, rate: float) -> np.ndarray:
    """For each error, return the size that a fraction `rate` of its series' earlier errors exceeded, or NaN.

    `errors` holds absolute errors in time order, series after series, and `counts` the number for each series.
    """
    errors, thresholds = errors.copy(), np.full(len(errors), np.nan)
    starts, max_window = compute_offsets(counts)[:-1], max(MIN_WINDOW_LENGTH, MIN_WINDOW_ALARMS / rate)
    position = MIN_ERROR_COUNT
    early = starts[counts > position, None] + np.arange(position)
    errors[early] = _winsorize(errors[early], EARLY_WINSORIZING_FACTOR * np.sort(errors[early])[:, 3 * position // 4])
    largest = np.zeros(len(counts))
    largest[counts > position] = errors[early].max(axis=1)
    while len(active := np.flatnonzero(counts > position)):
        length = int(min(position, max_window))
        window, factor = errors[starts[active, None] + np.arange(position - length, position)], 1.0
        if rate * (length + 1) > 1:
            quantile = _compute_conformal_quantile(window, rate)
        else:
            # Too few errors for this rate: extrapolate from the largest, excluding clear anomalies if those are rare.
            quantile = np.maximum(largest[active], _compute_conformal_quantile(window, COMMON_OUTLIER_RATE))
            factor = (np.log(rate) / -np.log(length + 1)) ** TAIL_EXPONENT
        steps = np.arange(position, position + int(length * UPDATE_FRACTION))
        indices, is_inside = starts[active, None] + steps, steps < counts[active, None]
        sizes, limits = np.where(is_inside, errors.take(indices, mode="clip"), 0), factor * quantile[:, None]
        thresholds[indices[is_inside]] = np.broadcast_to(limits, indices.shape)[is_inside]
        winsorized = _winsorize(sizes, WINSORIZING_FACTOR * quantile)
        errors[indices[is_inside]] = winsorized[is_inside]
        ordinary = np.where(sizes > CLEAR_ANOMALY_SCORE * limits, 0, winsorized)
        largest[active] = np.maximum(largest[active], ordinary.max(axis=1))
        position += len(steps)
    return thresholds


def _compute_conformal_quantile(errors: np.ndarray, probability: float) -> np.ndarray:
    """Return the value that a new error of each row exceeds with this probability; at most the row's largest."""
    return np.quantile(errors, 1 - probability, axis=1, method="weibull")


def _winsorize(errors: np.ndarray, limits: np.ndarray) -> np.ndarray:
    # A limit of zero could never grow.
    return np.minimum(errors, np.where(limits > 0, limits, np.inf)[:, None])
