"""Numeric encodings of categorical covariates, estimated from the context alone."""

import numpy as np


def encode_categories(
    codes: np.ndarray, context_codes: np.ndarray, is_in_context: np.ndarray, targets: np.ndarray | None
) -> np.ndarray:
    """Encode (rows, steps) category codes, among which NaN is a category, from each row's (rows, time) context.

    With `targets` (rows, time), a category becomes their mean at its steps, shrunk to the overall mean by one
    pseudo-observation. Otherwise it becomes its rank among the context's categories, or NaN if it is not among them.
    """
    context_rows, samples = is_in_context.nonzero()[0], context_codes[is_in_context]
    vocabulary = np.unique(np.concatenate([samples, codes.ravel()]))
    row_keys = np.arange(len(codes))[:, None] * len(vocabulary)
    keys = row_keys + np.searchsorted(vocabulary, codes)
    sample_keys = row_keys[context_rows, 0] + np.searchsorted(vocabulary, samples)
    # The sentinel keeps every lookup in range.
    seen_keys = np.append(np.unique(sample_keys), len(codes) * len(vocabulary))
    indices = np.searchsorted(seen_keys, keys)
    is_seen = seen_keys[indices] == keys
    if targets is None:
        return np.where(is_seen, indices - np.searchsorted(seen_keys, row_keys), np.nan)

    is_observed = is_in_context & ~np.isnan(targets)
    means = np.where(is_observed, targets, 0).sum(axis=1) / is_observed.sum(axis=1).clip(min=1)
    sample_indices = np.searchsorted(seen_keys, sample_keys[is_observed[is_in_context]])
    sums = np.bincount(sample_indices, (targets - means[:, None])[is_observed], len(seen_keys))
    effects = sums / (1 + np.bincount(sample_indices, minlength=len(seen_keys)))
    # The overall mean is left out: a network standardizes each row, so an offset would only add rounding error.
    return np.where(is_seen, effects[indices], 0)
