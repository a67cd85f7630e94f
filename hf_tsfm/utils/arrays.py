"""Index arithmetic for ragged arrays, stored as flat values with offsets."""

import numpy as np


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return the start index of each row, followed by the total length."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return `arange(start, start + length)` for each pair, concatenated."""
    offsets = compute_offsets(lengths)
    indices = np.repeat(starts - offsets[:-1], lengths)
    indices += np.arange(offsets[-1])
    return indices
