"""Array operations on long columns, in cache-sized chunks on all cores. NumPy and Arrow release the GIL."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

CHUNK_SIZE = 1 << 17
Result = TypeVar("Result")


def map_chunks(function: Callable[[slice], Result], length: int, size: int = CHUNK_SIZE) -> list[Result]:
    if length <= size:
        return [function(slice(0, length))]
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(function, (slice(start, min(start + size, length)) for start in range(0, length, size))))


def parallel_map(function: Callable[[slice], np.ndarray], length: int, dtype: DTypeLike) -> np.ndarray:
    """Return the array in which each chunk is `function` of that chunk's slice."""
    result = np.empty(length, dtype)
    map_chunks(lambda chunk: result.__setitem__(chunk, function(chunk)), length)
    return result


def parallel_take(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `values[indices]`."""
    if values.dtype == indices.dtype and np.array_equal(values, np.arange(len(values))):
        return indices
    return parallel_map(lambda chunk: values.take(indices[chunk]), len(indices), values.dtype)


def parallel_scatter(target: np.ndarray, indices: np.ndarray, values: np.ndarray | bool) -> None:
    """Assign `target[indices] = values`."""
    source = np.broadcast_to(values, indices.shape)
    map_chunks(lambda chunk: target.__setitem__(indices[chunk], source[chunk]), len(indices))


def find_rows(predicate: Callable[[pa.ChunkedArray], pa.ChunkedArray], cells: pa.ChunkedArray) -> np.ndarray:
    def find_in_chunk(chunk: slice) -> np.ndarray:
        return pc.indices_nonzero(predicate(cells[chunk]).combine_chunks()).to_numpy().astype(np.int64) + chunk.start

    return np.concatenate(map_chunks(find_in_chunk, len(cells)))


def compute_group_min_max(groups: np.ndarray, values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and maximum integer of each of `count` groups; 0 and -1 for a group with no row."""
    lows = highs = values
    is_boundary = groups[1:] != groups[:-1]
    if 8 * np.count_nonzero(is_boundary) < len(groups):
        runs = np.append(0, np.flatnonzero(is_boundary) + 1)
        groups, lows, highs = groups[runs], np.minimum.reduceat(values, runs), np.maximum.reduceat(values, runs)
    limits = np.iinfo(values.dtype)
    minima, maxima = np.full(count, limits.max, values.dtype), np.full(count, limits.min, values.dtype)
    np.minimum.at(minima, groups, lows)
    np.maximum.at(maxima, groups, highs)
    is_empty = minima > maxima
    return np.where(is_empty, 0, minima).astype(np.int64), np.where(is_empty, -1, maxima).astype(np.int64)


def dictionary_encode(cells: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Return each row's index into the distinct cells, and those cells in order of first appearance."""
    encode, size = partial(pc.dictionary_encode, null_encoding="encode"), len(cells) // pa.cpu_count() + CHUNK_SIZE
    parts = [part.chunks for part in map_chunks(lambda chunk: encode(cells[chunk]), len(cells), size) if len(part)]
    dictionaries = [arrays[-1].dictionary for arrays in parts]
    merged = encode(pa.concat_arrays(dictionaries or [pa.array([], cells.type)]))
    mappings = np.split(merged.indices.to_numpy(), np.cumsum(list(map(len, dictionaries)), dtype=int))
    codes = [parallel_take(m, a.indices.to_numpy()) for m, part in zip(mappings, parts, strict=False) for a in part]
    return np.concatenate(codes or [np.zeros(0, np.int32)]), merged.dictionary
