"""Assign each row to a cell of a regular grid that holds the ids one after another."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ....utils.arrays import compute_offsets, concatenate_ranges
from ....utils.messages import format_list, warn_user
from ....utils.parallel import compute_group_min_max, parallel_map, parallel_scatter, parallel_take
from ..frequency.calendars import DAY, MonthlyCalendar, ScheduleCalendar
from ..frequency.detection import MAX_OFF_CALENDAR_FRACTION, find_plausible_range
from ..frequency.frequency import Frequency
from ..options import TableOptions
from ..schema.indexed_table import IndexedTable
from ..schema.table_schema import TableSchema

MAX_LENGTH = 50_000_000


class NoValidSeriesError(ValueError):
    """`on_error="skip"` left no series."""


class Grid:
    """Row r of `table` is in `cells[r]`. Id g has `lengths[g]` cells from `offsets[g]`, from the period `starts[g]`.

    `has_row` marks the cells that hold a row. `is_shifted` tells whether any row was moved to its period's timestamp.
    An id that is skipped before its cells are allocated gets one cell for all its rows.
    """

    def __init__(self, table: IndexedTable, schema: TableSchema, options: TableOptions) -> None:
        self.table, self.schema, self.options, self.frequency = table, schema, options, schema.frequency
        self.clock = self.frequency.get_clock(table.times.distinct)
        self.is_skipped = np.zeros(len(table.ids.names), bool)
        if isinstance(self.frequency.calendar, ScheduleCalendar) and not schema.is_aggregated:
            self._drop_off_calendar_rows()
        self._validate_time_range()
        groups, stride = self.table.ids.groups, self.frequency.stride
        codes, periods, self.phases, self.is_shifted = self._assign_periods()
        starts, ends = (periods[bound] for bound in compute_group_min_max(groups, codes, len(self.phases)))
        if options.fill == "zero" and table.times.columns:
            table_ends = starts + (schema.last_step - starts // stride) * stride
            if not self.is_shifted:
                table_ends -= stride * (self.frequency.calendar.get_time(table_ends, self.phases) > schema.last_time)
            # An id whose first row is in the incomplete last period had none in the period before.
            starts = np.minimum(starts, table_ends) if schema.is_aggregated else starts
            ends = np.maximum(ends, table_ends)
        self.starts, self.first_steps = starts, starts // stride
        self.lengths = self._limit_lengths((ends - starts) // stride + 1)
        self.offsets = compute_offsets(self.lengths)
        steps, shifts = periods // stride, self.offsets[:-1] - self.first_steps
        self.cells = parallel_map(lambda rows: steps.take(codes[rows]) + shifts.take(groups[rows]), len(groups), "i4")
        if self.is_skipped.any():
            self.cells = np.where(self.is_skipped[groups], self.offsets[groups], self.cells)
        self.has_row = np.zeros(self.offsets[-1], bool)
        parallel_scatter(self.has_row, self.cells, True)
        if schema.columns.id_columns and not options.freq and options.fill == "missing" and not self.has_row.all():
            self._validate_shared_frequency()

    def get_cell_steps(self) -> np.ndarray:
        return concatenate_ranges(self.first_steps, self.lengths)

    def reject(self, items: np.ndarray, describe: Callable[[int], str], groups: np.ndarray | None = None) -> None:
        """Apply `on_error` to invalid `items`, which are ids or else belong to `groups`. `describe` explains one."""
        groups = items if groups is None else groups
        if not (is_new := ~self.is_skipped[groups]).any():
            return
        message, rejected = describe(int(items[is_new][0])), np.unique(groups[is_new])
        if self.options.on_error == "raise":
            raise ValueError(message)
        self.is_skipped[rejected] = True
        if self.is_skipped.all():
            raise NoValidSeriesError(message)
        names = format_list(map(repr, self.table.ids.names[rejected]), 20)
        warn_user(f"Skipped {len(rejected):,} series: {names}. {message}")

    def _drop_off_calendar_rows(self) -> None:
        """Drop each id's rows outside the schedule, such as a Saturday among business days, if they are few."""
        table, frequency, groups = self.table, self.frequency, self.table.ids.groups
        lags = self.clock - frequency.calendar.get_start(frequency.calendar.get_period(self.clock))
        if not (is_outside := lags >= (DAY if frequency.is_tolerant else 1)).any():
            return
        rows = np.flatnonzero(is_outside[table.times.ranks])
        fractions = np.bincount(groups[rows], minlength=len(table.ids.names)) / np.bincount(groups)
        if len(rows := rows[fractions[groups[rows]] < MAX_OFF_CALENDAR_FRACTION]):
            warn_user(
                f"Left out {len(rows):,} row(s) outside the others' calendar, first {table.describe_row(rows[0])}. "
                f"To keep them, set freq={'D' if frequency.is_tolerant else frequency.alias!r}."
            )
            times = replace(table.times, ranks=np.delete(table.times.ranks, rows))
            ids, targets = replace(table.ids, groups=np.delete(groups, rows)), np.delete(table.targets, rows, axis=1)
            self.table = IndexedTable(table.raw.drop_rows(rows), times, ids, list(targets))

    def _validate_time_range(self) -> None:
        table, utc = self.table, self.table.times.distinct.utc
        if bounds := self.schema.plausible_range:
            rows = np.flatnonzero(((utc < bounds[0]) | (utc > bounds[1]))[table.times.ranks])
            # With freq, only outliers that are certainly mistyped are refused.
            accepts_freq = not self.options.freq and find_plausible_range(utc, is_strict=False) is None
            advice = " or, if the gap is real, set freq (--freq)." if accepts_freq else ", or remove the row."
            problem = f"lies far from all others. Correct it{advice}"
            self.reject(rows, lambda row: f"The time {table.describe_row(row)} {problem}", table.ids.groups[rows])

    def _assign_periods(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
        """Return each row's index into sorted periods, those periods, each id's phase, and `is_shifted`."""
        frequency, clock, groups, codes = self.frequency, self.clock, self.table.ids.groups, self.table.times.ranks
        if is_shifted := self.schema.is_aggregated:
            periods, phases = frequency.assign_periods(clock), np.full(len(self.is_skipped), frequency.label_phase)
        else:
            periods, (phases, rows) = frequency.calendar.get_period(clock), align_rows(self.table, frequency)
            if is_shifted := len(rows) > 0:
                is_id_shifted = np.isin(np.arange(len(phases)), groups[rows])
                self._validate_shifted_rows(is_id_shifted[groups])
                periods = np.append(periods, frequency.assign_periods(clock))
                codes = codes + len(clock) * is_id_shifted[groups]
                phases = np.where(is_id_shifted, frequency.label_phase, phases)
        periods, indices = np.unique(periods, return_inverse=True)
        return parallel_take(indices.astype(np.int32), codes), periods, phases, is_shifted

    def _validate_shifted_rows(self, is_shifted: np.ndarray) -> None:
        table, frequency, groups = self.table, self.frequency, self.table.ids.groups
        is_invalid = is_shifted & ~frequency.is_valid_in_period(self.clock)[table.times.ranks]
        advice = "Correct it or, to combine each period's rows, set freq and aggregate (--freq D --aggregate sum)."
        if self.options.aggregate and self.options.freq:  # Only a partition that contradicts the sample gets here.
            is_invalid = is_shifted
            advice = "All sampled series are, so aggregate was not applied. Correct it, or forecast it separately."

        def describe(group: int) -> str:
            """Name the id's first row with an unusual offset within its step."""
            rows = np.flatnonzero(is_invalid & (groups == group))
            times = self.clock[table.times.ranks[rows]]
            lags = times - frequency.get_step_bounds(times)[0]
            _, indices, counts = np.unique(lags, return_inverse=True, return_counts=True)
            time = table.describe_row(rows[np.argmax(counts[indices] < counts.max()) or np.argmax(lags != lags[0])])
            return f"The time {time} is not aligned to steps of {frequency.alias or 'the series'}. {advice}"

        self.reject(groups[is_invalid], describe)

    def _limit_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """Refuse a series or a grid that is too large, and return `lengths` with 1 for skipped ids."""
        table, max_values = self.table, self.options.max_values

        def describe(group: int) -> str:
            rows = np.flatnonzero(table.ids.groups == group)
            first, last = map(table.describe_row, rows[np.argsort(table.times.ranks[rows], kind="stable")[[0, -1]]])
            return (
                f"The series from {first} to {last} has {lengths[group]:,} steps, and the table "
                f"{lengths.sum(dtype=float) * len(table.targets):,.0f} values. The limits are {MAX_LENGTH:,} steps "
                f"and {max_values:,} values. Correct a mistyped time, or set freq and aggregate."
            )

        self.reject(np.flatnonzero(lengths > MAX_LENGTH), describe)
        lengths = np.where(self.is_skipped, 1, lengths)
        if lengths.sum(dtype=float) * len(table.targets) > max_values:
            raise ValueError(describe(int(lengths.argmax())))
        return lengths

    def _validate_shared_frequency(self) -> None:
        """Refuse a series with a lower frequency than the table's: a monthly one would be forecast daily."""
        counts, calendar = np.add.reduceat(self.has_row, self.offsets[:-1], dtype=np.int64), self.frequency.calendar
        # A few rows can be evenly spaced by chance, but rarely by exact years.
        is_annual = isinstance(calendar, MonthlyCalendar) & (self.lengths - 1 == self.frequency.season * (counts - 1))
        is_sparse = (counts >= np.where(is_annual, 3, 10)) & (2 * counts <= self.lengths + 1)
        cells = np.flatnonzero(self.has_row & np.repeat(is_sparse, self.lengths))
        groups = np.repeat(np.flatnonzero(is_sparse), counts[is_sparse])
        is_pair = groups[1:] == groups[:-1]
        min_gaps, max_gaps = compute_group_min_max(groups[1:][is_pair], np.diff(cells)[is_pair], len(counts))

        def describe(group: int) -> str:
            return (
                f"Series {self.table.ids.names[group]!r} has a row only every {min_gaps[group]:,} steps, so the "
                "table stacks several frequencies. Split it by frequency, or set on_error='skip' to forecast only the "
                "highest. If the absent steps are gaps, set freq (--freq)."
            )

        self.reject(np.flatnonzero(is_sparse & (max_gaps <= 1.15 * min_gaps)), describe)


def align_rows(table: IndexedTable, frequency: Frequency) -> tuple[np.ndarray, np.ndarray]:
    """Return each id's phase, and the rows that are not on their id's steps."""
    calendar, groups, ranks, id_count = frequency.calendar, table.ids.groups, table.times.ranks, len(table.ids.names)
    clock = frequency.get_clock(table.times.distinct)
    periods, phases = calendar.get_period(clock), calendar.get_phase(clock)
    if (calendar.get_time(periods, phases.min()) == clock).all() and np.ptp(periods % frequency.stride) == 0:
        return np.full(id_count, phases.min()), np.array([], int)
    id_phases, starts = (compute_group_min_max(groups, values[ranks], id_count)[0] for values in (phases, periods))
    is_misaligned = calendar.get_time(periods[ranks], id_phases[groups]) != clock[ranks]
    return id_phases, np.flatnonzero(is_misaligned | ((periods[ranks] - starts[groups]) % frequency.stride != 0))
