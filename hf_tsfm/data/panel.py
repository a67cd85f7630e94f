"""`Panel`: regular series in one flat array with offsets, with their keys, timeline and covariates."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..utils.arrays import compute_offsets, concatenate_ranges

if TYPE_CHECKING:
    from .tables.frequency.timeline import Timeline


@dataclass(frozen=True)
class Covariates:
    """Covariates on each series' grid. Step k of series i is row `starts[i] + k`, for k below `lengths[i]`.

    A column with categories holds indices into them; one with `None` holds numbers. NaN is missing in both.
    """

    names: tuple[str, ...]
    categories: tuple[tuple[str, ...] | None, ...]
    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def get_values(self, series: ArrayLike, steps: ArrayLike) -> np.ndarray:
        """Return shape (..., columns) for `series` and `steps`, which broadcast; NaN where the table has no value."""
        series, steps = np.asarray(series), np.asarray(steps)
        is_covered = (steps >= 0) & (steps < self.lengths[series])
        values = self.values[np.where(is_covered, self.starts[series] + steps, 0)]
        values[~is_covered] = np.nan
        return values

    def select(self, series: np.ndarray, first_steps: np.ndarray | int = 0) -> Self:
        return replace(self, starts=self.starts[series] + first_steps, lengths=self.lengths[series] - first_steps)


@dataclass(frozen=True)
class Panel:
    """One series for each id and target, ordered by id, with the targets in column order.

    Series i is `values[offsets[i]:offsets[i + 1]]`, from its own first value to its own end, with gaps as NaN.
    `keys` has a row for each: `id`, each of the `id_columns` if there are several, and `target`.
    `covariates` are known ahead, `past_covariates` only up to the present, and `static_covariates` have one step.
    """

    values: np.ndarray
    offsets: np.ndarray
    keys: pd.DataFrame
    timeline: "Timeline"
    season_length: int
    notes: list[str] = field(default_factory=list)
    covariates: Covariates | None = None
    past_covariates: Covariates | None = None
    static_covariates: Covariates | None = None
    id_columns: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def freq(self) -> str | None:
        """The step as a pandas alias; `None` for a table that is forecast by row or by step number."""
        return self.timeline.frequency.alias

    def format_name(self, series: int) -> str:
        """Return a series' name for messages: `'sales'`, or `'north/tea' (sales)`."""
        series_id, target = self.keys["id"].iloc[series], self.keys["target"].iloc[series]
        return f"{series_id!r} ({target})" if series_id else repr(target)

    def format_names(self, series: np.ndarray, limit: int = 20) -> str:
        """Return the first `limit` names, and count the rest."""
        remainder = f" and {len(series) - limit:,} more" if len(series) > limit else ""
        return ", ".join(map(self.format_name, series[:limit])) + remainder

    def get_label(self, series: int) -> str:
        """Return a series' label for charts: `sales`, or `north/tea · sales`."""
        return " · ".join(filter(None, self.keys[["id", "target"]].iloc[series]))

    def get_timestamps(self, series: ArrayLike, steps: ArrayLike) -> pd.Index:
        """Return the time of each step, as a flat index. The arguments broadcast, and a step may lie past the end."""
        return self.timeline.get_timestamps(*np.atleast_1d(series, steps))

    def count_steps_until(self, series: ArrayLike, times: ArrayLike) -> np.ndarray:
        """Count each series' steps at or before a time: 0 before its start, uncapped past its end."""
        return self.timeline.count_steps_until(np.asarray(series), times)

    def select(self, series: ArrayLike) -> Self:
        """Return the panel of `series`, which are indices or a mask."""
        indices = np.arange(len(self))[np.asarray(series)]
        lengths = self.lengths[indices]
        return replace(
            self.with_covariates_of(indices),
            values=self.values[concatenate_ranges(self.offsets[indices], lengths)],
            offsets=compute_offsets(lengths),
            keys=self.keys.iloc[indices].reset_index(drop=True),
            timeline=self.timeline.select(indices),
        )

    def with_covariates_of(self, series: np.ndarray, starts: np.ndarray | int = 0) -> Self:
        """Return the panel with only its covariates changed: to those of `series`, each from its step in `starts`."""
        known, past, static = self.covariates, self.past_covariates, self.static_covariates
        return replace(
            self,
            covariates=known and known.select(series, starts),
            past_covariates=past and past.select(series, starts),
            static_covariates=static and static.select(series),
        )

    def align_targets(self) -> Self:
        """Return the panel with all targets of an id padded with NaN to one span, for multivariate models."""
        ids = pd.factorize(self.keys["id"])[0]
        stride, starts = self.timeline.frequency.stride, self.timeline.starts
        first = pd.Series(starts).groupby(ids).transform("min").to_numpy()
        padding = (starts - first) // stride
        offsets = compute_offsets(pd.Series(padding + self.lengths).groupby(ids).transform("max").to_numpy())
        values = np.full(offsets[-1], np.nan)
        values[concatenate_ranges(offsets[:-1] + padding, self.lengths)] = self.values
        shifted = self.with_covariates_of(np.arange(len(self)), -padding)
        timeline = replace(self.timeline, starts=first)
        return replace(shifted, values=values, offsets=offsets, timeline=timeline)
