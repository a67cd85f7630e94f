"""The blocks that one loader holds in memory at a given point of a run.

The smallest subsets stay for the whole run. The others rotate through a few slots, one shard at a time, in proportion
to their probability. All loaders hold the same shards and own different origins in them, so a machine downloads each
shard once. The content depends only on the seed, the loader and the rotation count, so there is no state to save.
"""

import weakref
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import NamedTuple

import numpy as np

from ..windows import Window
from .blocks import Block, ShardSlice, Split, read_block
from .mixture import Mixture
from .shard_cache import Shard

# A run starts with half of the slots, so that its first step waits for fewer downloads.
SLOTS, INITIAL_SLOTS = 8, 4
RESIDENT_BLOCKS = 2
GOLDEN_RATIO_STEP = (5**0.5 - 1) / 2


class Source(NamedTuple):
    label: str
    shard: Shard
    probability: float


class BlockPool:
    def __init__(
        self, mixture: Mixture, window: Window, max_variates: int, seed: int, loader: int, loader_count: int
    ) -> None:
        self.mixture, self.window, self.max_variates, self.seed = mixture, window, max_variates, (seed, loader)
        self.fractions = loader / loader_count, (loader + 1) / loader_count
        self.resident: list[Source] = []
        self.rotating: list[Source] = []
        self.block_values = mixture.settings.block_values
        free_bytes = RESIDENT_BLOCKS * self.block_values * np.float32().nbytes
        for subset in sorted(mixture.probabilities, key=lambda subset: subset.size):
            free_bytes -= subset.size
            for shard in subset.shards:
                source = Source(subset.label, shard, mixture.probabilities[subset] * shard.size / subset.size)
                (self.resident if free_bytes >= 0 else self.rotating).append(source)
        self._cumulative_probabilities = np.cumsum([source.probability for source in self.rotating])
        self._phase = np.random.default_rng(seed).random()
        self._resident_blocks: dict[Source, tuple[int, Block]] = {}
        self._slots: dict[int, AsyncResult[Block]] = {}
        # Its thread is a daemon, so a pending download does not delay the end of the run.
        self._reader = ThreadPool(1)
        weakref.finalize(self, self._reader.close)

    def get_blocks(self, rotation: int) -> list[tuple[Source, Block]]:
        """Return the non-empty blocks after `rotation` rotations, each of which replaces one slot's block."""
        blocks = [(source, self._get_resident_block(source, rotation // SLOTS)) for source in self.resident]
        if self.rotating:
            draws = range(max(rotation + INITIAL_SLOTS - SLOTS, 0), rotation + INITIAL_SLOTS)
            # The next rotation's block is read in the background, so a slow download need not stall training.
            self._slots = {
                draw: self._slots.get(draw)
                or self._reader.apply_async(self._read, (self._get_source(draw), draw, self.block_values))
                for draw in (*draws, draws.stop)
            }
            probability = self._cumulative_probabilities[-1] / len(draws)
            blocks += [
                (self._get_source(draw)._replace(probability=probability), self._slots[draw].get()) for draw in draws
            ]
        return [(source, block) for source, block in blocks if block]

    def _get_resident_block(self, source: Source, draw: int) -> Block:
        last_draw, block = self._resident_blocks.get(source, (draw, None))
        # A small file can decompress to more than its budget. It is then sampled again at each draw.
        if block is None or (block.max_key < 1 and last_draw != draw):
            block = self._read(source, draw, max(2 * source.shard.size, self.block_values // 8))
            self._resident_blocks[source] = draw, block
        return block

    def _get_source(self, draw: int) -> Source:
        # A low-discrepancy sequence approaches the probabilities far sooner than independent draws.
        position = (self._phase + draw * GOLDEN_RATIO_STEP) % 1 * self._cumulative_probabilities[-1]
        return self.rotating[np.searchsorted(self._cumulative_probabilities, position)]

    def _read(self, source: Source, draw: int, max_values: int) -> Block:
        shard_slice = ShardSlice(source.shard, *self.fractions)
        split: Split = "head" if self.mixture.holds_out_tails else "whole"
        return read_block(shard_slice, self.window, split, max_values, (*self.seed, draw), self.max_variates)
