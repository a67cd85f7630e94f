"""The quantile function of a forecast: linear between the model's levels, with logistic tails beyond them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logit

# A network's errors have heavier tails than a logistic distribution, and more so from a short history.
MIN_TAIL_FACTOR, MAX_TAIL_FACTOR, TAIL_FACTOR_STEPS = 1.15, 5, 24


def has_tails(levels: Sequence[float]) -> bool:
    """Return whether the ascending `levels` lie on both sides of 0.5, which extrapolating the tails requires."""
    return len(levels) > 0 and levels[0] < 0.5 < levels[-1]


def compute_tail_factors(history_lengths: np.ndarray) -> np.ndarray:
    """Return the `tail_factor` of `compute_quantiles` for a network's forecasts from histories of these lengths."""
    return np.minimum(MIN_TAIL_FACTOR + TAIL_FACTOR_STEPS / history_lengths, MAX_TAIL_FACTOR)


def compute_quantiles(
    quantiles: np.ndarray, levels: Sequence[float], probabilities: ArrayLike, tail_factor: np.ndarray | float = 1
) -> np.ndarray:
    """Evaluate the quantile function at any probabilities in (0, 1).

    Each tail is that of the logistic distribution through the median and the outermost quantile on its side, so the
    result is continuous and non-decreasing in the probability. The non-negativity clamp is the caller's.

    Args:
        quantiles: (..., len(levels)), non-decreasing along the last axis.
        levels: Ascending, with at least one level on each side of 0.5.
        probabilities: (count,), or (..., count) to evaluate each distribution at its own probabilities.
        tail_factor: Multiplies each distance beyond the outermost quantile. It is broadcast to the result.

    Returns:
        (..., count)
    """
    if not has_tails(levels):
        raise ValueError(f"Tail extrapolation needs a quantile level on each side of 0.5, not {list(levels)}.")
    probabilities = np.asarray(probabilities, dtype=np.float64)
    nearest = np.clip(probabilities, levels[0], levels[-1])
    inside, median = _interpolate(quantiles, levels, nearest), _interpolate(quantiles, levels, np.array([0.5]))
    stretch = np.divide(logit(probabilities), logit(nearest), out=np.ones_like(nearest), where=nearest != 0.5)
    return inside + tail_factor * (stretch - 1) * (inside - median)


def _interpolate(quantiles: np.ndarray, levels: Sequence[float], probabilities: np.ndarray) -> np.ndarray:
    position = np.interp(probabilities, levels, np.arange(len(levels)))
    position = position.reshape((1,) * (quantiles.ndim - position.ndim) + position.shape)
    low, high = (np.take_along_axis(quantiles, bound(position).astype(np.intp), -1) for bound in (np.floor, np.ceil))
    return low + (high - low) * (position % 1)
