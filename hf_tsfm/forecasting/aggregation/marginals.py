"""The forecast distribution of each step alone: its quantiles, its support and its distribution function."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit, logit

from ...models import Forecast, compute_lower_bounds, count_in_ranges
from ..calibration.conformal import forecast_calibrated
from ..forecaster import DEFAULT_LEVELS, Forecaster
from ..tails import has_tails

DENSE_LEVELS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99)
MAX_SPARSE_MEAN = 2


@dataclass(frozen=True)
class Marginals:
    """Forecasts of (series, cutoff) pairs.

    Args:
        point: (pairs, horizon). The mean, unless the option `point` is "median".
        quantiles: (pairs, horizon, len(levels)). A point model has no levels.
        lower_bounds: (pairs,), 0 or -inf.
        is_integer: (pairs,), whether every value up to the cutoff is a whole number.
    """

    point: np.ndarray
    quantiles: np.ndarray
    levels: tuple[float, ...]
    lower_bounds: np.ndarray
    is_integer: np.ndarray

    @property
    def is_sparse(self) -> np.ndarray:
        """(pairs,), whether a series counts events that are expected fewer than `MAX_SPARSE_MEAN` times per step."""
        return self.is_integer & (np.abs(self.point).mean(axis=1) < MAX_SPARSE_MEAN)

    def select(self, pairs: np.ndarray) -> Self:
        return type(self)(
            self.point[pairs], self.quantiles[pairs], self.levels, self.lower_bounds[pairs], self.is_integer[pairs]
        )

    def move_to(self, point: np.ndarray) -> Self:
        """Shift the distributions to `point`. Non-negative ones are scaled below it, so zero keeps its probability."""
        is_scaled = (self.lower_bounds == 0)[:, None, None] & (self.quantiles < self.point[..., None])
        weights = np.divide(self.quantiles, self.point[..., None], out=np.ones_like(self.quantiles), where=is_scaled)
        return replace(self, point=point, quantiles=self.quantiles + weights * (point - self.point)[..., None])

    def compute_probabilities(self, values: np.ndarray) -> np.ndarray:
        """Return the probability integral transform of `values`, (pairs, horizon); for counts, its midpoint."""
        half_width = 0.5 * self.is_integer[:, None]
        return (self._compute_cdf(values - half_width) + self._compute_cdf(values + half_width)) / 2

    def _compute_cdf(self, values: np.ndarray) -> np.ndarray:
        """Invert `tails.compute_quantiles`. A value equal to several quantiles gets the middle of their levels."""
        quantiles, levels = np.moveaxis(self.quantiles, -1, 0), np.array(self.levels)
        median = quantiles[np.abs(levels - 0.5).argmin()]
        with np.errstate(all="ignore"):
            fractions = np.nan_to_num((values - quantiles[:-1]) / np.diff(quantiles, axis=0), nan=0.5).clip(0, 1)
            probabilities = levels[0] + np.tensordot(np.diff(levels), fractions, 1)
            for end, is_outside in ((0, values < quantiles[0]), (-1, values > quantiles[-1])):
                distance = np.abs((values - median) / (quantiles[end] - median))
                probabilities[is_outside] = expit(logit(levels[end]) * distance[is_outside])
        probabilities[values < self.lower_bounds[:, None]] = 0
        return np.where(np.isnan(values), np.nan, probabilities)


def predict_marginals(
    forecaster: Forecaster, series: np.ndarray, cutoffs: np.ndarray, horizon: int, calibrate: bool = False
) -> Marginals:
    """Forecast at `get_marginal_levels` or, with `calibrate`, at the default and requested levels."""
    if calibrate:
        levels = sorted({*DEFAULT_LEVELS, *(forecaster.options.quantile_levels or ())})
        forecast = forecast_calibrated(forecaster, series, cutoffs, horizon, levels)
    else:
        forecast = forecaster.predict_at_cutoffs(series, cutoffs, horizon, get_marginal_levels(forecaster))
    return build_marginals(forecaster, series, cutoffs, forecast)


def get_marginal_levels(forecaster: Forecaster) -> list[float]:
    """Return the model's levels, with `DENSE_LEVELS` and the requested ones if its tails can be extrapolated."""
    levels = list(forecaster.capabilities.quantile_levels or ())
    return sorted({*levels, *DENSE_LEVELS, *forecaster.levels}) if has_tails(levels) else levels


def build_marginals(forecaster: Forecaster, series: np.ndarray, cutoffs: np.ndarray, forecast: Forecast) -> Marginals:
    panel, options, starts = forecaster.panel, forecaster.options, forecaster.panel.offsets[series]
    return Marginals(
        forecast.point if options.point == "median" else _estimate_mean(forecaster, series, cutoffs, forecast),
        np.empty((*forecast.point.shape, 0)) if forecast.quantiles is None else forecast.quantiles,
        tuple(forecast.quantile_levels or ()),
        compute_lower_bounds(panel.values, panel.offsets, series, cutoffs, forecaster.context, options.non_negative),
        count_in_ranges(np.floor(panel.values) < panel.values, starts, starts + cutoffs) == 0,
    )


def _estimate_mean(forecaster: Forecaster, series: np.ndarray, cutoffs: np.ndarray, forecast: Forecast) -> np.ndarray:
    """Integrate the quantiles if the model was trained on nearly all levels, and the series is not intermittent.

    A separate mean head can miss a sharp season that the quantiles follow.
    """
    capabilities, levels = forecaster.capabilities, np.array(forecast.quantile_levels or ())
    trained_levels = () if capabilities.supports_any_quantile_level else capabilities.quantile_levels
    if not trained_levels or trained_levels[0] > DENSE_LEVELS[0] or trained_levels[-1] < DENSE_LEVELS[-1]:
        return forecast.mean
    mean = forecast.quantiles @ np.diff([0, *(levels[1:] + levels[:-1]) / 2, 1])
    return np.where(forecaster.find_intermittent(series, cutoffs)[:, None], forecast.mean, mean)
