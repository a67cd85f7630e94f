"""Pretraining batches, each a pure function of the seed, the batch index and the rank.

A loader draws the real windows on the host. Synthetic windows and augmentations are added on the training device.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..synthetic.augmentation import apply_mixup, draw_gaps
from ..synthetic.generators import generate_windows
from ..synthetic.sampler import Sampler, create_generator
from ..variates import PAST_COVARIATE, VariateWindows
from ..windows import Window
from .blocks import Block, select_variates
from .mixture import Mixture
from .pool import BlockPool
from .settings import BatchShape

# Synthetic windows are generated for several batches at once, about this many values, to amortize kernel launches.
SYNTHETIC_POOL_VALUES = {"cpu": 2**19, "cuda": 2**26}
MAX_POOLED_BATCHES = 64
REAL_STREAM, SYNTHETIC_STREAM, AUGMENTATION_STREAM = 1, 2, 3

# The seed, the windows and their generators' names.
SyntheticPool = tuple[tuple[int, ...], VariateWindows[Tensor], np.ndarray]


@dataclass(frozen=True)
class MixtureBatches:
    """Batch `index` has shape `shapes[index % len(shapes)]`, and is read by its rank's worker `index % workers`.

    Args:
        window: The longest context, and the horizon of every shape.
        batch_size: The univariate windows of the longest context in a batch. Other shapes hold as many values.
        max_masked_prefix: Up to this many first steps of each window are made missing.
        negated_fraction: The fraction of windows whose sign is flipped.
    """

    mixture: Mixture
    window: Window
    batch_size: int
    shapes: Sequence[BatchShape]
    seed: int = 0
    ranks: int = 1
    workers: int = 1
    max_masked_prefix: int = 0
    negated_fraction: float = 0.0
    _block_pools: dict[int, BlockPool] = field(default_factory=dict, init=False, repr=False)
    _synthetic_pools: dict[int, SyntheticPool] = field(default_factory=dict, init=False, repr=False)

    @property
    def max_variates(self) -> int:
        return max(shape.variates for shape in self.shapes)

    def __call__(self, index: int, rank: int = 0) -> dict[str, Any]:
        """Return the real windows of a batch, for `complete`."""
        batch: dict[str, Any] = {"index": index, "rank": rank, "sources": {}}
        if not (count := self._count_real_windows(index)):
            return batch
        rng = np.random.default_rng([self.seed, rank, index, REAL_STREAM])
        settings, shape = self.mixture.settings, self.shapes[index % len(self.shapes)]
        step, worker = divmod(index, self.workers)
        pool = self._get_block_pool(rank * self.workers + worker)
        if not (blocks := pool.get_blocks(step * self.batch_size // settings.windows_per_block)):
            raise ValueError(
                f"data_root={settings.data_root!r} has too few values for {self.ranks * self.workers} loader(s). "
                "Add series of at least three steps, or use fewer processes and workers."
            )
        probabilities = np.array([source.probability for source, _ in blocks])
        draw_counts = rng.multinomial(count, probabilities / probabilities.sum())
        parts, sources = [], Counter[str]()
        for (source, block), draw_count in zip(blocks, draw_counts, strict=True):
            if draw_count:
                parts.append(self._draw_windows(rng, block, draw_count, shape))
                sources[source.label] += int(draw_count)
        windows = VariateWindows(*map(np.concatenate, zip(*parts, strict=True)))
        return batch | windows._asdict() | {"sources": dict(sources)}

    def complete(self, batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
        """Return the model's inputs, (batch, time, variates), and `sources`, the window count of each source."""
        index, rank = batch["index"], batch["rank"]
        shape, settings = self.shapes[index % len(self.shapes)], self.mixture.settings
        # Other accelerators lack operators that the generators need.
        work_device = device if device.type in SYNTHETIC_POOL_VALUES else torch.device("cpu")
        parts, sources = [], Counter(batch["sources"])
        if sources:
            real = (torch.as_tensor(batch[name]).to(work_device, non_blocking=True) for name in VariateWindows._fields)
            parts.append(VariateWindows(*real))
        if count := self._count_windows(shape) - sum(sources.values()):
            windows, names = self._get_synthetic_windows(index, rank, count, work_device)
            parts.append(windows)
            sources.update({f"synthetic/{name}": int(n) for name, n in zip(*np.unique_counts(names), strict=True)})
        values, roles, group_ids = map(torch.cat, zip(*parts, strict=True))

        generator = create_generator([self.seed, rank, index, AUGMENTATION_STREAM], work_device)
        sampler = Sampler(generator, len(values), values.shape[2])
        if shape.variates == 1 and settings.mixup_share:
            values = apply_mixup(sampler, values[sampler.draw_uniform()[:, 0].argsort(), 0], settings.mixup_share)[
                :, None
            ]
        values = values * torch.where(sampler.draw_flag(self.negated_fraction), -1, 1)[..., None]
        prefix_length = sampler.draw_uniform(0, min(self.max_masked_prefix + 1, shape.context_length)).floor()
        values = values.masked_fill((sampler.time < prefix_length)[:, None], torch.nan)
        past, future = values.split([shape.context_length, self.window.horizon], 2)
        future = future.masked_fill(past.isnan().all(2, keepdim=True), torch.nan)
        inputs = {"past_values": past.mT, "future_values": future.mT}
        if shape.variates > 1:
            inputs |= {"variate_roles": roles, "group_ids": group_ids}
        return {name: tensor.to(device) for name, tensor in inputs.items()} | {"sources": dict(sources)}

    def _count_windows(self, shape: BatchShape) -> int:
        return max(self.batch_size * self.window.context // (shape.context_length * shape.variates), 1)

    def _count_real_windows(self, index: int) -> int:
        """Error diffusion meets `synthetic_share` over time, and varies each count by one at most."""
        occurrence, shape_index = divmod(index, len(self.shapes))
        fraction = 1 - self.mixture.settings.synthetic_share if self.mixture.probabilities else 0
        mean = fraction * self._count_windows(self.shapes[shape_index])
        return int((occurrence + 1) * mean) - int(occurrence * mean)

    def _get_block_pool(self, loader: int) -> BlockPool:
        if loader not in self._block_pools:
            pool = BlockPool(
                self.mixture, self.window, self.max_variates, self.seed, loader, self.ranks * self.workers
            )
            self._block_pools[loader] = pool
        return self._block_pools[loader]

    def _draw_windows(
        self, rng: np.random.Generator, block: Block, count: int, shape: BatchShape
    ) -> VariateWindows[np.ndarray]:
        """Fill each window's variates with as many independent groups of the block as fit."""
        width = min(block.roles.shape[1], shape.variates)
        group_count, padding = divmod(shape.variates, width)
        window = Window(shape.context_length, self.window.horizon)
        groups = block.draw(rng, count * group_count, window, self.mixture.settings.resample_share)
        values, roles = select_variates(rng, *groups, width)
        values = np.pad(
            values.reshape(count, -1, window.length), ((0, 0), (0, padding), (0, 0)), constant_values=np.nan
        )
        roles = np.pad(roles.reshape(count, -1), ((0, 0), (0, padding)), constant_values=PAST_COVARIATE)
        return VariateWindows(values, roles, np.tile(np.arange(shape.variates) // width, (count, 1)))

    def _get_synthetic_windows(
        self, index: int, rank: int, count: int, device: torch.device
    ) -> tuple[VariateWindows[Tensor], np.ndarray]:
        occurrence, shape_index = divmod(index, len(self.shapes))
        shape, settings = self.shapes[shape_index], self.mixture.settings
        # A shape's first batch has the fewest real windows.
        stride = self._count_windows(shape) - self._count_real_windows(shape_index)
        length = shape.context_length + self.window.horizon
        batch_count = SYNTHETIC_POOL_VALUES[device.type] // (stride * shape.variates * length)
        batch_count = min(max(batch_count, 1), MAX_POOLED_BATCHES)
        pool_index, position = divmod(occurrence, batch_count)
        seed = (self.seed, rank, pool_index, shape_index, SYNTHETIC_STREAM)
        if shape_index not in self._synthetic_pools or self._synthetic_pools[shape_index][0] != seed:
            size = batch_count * stride, shape.variates, length
            windows, names = generate_windows(shape.generators or settings.generators, size, seed, device)
            if settings.gap_share:
                sampler = Sampler(create_generator([*seed, AUGMENTATION_STREAM], device), size[0] * size[1], length)
                windows.values.masked_fill_(draw_gaps(sampler, settings.gap_share).view(size), torch.nan)
            self._synthetic_pools[shape_index] = seed, windows, names
        _, windows, names = self._synthetic_pools[shape_index]
        rows = slice(position * stride, position * stride + count)
        return VariateWindows(*(part[rows] for part in windows)), names[rows]
