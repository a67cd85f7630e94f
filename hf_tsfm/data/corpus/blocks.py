"""Blocks: the in-memory sample of one shard, from which training windows are drawn.

Every step but the first of a group is the forecast origin of one window. A block holds segments of groups, each with
a range of origins and the steps that their windows reach.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...utils.arrays import compute_offsets, concatenate_ranges
from ..variates import PAST_COVARIATE, TARGET
from ..windows import Window
from .shard_cache import Shard
from .shards import Variates, iter_variates

TAIL_FRACTION = 0.1
WINDOWS_PER_SEGMENT = 12
MAX_CANDIDATES = 2**20
MAX_RESAMPLING_FACTOR = 3.0

# Windows may read from `start` to `stop`, and their origins lie from `first` to `last`. Sampling keeps low keys.
BOUNDS = ("start", "stop", "first", "last")
SEGMENT_DTYPE = np.dtype([*((bound, int) for bound in BOUNDS), ("group", int), ("sample_key", float)])

Split = Literal["whole", "head", "tail"]


@dataclass(frozen=True)
class ShardSlice:
    """The origins of a shard that one loader owns: from `low` to `high`, as fractions of each record batch."""

    shard: Shard
    low: float = 0.0
    high: float = 1.0


@dataclass(frozen=True)
class Block:
    """`values` is (steps, variates) and `roles` (segments, variates). Keys from `max_key` up were sampled out."""

    values: np.ndarray
    segments: np.ndarray
    roles: np.ndarray
    max_key: float = 1.0

    def __bool__(self) -> bool:
        return len(self.segments) > 0

    def draw(
        self, rng: np.random.Generator, count: int, window: Window, resampled_fraction: float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return windows (count, variates, time) and their roles. Origins are uniform over the observed steps."""
        ends = np.cumsum(self.segments["last"] - self.segments["first"])
        indices = origins = np.empty(0, int)
        candidate_count = count
        while len(origins) < count:
            candidate_count = min(2 * candidate_count, MAX_CANDIDATES)
            drawn = rng.integers(ends[-1], size=candidate_count)
            segments = np.searchsorted(ends, drawn, side="right")
            candidates = self.segments["last"][segments] - (ends[segments] - drawn)
            is_observed = ~np.isnan(self.values[candidates, 0])
            indices, origins = np.append(indices, segments[is_observed]), np.append(origins, candidates[is_observed])
        segments, origins = self.segments[indices[:count]], origins[:count]
        windows = window.extract(self.values, origins, segments["start"], segments["stop"])
        if resampled_fraction:
            chosen = rng.random(count) < resampled_fraction
            factors = MAX_RESAMPLING_FACTOR ** rng.uniform(-1, 1, (chosen.sum(), 1))
            positions = origins[chosen, None] + factors * np.arange(-window.context, window.horizon)
            windows[chosen] = self._interpolate(positions, segments[chosen, None])
        return windows.swapaxes(1, 2), self.roles[indices[:count]]

    def _interpolate(self, positions: np.ndarray, segments: np.ndarray) -> np.ndarray:
        below, above = np.floor(positions).astype(int), np.ceil(positions).astype(int)
        values, following = (self.values.take(indices, axis=0, mode="clip") for indices in (below, above))
        values += (following - values) * (positions - below)[..., None]
        values[(below < segments["start"]) | (above >= segments["stop"])] = np.nan
        return values


