"""Corrections to a network's forecast of a series that is mostly zeros.

With few sales, much of the mean lies beyond the highest trained quantile, so a network's mean is off by a factor of up
to four. And a network that scales by the context's tiny standard deviation can give vast upper quantiles.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import betaln, softmax

from ..data.tables import Panel
from ..models import Forecast, count_in_ranges
from .covariates.adjustment import BATCH_VALUE_COUNT, CovariateRegression

# No quantile exceeds this multiple of the context's maximum plus the median.
MAX_QUANTILE_RATIO = 2
# An intermittent context is sparse if at most this fraction of it is nonzero, or at most this many values.
MAX_SPARSE_FRACTION, MAX_SPARSE_COUNT = 0.2, 24
# A median counts as a sale from this fraction of the context's mean sale.
MIN_SALE_FRACTION = 0.25
# The fractions of the history that may follow a change in the rate of sales. The first stands for no change.
SUFFIX_FRACTIONS = 0.7 ** np.arange(12)
CHANGE_PROBABILITY = 0.25
MIN_SUFFIX_LENGTH = 12


def correct_intermittent_forecasts(
    forecast: Forecast, panel: Panel, series: np.ndarray, cutoffs: np.ndarray, context_length: int
) -> Forecast:
    """Correct the pairs whose context is non-negative, has a sale, and is at least half zeros.

    Their quantiles are bounded by the context's maximum. Those of them that are sparse get the history's mean.
    """
    zero_counts = count_in_history(panel.values == 0, panel, series, cutoffs, context_length)
    if not zero_counts.any():
        return forecast
    sale_counts, negative_counts = (
        count_in_history(flags, panel, series, cutoffs, context_length)
        for flags in (panel.values > 0, panel.values < 0)
    )
    is_intermittent = (negative_counts == 0) & (sale_counts > 0) & (sale_counts <= zero_counts)
    if not len(pairs := np.flatnonzero(is_intermittent)):
        return forecast
    mean, quantiles = forecast.mean.copy(), forecast.quantiles
    ends = panel.offsets[series[pairs]] + cutoffs[pairs]
    maxima = _compute_range_maxima(panel.values, ends - np.minimum(cutoffs[pairs], context_length), ends)
    bounds = np.full_like(mean, np.inf)
    bounds[pairs] = MAX_QUANTILE_RATIO * (maxima[:, None] + np.abs(forecast.point[pairs]))
    if quantiles is not None:
        quantiles = np.minimum(quantiles, bounds[..., None])
    max_sparse_counts = np.maximum(MAX_SPARSE_FRACTION * (sale_counts + zero_counts), MAX_SPARSE_COUNT)
    is_sparse = is_intermittent & (sale_counts <= max_sparse_counts)
    for batch, estimate, is_predictable in _iter_mean_estimates(
        forecast.point, panel, series, cutoffs, np.flatnonzero(is_sparse), context_length
    ):
        mean[batch] = np.where(is_predictable, mean[batch], estimate)
    return replace(forecast, mean=np.minimum(mean, bounds), quantiles=quantiles)


def count_in_history(
    flags: np.ndarray, panel: Panel, series: np.ndarray, cutoffs: np.ndarray, context_length: int
) -> np.ndarray:
    """Count the flagged values among the last `context_length` steps before each cutoff."""
    ends = panel.offsets[series] + cutoffs
    return count_in_ranges(flags, ends - np.clip(cutoffs, 0, context_length), ends)


def _compute_range_maxima(values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    # `reduceat` also reduces the values between two ranges, which are few only if the ranges are sorted.
    order, maxima = np.argsort(starts), np.empty(len(starts))
    maxima[order] = np.fmax.reduceat(np.append(values, 0), np.ravel([starts[order], ends[order]], "F"))[::2]
    return maxima


def _iter_mean_estimates(
    medians: np.ndarray,
    panel: Panel,
    series: np.ndarray,
    cutoffs: np.ndarray,
    sparse_pairs: np.ndarray,
    context_length: int,
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield batches of `sparse_pairs`, their (pairs, horizon) means, and a mask of the steps that the model predicts.

    The model predicts a step if the intervals between sales repeat, or if its median is a sale.
    """
    if not len(sparse_pairs):
        return
    horizon = medians.shape[1]
    regression = CovariateRegression(panel, context_length) if panel.covariates else None
    lengths = np.minimum(cutoffs, context_length)
    term_count = regression.term_count if regression else 1
    size = max(BATCH_VALUE_COUNT // (term_count * (lengths[sparse_pairs].max() + horizon + term_count)), 1)
    for pairs in np.array_split(sparse_pairs, -(-len(sparse_pairs) // size)):
        steps, future_steps = np.arange(lengths[pairs].max()), lengths[pairs, None] + np.arange(horizon)
        starts = panel.offsets[series[pairs]] + cutoffs[pairs] - lengths[pairs]
        values = panel.values.take(starts[:, None] + steps, mode="clip")
        is_observed = (steps < lengths[pairs, None]) & ~np.isnan(values)
        is_sale = is_observed & (values > 0)
        predicts_sale = medians[pairs] > MIN_SALE_FRACTION * values.mean(axis=1, where=is_sale, keepdims=True)
        if regression:
            values, effect = regression.adjust_series(series[pairs], cutoffs[pairs], future_steps.max() + 1)
        level = _estimate_level(np.where(is_observed, values[:, : len(steps)], 0), is_observed, is_sale)
        estimate = level[:, None] * _estimate_seasonal_factors(is_observed, is_sale, panel.season_length, future_steps)
        if regression:
            estimate = effect.select(np.arange(len(pairs))[:, None], future_steps).restore(estimate).clip(min=0)
        yield pairs, estimate, predicts_sale | _find_regular_rows(is_sale)[:, None]


def _estimate_level(values: np.ndarray, is_observed: np.ndarray, is_sale: np.ndarray) -> np.ndarray:
    """Average the means of each row's suffixes, by the posterior probability that the rate of sales changed there."""
    ranks = is_observed[:, ::-1].cumsum(axis=1)[:, ::-1]
    counts = np.ceil(ranks[:, :1] * SUFFIX_FRACTIONS).clip(min=MIN_SUFFIX_LENGTH).clip(max=ranks[:, :1])
    sales, sums = (
        np.stack([array.sum(axis=1, where=ranks <= count[:, None]) for count in counts.T], axis=1)
        for array in (is_sale, values)
    )
    # The beta-binomial likelihood of both segments, under Jeffreys' prior.
    segments = (sales, counts), (sales[:, :1] - sales, counts[:, :1] - counts)
    log_likelihood = sum(betaln(sale_count + 0.5, count - sale_count + 0.5) for sale_count, count in segments)
    # A change is equally probable at every step, so a suffix's prior is proportional to its length.
    prior = np.append(1 - CHANGE_PROBABILITY, CHANGE_PROBABILITY * SUFFIX_FRACTIONS[1:] / SUFFIX_FRACTIONS[1:].sum())
    return (softmax(log_likelihood + np.log(prior), axis=1) * sums / counts).sum(axis=1)


def _estimate_seasonal_factors(
    is_observed: np.ndarray, is_sale: np.ndarray, season: int, future_steps: np.ndarray
) -> np.ndarray:
    """Return the relative rate of sales at each future step's phase, shrunk to 1 as far as chance explains it."""
    season = min(season, future_steps.max() + 1)
    counts, sales = (
        np.pad(flags, ((0, 0), (0, -flags.shape[1] % season))).reshape(len(flags), -1, season).sum(axis=1)
        for flags in (is_observed, is_sale)
    )
    expected = counts * sales.sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True)
    excess = np.divide(sales - expected, expected, out=np.zeros_like(expected), where=counts > 0)
    chi_square, phase_count = (expected * excess**2).sum(axis=1), np.count_nonzero(counts, axis=1)
    shrinkage = 1 - phase_count / np.maximum(chi_square, phase_count)
    return 1 + shrinkage[:, None] * np.take_along_axis(excess, future_steps % season, axis=1)


def _find_regular_rows(is_sale: np.ndarray) -> np.ndarray:
    """Return a mask of the rows in which most intervals between sales equal the one before: periods, or bursts."""
    rows, steps = np.nonzero(is_sale)
    repeats = (rows[2:] == rows[:-2]) & (np.diff(steps, 2) == 0)
    return 2 * np.bincount(rows[2:][repeats], minlength=len(is_sale)) > np.maximum(is_sale.sum(axis=1) - 2, 2)
