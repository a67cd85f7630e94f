"""`ForecastRequest`: groups of variates in one flat array, and the cutoffs to forecast them from."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from .features import FeatureReader

MAX_HORIZON = 100_000


class VariateRole(IntEnum):
    """A target is forecast. A past covariate is read up to the cutoff, and a known covariate through the horizon."""

    TARGET = 0
    PAST_COVARIATE = 1
    KNOWN_COVARIATE = 2


class SeriesError(ValueError):
    """One series cannot be forecast. `series` is its index, which a caller can replace by a name."""

    def __init__(self, series: int, problem: str) -> None:
        super().__init__(series, problem)
        self.series, self.problem = series, problem

    def __str__(self) -> str:
        return f"Series {self.series} {self.problem}."


@dataclass(kw_only=True, eq=False)
class ForecastRequest:
    """Forecast the targets of group `groups[i]` from its first `cutoffs[i]` steps, for each i.

    Args:
        values: (total,), all rows concatenated. A row is one variate. NaN is missing.
        offsets: (rows + 1,), the index of each row's first value, then the end of the last row.
        group_offsets: (groups + 1,), the index of each group's first row, then the row count. The rows of a group
            share step 0, and may differ in length. By default each row is a group.
        roles: (rows,), a `VariateRole` for each row. By default all are targets.
        is_categorical: (rows,), True for a covariate that holds category codes. They are encoded from each
            forecast's context, up to its entry in `encoding_ends`.
        encoding_ends: (forecasts,), by default `cutoffs`. Forecasts with categories share a forward pass only if
            their entries are equal.
        quantile_levels: By default the model's native levels. Levels between those are interpolated.
        context_length: The maximum number of past steps to read; by default the model's.
        non_negative: `auto` clamps a forecast at zero if its context has no negative value; or `yes`, or `no`.
        batch_size: The maximum number of series in a forward pass; by default it follows the model and the device.
        features: Reads the covariates of a model that was fitted with them.
    """

    values: np.ndarray
    offsets: np.ndarray
    groups: np.ndarray
    cutoffs: np.ndarray
    horizon: int
    group_offsets: np.ndarray = None  # type: ignore[assignment]
    roles: np.ndarray = None  # type: ignore[assignment]
    is_categorical: np.ndarray = None  # type: ignore[assignment]
    encoding_ends: np.ndarray | None = None
    quantile_levels: Sequence[float] | None = None
    context_length: int | None = None
    non_negative: str = "auto"
    batch_size: int | None = None
    features: FeatureReader | None = None

    def __post_init__(self) -> None:
        self.horizon = validate_count("horizon", self.horizon, MAX_HORIZON)
        for name in ("context_length", "batch_size"):
            if getattr(self, name) is not None:
                validate_count(name, getattr(self, name))
        if self.non_negative not in ("auto", "yes", "no"):
            raise ValueError(f"non_negative must be auto, yes or no, not {self.non_negative!r}.")
        self.values = np.asarray(self.values, dtype=np.float64)
        if self.values.ndim != 1:
            raise ValueError(f"values must have shape (total,), not {self.values.shape}.")
        self.offsets = validate_offsets("offsets", self.offsets, len(self.values))
        row_count = len(self.offsets) - 1
        for name, default in (
            ("group_offsets", np.arange(row_count + 1)),
            ("roles", np.zeros(row_count, dtype=np.int64)),
            ("is_categorical", np.zeros(row_count, dtype=bool)),
        ):
            if getattr(self, name) is None:
                setattr(self, name, default)
        self._validate_rows(row_count)
        self.groups = validate_indices("groups", self.groups, len(self.group_offsets) - 1)
        self.cutoffs = validate_indices("cutoffs", self.cutoffs)
        if len(self.groups) != len(self.cutoffs):
            raise ValueError(f"cutoffs has {len(self.cutoffs):,} entries for {len(self.groups):,} series to forecast.")
        if self.encoding_ends is not None:
            self.encoding_ends = ends = validate_indices("encoding_ends", self.encoding_ends)
            if len(ends) != len(self.cutoffs) or ((ends < 0) | (ends > self.cutoffs)).any():
                raise ValueError(f"encoding_ends must have an entry from 0 to each of {self.cutoffs}, not {ends}.")
        if not (has_target := self.role_counts[:, VariateRole.TARGET] > 0).all():
            raise SeriesError(int(self.groups[has_target.argmin()]), "has no target row")

    def _validate_rows(self, row_count: int) -> None:
        self.group_offsets = validate_offsets("group_offsets", self.group_offsets, row_count)
        self.roles = validate_indices("roles", self.roles, len(VariateRole))
        self.is_categorical = np.asarray(self.is_categorical, dtype=bool)
        for name in ("roles", "is_categorical"):
            if (shape := getattr(self, name).shape) != (row_count,):
                raise ValueError(f"{name} must have shape ({row_count},), an entry for each row, not {shape}.")
        if (is_invalid := self.is_categorical & (self.roles == VariateRole.TARGET)).any():
            raise ValueError(f"is_categorical marks row {is_invalid.argmax()}, a target. Only covariates can be.")

    @cached_property
    def role_counts(self) -> np.ndarray:
        """(forecasts, roles): the number of rows of each role in each forecast's group."""
        starts, ends = self.group_offsets[self.groups], self.group_offsets[self.groups + 1]
        if not self.roles.any():
            return np.outer(ends - starts, [1, 0, 0])
        return np.stack([count_in_ranges(self.roles == role, starts, ends) for role in VariateRole], axis=1)

    @cached_property
    def target_forecasts(self) -> np.ndarray:
        """(result rows,): the index into `groups` and `cutoffs` of each row of the result."""
        return np.arange(len(self.groups)).repeat(self.role_counts[:, VariateRole.TARGET])

    @cached_property
    def target_rows(self) -> np.ndarray:
        """(result rows,): the target row that each row of the result forecasts."""
        return self.get_rows(VariateRole.TARGET)[1]

    def get_rows(self, role: VariateRole) -> tuple[np.ndarray, np.ndarray]:
        """Return the forecast index and the row index of every row of this role in every forecast's group."""
        rows, counts = np.flatnonzero(self.roles == role), self.role_counts[:, role]
        first_indices = np.searchsorted(rows, self.group_offsets[self.groups])
        indices = (first_indices - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())
        return np.arange(len(counts)).repeat(counts), rows[indices]


def count_in_ranges(flags: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the number of True values in `flags[start:end]` for each pair."""
    indices = np.flatnonzero(flags)
    return np.searchsorted(indices, ends) - np.searchsorted(indices, starts)


def validate_count(name: str, value: object, maximum: float = np.inf, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, not {value:,}.")
    return int(value)


def validate_indices(name: str, values: ArrayLike, count: int | None = None) -> np.ndarray:
    """Return a 1-D int64 array. With `count`, each entry must be an index into that many items."""
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a list of integers, not {array.dtype} of shape {array.shape}.")
    if count is not None and (is_outside := (array < 0) | (array >= count)).any():
        raise ValueError(f"{name} must hold indices from 0 to {count - 1}, not {array[is_outside.argmax()]}.")
    return array.astype(np.int64, copy=False)


def validate_offsets(name: str, values: ArrayLike, total: int) -> np.ndarray:
    offsets = validate_indices(name, values)
    if not len(offsets) or (np.diff(offsets, prepend=0, append=total) < 0).any():
        raise ValueError(f"{name} must be non-decreasing and between 0 and {total:,}, not {offsets}.")
    return offsets
