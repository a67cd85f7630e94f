"""Plan a backtest's windows: the cutoff of each forecast, and the steps on which it is scored."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from ..data.panel import Panel
from ..data.scales import Scales, compute_history_scales
from ..forecasting.aggregation.hierarchy import Hierarchy
from ..forecasting.limits import validate_horizon, validate_result_size
from ..models import MAX_ABSOLUTE_VALUE, validate_count
from ..utils.arrays import concatenate_ranges
from ..utils.messages import warn_user

logger = logging.getLogger(__name__)

DEFAULT_WINDOWS = 10

Cutoff = str | int | date | np.datetime64
Cutoffs = Cutoff | Iterable[Cutoff] | None


@dataclass(frozen=True)
class Windows:
    """Window i sees `cutoffs[i]` steps of `series[i]`, skips `gap` steps, and is scored on the next `horizon`.

    Windows are sorted by series, then cutoff. Those with the same value in `positions`, which is in steps, count as
    one cutoff in significance tests: they share a time, or a distance from their series' ends. If `cumulative`, the
    actual values are running totals from the cutoff. With a `hierarchy`, `panel` is that of its totals and series.
    """

    panel: Panel
    horizon: int
    gap: int
    series: np.ndarray
    cutoffs: np.ndarray
    positions: np.ndarray
    cumulative: bool = False
    hierarchy: Hierarchy | None = None

    def __len__(self) -> int:
        return len(self.series)

    def select(self, mask: np.ndarray) -> Self:
        return replace(self, series=self.series[mask], cutoffs=self.cutoffs[mask], positions=self.positions[mask])

    @property
    def span(self) -> int:
        return self.gap + self.horizon

    @cached_property
    def actual(self) -> np.ndarray:
        """The values to score against, (windows, horizon). A running total is NaN from its first missing step."""
        starts = self.panel.offsets[self.series] + self.cutoffs
        values = np.lib.stride_tricks.sliding_window_view(self.panel.values, self.span)[starts]
        return (values.cumsum(axis=1) if self.cumulative else values)[:, self.gap :]

    @cached_property
    def scales(self) -> Scales:
        panel = self.panel
        return compute_history_scales(panel.values, panel.offsets, self.series, self.cutoffs, panel.season_length)

    @cached_property
    def cutoff_times(self) -> pd.Index:
        """The last time that each window sees."""
        return self.panel.get_timestamps(self.series, self.cutoffs - 1)

    @property
    def training_lengths(self) -> np.ndarray:
        """The steps of each series that a model can train on without seeing past any window's cutoff."""
        return count_steps_until_earliest(self.panel, self.series, self.cutoffs)


