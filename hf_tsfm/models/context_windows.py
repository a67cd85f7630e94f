"""`ContextWindows`: the part of a request that a network may read, as padded tensors and in batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .category_encoding import encode_categories
from .histories import (
    INVALID_VALUE_PROBLEM,
    has_invalid_value,
    iter_history_errors,
    locate_contexts,
)
from .request import ForecastRequest, SeriesError, VariateRole, count_in_ranges

MAX_PADDING_FACTOR = 8


@dataclass(frozen=True)
class ContextWindows:
    """Validated contexts of groups that have the same number of variates in each role.

    Args:
        roles: (variates,), sorted: targets, past covariates, known covariates.
        rows: (windows, variates), indices of the request's rows.
        forecast_indices: (windows,), indices into the request's `groups` and `cutoffs`.
        result_indices: (windows,), the row of the result for each window's first target.
        start_steps: (windows,), the first step of each context.
        end_steps: (windows,), the step at which each forecast starts: the cutoff, or earlier after a long gap.
    """

    request: ForecastRequest
    roles: np.ndarray
    rows: np.ndarray
    forecast_indices: np.ndarray
    result_indices: np.ndarray
    start_steps: np.ndarray
    end_steps: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: np.ndarray) -> Self:
        names = ("rows", "forecast_indices", "result_indices", "start_steps", "end_steps")
        return replace(self, **{name: getattr(self, name)[indices] for name in names})

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.roles == VariateRole.TARGET))

    @property
    def lengths(self) -> np.ndarray:
        return self.end_steps - self.start_steps

    @property
    def starts(self) -> np.ndarray:
        """(windows,): the index into the request's `values` of the first target's first step."""
        return self.request.offsets[self.rows[:, 0]] + self.start_steps

    @property
    def ends(self) -> np.ndarray:
        return self.starts + self.lengths

    @property
    def gap_lengths(self) -> np.ndarray:
        """(windows,): the number of steps from the end of each context to its cutoff."""
        return self.request.cutoffs[self.forecast_indices] - self.end_steps

    @property
    def ends_in_gap(self) -> np.ndarray:
        """(windows,): whether the first target's last step is missing."""
        return np.isnan(self.request.values[self.ends - 1])

    @property
    def encoding_ends(self) -> np.ndarray:
        """(windows,): the step before which each context's categories are encoded."""
        ends = self.request.encoding_ends
        return self.end_steps if ends is None else np.minimum(ends[self.forecast_indices], self.end_steps)

    def to_padded_tensor(self, lengths: np.ndarray | int | None = None) -> Tensor:
        """Return the contexts as (windows, variates, time) in float64.

        Each is left-padded with NaN to `lengths`, by default the longest, and then right-padded to the longest.
        """
        lengths = self.lengths.max() if lengths is None else lengths
        steps = (self.end_steps - lengths)[:, None] + np.arange(np.max(lengths))
        return self._read(steps, self.end_steps[:, None])

    def get_known_future(self, step_count: int) -> Tensor:
        """Return the steps after each context as (windows, variates, steps), NaN except for known covariates."""
        horizon_ends = self.end_steps + self.gap_lengths + self.request.horizon
        is_known = self.roles == VariateRole.KNOWN_COVARIATE
        return self._read(self.end_steps[:, None] + np.arange(step_count), horizon_ends[:, None] * is_known)

    def _read(self, steps: np.ndarray, end_steps: np.ndarray) -> Tensor:
        """Return (windows, variates, steps) with categories encoded. Hidden steps are NaN."""
        values, is_hidden = self._gather(steps, end_steps)
        if (is_categorical := self.request.is_categorical[self.rows]).any():
            context_steps = self.start_steps[:, None] + np.arange(self.lengths.max())
            context, is_outside = self._gather(context_steps, self.encoding_ends[:, None])
            targets = context[is_categorical.nonzero()[0], 0] if self.target_count == 1 else None
            values[is_categorical] = encode_categories(
                values[is_categorical], context[is_categorical], ~is_outside[is_categorical], targets
            )
        values[is_hidden] = np.nan
        return torch.from_numpy(values)

    def _gather(self, steps: np.ndarray, end_steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values at (windows, steps), and a mask of those before the context or past an end."""
        row_starts = self.request.offsets[self.rows]
        end_steps = np.minimum(end_steps, self.request.offsets[self.rows + 1] - row_starts)
        is_hidden = (steps < self.start_steps[:, None])[:, None] | (steps[:, None] >= end_steps[..., None])
        return self.request.values.take(row_starts[..., None] + steps[:, None], mode="clip"), is_hidden

    def iter_batches(self, sizes: np.ndarray, budget: int) -> Iterator[np.ndarray]:
        """Yield indices into `sizes` in batches of the request's `batch_size` series, or else of about `budget`."""
        if self.request.batch_size is None:
            return iter_batches(sizes, budget)
        count, order = max(self.request.batch_size // len(self.roles), 1), np.argsort(-sizes, kind="stable")
        return (order[start : start + count] for start in range(0, len(order), count))

    def group_by_prefix(
        self, stride: int, max_origins: int, is_isolated: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `order` and `offsets` such that windows `order[offsets[i]:offsets[i + 1]]` share forward pass i.

        They start together, encode categories from the same steps, and end multiples of `stride` apart, with the
        longest last. Windows that `is_isolated` marks share nothing.
        """
        keys = self.starts * stride + self.lengths % stride
        if (has_categories := self.request.is_categorical[self.rows].any(axis=1)).any():
            keys = np.unique([keys, self.encoding_ends * has_categories], axis=1, return_inverse=True)[1]
        if is_isolated is not None:
            keys = np.where(is_isolated, -1 - np.arange(len(self)), keys)
        order = np.lexsort((self.end_steps, keys))
        ranks = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
        return order, np.append(np.flatnonzero(ranks % max_origins == 0), len(keys))


def iter_context_windows(request: ForecastRequest, context_length: int, is_joint: bool) -> Iterator[ContextWindows]:
    """Validate the request's values, and yield its windows for each group layout.

    With `is_joint`, a window holds a whole group. Otherwise each target is a window of its own.
    """
    _validate_values(request)
    if is_joint:
        layouts = _iter_group_layouts(request)
    else:
        rows = request.target_rows
        layouts = iter([(np.zeros(1, dtype=int), rows[:, None], request.target_forecasts, np.arange(len(rows)))])
    for roles, rows, forecast_indices, result_indices in layouts:
        row_starts, target_count = request.offsets[rows], int(np.count_nonzero(roles == VariateRole.TARGET))
        cutoffs = request.cutoffs[forecast_indices]
        start_steps, end_steps = locate_contexts(request.values, row_starts, cutoffs, context_length, target_count)
        if target_count > 1:
            starts, ends = (row_starts[:, :target_count] + steps[:, None] for steps in (start_steps, end_steps))
            is_empty = count_in_ranges(np.isnan(request.values), starts, ends) == ends - starts
            problem = f"has no value in its last {context_length:,} steps"
            _raise_first_error(request, rows[:, :target_count][is_empty], problem)
        yield ContextWindows(request, roles, rows, forecast_indices, result_indices, start_steps, end_steps)


def _iter_group_layouts(request: ForecastRequest) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
    counts = request.role_counts
    role_rows = [request.get_rows(role)[1] for role in VariateRole]
    first_indices = counts.cumsum(axis=0) - counts
    keys = np.ravel_multi_index(tuple(counts.T), tuple(counts.max(axis=0, initial=0) + 1))
    for key in np.unique(keys):
        forecasts = np.flatnonzero(keys == key)
        layout = counts[forecasts[0]]
        rows = [
            role_rows[role][first_indices[forecasts, role, None] + np.arange(layout[role])] for role in VariateRole
        ]
        yield np.arange(len(VariateRole)).repeat(layout), np.hstack(rows), forecasts, first_indices[forecasts, 0]


def _validate_values(request: ForecastRequest) -> None:
    values, offsets, rows = request.values, request.offsets, request.target_rows
    for is_invalid, problem in iter_history_errors(values, offsets, rows, request.cutoffs[request.target_forecasts]):
        _raise_first_error(request, rows[is_invalid], problem)
    for role, lookahead in ((VariateRole.PAST_COVARIATE, 0), (VariateRole.KNOWN_COVARIATE, request.horizon)):
        if request.role_counts[:, role].any():
            forecasts, rows = request.get_rows(role)
            ends = np.minimum(offsets[rows] + request.cutoffs[forecasts] + lookahead, offsets[rows + 1])
            _raise_first_error(request, rows[has_invalid_value(values, offsets[rows], ends)], INVALID_VALUE_PROBLEM)


def _raise_first_error(request: ForecastRequest, invalid_rows: np.ndarray, problem: str) -> None:
    if len(invalid_rows):
        group = int(np.searchsorted(request.group_offsets, invalid_rows[0], side="right")) - 1
        first_row, end_row = request.group_offsets[group : group + 2]
        channel = f"(channel {invalid_rows[0] - first_row}) " if end_row - first_row > 1 else ""
        raise SeriesError(group, channel + problem)


def iter_batches(sizes: np.ndarray, budget: int) -> Iterator[np.ndarray]:
    """Yield indices in batches of similar sizes, largest first, whose sizes sum to about `budget`."""
    order = np.argsort(-sizes, kind="stable")
    cumulative_sizes = np.concatenate([[0], np.cumsum(sizes[order])])
    start = 0
    while start < len(order):
        # Equal batches avoid a small last one, which would read every weight for little work.
        remaining = cumulative_sizes[-1] - cumulative_sizes[start]
        batch_total = remaining / max(round(remaining / budget), 1)
        stop = int(np.searchsorted(cumulative_sizes, cumulative_sizes[start] + batch_total))
        # A batch is padded to its first size.
        stop = min(stop, start + max(MAX_PADDING_FACTOR * budget // int(sizes[order[start]]), 1))
        yield order[start:stop]
        start = stop
