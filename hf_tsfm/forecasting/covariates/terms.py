"""The regression terms of a covariate: a spline for numbers, and indicators for categories.

Arrays are (fits, steps[, terms]). `in_fit` marks the steps that a fit may learn from.
"""

from typing import NamedTuple

import numpy as np

from .ridge import invert_or_zero

# Distances are in standard deviations of the covariate. Knots are relative to its mean.
KNOTS = np.array([-1.0, 0.0, 1.0])
SPLINE_TERM_COUNT = 2 + len(KNOTS)
# The slope at each end of the observed range is a secant over at least this distance.
MIN_SECANT_DISTANCE = 0.5
# An effect continues linearly for this many mean absolute deviations beyond the observed range, and then approaches
# twice that distance. The mean absolute deviation is small if only a few rows differ from the usual value.
MAX_LINEAR_DISTANCE = 2.5


class Spline(NamedTuple):
    """`terms` are evaluated at the covariate clipped to its observed range.

    `distances` (fits, steps, 2) is the bounded distance below and above that range, and `slopes` (fits, 2, terms) is
    the terms' outward slope at its lower and upper end.
    """

    terms: np.ndarray
    distances: np.ndarray
    slopes: np.ndarray


def build_spline(column: np.ndarray, in_fit: np.ndarray) -> Spline:
    """Build a linear term and, for more than two distinct values, a quadratic term and a corner at each knot.

    A missing value takes the last value before it.
    """
    last_present = np.maximum.accumulate(np.where(np.isnan(column), 0, np.arange(column.shape[1])), axis=1)
    column = np.take_along_axis(column, last_present, axis=1)
    observed = in_fit & ~np.isnan(column)
    # Subtracting an observed value first makes a constant column exactly zero.
    column = column - np.take_along_axis(column, observed.argmax(axis=1)[:, None], axis=1)
    column = np.nan_to_num(column - compute_masked_mean(column, observed))
    scaled = column * invert_or_zero(np.sqrt(compute_masked_mean(np.square(column), observed)))

    low, high = (reduce(scaled, axis=1, keepdims=True, where=observed, initial=0) for reduce in (np.min, np.max))
    above_low = np.where(observed & (scaled >= low + MIN_SECANT_DISTANCE), scaled, high).min(axis=1, keepdims=True)
    below_high = np.where(observed & (scaled <= high - MIN_SECANT_DISTANCE), scaled, low).max(axis=1, keepdims=True)
    ends, inner = np.hstack([low, high]), np.hstack([above_low, below_high])
    is_curved = (observed & (low < scaled) & (scaled < high)).any(axis=1)
    slopes = _evaluate_basis(ends, is_curved) - _evaluate_basis(inner, is_curved)
    slopes *= invert_or_zero(np.abs(ends - inner))[..., None]

    linear_distance = MAX_LINEAR_DISTANCE * compute_masked_mean(np.abs(scaled), observed)[..., None]
    excess = np.stack([low - scaled, scaled - high], axis=-1).clip(min=0) * invert_or_zero(linear_distance)
    distances = linear_distance * np.where(excess > 1, 2 - invert_or_zero(excess), excess)
    return Spline(_evaluate_basis(scaled.clip(low, high), is_curved), distances, slopes)


def rank_categories(codes: np.ndarray, in_fit: np.ndarray) -> np.ndarray:
    """Number each fit's observed categories from 0. A missing or unobserved category gets -1."""
    present = ~np.isnan(codes)
    size = int(codes.max(where=present, initial=0)) + 1
    first_keys = size * np.arange(len(codes))[:, None]
    keys = np.where(present, first_keys + codes, -1)
    observed_keys = np.append(np.unique(keys[in_fit & present]), np.inf)
    indices = np.searchsorted(observed_keys, keys)
    return np.where(observed_keys[indices] == keys, indices - np.searchsorted(observed_keys, first_keys), -1)


def compute_masked_mean(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the mean over the masked steps, (fits, 1). It is zero where there are none."""
    return values.sum(axis=1, keepdims=True, where=mask) / np.maximum(mask.sum(axis=1, keepdims=True), 1)


def _evaluate_basis(scaled: np.ndarray, is_curved: np.ndarray) -> np.ndarray:
    linear = scaled[..., None]
    if not is_curved.any():
        return linear
    # The quadratic term is linear beyond two standard deviations, which limits an outlier's leverage.
    clipped = linear.clip(-2, 2)
    curves = np.concatenate([clipped * (2 * linear - clipped), np.abs(linear - KNOTS)], axis=-1)
    return np.concatenate([linear, curves * is_curved[:, None, None]], axis=-1)
