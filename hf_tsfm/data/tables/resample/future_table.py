"""Join the future table of known covariates to the series, by id and time or by time alone."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from ....utils.arrays import compute_offsets, concatenate_ranges
from ....utils.messages import format_list, warn_user
from ..io.raw_table import RawTable, cast_to_text
from ..io.sources import TableSource, read_table
from ..options import TableOptions
from ..schema.indexed_table import RowIds, fold_ids, normalize_ids
from ..schema.table_schema import ColumnSchema
from ..schema.times import RowTimes, count_previous_rows, parse_times
from .grid import MAX_LENGTH, Grid

# Rows further than this from a series' end are ignored.
MAX_FUTURE_STEPS = 1_000_000


def read_future_table(source: TableSource | None, options: TableOptions) -> RawTable | None:
    options = replace(options, time_column=(), target=())
    try:
        return None if source is None else replace(read_table(source, options), title=" of the future table")
    except ValueError as error:
        raise ValueError(f"In the future table: {error}") from None


def parse_future_times(
    future: RawTable, columns: ColumnSchema, options: TableOptions
) -> tuple[RawTable, RowTimes | None]:
    """Parse the times like the table's. If the table has none, future rows follow each series' end in order."""
    if not columns.time_columns:
        return future, None
    names = columns.time_columns if all(map(future.find_column, columns.time_columns)) else ()
    time_options = TableOptions(time_column=names, date_format=options.date_format)
    try:
        future, times = parse_times(future, time_options, columns.time_format, columns.zone, is_strict=False)
    except ValueError as error:
        raise ValueError(f"In the future table: {error}") from None
    if times is None or times.is_dated == (columns.time_format.kind == "step"):
        raise ValueError(f"The future table has no times like those in column {columns.time_columns[0]!r}. Add them.")
    return future, times


def join_future_rows(future: RawTable, times: RowTimes | None, grid: Grid, ends: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return triples of a future row, an id that it applies to, and a step. The histories have `ends` steps."""
    options, (row_keys, id_keys) = grid.options, match_ids(future, grid.table.ids)
    counts = np.bincount(row_keys[row_keys >= 0], minlength=id_keys.max() + 1)
    if (row_count := counts[id_keys].sum()) > options.max_values:
        raise ValueError(f"The joined future table has {row_count:,} rows; the limit is {options.max_values:,}.")
    order = np.argsort(row_keys, kind="stable")[np.count_nonzero(row_keys < 0) :]
    rows = order[concatenate_ranges(compute_offsets(counts)[id_keys], counts[id_keys])]
    groups = np.repeat(np.arange(len(id_keys)), counts[id_keys])
    if times is None:
        return rows, groups, ends[groups] + count_previous_rows(groups)

    frequency, ranks = grid.frequency, times.ranks[rows]
    clock = times.distinct.local if grid.schema.columns.zone is None else frequency.get_clock(times.distinct)
    periods = (frequency.assign_periods(clock) if grid.is_shifted else frequency.calendar.get_period(clock))[ranks]
    steps, remainders = np.divmod(periods - grid.starts[groups], frequency.stride)
    is_aligned = frequency.is_valid_in_period(clock)[ranks] | (grid.is_shifted and options.aggregate is not None)
    is_aligned |= frequency.calendar.get_time(periods, grid.phases[groups]) == clock[ranks]
    is_kept = is_aligned & (remainders == 0) & (steps >= 0) & (steps < ends[groups] + MAX_FUTURE_STEPS)
    rows, groups, steps = rows[is_kept], groups[is_kept], steps[is_kept]
    if not options.aggregate and len(repeated := rows[pd.Index(groups * 2 * MAX_LENGTH + steps).duplicated()]):
        raise ValueError(
            f"The step of {times.format_time(times.ranks[repeated[0]])} recurs in {future.describe_row(repeated[0])}. "
            "Keep one row for each series and step, with the table's id columns under the same names."
        )
    return rows, groups, steps


def match_ids(future: RawTable, ids: RowIds) -> tuple[np.ndarray, np.ndarray]:
    """Return keys for the future rows and for the ids, from the id columns that they share. An unknown id gets -1."""
    row_keys, id_keys = np.zeros(len(future), np.int64), np.zeros(len(ids.names), np.int64)
    for name in ids.labels:
        if column := future.find_column(str(name)):
            labels, texts = cast_to_text(pa.array(ids.labels[name])).to_pandas(), normalize_ids(column.texts)
            if fold_ids(labels).nunique() == labels.nunique():
                labels, texts = fold_ids(labels), fold_ids(texts)
            codes, distinct = pd.factorize(labels)
            indices = distinct.get_indexer(texts)[column.codes]
            id_keys, keys = pd.factorize(id_keys * len(distinct) + codes)
            row_keys = pd.Index(keys).get_indexer(np.where(indices < 0, -1, row_keys * len(distinct) + indices))
    return row_keys, id_keys


def warn_of_unknown_ids(future: RawTable, id_columns: tuple[str, ...], is_unknown: np.ndarray) -> None:
    """Warn that the ids of the future rows in the mask `is_unknown` get no forecast."""
    if len(rows := np.flatnonzero(is_unknown)):
        columns = filter(None, map(future.find_column, id_columns))
        parts = [column.texts.array.take(column.codes[rows]) for column in columns]
        names = map("/".join, pd.MultiIndex.from_arrays(parts).unique())
        warn_user(f"Ids in the future table with no history get no forecast: {format_list(map(repr, names), 20)}.")
