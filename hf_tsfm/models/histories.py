"""Rules for the history before a cutoff: validity, the context that is read, the clamp at zero, and a fallback scale.

History i is the first `cutoffs[i]` values of row `rows[i]`, in the flat `values` that `offsets` divides into rows.
"""

from collections.abc import Iterator

import numpy as np

from .request import MAX_HORIZON, count_in_ranges

# Sums of squares of larger values overflow float64.
MAX_ABSOLUTE_VALUE = 1e150
INVALID_VALUE_PROBLEM = f"has an infinite value, or one beyond ±{MAX_ABSOLUTE_VALUE:g}; use NaN for missing"
# After more equal values than this, the rule of succession gives a change a probability of at most 0.1.
MAX_UNINFORMATIVE_COUNT = 8
FALLBACK_COEFFICIENT_OF_VARIATION = 0.5


def has_invalid_value(values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return whether `values[start:end]` has an infinite or too large value, for each pair."""
    return count_in_ranges((values > MAX_ABSOLUTE_VALUE) | (values < -MAX_ABSOLUTE_VALUE), starts, ends) > 0


def iter_history_errors(
    values: np.ndarray, offsets: np.ndarray, rows: np.ndarray, cutoffs: np.ndarray, lookback: int = MAX_HORIZON
) -> Iterator[tuple[np.ndarray, str]]:
    """For each rule, yield a mask of the histories that violate it, and a predicate that describes the violation.

    A history needs an observed value in its last `lookback` steps.
    """
    starts, ends = offsets[rows], offsets[rows] + cutoffs
    yield (cutoffs < 0) | (ends > offsets[rows + 1]), "does not reach its cutoff"
    yield has_invalid_value(values, starts, ends), INVALID_VALUE_PROBLEM
    lengths = np.minimum(cutoffs, lookback)
    is_empty = count_in_ranges(np.isnan(values), ends - lengths, ends) == lengths
    yield is_empty & (cutoffs <= lookback), "has no value"
    yield is_empty & (cutoffs > lookback), f"has no value in its last {lookback:,} steps"


def locate_contexts(
    values: np.ndarray, row_starts: np.ndarray, cutoffs: np.ndarray, context_length: int, target_count: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first step and the end step of the context of each group.

    `row_starts` is (groups, variates), with the targets first. A context starts at an observed value. It ends at the
    cutoff, or after the targets' last value if the missing steps that follow it would fill over half of the context.
    """
    if not (is_missing := np.isnan(values)).any():
        return np.maximum(cutoffs - context_length, 0), cutoffs
    observed = np.concatenate([[-1], np.flatnonzero(~is_missing), [len(values)]])
    target_starts = row_starts[:, :target_count]
    last_indices = observed[np.searchsorted(observed[1:-1], target_starts + cutoffs[:, None])]
    observed_ends = np.maximum(last_indices + 1 - target_starts, 0).max(axis=1)
    end_steps = np.where(cutoffs - observed_ends > context_length // 2, observed_ends, cutoffs)
    earliest_steps = np.maximum(end_steps - context_length, 0)
    first_indices = observed[1 + np.searchsorted(observed[1:-1], row_starts + earliest_steps[:, None])]
    return np.clip((first_indices - row_starts).min(axis=1), earliest_steps, end_steps), end_steps


def compute_lower_bounds(
    values: np.ndarray,
    offsets: np.ndarray,
    rows: np.ndarray,
    cutoffs: np.ndarray,
    context_length: int,
    non_negative: str,
) -> np.ndarray:
    """Return 0 for each forecast that is clamped at zero, and -inf for the others."""
    bounds = np.full(len(rows), -np.inf if non_negative == "no" else 0.0)
    if non_negative == "auto" and (is_negative := values < 0).any():
        steps = locate_contexts(values, offsets[rows, None], cutoffs, context_length)
        bounds[count_in_ranges(is_negative, *(offsets[rows] + step for step in steps)) > 0] = -np.inf
    return bounds


def compute_fallback_std(
    values: np.ndarray, offsets: np.ndarray, rows: np.ndarray, cutoffs: np.ndarray, context_length: int
) -> np.ndarray:
    """Return a one-step standard deviation for each context that is short and constant, and 0 for the others.

    Such a context shows no variation, but is no evidence that there is none. Its level is the only available scale.
    """
    steps = locate_contexts(values, offsets[rows, None], cutoffs, context_length)
    starts, ends = (offsets[rows] + step for step in steps)
    is_missing = np.isnan(values)
    counts = ends - starts - count_in_ranges(is_missing, starts, ends)
    std = np.zeros(len(rows))
    if len(short := np.flatnonzero((counts > 0) & (counts <= MAX_UNINFORMATIVE_COUNT))):
        observed = np.flatnonzero(~is_missing)
        ranks = np.minimum(np.arange(MAX_UNINFORMATIVE_COUNT), counts[short, None] - 1)
        samples = values[observed[np.searchsorted(observed, starts[short])[:, None] + ranks]]
        levels = np.where(samples[:, 0] == 0, 1, np.abs(samples[:, 0]))
        is_constant = (samples == samples[:, :1]).all(axis=1)
        std[short] = is_constant * FALLBACK_COEFFICIENT_OF_VARIATION * levels / np.sqrt(counts[short])
    return std
