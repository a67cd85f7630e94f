"""Sample a table's series up to each cutoff time, and estimate a short series' error scale from that pool."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ..data.tables import Panel
from ..models.histories import MAX_ABSOLUTE_VALUE, MAX_UNINFORMATIVE_COUNT

POOL_SERIES = 128
MAX_POOL_COUNT = 256
SCALE_WINDOW_LENGTH = 128


class Pools(NamedTuple):
    """Pool p is the next `sizes[p]` entries of `series`, each known for its first `lengths` steps.

    `pool_indices` holds the pool of each (series, cutoff) pair, whose time is never later than the pair's cutoff.
    """

    series: np.ndarray
    lengths: np.ndarray
    sizes: np.ndarray
    pool_indices: np.ndarray


def sample_pools(panel: Panel, series: np.ndarray, cutoffs: np.ndarray, min_length: int, max_size: int) -> Pools:
    """For each cutoff time, take a fixed sample of the series that have at least `min_length` steps by then."""
    cutoff_times = panel.get_timestamps(series, cutoffs - 1)
    times = cutoff_times.unique().sort_values()
    times = times[:: -(-len(times) // MAX_POOL_COUNT)]
    candidates = np.random.default_rng(0).permutation(len(panel))
    candidates = candidates[panel.lengths[candidates] >= min_length]
    ready_times = panel.get_timestamps(candidates, min_length - 1)
    pools = [candidates[ready_times <= time][:max_size] for time in times]
    sizes, members = np.array([len(pool) for pool in pools]), np.concatenate(pools)
    lengths = np.minimum(panel.count_steps_until(members, times.repeat(sizes)), panel.lengths[members])
    return Pools(members, lengths, sizes, times.searchsorted(cutoff_times, "right") - 1)


def estimate_pooled_std(panel: Panel, series: np.ndarray, cutoffs: np.ndarray, horizon: int) -> np.ndarray:
    """Return the (pairs, horizon) standard deviation of a last-value forecast's error, or NaN if nothing varies.

    It is the median over the pool, relative to each series' level, and preferably over series of the same target.
    It grows like a random walk's until it reaches that of two independent values. A series at zero takes the pool's
    level.
    """
    pools = sample_pools(panel, series, cutoffs, MAX_UNINFORMATIVE_COUNT + 1, POOL_SERIES)
    values = _read_recent_values(panel, pools.series, pools.lengths)
    level = values.abs().mean(axis=1)
    step_std = values.ffill(axis=1).diff(axis=1).where(values.notna()).pow(2).mean(axis=1) ** 0.5
    max_std = np.maximum(2**0.5 * values.std(axis=1), step_std)
    statistics = pd.DataFrame({"level": level, "step": step_std / level, "max": max_std / level}).where(step_std > 0)

    targets, member_pools = pd.factorize(panel.keys["target"])[0], np.arange(len(pools.sizes)).repeat(pools.sizes)
    medians = statistics.groupby([member_pools, targets[pools.series]]).median()
    of_target = medians.reindex(pd.MultiIndex.from_arrays([pools.pool_indices, targets[series]])).to_numpy()
    of_pool = statistics.groupby(member_pools).median().reindex(pools.pool_indices).to_numpy()
    pool_level, relative_step, relative_max = np.where(np.isnan(of_target), of_pool, of_target).T[..., None]
    own_level = _read_recent_values(panel, series, cutoffs).abs().mean(axis=1).to_numpy()[:, None]
    relative_std = np.minimum(relative_step * np.sqrt(np.arange(1, horizon + 1)), relative_max)
    return np.where(own_level > 0, own_level, pool_level) * relative_std


def _read_recent_values(panel: Panel, series: np.ndarray, ends: np.ndarray) -> pd.DataFrame:
    steps = ends[:, None] + np.arange(-min(SCALE_WINDOW_LENGTH, ends.max(initial=1)), 0)
    values = panel.values.take(panel.offsets[series, None] + steps, mode="clip")
    return pd.DataFrame(np.where((steps >= 0) & (np.abs(values) <= MAX_ABSOLUTE_VALUE), values, np.nan))
