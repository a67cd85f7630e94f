"""The denominators of MASE and RMSSE: seasonal naive's errors on the history before each cutoff."""

from typing import NamedTuple

import numpy as np
import pandas as pd

MIN_RELATIVE_DIFFERENCE = 1e-12
"""Smaller differences, relative to the values, are floating-point noise on an exactly periodic history."""


class Scales(NamedTuple):
    """The mean absolute and mean squared seasonal difference. Zero or NaN leaves a scaled error undefined."""

    absolute: np.ndarray
    squared: np.ndarray


def compute_history_scales(
    values: np.ndarray, offsets: np.ndarray, series: np.ndarray, cutoffs: np.ndarray, season: int
) -> Scales:
    """Return scales for pairs sorted by series, then cutoff. If no two values are `season` apart, the lag is 1."""
    scales = _compute_scales_at_lag(values, offsets, series, cutoffs, season)
    if season > 1 and (is_short := np.isnan(scales[0])).any():
        scales[:, is_short] = _compute_scales_at_lag(values, offsets, series[is_short], cutoffs[is_short], 1)
    return Scales(*scales)


def _compute_scales_at_lag(
    values: np.ndarray, offsets: np.ndarray, series: np.ndarray, cutoffs: np.ndarray, lag: int
) -> np.ndarray:
    differences = np.append(np.abs(values[lag:] - values[:-lag]), 0)
    observed = ~np.isnan(differences)
    differences[~observed] = 0
    magnitudes = np.where(observed, np.abs(np.append(values[lag:], 0)), 0)
    # Segments between cutoffs are summed separately: one running sum would lose a small series after a large one.
    stops = np.minimum(offsets[series] + np.maximum(cutoffs - lag, 0), len(differences) - 1)
    starts = np.minimum(np.where(np.diff(series, prepend=-1) == 0, np.roll(stops, 1), offsets[series]), stops)
    bounds = np.column_stack([starts, stops]).ravel()
    terms = (observed, differences, np.square(differences), magnitudes)
    sums = np.stack([np.add.reduceat(term, bounds, dtype=np.float64)[::2] for term in terms], axis=1)
    sums[starts == stops] = 0
    count, absolute, squared, magnitude = pd.DataFrame(sums).groupby(series).cumsum().to_numpy().T
    is_varying = absolute > MIN_RELATIVE_DIFFERENCE * magnitude
    return np.stack([absolute, squared]) * is_varying / np.where(count > 0, count, np.nan)
