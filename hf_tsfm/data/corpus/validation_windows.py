"""Validation windows, which are the same at every evaluation, on every rank and for every seed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..synthetic.generators import generate_windows
from ..variates import TARGET, VariateWindows
from ..windows import Window
from .blocks import ShardSlice, Split, read_block, select_variates
from .mixture import Mixture
from .shard_cache import Shard
from .shards import read_frequency

# Further shards of a family are read only while they fit in this many bytes, and at most MAX_SHARDS.
MAX_SHARDS, MAX_FAMILY_BYTES = 3, 100e6
BLOCK_VALUES = 2**20
# No training seed has this length and ending, so no run trains on these synthetic windows.
SEED = (0, 0, 0, 0, 0, 0, 1)


class ValidationSource(NamedTuple):
    """Windows from one family or generator, and the season length of the seasonal naive baseline."""

    windows: VariateWindows[np.ndarray]
    season_length: int = 1


def build_validation_sources(
    mixture: Mixture, window: Window, count: int, max_variates: int = 1
) -> list[ValidationSource]:
    """About `count` univariate windows, evenly from each held-out family or, without a corpus, from the generators.

    With `max_variates` above 1, groups follow: those of each multivariate family, and synthetic ones.
    """
    weights, sources = mixture.settings.generators, list(_iter_corpus_sources(mixture, window, count, max_variates))
    if not mixture.held_out:
        windows, names = generate_windows(weights, (count, 1, window.length), SEED)
        sources += [
            ValidationSource(VariateWindows(*(x.numpy()[names == n] for x in windows))) for n in np.unique(names)
        ]
    sources = [source for source in (_drop_empty_windows(source, window) for source in sources) if source]
    if not sources:
        raise ValueError("The held-out data has no two consecutive values to validate on. Change held_out.")
    if max_variates > 1:
        windows, _ = generate_windows(weights, (-(-count // max_variates), max_variates, window.length), SEED)
        sources.append(ValidationSource(VariateWindows(*(part.numpy() for part in windows))))
    return sources


def _iter_corpus_sources(
    mixture: Mixture, window: Window, count: int, max_variates: int
) -> Iterator[ValidationSource]:
    rng = np.random.default_rng(SEED)
    families = sorted({subset.family for subset in mixture.held_out})
    split: Split = "tail" if mixture.holds_out_tails else "whole"
    for family in families:
        shards = _select_shards(
            [shard for subset in mixture.held_out if subset.family == family for shard in subset.shards]
        )
        blocks = [read_block(ShardSlice(shard), window, split, BLOCK_VALUES, SEED, max_variates) for shard in shards]
        if not (blocks := [block for block in blocks if block]):
            continue
        frequency = read_frequency(shards[0])
        for width in sorted({1, min(block.roles.shape[1] for block in blocks)}):
            draw_count = -(-count // (len(families) * len(blocks) * width))
            parts = [select_variates(rng, *block.draw(rng, draw_count, window), width) for block in blocks]
            values, roles = map(np.concatenate, zip(*parts, strict=True))
            yield ValidationSource(VariateWindows(values, roles, 0 * roles), frequency.season if frequency else 1)


def _select_shards(shards: list[Shard]) -> list[Shard]:
    count = int(np.clip(MAX_FAMILY_BYTES // shards[0].size, 1, MAX_SHARDS))
    return shards[:: -(-len(shards) // count)]


def _drop_empty_windows(source: ValidationSource, window: Window) -> ValidationSource | None:
    values, roles, _ = source.windows
    has_history = (~np.isnan(values[..., : window.context]).all(2) & (roles == TARGET)).any(1)
    windows = VariateWindows(*(part[has_history] for part in source.windows))
    return source._replace(windows=windows) if has_history.any() else None