def read_block(
    shard_slice: ShardSlice, window: Window, split: Split, max_values: int, seed: Sequence[int], max_variates: int = 1
) -> Block:
    """Read a shard once and keep a uniform sample of about `max_values` values, holding a few times that at most."""
    rng = np.random.default_rng(seed)
    blocks = [Block(np.empty((0, 1), np.float32), np.empty(0, SEGMENT_DTYPE), np.empty((0, 1), int))]
    for variates in iter_variates(shard_slice.shard, max_variates, rng):
        segments = _plan_segments(variates.lengths[:, 0], shard_slice, window, split)
        segments["sample_key"] = rng.random(len(segments))
        segments = segments[segments["sample_key"] < blocks[0].max_key]
        kept, max_key = _sample_segments(segments, max_values // variates.roles.shape[1])
        if len(kept):
            blocks.append(_gather_block(variates, segments[kept], max_key))
        if sum(block.values.size for block in blocks) > 1.5 * max_values:
            blocks = [_merge_blocks(blocks, max_values)]
    return _merge_blocks(blocks, max_values)


def _plan_segments(lengths: np.ndarray, shard_slice: ShardSlice, window: Window, split: Split) -> np.ndarray:
    """Cut the slice's origins into segments, whose bounds count from the start of their group."""
    tail_starts = lengths - np.ceil(TAIL_FRACTION * lengths).astype(int)
    firsts = np.maximum(tail_starts, 1) if split == "tail" else np.ones_like(lengths)
    stops = tail_starts if split == "head" else lengths
    origin_counts = np.maximum(stops - firsts, 0)
    offsets = compute_offsets(origin_counts)
    fractions = shard_slice.low, shard_slice.high
    low, high = (np.clip(int(fraction * offsets[-1]) - offsets[:-1], 0, origin_counts) for fraction in fractions)

    max_origins = WINDOWS_PER_SEGMENT * window.length
    counts = -(-(high - low) // max_origins)
    segments = np.empty(counts.sum(), SEGMENT_DTYPE)
    segments["group"] = groups = np.repeat(np.arange(len(lengths)), counts)
    segments["first"] = (firsts + low)[groups] + max_origins * concatenate_ranges(np.zeros_like(counts), counts)
    segments["last"] = np.minimum(segments["first"] + max_origins, (firsts + high)[groups])
    segments["start"] = np.maximum(segments["first"] - window.context, 0)
    segments["stop"] = np.minimum(segments["last"] - 1 + window.horizon, stops[groups])
    return segments


def _sample_segments(segments: np.ndarray, max_steps: int) -> tuple[np.ndarray, float]:
    """Return the indices of the lowest keys, up to about `max_steps`, and the lowest key that is left out."""
    order = np.argsort(segments["sample_key"])
    count = np.searchsorted(np.cumsum((segments["stop"] - segments["start"])[order]), max_steps) + 1
    return order[:count], segments["sample_key"][order[count]] if count < len(order) else 1.0


def _pack_segments(segments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the segments moved so that they lie end to end, and the index that each new step comes from."""
    sizes, packed = segments["stop"] - segments["start"], segments.copy()
    for bound in BOUNDS:
        packed[bound] += compute_offsets(sizes)[:-1] - segments["start"]
    return packed, concatenate_ranges(segments["start"], sizes)


def _gather_block(variates: Variates, segments: np.ndarray, max_key: float) -> Block:
    """Copy the segments as float32, with NaN for infinities. Those with no observed origin get no windows."""
    packed, steps = _pack_segments(segments)
    sizes, groups = packed["stop"] - packed["start"], segments["group"]
    values = np.full((len(steps), variates.roles.shape[1]), np.nan, np.result_type(*variates.values, np.float32))
    for variate, output in enumerate(values.T):
        indices = steps + variates.starts[groups, variate].repeat(sizes)
        is_inside = steps < variates.lengths[groups, variate].repeat(sizes)
        for column in np.unique(variates.columns[groups, variate]):
            mask = is_inside & (variates.columns[groups, variate] == column).repeat(sizes)
            output[mask] = variates.values[column][indices[mask]]
    with np.errstate(over="ignore", invalid="ignore"):
        if values.dtype != np.float32:
            # Models ignore a series' level, so one that would absorb float32's precision is subtracted.
            low, high = (extreme.reduceat(values, packed["start"]) for extreme in (np.fmin, np.fmax))
            values = (values - np.where(np.abs(low) > 1e3 * (high - low), low, 0).repeat(sizes, 0)).astype(np.float32)
    values[np.isinf(values)] = np.nan
    bounds = np.column_stack([packed["first"], packed["last"]]).ravel()
    has_origin = np.logical_or.reduceat(np.append(~np.isnan(values[:, 0]), False), bounds)[::2]
    return Block(values, packed[has_origin], variates.roles[groups[has_origin]], max_key)


def _merge_blocks(blocks: list[Block], max_values: int) -> Block:
    width, max_key = max(block.roles.shape[1] for block in blocks), min(block.max_key for block in blocks)

    def stack(arrays: list[np.ndarray], fill: float) -> np.ndarray:
        return np.vstack(
            [np.pad(array, ((0, 0), (0, width - array.shape[1])), constant_values=fill) for array in arrays]
        )

    segments = np.concatenate([block.segments for block in blocks])
    offsets = compute_offsets(np.array([len(block.values) for block in blocks]))[:-1]
    for bound in BOUNDS:
        segments[bound] += offsets.repeat([len(block.segments) for block in blocks])
    candidates = np.flatnonzero(segments["sample_key"] < max_key)
    kept, next_key = _sample_segments(segments[candidates], max_values // width)
    packed, steps = _pack_segments(segments[candidates[kept]])
    values = stack([block.values for block in blocks], np.nan)[steps]
    roles = stack([block.roles for block in blocks], PAST_COVARIATE)[candidates[kept]]
    return Block(values, packed, roles, min(max_key, next_key))


def select_variates(
    rng: np.random.Generator, windows: np.ndarray, roles: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Keep a random target and, at random, up to `count - 1` other variates of each of (windows, variates, time)."""
    if count >= roles.shape[1]:
        return windows, roles
    keys = rng.random(roles.shape)
    keys[np.arange(len(keys)), (keys + (roles == TARGET)).argmax(1)] = -1
    kept = np.argsort(keys, 1)[:, :count]
    return np.take_along_axis(windows, kept[..., None], 1), np.take_along_axis(roles, kept, 1)
