"""Forecasts from many earlier origins, and the scale of their errors. Calibration and anomaly scores use both."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ...data.tables import Panel
from ...models import Forecast
from ...utils.arrays import compute_offsets, concatenate_ranges
from ..forecaster import DEFAULT_LEVELS, Forecaster, clip_quantile_levels
from ..tails import has_tails

LONG_WINDOW, RECENT_WINDOW, MIN_RECENT_WINDOW = 4096, 128, 12
# The approximate width of a one-step 80% interval, in mean absolute differences.
INTERVAL_WIDTH_IN_DIFFERENCES = 3


class MeanAbsoluteDifference:
    """The mean absolute difference between consecutive observed values of a panel's series, over any window."""

    def __init__(self, panel: Panel) -> None:
        self._offsets = panel.offsets
        series = np.repeat(np.arange(len(panel)), panel.lengths)
        observed = np.flatnonzero(np.isfinite(panel.values))
        has_predecessor = series[observed[1:]] == series[observed[:-1]]
        self._indices = observed[1:][has_predecessor]
        differences = np.zeros(len(series))
        differences[self._indices] = np.abs(np.diff(panel.values[observed]))[has_predecessor]
        # Each series has its own cumulative sum, so that a large series does not round away a small one.
        self._sums = pd.Series(differences).groupby(series, sort=False).cumsum().to_numpy()

    def compute_before(
        self, series: np.ndarray, cutoffs: np.ndarray, window: np.ndarray | int = LONG_WINDOW
    ) -> np.ndarray:
        first, last = self._offsets[series] + np.maximum([cutoffs - 1 - window, cutoffs - 1], 0)
        count = np.searchsorted(self._indices, last, "right") - np.searchsorted(self._indices, first, "right")
        return (self._sums[last] - self._sums[first]) / np.maximum(count, 1)


class Intervals(NamedTuple):
    """Uncalibrated `quantiles` (forecasts, steps, levels), with the `median` and 80% `width` (forecasts, steps)."""

    quantiles: np.ndarray
    median: np.ndarray
    width: np.ndarray

    @classmethod
    def from_forecast(cls, forecast: Forecast, levels: np.ndarray, recent_difference: np.ndarray) -> Self:
        """Read a forecast made at `get_request_levels`. A point model's width follows `recent_difference`."""
        if forecast.quantiles is None:
            width = INTERVAL_WIDTH_IN_DIFFERENCES * recent_difference[:, None] * np.ones_like(forecast.point)
            return cls(forecast.point[..., None].repeat(len(levels), axis=-1), forecast.point, width)
        nearest = np.abs(np.subtract.outer([*DEFAULT_LEVELS, *levels], forecast.quantile_levels or [])).argmin(axis=1)
        low, median, high = (forecast.quantiles[..., index] for index in nearest[:3])
        return cls(forecast.quantiles[..., nearest[3:]], median, high - low)

    def widen(self, factors: np.ndarray) -> "Intervals":
        """Scale each forecast's quantiles about its median."""
        increase = (factors - 1)[:, None, None] * (self.quantiles - self.median[..., None])
        return Intervals(self.quantiles + increase, self.median, self.width * factors[:, None])


def get_request_levels(forecaster: Forecaster, levels: np.ndarray) -> tuple[float, ...]:
    """Return these levels and those of the 80% interval, clipped if the model's tails cannot be extrapolated."""
    clipped = clip_quantile_levels([*levels, *DEFAULT_LEVELS], [forecaster.model])
    return tuple(np.unique(np.round([*levels, *DEFAULT_LEVELS], 7)).tolist()) if has_tails(clipped) else clipped


def compute_growth(
    forecaster: Forecaster, differences: MeanAbsoluteDifference, series: np.ndarray, cutoffs: np.ndarray
) -> np.ndarray:
    """Return the ratio, at least 1, of the differences in the last quarter of each history to those in its width."""
    window = np.clip(cutoffs // 4, MIN_RECENT_WINDOW, RECENT_WINDOW).clip(min=forecaster.panel.season_length)
    width_window = LONG_WINDOW if forecaster.capabilities.quantile_levels else RECENT_WINDOW
    recent, assumed = (differences.compute_before(series, cutoffs, length) for length in (window, width_window))
    return np.maximum(recent / np.where(assumed > 0, assumed, np.inf), 1)


def predict_from_origins(
    forecaster: Forecaster, series: np.ndarray, origins: np.ndarray, horizon: int, levels: np.ndarray
) -> tuple[np.ndarray, Forecast]:
    """Return a mask of the valid origins, and their forecasts at `get_request_levels`.

    Contexts share a forward pass only if they start together. So in a series longer than the context, the start
    moves in jumps, and each origin reads at least three quarters of the context.
    """
    groups, context = forecaster.groups, forecaster.context
    group_indices, origins = groups.locate_pairs(series, origins)
    starts, max_length = np.zeros_like(origins), groups.panel.lengths.max()
    if forecaster.capabilities.supports_prefix_sharing:
        jump = max(context // 4, 1)
        starts, max_length = np.maximum(-((context - origins) // jump), 0) * jump, context + horizon
    first_series = groups.offsets[group_indices]
    _, distinct, inverse = np.unique(groups.panel.offsets[first_series] + starts, True, True)
    sizes = groups.sizes[group_indices[distinct]]
    segments = _slice_series(
        groups.panel, groups.get_members(group_indices[distinct]), starts[distinct].repeat(sizes), max_length
    )
    # Each segment of a group needs an id of its own, or the segments would be grouped again.
    if groups.count > 1 or forecaster.options.multivariate:
        segments.keys["id"] = np.arange(len(sizes)).repeat(sizes).astype(str)
    forecaster = Forecaster(forecaster.model, segments, forecaster.options)
    series, origins = compute_offsets(sizes)[inverse] + series - first_series, origins - starts
    is_valid = forecaster.find_valid_pairs(series, origins, horizon)
    request_levels = get_request_levels(forecaster, levels)
    return is_valid, forecaster.predict_at_cutoffs(series[is_valid], origins[is_valid], horizon, request_levels, True)


def _slice_series(panel: Panel, series: np.ndarray, starts: np.ndarray, max_length: int) -> Panel:
    """Return a panel of up to `max_length` steps of these series, each from its step in `starts`."""
    lengths = np.minimum(panel.lengths[series] - starts, max_length)
    timeline = panel.timeline.select(series)
    return replace(
        panel.with_covariates_of(series, starts),
        values=panel.values[concatenate_ranges(panel.offsets[series] + starts, lengths)],
        offsets=compute_offsets(lengths),
        keys=panel.keys.iloc[series].reset_index(drop=True),
        timeline=replace(timeline, starts=timeline.starts + starts * timeline.frequency.stride),
    )
