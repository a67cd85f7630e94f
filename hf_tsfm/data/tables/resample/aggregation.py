"""Put target values on the grid: combine or refuse rows that share a step, and mask incomplete periods."""

from contextlib import suppress

import numpy as np

from ....utils.messages import warn_user
from ....utils.parallel import compute_group_min_max, parallel_scatter
from ..frequency.calendars import DAY, HOUR
from ..frequency.detection import MAX_SAMPLED_ROWS, detect_frequency
from ..frequency.frequency import Frequency
from ..frequency.timeline import has_clock_change
from ..parsing.dates import Timestamps
from ..schema.times import RowTimes
from .grid import Grid

# A series is cut off within a period if its run of absent rows there has at most this probability.
MAX_CUTOFF_PROBABILITY = 1e-3


def resample_targets(grid: Grid) -> np.ndarray:
    """Return the targets on the grid, with shape (targets, cells)."""
    table, schema, options = grid.table, grid.schema, grid.options
    cell_count, has_duplicates = len(grid.has_row), np.count_nonzero(grid.has_row) < len(grid.cells)
    if has_duplicates and not options.aggregate:
        _validate_unique_steps(grid)
    is_dense = len(table.targets) == 1 and len(grid.cells) == cell_count and not schema.is_aggregated
    if is_dense and (grid.cells[1:] > grid.cells[:-1]).all():
        return table.targets[0][None]
    values = np.empty((len(table.targets), cell_count))
    for output, target in zip(values, table.targets, strict=True):
        if has_duplicates:
            output[:] = aggregate_cells(grid.cells, target, table.times.ranks, cell_count, options.aggregate or "mean")
        else:
            parallel_scatter(output, grid.cells, target)
    values[:, np.flatnonzero(~grid.has_row)] = 0 if options.fill == "zero" else np.nan
    if options.fill == "zero" and (grid.first_steps + grid.lengths).max() > schema.last_step + 1:
        values[:, ~grid.has_row & (grid.get_cell_steps() > schema.last_step)] = np.nan
    if schema.is_aggregated:
        _mask_incomplete_periods(values, grid)
    return values


def aggregate_cells(
    cells: np.ndarray, values: np.ndarray, ranks: np.ndarray, cell_count: int, method: str
) -> np.ndarray:
    """Return the sum, mean or last (by `ranks`) of each cell's values; NaN for a cell with none."""
    is_valued = ~np.isnan(values)
    cells, values, ranks = cells[is_valued], values[is_valued], ranks[is_valued]
    if method == "last":
        latest = np.flatnonzero(ranks == compute_group_min_max(cells, ranks, cell_count)[1][cells])
        return np.append(values, np.nan)[compute_group_min_max(cells[latest], latest, cell_count)[1]]
    counts, sums = np.bincount(cells, minlength=cell_count), np.bincount(cells, values, cell_count)
    return np.where(counts > 0, sums / np.maximum(counts, 1) if method == "mean" else sums, np.nan)


def find_complete_steps(times: Timestamps, frequency: Frequency, method: str) -> tuple[int, int, Frequency | None]:
    """Return the first and last step index that a table's distinct `times` cover fully, and their own frequency."""
    clock, source = frequency.get_clock(times), _detect_source_frequency(times)
    steps = frequency.assign_periods(clock) // frequency.stride
    if source:
        before, after = _count_uncovered_steps(times.take(np.array([0, -1])), frequency, source)
        is_partial = [before[0] > 0, after[1] > 0]
    else:
        # Events cover an edge period if they come about as near to its boundary as they do in the other periods.
        starts, ends = frequency.get_step_bounds(clock)
        boundaries, length = np.flatnonzero(np.diff(steps)), ends[0] - starts[0]
        tolerance = np.clip(7 * np.median(np.diff(clock)) if len(clock) > 1 else 0, length / 40, length / 7)
        is_partial = [
            distances[edge] > tolerance + (np.quantile(distances[others], 0.9, method="higher") if len(others) else 0)
            for distances, edge, others in [(clock - starts, 0, boundaries + 1), (ends - clock, -1, boundaries)]
        ]
    first, last = int(steps[0] + (is_partial[0] and method != "last")), int(steps[-1] - is_partial[1])
    if first > last:
        raise ValueError(f"The table covers no complete period of freq={frequency.alias!r}. Set a shorter freq.")
    return first, last, source


def _detect_source_frequency(times: Timestamps) -> Frequency | None:
    times = times.take(np.arange(len(times.utc))[-MAX_SAMPLED_ROWS:])
    ranks = np.arange(len(times.utc))
    with suppress(ValueError):
        source = detect_frequency(RowTimes([], ranks, times), np.zeros_like(ranks), None, ranks >= 0)
        steps = np.diff(source.calendar.get_period(source.get_clock(times)))
        if len(steps) and np.mean(steps == source.stride) >= 0.9:
            return source
    return None


