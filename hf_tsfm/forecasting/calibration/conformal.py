"""Conformalized quantile regression: shift each quantile, at each step, by its errors on earlier forecasts."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...data.fingerprint import count_fitted_steps
from ...models import Forecast
from ...utils.messages import warn_user
from ..forecaster import DEFAULT_LEVELS, Forecaster, map_forecasts
from ..limits import validate_result_size
from ..pooling import POOL_SERIES, sample_pools
from ..tails import compute_quantiles
from .rolling_forecasts import (
    INTERVAL_WIDTH_IN_DIFFERENCES,
    RECENT_WINDOW,
    Intervals,
    MeanAbsoluteDifference,
    compute_growth,
    get_request_levels,
)
from .scores import (
    GROWTH_FLOOR_FACTOR,
    NonconformityScores,
    Origins,
    compute_conformal_offsets,
    count_disjoint_windows,
    get_first_origins,
    get_min_score_count,
)

MIN_ORIGIN_COUNT, POOL_ORIGIN_COUNT = 40, 1024
# A series is calibrated on its own errors if its origins span this many steps, and this many horizons.
MIN_OWN_STEPS, MIN_OWN_HORIZONS = 100, 3
# With fewer disjoint windows than the first, calibration is refused. Below the second, it is slow to narrow.
MIN_DISJOINT_WINDOWS, AMPLE_DISJOINT_WINDOWS = 3, 12
# In a shorter history, the earliest origins are so near the start that the series may have grown severalfold since.
MAX_GROWTH_HISTORY = 1024
# Gaps can leave too few scores. A second attempt then takes this many times the origins.
RETRY_MULTIPLIER = 8
BATCH_VALUE_COUNT = 2_000_000


def forecast_calibrated(
    forecaster: Forecaster, series: np.ndarray, cutoffs: np.ndarray, horizon: int, levels: Sequence[float]
) -> Forecast:
    """Return the forecasts of `predict_at_cutoffs`, with conformal quantiles at any `levels`.

    Each interval learns only from values up to its cutoff's time. The point, the mean and the median are unchanged.
    """
    validate_result_size(len(series), horizon, len(levels))
    forecast = forecaster.predict_at_cutoffs(
        series, cutoffs, horizon, get_request_levels(forecaster, np.array(levels))
    )
    return apply_conformal_offsets(forecast, forecaster, np.asarray(series), np.asarray(cutoffs), levels)


def apply_conformal_offsets(
    forecast: Forecast, forecaster: Forecaster, series: np.ndarray, cutoffs: np.ndarray, levels: Sequence[float]
) -> Forecast:
    """Calibrate forecasts that were made at `get_request_levels`.

    Where there are too few scores for a level, the tails are extrapolated from the calibrated 80% interval.
    """
    levels, panel, horizon = sorted(map(float, levels)), forecaster.panel, forecast.point.shape[1]
    quantiles = _calibrate_quantiles(forecast, forecaster, series, cutoffs, np.array(levels))
    if len(unsupported := np.flatnonzero(np.isnan(quantiles).any(axis=(1, 2)))):
        inner_levels = np.unique(_clip_levels([*levels, *DEFAULT_LEVELS]))
        subset = map_forecasts(lambda array: array[unsupported], forecast)
        inner = _calibrate_quantiles(subset, forecaster, series[unsupported], cutoffs[unsupported], inner_levels)
        if len(failed := unsupported[np.isnan(inner).any(axis=(1, 2))]):
            index, cutoff = series[failed[0]], cutoffs[failed[0]]
            raise ValueError(
                f"Series {panel.format_name(index)} has too little history to calibrate. That takes "
                f"{get_min_score_count(_clip_levels(levels))} earlier forecasts whose step {horizon:,} is known by "
                f"{panel.get_timestamps(index, cutoff - 1).astype(str)[0]}, {MIN_DISJOINT_WINDOWS} of them on "
                f"disjoint rows. This series has {cutoff:,} steps by then, and would need "
                f"{get_min_history_length(horizon, levels, panel.season_length):,} without gaps or other series to "
                "learn from. Shorten the horizon, or leave calibrate out."
            )
        quantiles[unsupported] = compute_quantiles(inner, inner_levels.tolist(), levels)
        warn_user(
            f"Calibrating quantile_levels={levels} takes {get_min_score_count(np.array(levels)):,} earlier forecasts, "
            f"and there are fewer for {panel.format_names(np.unique(series[unsupported]), 5)}. Their tails are "
            "extrapolated from the calibrated 80% interval."
        )
    return forecaster.clamp_forecast(replace(forecast, quantiles=quantiles, quantile_levels=levels), series, cutoffs)


def get_min_history_length(horizon: int, levels: Sequence[float], season: int) -> int:
    """Return the length from which a single series without gaps can be calibrated."""
    span = max(MIN_DISJOINT_WINDOWS * horizon, horizon + get_min_score_count(_clip_levels(levels)) - 1)
    # The first origin is at most a third of the way through the history.
    return bisect_left(
        range(2 * span), span, key=lambda length: length - int(get_first_origins(np.array(length), season))
    )


def _clip_levels(levels: Sequence[float]) -> np.ndarray:
    return np.clip(levels, DEFAULT_LEVELS[0], DEFAULT_LEVELS[-1])


def _get_scored_horizon(forecaster: Forecaster, horizon: int) -> int:
    """Return the number of steps that get offsets of their own. Later steps take the mean of the last half of them.

    With prefix sharing, all origins get their first decoding step from one forward pass, but each pays for every
    further one. So a final partial decoding step is not scored, if its quantiles come from the same head.
    """
    capabilities, step_length = forecaster.capabilities, forecaster.model.config.prediction_length
    if (
        capabilities.supports_prefix_sharing
        and capabilities.quantile_levels
        and horizon <= capabilities.max_direct_horizon
    ):
        return horizon // step_length * step_length or horizon
    return horizon


def _calibrate_quantiles(
    forecast: Forecast, forecaster: Forecaster, series: np.ndarray, cutoffs: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """Return (forecasts, steps, levels) quantiles, with NaN for a forecast that has too few scores."""
    capabilities, horizon = forecaster.capabilities, forecast.point.shape[1]
    tails, differences = levels[levels != 0.5], MeanAbsoluteDifference(forecaster.panel)
    # These models' widths are averages of past differences, which a growing series outruns.
    lags_growth = not capabilities.quantile_levels or (capabilities.is_naive and capabilities.season_length == 1)
    follows_growth = (cutoffs < MAX_GROWTH_HISTORY) & lags_growth
    intervals = Intervals.from_forecast(forecast, levels, differences.compute_before(series, cutoffs, RECENT_WINDOW))
    growth = np.where(follows_growth, compute_growth(forecaster, differences, series, cutoffs), 1)
    quantiles, median, width = intervals.widen(growth)
    if forecast.quantiles is None:
        short, std = forecaster.estimate_short_history_std(series, cutoffs, horizon)
        width[short] = INTERVAL_WIDTH_IN_DIFFERENCES * std
    if len(tails):
        offsets, scored_horizon = np.empty((*median.shape, len(tails))), _get_scored_horizon(forecaster, horizon)
        for follow_growth in np.unique(follows_growth).tolist():
            calibrator = _Calibrator(forecaster, differences, scored_horizon, tails, follow_growth)
            selected = follows_growth == follow_growth
            offsets[selected, :scored_horizon] = calibrator.compute_offsets(series[selected], cutoffs[selected])
        offsets[:, scored_horizon:] = offsets[:, scored_horizon // 2 : scored_horizon].mean(axis=1, keepdims=True)
        in_sample = count_fitted_steps(forecaster.model.config.provenance, forecaster.panel)[series] > cutoffs // 2
        if in_sample.any():
            offsets[in_sample] = offsets[in_sample].clip(min=0)
            warn_user(
                "The model was fitted on most of the rows that calibrate=True learns from, where its errors are too "
                "small. Its intervals are only widened, and may still be too narrow."
            )
        floors = differences.compute_before(series, cutoffs) * np.where(follows_growth, GROWTH_FLOOR_FACTOR, 1)
        quantiles[..., levels != 0.5] += offsets * (width + floors[:, None])[..., None] * np.sign(tails - 0.5)
    # Repair crossings outward from the median.
    below, above = np.flatnonzero(levels < 0.5)[::-1], np.flatnonzero(levels > 0.5)
    for indices, outermost in ((below, np.minimum), (above, np.maximum)):
        inner = median
        for index in indices:
            inner = outermost(quantiles[..., index], inner, out=quantiles[..., index])
    return quantiles


@dataclass
class _Calibrator:
    forecaster: Forecaster
    differences: MeanAbsoluteDifference
    horizon: int
    levels: np.ndarray
    follow_growth: bool

    def __post_init__(self) -> None:
        self.panel, self.min_score_count = self.forecaster.panel, get_min_score_count(self.levels)
        self.season = self.panel.season_length
        # Only a trained model's own interval is a better estimate than an offset of no significance.
        capabilities = self.forecaster.capabilities
        self.shrink = len(capabilities.quantile_levels or ()) > 1 and not capabilities.is_naive

    def compute_offsets(self, series: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
        """Return the (cutoffs, steps, levels) outward shifts in interval widths; NaN where scores are too few."""
        offsets = np.full((len(series), self.horizon, len(self.levels)), np.nan)
        span = cutoffs - get_first_origins(cutoffs, self.season) - self.horizon
        use_own = span >= max(MIN_OWN_STEPS, MIN_OWN_HORIZONS * self.horizon, self.min_score_count)
        # A table has no more errors at a step than it has values.
        use_pool = self.min_score_count < len(self.panel.values) and self.horizon < self.panel.lengths.max()
        for compute, is_allowed in ((self._compute_own_offsets, use_own), (self._compute_pooled_offsets, use_pool)):
            for multiplier in (1, RETRY_MULTIPLIER):
                if len(pending := np.flatnonzero(is_allowed & np.isnan(offsets).any(axis=(1, 2)))):
                    offsets[pending] = compute(series[pending], cutoffs[pending], multiplier)
        return offsets

    def _compute_own_offsets(self, series: np.ndarray, cutoffs: np.ndarray, multiplier: int) -> np.ndarray:
        origins = self._choose_origins(series, cutoffs, max(MIN_ORIGIN_COUNT, self.min_score_count), multiplier)
        offsets = np.empty((len(series), self.horizon, len(self.levels)))
        is_short = count_disjoint_windows(cutoffs, self.horizon, self.season) < AMPLE_DISJOINT_WINDOWS
        batch_size = max(BATCH_VALUE_COUNT // (origins.counts.max() * offsets[0].size), 1)
        for batch in _iter_series_batches(series, batch_size):
            scores = self._compute_scores(origins.select(batch), multiplier)
            for part in np.array_split(np.arange(len(batch)), -(-len(batch) // batch_size)):
                offsets[batch[part]] = compute_conformal_offsets(
                    scores.select(part), self.levels, is_short[batch[part]], self.shrink
                )
        return offsets

    def _compute_pooled_offsets(self, series: np.ndarray, cutoffs: np.ndarray, multiplier: int) -> np.ndarray:
        """Compute one set of offsets for each cutoff time, from a sample of the series as they stood at that time."""
        max_size = multiplier * max(POOL_SERIES, self.min_score_count // 4)
        pools = sample_pools(self.panel, series, cutoffs, self.horizon + 2, max_size)
        offsets = np.full((len(pools.sizes), self.horizon, len(self.levels)), np.nan)
        if len(pools.series):
            sizes = pools.sizes.repeat(pools.sizes)
            min_counts = np.maximum(
                np.clip(POOL_ORIGIN_COUNT / sizes, 1, MIN_ORIGIN_COUNT), 2 * self.min_score_count / sizes
            )
            origins = self._choose_origins(pools.series, pools.lengths, np.ceil(min_counts), multiplier)
            scores = self._compute_scores(origins, multiplier)
            window_counts = count_disjoint_windows(pools.lengths, self.horizon, self.season)
            for pool, members in enumerate(np.split(np.arange(len(sizes)), pools.sizes.cumsum()[:-1])):
                if (count := window_counts[members].sum()) >= MIN_DISJOINT_WINDOWS:
                    pooled = scores.select(members).reshape(*offsets.shape[1:], 1, -1)
                    is_short = count < AMPLE_DISJOINT_WINDOWS
                    offsets[pool] = compute_conformal_offsets(pooled, self.levels, is_short, self.shrink)[0]
        return offsets[pools.pool_indices]

    def _choose_origins(
        self, series: np.ndarray, cutoffs: np.ndarray, min_count: np.ndarray | int, multiplier: int
    ) -> Origins:
        shares_prefixes = multiplier == 1 and self.forecaster.capabilities.supports_prefix_sharing
        return Origins.from_cutoffs(
            series, cutoffs, self.horizon, multiplier * min_count, self.season, shares_prefixes
        )

    def _compute_scores(self, origins: Origins, multiplier: int) -> NonconformityScores:
        return NonconformityScores(
            self.forecaster, self.differences, origins, self.horizon, self.levels, multiplier > 1, self.follow_growth
        )


def _iter_series_batches(series: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Yield indices in batches of about `size`. A series' cutoffs stay together, to share their rolling forecasts."""
    order = np.argsort(series, kind="stable")
    starts = np.unique(np.searchsorted(series[order], series[order][::size]))
    yield from np.split(order, starts[1:])
