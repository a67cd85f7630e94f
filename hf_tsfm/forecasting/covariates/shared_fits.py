"""Choose the rows from which each cutoff's covariate effects are estimated, so that cutoffs can share an estimate."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ...data.tables import Panel
from ...models.request import count_in_ranges
from ...utils.arrays import concatenate_ranges

REFITS_PER_DOUBLING = 3
MIN_SHARED_FIT_LENGTH = 512
# A shared fit must have this fraction of the observations that a fit at the cutoff would have.
MIN_OBSERVATION_FRACTION = 0.5


def round_to_refit_points(cutoffs: np.ndarray) -> np.ndarray:
    """Round each cutoff down to a geometric grid, on which the history grows by a quarter from point to point."""
    exponents = np.floor(np.log2(cutoffs) * REFITS_PER_DOUBLING) / REFITS_PER_DOUBLING
    return np.floor(2**exponents).astype(np.int64)


def choose_fit_ends(groups: np.ndarray, cutoffs: np.ndarray, stride: int | None, context_length: int) -> np.ndarray:
    """Return the end of the regression's rows for each cutoff: the cutoff itself, unless it can share a forward pass.

    Cutoffs of a long series that are a multiple of `stride` apart share a pass only if they share the adjusted series.
    They use the fit at the earliest of them between two refit points.
    """
    can_share = (cutoffs >= MIN_SHARED_FIT_LENGTH) & (cutoffs <= context_length)
    if stride is None or not can_share.any():
        return cutoffs
    keys = [groups, can_share, cutoffs % stride, round_to_refit_points(cutoffs)]
    return np.where(can_share, pd.Series(cutoffs).groupby(keys).transform("min"), cutoffs)


def find_stale_fits(
    panel: Panel, series: np.ndarray, cutoffs: np.ndarray, fit_ends: np.ndarray, horizon: int, history_length: int
) -> np.ndarray:
    """Return a mask of the fits that have far fewer observations than a fit at their cutoff.

    Counted separately, at steps with an observed target, are all steps, each numeric covariate's changes, and each
    category that occurs within `horizon` steps of the cutoff. A fit reads `history_length` steps.
    """
    ends = np.stack([fit_ends, cutoffs])
    starts, ends = panel.offsets[series] + np.maximum(ends - history_length, 0), panel.offsets[series] + ends
    is_observed = ~np.isnan(panel.values)
    all_series = np.arange(len(panel)).repeat(panel.lengths)
    all_steps = concatenate_ranges(np.zeros_like(panel.lengths), panel.lengths)

    def is_deficient(counts: np.ndarray) -> np.ndarray:
        return counts[0] < MIN_OBSERVATION_FRACTION * counts[1]

    is_stale = is_deficient(count_in_ranges(is_observed, starts, ends))
    for covariates, lookahead in ((panel.covariates, horizon), (panel.past_covariates, 0)):
        if covariates is None:
            continue
        for index, categories in enumerate(covariates.categories):
            column = replace(covariates, values=covariates.values[:, index, None])
            values = np.nan_to_num(column.get_values(all_series, all_steps)[:, 0], nan=-1)
            if categories is None:
                is_change = (np.diff(values, prepend=0) != 0) & (all_steps > 0)
                is_stale |= is_deficient(count_in_ranges(is_change & is_observed, starts, ends))
                continue
            keys = np.sort(values[is_observed] * len(values) + np.flatnonzero(is_observed))
            steps = np.maximum(cutoffs[:, None] + np.arange(-horizon, lookahead), 0)
            first_keys = np.nan_to_num(column.get_values(series[:, None], steps)[..., 0], nan=-1) * len(values)
            first, last = (np.searchsorted(keys, first_keys + bounds[..., None]) for bounds in (starts, ends))
            is_stale |= is_deficient(last - first).any(axis=1)
    return is_stale
