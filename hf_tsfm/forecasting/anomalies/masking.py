"""Masks over a panel's values that decide which ones to hide from the model."""

import numpy as np
import pandas as pd

from ...data.tables import Panel, TableOptions
from ...utils.arrays import concatenate_ranges
from ..covariates.public_holidays import add_holiday_covariates
from .thresholds import Scores

# Before the first score, a spike is this many upper-quartile differences away from both its neighbors.
EARLY_SPIKE_FACTOR = 5
MAX_RARE_FRACTION, MIN_MODE_FRACTION = 0.2, 0.5


def find_anomaly_runs(panel: Panel, scores: Scores) -> np.ndarray:
    """Mark the anomalies, and up to half a season of the large errors that follow each, as in an outage."""
    half_width = np.minimum(scores.upper - scores.forecast, scores.forecast - scores.lower)
    indices, is_anomaly = np.arange(len(half_width)), scores.score > 1
    is_large = is_anomaly | (np.abs(panel.values - scores.forecast) > half_width)
    last_anomaly, last_normal = (
        np.maximum.accumulate(np.where(mask, indices, -1)) for mask in (is_anomaly, ~is_large)
    )
    return (last_anomaly > last_normal) & (indices - last_anomaly <= panel.season_length // 2)


def find_early_spikes(panel: Panel, scores: Scores) -> np.ndarray:
    """Mark spikes before a series' first score. They cannot be flagged, but would lower every later score."""
    scored = np.append(np.flatnonzero(~np.isnan(scores.score)), len(panel.values))
    starts = panel.offsets[:-1]
    counts = np.minimum(scored[np.searchsorted(scored, starts)] - starts, panel.lengths)
    series, indices = np.arange(len(panel)).repeat(counts), concatenate_ranges(starts, counts)
    values = pd.Series(panel.values[indices]).groupby(series)
    backward, forward = values.diff(1), values.diff(-1)
    backward, forward = backward.fillna(forward), forward.fillna(backward)
    scale = backward.abs().groupby(series).transform("quantile", 0.75)
    is_spike = np.zeros(len(panel.values), dtype=bool)
    height = np.maximum(np.minimum(backward, forward), -np.maximum(backward, forward))
    is_spike[indices] = (height > EARLY_SPIKE_FACTOR * scale) & (scale > 0)
    return is_spike


def find_rare_covariate_steps(panel: Panel, options: TableOptions) -> np.ndarray:
    """Mark steps at which a mostly constant covariate has a rare value. If hidden, its effect could not be learned."""
    is_rare = np.zeros(len(panel.values), dtype=bool)
    if covariates := add_holiday_covariates(panel, options.holidays, 0).covariates:
        series = np.arange(len(panel)).repeat(panel.lengths)
        steps = np.arange(len(series)) - panel.offsets[series]
        for column in covariates.get_values(series, steps).T:
            counts = pd.Series(column).groupby([series, column], sort=False, dropna=False).cumcount() + 1
            mode_counts = counts.groupby(series).cummax()
            is_rare |= (
                (counts < MAX_RARE_FRACTION * (steps + 1)) & (mode_counts > MIN_MODE_FRACTION * steps)
            ).to_numpy()
    return is_rare