def _count_uncovered_steps(times: Timestamps, frequency: Frequency, source: Frequency) -> np.ndarray:
    """Count the steps of `source` before and after each time, within its step of `frequency`."""
    clock, source_clock, calendar = frequency.get_clock(times), source.get_clock(times), source.calendar
    periods, phases = calendar.get_period(source_clock), calendar.get_phase(source_clock)
    bounds = np.array(frequency.get_step_bounds(clock)) + (source_clock - clock)
    bound_periods = calendar.get_period(bounds)
    first, end = bound_periods + (calendar.get_time(bound_periods, phases) < bounds)
    return np.array([periods - first, end - 1 - periods]) // source.stride


def _mask_incomplete_periods(values: np.ndarray, grid: Grid) -> None:
    """Set to NaN the periods that the table covers in part, and those in which a regular series starts or stops."""
    table, schema, options = grid.table, grid.schema, grid.options
    steps, value_count = grid.get_cell_steps(), np.count_nonzero(~np.isnan(values))
    values[:, (steps < schema.first_step) | (steps > schema.last_step)] = np.nan
    id_count, source = len(table.ids.names), schema.source_frequency
    for output, target in zip(values, table.targets, strict=True):
        if not source:
            break
        is_valued = ~np.isnan(target)
        groups, ranks, cells = table.ids.groups[is_valued], table.times.ranks[is_valued], grid.cells[is_valued]
        bounds, counts = compute_group_min_max(groups, ranks, id_count), np.bincount(groups, minlength=id_count)
        first, last = (source.calendar.get_period(source.get_clock(table.times.distinct)[bound]) for bound in bounds)
        absent_fraction = np.clip(1 - counts / np.maximum((last - first) // source.stride + 1, 1), 0, 1)
        # With fill="zero", absent rows are data: a series is cut off only by blank cells.
        has_blank = np.bincount(grid.cells[~is_valued], minlength=len(output)) > 0
        for side, edge_cells in enumerate(compute_group_min_max(groups, cells, id_count)):
            run_lengths = _count_uncovered_steps(table.times.distinct.take(bounds[side]), grid.frequency, source)[side]
            is_cut = (counts >= 3) & (absent_fraction ** np.maximum(run_lengths, 0) <= MAX_CUTOFF_PROBABILITY)
            if side or options.aggregate != "last":
                output[edge_cells[is_cut & (has_blank[edge_cells] | (options.fill != "zero"))]] = np.nan
    if dropped_count := value_count - np.count_nonzero(~np.isnan(values)):
        warn_user(f"Left out {dropped_count:,} incomplete first or last period(s) of freq={options.freq!r}.")


def _validate_unique_steps(grid: Grid) -> None:
    """Refuse rows that share a cell, except for the hour that a clock change repeats in naive times."""
    counts, table, times = np.bincount(grid.cells), grid.table, grid.table.times
    rows = np.flatnonzero((counts[grid.cells] > 1) & ~grid.is_skipped[table.ids.groups])
    rows = rows[np.argsort(grid.cells[rows], kind="stable")]
    pairs = np.flatnonzero(grid.cells[rows[1:]] == grid.cells[rows[:-1]])
    first, second = rows[pairs], rows[pairs + 1]
    is_same_time, local = times.ranks[first] == times.ranks[second], times.distinct.local
    is_repeated_hour = np.zeros(len(first), bool)
    if times.is_dated and times.distinct.zone is None and np.diff(local).min(initial=DAY) <= HOUR:
        is_night = (local + HOUR) % DAY <= 4 * HOUR
        midnights = (local[is_night] + HOUR) // DAY * DAY
        is_night[is_night] = has_clock_change(midnights - 12 * HOUR, midnights + 12 * HOUR, -HOUR)
        is_repeated_hour = is_same_time & (counts[grid.cells[first]] == 2) & is_night[times.ranks[first]]
    errors = np.flatnonzero(~is_repeated_hour)

    def describe(index: int) -> str:
        one, other, is_same = first[index], second[index], is_same_time[index]
        clash = f"shares a step with {table.describe_row(other)}"
        clash = f"comes again in {table.raw.describe_row(other)}" if is_same else clash
        is_copy = is_same and all(
            np.array_equal(values[one], values[other], equal_nan=True) for values in table.targets
        )
        methods = "last keeps one of equal rows; sum or mean combines them" if is_copy else "sum, mean or last"
        return (
            f"The time {table.describe_row(one)} {clash}. Remove the duplicate, combine such rows with aggregate "
            f"(--aggregate {methods}) or, if they belong to different series, set id_column (--id-column)."
        )

    grid.reject(errors, describe, table.ids.groups[first[errors]])
    if len(averaged := second[is_repeated_hour]):
        warn_user(
            f"Averaged {len(averaged):,} time(s) repeated by a clock change, first {table.describe_row(averaged[0])}. "
            "Set timezone to keep both values."
        )
