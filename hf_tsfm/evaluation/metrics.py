"""Forecast error metrics, each defined as the ratio of two sums over points.

The sums are additive, so one pass over the forecasts gives the scores of any grouping: by series, step or resample.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..data.panel import Panel
from ..data.scales import Scales, compute_history_scales
from ..models import count_in_ranges, validate_count
from ..utils.arrays import compute_offsets
from ..utils.messages import suggest_name

CHUNK_POINTS = 32_768

MetricSums = dict[str, np.ndarray]
"""Sums of the terms of `_PointTerms`, by name. All have the same shape."""


class Metric(NamedTuple):
    label: str
    numerator: str
    denominator: str = "points"
    power: float = 1
    bounds: tuple[float, float] = (0, np.inf)


METRICS = {
    "mase": Metric("MASE", "scaled_absolute", "scaled_points"),
    "mae": Metric("MAE", "absolute"),
    "rmse": Metric("RMSE", "squared", power=0.5),
    "mse": Metric("MSE", "squared"),
    "bias": Metric("Bias", "error", bounds=(-np.inf, np.inf)),
    "smape": Metric("sMAPE", "relative", "relative_points", bounds=(0, 2)),
    "rmsse": Metric("RMSSE", "scaled_root", "scaled_points"),
    "wql": Metric("WQL", "pinball", "magnitude"),
    "crps": Metric("CRPS", "pinball"),
    "coverage": Metric("Coverage", "covered", "interval_points", bounds=(0, 1)),
}
LOSSES = tuple(name for name in METRICS if name not in ("bias", "coverage"))
"""The metrics for which lower is better."""


class MarginalSums(NamedTuple):
    by_forecast: MetricSums
    by_step: MetricSums


def score(
    actual: ArrayLike,
    forecast: ArrayLike,
    quantiles: ArrayLike | None = None,
    quantile_levels: Sequence[float] | None = None,
    history: Iterable[ArrayLike] | None = None,
    season_length: int = 1,
) -> dict[str, float]:
    """Return every metric, and the counts of points that were scored, missing or undefined.

    Args:
        actual: (steps,) for one forecast or (forecasts, steps). NaN is missing, and is not scored.
        forecast: The same shape. It must be finite.
        quantiles: The same with a last axis of `quantile_levels`. Without them, the forecast counts as a median.
        history: The values before each forecast, of any lengths, which scale MASE and RMSSE.
        season_length: The lag of that scale.
    """
    actual, forecast = np.asarray(actual, dtype=np.float64), np.asarray(forecast, dtype=np.float64)
    if actual.shape != forecast.shape or actual.ndim not in (1, 2) or not actual.size:
        raise ValueError(
            f"actual and forecast must both be ([forecasts,] steps), not {actual.shape} and {forecast.shape}."
        )
    shape = (-1, actual.shape[-1])
    levels = () if quantile_levels is None else tuple(quantile_levels)
    if quantiles is not None or levels:
        quantiles = np.asarray(quantiles, dtype=np.float64)
        if quantiles.shape != (*actual.shape, len(levels)) or not all(0 < level < 1 for level in levels):
            raise ValueError(
                f"quantiles must have shape {(*actual.shape, len(levels))}, not {quantiles.shape}, and "
                f"quantile_levels={levels} must be between 0 and 1."
            )
        quantiles = quantiles.reshape(*shape, len(levels))
    scales = None
    if history is not None:
        histories = [np.asarray(series, dtype=np.float64) for series in ([history] if actual.ndim == 1 else history)]
        if len(histories) != actual.size // shape[1] or any(series.ndim != 1 for series in histories):
            raise ValueError(f"history must hold one 1-D series for each forecast: {actual.size // shape[1]} in all.")
        values, lengths = np.concatenate(histories), np.array([len(series) for series in histories])
        if np.isinf(values).any():
            raise ValueError("A value in the history is infinite, so it gives no scale. Use NaN for missing.")
        season = validate_count("season_length", season_length)
        scales = compute_history_scales(values, compute_offsets(lengths), np.arange(len(histories)), lengths, season)
    totals = sum_all(
        compute_metric_sums(actual.reshape(shape), forecast.reshape(shape), quantiles, levels, scales).by_step
    )
    return {name: value.item() for name, value in (compute_scores(totals) | count_points(totals)).items()}


def compute_metric_sums(
    actual: np.ndarray,
    point: np.ndarray,
    quantiles: np.ndarray | None = None,
    levels: Sequence[float] | None = None,
    scales: Scales | None = None,
    metrics: Iterable[str] = METRICS,
) -> MarginalSums:
    """Sum the terms that `metrics` require. `actual` and `point` are (forecasts, steps)."""
    terms = {"points", "missing"}.union(*((METRICS[name].numerator, METRICS[name].denominator) for name in metrics))
    count, steps = actual.shape
    result = MarginalSums({term: np.empty(count) for term in terms}, {term: np.zeros(steps) for term in terms})
    scales = scales or Scales(*np.full((2, count), np.nan))
    size = max(CHUNK_POINTS // steps, 1)
    for start in range(0, count, size):
        rows = slice(start, start + size)
        chunk_scales = Scales(*(scale[rows, None] for scale in scales))
        chunk = _PointTerms(
            actual[rows], point[rows], None if quantiles is None else quantiles[rows], levels, chunk_scales
        )
        for term in terms:
            values = np.asarray(getattr(chunk, term), dtype=np.float64)
            result.by_forecast[term][rows] = np.einsum("fs->f", values)
            result.by_step[term] += np.einsum("fs->s", values)
    return result


def compute_scores(totals: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return each metric whose terms are in `totals`; NaN where no point defines it."""
    return {
        name: _divide(totals[metric.numerator], totals[metric.denominator], np.nan) ** metric.power
        for name, metric in METRICS.items()
        if metric.numerator in totals and metric.denominator in totals
    }