def count_steps_until_earliest(panel: Panel, series: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
    """Count the steps of every series in `panel` up to the earliest cutoff time of the (series, cutoff) pairs."""
    times = panel.get_timestamps(series, cutoffs - 1)
    return np.minimum(panel.count_steps_until(np.arange(len(panel)), times[[int(times.argmin())]]), panel.lengths)


def find_reference_series(panel: Panel) -> int:
    """Return the longest of the series that end at the latest time that more than half of all series reach."""
    end_ranks = pd.factorize(panel.get_timestamps(np.arange(len(panel)), panel.lengths - 1), sort=True)[0]
    return int(np.argmax(panel.lengths * (end_ranks == np.sort(end_ranks)[(len(panel) - 1) // 2])))


def plan_windows(
    panel: Panel,
    horizon: int,
    windows: int | None = None,
    step: int | None = None,
    cutoffs: Cutoffs = None,
    gap: int = 0,
    skip: bool = False,
    history: int = 1,
    shared_cutoffs: bool = False,
) -> Windows:
    """Plan windows by count, or at the times in `cutoffs`.

    Args:
        skip: Omit a series that cannot be scored, with a warning, instead of raising an error.
        history: If `windows` is None, the minimum context of every window but a series' last.
        shared_cutoffs: Count windows back from the end of `find_reference_series`, not from each series' own end,
            so that one training period precedes them all. A series that does not span any is not scored.
    """
    validate_window_plan(horizon, windows, step, cutoffs, gap)
    span = gap + horizon
    if (max_length := int(panel.lengths.max())) <= span:
        raise ValueError(
            f"A window takes {span:,} steps and needs at least one before it, but the longest series has "
            f"{max_length:,}. Reduce horizon={horizon}."
        )
    is_moved = np.zeros(len(panel), dtype=bool)
    if cutoffs is not None:
        plan = Windows(panel, horizon, gap, *_plan_at_times(panel, span, _parse_cutoffs(panel, cutoffs)))
    else:
        plan = Windows(
            panel, horizon, gap, *_plan_by_count(panel, span, windows, min(step or horizon, max_length), history)
        )
        if shared_cutoffs:
            unaligned, plan = plan, _align_cutoffs(plan)
            is_moved[np.setdiff1d(unaligned.series, plan.series)] = True
    if is_moved.any():
        warn_user(
            f"{is_moved.sum():,} series do not span any window at the shared cutoffs, which end at "
            f"{format_cutoff(plan.cutoff_times.max())}, and are not scored: "
            f"{panel.format_names(np.flatnonzero(is_moved))}."
        )

    counts = np.bincount(plan.series, minlength=len(panel))
    if len(too_short := np.flatnonzero((counts == 0) & ~is_moved)):
        reason = (
            f"Series {panel.format_name(too_short[0])} has no room for a window: it needs a step up to a cutoff and "
            f"{span:,} after it, and has {panel.lengths[too_short[0]]:,} in all."
        )
        _report_unscored(panel, too_short, reason, skip)
    infinite_indices, starts = np.flatnonzero(np.abs(panel.values) > MAX_ABSOLUTE_VALUE), panel.offsets[plan.series]
    before, through = np.searchsorted(infinite_indices, [starts, starts + plan.cutoffs + span])
    if len(invalid := np.unique(plan.series[through > before])):
        reason = (
            f"Series {panel.format_name(invalid[0])} has an infinite value, or one beyond ±{MAX_ABSOLUTE_VALUE:g}."
        )
        _report_unscored(panel, invalid, reason, skip)
        if not len(plan := plan.select(~np.isin(plan.series, invalid))):
            raise ValueError(f"No series can be scored. {reason}")
    if partial_count := np.count_nonzero((counts > 0) & (counts < counts.max())):
        warn_user(f"{partial_count:,} series are too short for all {counts.max():,} windows, and are scored on fewer.")
    return plan


def validate_window_plan(horizon: int, windows: int | None, step: int | None, cutoffs: Cutoffs, gap: int) -> None:
    """Validate the arguments that do not depend on the table."""
    validate_horizon(horizon)
    for name, count in (("windows", windows), ("step", step)):
        if count is not None:
            validate_count(name, count)
            if cutoffs is not None:
                raise ValueError(f"{name}={count} cannot be combined with cutoffs, which set every window's start.")
    validate_count("gap", gap, minimum=0)


def format_cutoff(time: pd.Timestamp | int) -> str:
    """Format a time so that it is a valid value of `cutoffs`."""
    return str(pd.Index([time]).astype(str)[0])


def _report_unscored(panel: Panel, series: np.ndarray, reason: str, skip: bool) -> None:
    if not skip:
        raise ValueError(f"{reason} To leave out such series, set on_error to skip.")
    warn_user(f"Skipped {len(series):,} series: {panel.format_names(series)}. {reason}")


def _plan_by_count(
    panel: Panel, span: int, windows: int | None, step: int, history: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    last_cutoffs = panel.lengths - span
    # By default a window has more than a season of context, which seasonal naive and MASE require.
    first_cutoffs = 1 if windows else np.clip(last_cutoffs, 1, max(history, panel.season_length + 1))
    capacities = np.maximum((last_cutoffs - first_cutoffs) // step + 1, 0)
    if capacities.max() < (windows or DEFAULT_WINDOWS):
        if windows:
            raise ValueError(
                f"The longest series has {panel.lengths.max():,} steps: room for {capacities.max():,} windows of "
                f"{span:,} at step={step}, not windows={windows}. Reduce windows or step."
            )
        logger.info(f"The table has room for {capacities.max():,} windows, not the default {DEFAULT_WINDOWS}.")
    counts = np.minimum(capacities, windows or DEFAULT_WINDOWS)
    validate_result_size(int(counts.sum()), span, 0)
    series, positions = np.repeat(np.arange(len(panel)), counts), concatenate_ranges(1 - counts, counts) * step
    return series, last_cutoffs[series] + positions, positions


def _align_cutoffs(plan: Windows) -> Windows:
    """Move every series to the cutoff times of the reference series."""
    scored = np.unique(plan.series)
    reference = scored[find_reference_series(plan.panel.select(scored))]
    series, cutoffs, positions = _plan_at_times(plan.panel, plan.span, plan.cutoff_times[plan.series == reference])
    return replace(plan, series=series, cutoffs=cutoffs, positions=positions)


def _plan_at_times(panel: Panel, span: int, times: pd.Index) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    validate_result_size(len(panel) * len(times), span, 0)
    all_series = np.arange(len(panel))
    steps = np.column_stack([panel.count_steps_until(all_series, times[[index]]) for index in range(len(times))])
    is_valid = (steps > 0) & (steps + span <= panel.lengths[:, None])
    if not (is_used := is_valid.any(axis=0)).all():
        series = all_series[panel.lengths > span]
        first, last = panel.get_timestamps(series, 0), panel.get_timestamps(series, panel.lengths[series] - span - 1)
        raise ValueError(
            f"No series has a row up to the cutoff {format_cutoff(times[~is_used][0])} and {span:,} steps after it. "
            f"A cutoff is the last time seen; choose from {format_cutoff(first.min())} to {format_cutoff(last.max())}."
        )
    # Two times within one period are one cutoff.
    series, time_indices = np.nonzero(is_valid & (np.diff(steps, axis=1, prepend=-1) > 0))
    return series, steps[series, time_indices], steps[panel.timeline.starts.argmin(), time_indices]


def _parse_cutoffs(panel: Panel, cutoffs: Cutoff | Iterable[Cutoff]) -> pd.Index:
    """Return the cutoffs sorted, in the table's time zone."""
    values = list(cutoffs) if isinstance(cutoffs, Iterable) and not isinstance(cutoffs, str) else [cutoffs]
    if not values:
        raise ValueError("cutoffs is empty. Give at least one time, or omit it.")
    if panel.freq is not None:
        return pd.DatetimeIndex([_parse_cutoff_time(value, panel) for value in values]).sort_values()
    if invalid := [value for value in values if not re.fullmatch(r"-?\d{1,18}", str(value))]:
        raise ValueError(f"This table has no dates, so a cutoff is a row or step number, not {invalid[0]!r}.")
    return pd.Index(sorted(int(str(value)) for value in values))


def _parse_cutoff_time(cutoff: object, panel: Panel) -> pd.Timestamp:
    # Only ISO 8601 text is accepted, because 03/04/2024 is ambiguous.
    if not isinstance(cutoff, str | date | np.datetime64) or pd.isna(
        time := pd.to_datetime(cutoff, format="ISO8601", errors="coerce")
    ):
        raise ValueError(f"The cutoff {cutoff!r} is not a time such as 2024-03-31 or 2024-03-31T18:00.")
    if (zone := panel.timeline.zone) is None:
        return time.tz_localize(None)
    return time.tz_convert(zone) if time.tz else time.tz_localize(zone, True, "shift_forward")
