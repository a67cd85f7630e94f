"""Conversion of the lists, arrays and tensors that `model.forecast` takes into flat rows."""

from collections.abc import Iterable, Sized
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .request import SeriesError, VariateRole, validate_offsets

SeriesInput = Iterable[Any]


def flatten_series(series: SeriesInput) -> tuple[np.ndarray, np.ndarray]:
    """Return values, (total,) or (total, channels), and offsets from a list of series, a batch array or one series."""
    if hasattr(series, "columns") or hasattr(series, "column_names") or isinstance(series, str | dict):
        raise ValueError("model.forecast takes arrays. For a table, call hf_tsfm.forecast(table, model=model).")
    if not _is_sequence(series):
        raise ValueError(f"model.forecast takes a list of series or an array, not {series!r}.")
    is_batch = isinstance(series, np.ndarray | Tensor) and series.dtype != object
    items = _to_float_array(series, 0) if is_batch else list(series)
    if len(items) == 0:
        raise ValueError("There are no series to forecast.")
    if not _is_sequence(items[0]):
        items = _to_float_array(series if isinstance(series, Sized) else items, 0)[None]
    if isinstance(items, np.ndarray) and items.ndim <= 3:
        series_count, length = items.shape[:2]
        return items.reshape(series_count * length, *items.shape[2:]), np.arange(series_count + 1) * length
    arrays = [_to_float_array(item, index) for index, item in enumerate(items)]
    for index, array in enumerate(arrays):
        if array.ndim not in (1, 2) or array.shape[1:] != arrays[0].shape[1:]:
            raise SeriesError(index, f"has shape {array.shape}: all must be (time,), or (time, channels) alike")
    return np.concatenate(arrays), np.cumsum([0, *map(len, arrays)])


def _is_sequence(value: object) -> bool:
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def _to_float_array(values: Any, index: int) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu().to(torch.promote_types(values.dtype, torch.float64)).numpy()
    # numpy would turn dates into counts, and drop imaginary parts.
    if getattr(getattr(values, "dtype", None), "kind", "f") in "Mmc":
        raise SeriesError(index, f"does not hold real numbers, but {values.dtype}")
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.float64), np.nan)
    try:
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise SeriesError(index, f"does not hold numbers ({error})") from None


def split_channels(values: np.ndarray, offsets: np.ndarray) -> dict[str, Any]:
    """Return the rows of a request, with a group for each series of (total,) or (total, channels) values."""
    offsets = validate_offsets("offsets", offsets, len(values))
    if values.ndim not in (1, 2) or values.shape[1:] == (0,):
        raise ValueError(f"values must have shape (total,) or (total, channels), not {values.shape}.")
    if values.shape[1:] in ((), (1,)):
        return {"values": values.ravel(), "offsets": offsets}
    rows = [values[start:end].T.ravel() for start, end in pairwise(offsets)]
    return _build_groups(rows, np.diff(offsets), values.shape[1])


def append_covariate_rows(
    values: np.ndarray, offsets: np.ndarray, past_features: list[np.ndarray], future_features: list[np.ndarray]
) -> dict[str, Any]:
    """Return a request's rows and roles for series with (time, covariates) and (steps, known covariates) arrays."""
    targets, step_count = values.reshape(len(values), -1), len(future_features[0])
    known_count, past_count = future_features[0].shape[1], past_features[0].shape[1] - future_features[0].shape[1]
    rows = []
    for (start, end), past, future in zip(pairwise(offsets), past_features, future_features, strict=True):
        future = np.pad(future, [(0, 0), (targets.shape[1], past_count)], constant_values=np.nan)
        rows.append(np.vstack([np.hstack([targets[start:end], past]), future]).T.ravel())
    order = [VariateRole.TARGET, VariateRole.KNOWN_COVARIATE, VariateRole.PAST_COVARIATE]
    roles = np.repeat(order, [targets.shape[1], known_count, past_count])
    return _build_groups(rows, np.diff(offsets) + step_count, len(roles)) | {"roles": np.tile(roles, len(rows))}


def _build_groups(groups: list[np.ndarray], lengths: np.ndarray, variate_count: int) -> dict[str, Any]:
    return {
        "values": np.concatenate([np.empty(0), *groups]),
        "offsets": np.append(0, lengths.repeat(variate_count).cumsum()),
        "group_offsets": np.arange(len(groups) + 1) * variate_count,
    }
