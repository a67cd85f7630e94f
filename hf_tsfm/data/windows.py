"""Training windows, extracted from flat series values one batch at a time."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..utils.arrays import compute_offsets

CANDIDATES_PER_WINDOW = 4
RECENT_FRACTION = 0.25


@dataclass(frozen=True)
class Window:
    """`context` steps before an origin, then `horizon` steps from it."""

    context: int
    horizon: int

    @property
    def length(self) -> int:
        return self.context + self.horizon

    def extract(self, values: np.ndarray, origins: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return (origins, length, ...), with NaN outside each origin's own series, `values[start:stop]`."""
        indices = origins[:, None] + np.arange(-self.context, self.horizon)
        windows = values.take(indices, axis=0, mode="clip")
        windows[(indices < starts[:, None]) | (indices >= stops[:, None])] = np.nan
        return windows


class WindowBatch(NamedTuple):
    """(batch, length, channels) values, each window's series and cutoff, and the batch's random generator."""

    values: np.ndarray
    series: np.ndarray
    cutoffs: np.ndarray
    generator: np.random.Generator


@dataclass(frozen=True)
class WindowSampler:
    """Samples windows from the first `lengths[i]` steps of each series. A batch depends only on its index and rank.

    Args:
        values: (total, channels), all series concatenated.
        starts: The index of each series' first step in `values`.
        recent_starts: If given, `RECENT_FRACTION` of each batch has its cutoff at or after these steps.
        negated_fraction: The fraction of windows whose sign is flipped.
        target_count: How many of the first channels are targets; by default all.
    """

    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    window: Window
    batch_size: int
    seed: int = 0
    recent_starts: np.ndarray | None = None
    negated_fraction: float = 0.0
    target_count: int | None = None

    def sample_batch(self, index: int, rank: int = 0) -> WindowBatch:
        generator = np.random.default_rng([self.seed, index, rank])
        recent_count = 0 if self.recent_starts is None else int(RECENT_FRACTION * self.batch_size)
        samples = [self._sample_origins(generator, self._origin_offsets, self.batch_size - recent_count)]
        if recent_count:
            samples.append(self._sample_origins(generator, self._recent_origin_offsets, recent_count))
        series, origins = np.concatenate(samples, axis=1)
        starts = self.starts[series]
        windows = self.window.extract(self.values, origins, starts, starts + self.lengths[series])
        windows[: int(self.negated_fraction * self.batch_size)] *= -1
        return WindowBatch(windows, series, origins - starts, generator)

    @cached_property
    def _origin_offsets(self) -> np.ndarray:
        # A context of a few points has no reliable scale, so each has at least half of the available length.
        half_lengths = np.minimum(self.window.context, self.lengths - self.window.horizon) // 2
        return self._count_origins(np.maximum(half_lengths, np.minimum(self.lengths, self.window.context) // 4))

    @cached_property
    def _recent_origin_offsets(self) -> np.ndarray:
        return self._count_origins(np.asarray(self.recent_starts))

    def _count_origins(self, first_cutoffs: np.ndarray) -> np.ndarray:
        """Return the cumulative number of origins over the series."""
        return compute_offsets(np.maximum(self.lengths - np.maximum(first_cutoffs, 1), 0))

    def _sample_origins(self, generator: np.random.Generator, offsets: np.ndarray, count: int) -> np.ndarray:
        """Return (2, count): series indices, and their origins as indices into `values`."""
        candidates = generator.integers(offsets[-1], size=CANDIDATES_PER_WINDOW * count)
        series = np.searchsorted(offsets, candidates, side="right") - 1
        origins = self.starts[series] + self.lengths[series] - (offsets[series + 1] - candidates)
        # An origin inside a gap may have no target to predict, so it is selected last.
        selected = np.argsort(np.isnan(self.values[origins, : self.target_count]).all(axis=1), kind="stable")[:count]
        return np.stack([series[selected], origins[selected]])