def count_points(totals: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Count the scored points, the missing ones, and the scored ones for which a metric is undefined."""
    points = totals["points"]
    counts = {
        "points": points,
        "missing": totals["missing"],
        "undefined_mase": points - totals["scaled_points"],
        "undefined_smape": points - totals["relative_points"],
        "undefined_wql": points * (totals["magnitude"] == 0),
    }
    return {name: np.asarray(count).astype(np.int64) for name, count in counts.items()}


def sum_all(totals: MetricSums) -> MetricSums:
    return {term: values.sum() for term, values in totals.items()}


def sum_by_group(totals: MetricSums, groups: np.ndarray) -> MetricSums:
    """Sum the entries that have the same index in `groups`."""
    return {term: np.bincount(groups, values) for term, values in totals.items()}


def validate_metric(name: str | None, allowed: Iterable[str] = METRICS) -> None:
    if name is not None and name not in allowed:
        raise ValueError(f"metric={name!r} is not supported here. {suggest_name(str(name), [*allowed], 'metrics')}")


def resolve_metric(metric: str | None, panel: Panel) -> str:
    """Return `metric`, or by default RMSSE if most series are at least half zeros and MASE otherwise.

    Absolute errors are minimized by the median, which is zero for such a series whatever it sells.
    """
    if metric is not None:
        return metric
    zero_counts, missing_counts = (
        count_in_ranges(mask, panel.offsets[:-1], panel.offsets[1:])
        for mask in (panel.values == 0, np.isnan(panel.values))
    )
    is_intermittent = 2 * zero_counts >= np.maximum(panel.lengths - missing_counts, 1)
    return "rmsse" if is_intermittent.mean() > 0.5 else "mase"


class _PointTerms:
    """The terms at each point of some forecasts, (forecasts, steps). All are zero at an unscored point."""

    def __init__(
        self,
        actual: np.ndarray,
        point: np.ndarray,
        quantiles: np.ndarray | None,
        levels: Sequence[float] | None,
        scales: Scales,
    ) -> None:
        if not np.isfinite(point).all() or not (quantiles is None or np.isfinite(quantiles).all()):
            raise ValueError("A forecast is NaN or infinite, so it cannot be scored.")
        if np.isinf(actual).any():
            raise ValueError("An actual value is infinite, so it cannot be scored. Use NaN for missing.")
        self._actual, self._point, self._scales = actual, point, scales
        self._quantiles = point[..., None] if quantiles is None else quantiles
        self._levels = [0.5] if quantiles is None or levels is None else list(levels)
        self.missing = np.isnan(actual)
        self.points = ~self.missing

    @cached_property
    def error(self) -> np.ndarray:
        return self._mask_missing(self._point - self._actual)

    @cached_property
    def absolute(self) -> np.ndarray:
        return np.abs(self.error)

    @cached_property
    def squared(self) -> np.ndarray:
        return np.square(self.error)

    @cached_property
    def magnitude(self) -> np.ndarray:
        return self._mask_missing(np.abs(self._actual))

    @cached_property
    def _mean_magnitude(self) -> np.ndarray:
        return self._mask_missing(np.abs(self._point) + self.magnitude) / 2

    @property
    def relative(self) -> np.ndarray:
        return _divide(self.absolute, self._mean_magnitude)

    @property
    def relative_points(self) -> np.ndarray:
        return self._mean_magnitude > 0

    @property
    def scaled_absolute(self) -> np.ndarray:
        return self.absolute * _divide(1, self._scales.absolute)

    @property
    def scaled_points(self) -> np.ndarray:
        return self.points & (self._scales.absolute > 0)

    @property
    def scaled_root(self) -> np.ndarray:
        """The root is taken for each forecast, and apportioned to its steps by their squared errors."""
        squares = self.squared * _divide(1, self._scales.squared)
        root = np.sqrt(_divide(squares.sum(axis=1, keepdims=True), self.points.sum(axis=1, keepdims=True)))
        return squares * _divide(1, root)

    @property
    def pinball(self) -> np.ndarray:
        """Twice the mean over the levels, which makes it the absolute error for a median alone."""
        total = np.zeros(self._actual.shape)
        for index, level in enumerate(self._levels):
            residual = self._actual - self._quantiles[..., index]
            total += np.maximum(level * residual, (level - 1) * residual)
        return self._mask_missing(total * (2 / len(self._levels)))

    @property
    def covered(self) -> np.ndarray:
        low, high = (self._quantiles[..., end(self._levels)] for end in (np.argmin, np.argmax))
        return (low <= self._actual) & (self._actual <= high) & self.interval_points

    @property
    def interval_points(self) -> np.ndarray:
        return self.points & (len(self._levels) > 1)

    def _mask_missing(self, values: np.ndarray) -> np.ndarray:
        values[self.missing] = 0
        return values


def _divide(numerator: ArrayLike, denominator: np.ndarray, undefined: float = 0) -> np.ndarray:
    return np.divide(
        numerator, denominator, out=np.full(np.shape(denominator), float(undefined)), where=denominator > 0
    )
