"""Infer a table's `TableSchema`, and parse a partition by the schema of the whole table."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..frequency.detection import detect_frequency, find_plausible_range, has_swapped_day_and_month
from ..io.raw_table import Column, RawTable
from ..options import Names, TableOptions
from ..parsing.values import (
    ValueFormat,
    find_sources,
    infer_covariate_format,
    infer_decimal_mark,
    parse_numbers,
)
from ..resample.aggregation import find_complete_steps
from ..resample.future_table import parse_future_times
from ..resample.grid import align_rows
from .hierarchy_columns import get_hierarchy_columns
from .indexed_table import IndexedTable, RowIds, parse_ids
from .roles import TARGET_NAMES, find_unassigned_columns, has_index_name, infer_id_columns, infer_targets
from .table_schema import ColumnSchema, TableSchema
from .times import RowTimes, parse_times, separate_repeated_hour


def infer_schema(
    table: RawTable, options: TableOptions, future: RawTable | None = None, extra_id_columns: Sequence[str] = ()
) -> tuple[TableSchema, IndexedTable]:
    """Infer the schema. Also return what `index_table` would, since inference parses the table anyway."""
    columns, indexed = infer_columns(table, options, future, extra_id_columns)
    times, is_strict = indexed.times, not options.freq
    utc = times.distinct.utc
    if times.is_dated and is_strict and len(utc) >= 5 and has_swapped_day_and_month(times.distinct.local):
        raise ValueError(
            f"The time {indexed.describe_row(int(times.ranks.argmax()))} and others seem to have day and month "
            "swapped, as when a spreadsheet opens another locale's dates. Export the table again or, if "
            "the dates are right, set freq (--freq)."
        )
    bounds = find_plausible_range(utc, is_strict) if times.is_dated else None
    is_valid = np.ones(len(utc), bool) if bounds is None else (utc >= bounds[0]) & (utc <= bounds[1])
    frequency = detect_frequency(times, indexed.ids.groups, options.freq, is_valid)
    if not (is_valued := indexed.find_valued_rows()).all() and is_valued.any():
        has_value = is_valid & (np.bincount(times.ranks[is_valued], minlength=len(utc)) > 0)
        is_valid = has_value if has_value.any() else is_valid
    valued_times = times.distinct.take(np.flatnonzero(is_valid))
    clock = frequency.get_clock(valued_times)[[0, -1]]
    if options.aggregate and options.freq and align_rows(indexed, frequency)[1].size:
        first, last, source = find_complete_steps(valued_times, frequency, options.aggregate)
        return TableSchema(columns, frequency, bounds, int(clock[1]), first, last, True, source), indexed
    periods = frequency.assign_periods(clock) if frequency.is_tolerant else frequency.calendar.get_period(clock)
    first, last = (periods // frequency.stride).tolist()
    return TableSchema(columns, frequency, bounds, int(clock[1]), first, last), indexed


def infer_columns(
    table: RawTable, options: TableOptions, future: RawTable | None, extra_id_columns: Sequence[str] = ()
) -> tuple[ColumnSchema, IndexedTable]:
    """Infer the columns' roles and formats. Unlike the frequency, these do not need whole series."""
    table, times = parse_times(table, options)
    unassigned = find_unassigned_columns(table, options, times)
    if options.id_column is None:
        id_columns = infer_id_columns(table, unassigned, times, options)
    else:
        id_columns = table.get_columns(options.id_column, "id_column")
    if extra_id_columns:
        all_ids = {*id_columns, *get_hierarchy_columns(table, times, options, extra_id_columns)}
        id_columns = [column for column in table.columns if column in all_ids]
    ids = parse_ids(table, id_columns, times)
    times = times or RowTimes.from_row_order(ids.groups)
    time_names, time_format = _get_names(times.columns), times.distinct.format
    columns = ColumnSchema(time_names, time_format, times.distinct.zone, _get_names(id_columns), (), (), {})

    covariates = options.covariates
    if future is not None and not covariates:
        covariates = _infer_covariates(table, *parse_future_times(future, columns, options), ids, options)
    formats = {}
    for role in ("covariates", "past_covariates", "static_covariates"):
        for name in covariates if role == "covariates" else getattr(options, role):
            sources = find_sources(name, table, future if role == "covariates" else None)
            formats[name] = infer_covariate_format(sources or [(table.get_columns([name], role)[0], table)], options)
    known = set(map(table.find_column, covariates))
    if shared := [
        column for column in table.get_columns(options.past_covariates, "past_covariates") if column in known
    ]:
        raise ValueError(f"Column {shared[0].name!r} is named in both covariates and past_covariates. Keep one.")

    named = set(table.get_columns(options.target, "target"))
    candidates = [column for column in unassigned if column not in known and column not in id_columns]
    targets = [column for column in table.columns if column in named] or infer_targets(table, candidates, times, ids)
    formats |= {column.name: ValueFormat("numbers", infer_decimal_mark(column, table, options)) for column in targets}
    columns = replace(columns, targets=_get_names(targets), covariates=covariates, formats=formats)
    return columns, _parse_targets(table, times, ids, columns, options)


def index_table(table: RawTable, columns: ColumnSchema, options: TableOptions) -> IndexedTable:
    """Parse a partition by the `columns` of the whole table, with no inference."""
    time_options = replace(options, time_column=columns.time_columns)
    table, times = parse_times(table, time_options, columns.time_format, columns.zone)
    assert times is not None
    ids = parse_ids(table, table.get_columns(columns.id_columns, "id_column"), times)
    return _parse_targets(table, times, ids, columns, options)


def _parse_targets(
    table: RawTable, times: RowTimes, ids: RowIds, columns: ColumnSchema, options: TableOptions
) -> IndexedTable:
    sources = table.get_columns(columns.targets, "target")
    targets = [parse_numbers(c, table, options, columns.formats[c.name].decimal, ids.groups) for c in sources]
    return IndexedTable(table, separate_repeated_hour(times, ids.groups) if options.timezone else times, ids, targets)


def _infer_covariates(
    table: RawTable, future: RawTable, future_times: RowTimes | None, ids: RowIds, options: TableOptions
) -> Names:
    """Return the future table's columns that have no other role. It may hold the target columns too, blank."""
    names = (*_get_names(ids.columns), *options.target, *options.past_covariates, *options.static_covariates)
    names += _get_names([column for column in table.columns if column.key in TARGET_NAMES])
    assigned = {*map(future.find_column, names), *(future_times.columns if future_times else ())}
    columns = [column for column in future.columns if column not in assigned and not has_index_name(column)]
    if covariates := [c for c in columns if c.sample or c.texts.str.fullmatch("(?i)none|nil|-").any()]:
        return _get_names(covariates)
    raise ValueError("The future table has no covariate: its columns are ids, times, targets or blank.")


def _get_names(columns: list[Column]) -> Names:
    return tuple(column.name for column in columns)
