"""Parse the time columns into each row's rank among the table's distinct times."""

from dataclasses import dataclass, replace
from datetime import tzinfo
from typing import Self
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa

from ....utils.messages import format_list, warn_user
from ....utils.parallel import parallel_take
from ..frequency.timeline import apply_zone, convert_to_local, infer_zone, localize_times
from ..io.raw_table import Column, RawTable, cast_to_text
from ..options import TableOptions
from ..parsing.cells import is_number, is_total
from ..parsing.dates import (
    AmbiguousDateError,
    DateParseError,
    TimeFormat,
    Timestamps,
    infer_timestamps,
    parse_timestamps,
)
from ..parsing.values import find_missing
from . import time_columns

_TOTAL_HINT = "(?i)tota|sum|gesamt|average|mean|^all$"


@dataclass(frozen=True)
class RowTimes:
    """Row r has the time at index `ranks[r]` of `distinct`, which is sorted. Without `columns`, rows are counted."""

    columns: list[Column]
    ranks: np.ndarray
    distinct: Timestamps

    @classmethod
    def from_codes(cls, columns: list[Column], codes: np.ndarray, timestamps: Timestamps) -> Self:
        _, first_indices, ranks = np.unique(timestamps.utc, return_index=True, return_inverse=True)
        return cls(columns, parallel_take(ranks.astype(np.int32), codes), timestamps.take(first_indices))

    @classmethod
    def from_row_order(cls, groups: np.ndarray) -> Self:
        ranks = count_previous_rows(groups)
        steps = np.arange(ranks.max() + 1)
        return cls([], ranks, Timestamps(steps, steps))

    @property
    def is_dated(self) -> bool:
        return self.distinct.format.kind != "step"

    def format_time(self, rank: int) -> str:
        time = self.distinct.local[rank]
        return str(pd.Timestamp(time, unit="us")).removesuffix(" 00:00:00") if self.is_dated else str(time)


def count_previous_rows(groups: np.ndarray) -> np.ndarray:
    return pd.Series(groups).groupby(groups).cumcount().to_numpy()


def parse_times(
    table: RawTable,
    options: TableOptions,
    time_format: TimeFormat | None = None,
    zone: tzinfo | None = None,
    is_strict: bool = True,
) -> tuple[RawTable, RowTimes | None]:
    """Return the table without its rows of totals, and its times; None if it has no time column.

    Without `time_format`, the format and the zone are inferred. Unless `is_strict`, it only resolves an ambiguity.
    """
    columns = table.get_columns(options.time_column, "time_column") or time_columns.find_time_columns(table, options)
    if not columns:
        if options.date_format or options.freq or options.timezone:
            raise ValueError("freq, date_format and timezone need a time column. Name it in time_column.")
        return table, None
    table = _drop_timeless_rows(table, columns)
    columns = table.get_columns([column.name for column in columns], "time_column")
    if len(columns) > 1 and not time_format:
        time_columns.validate_calendar_years(*columns[:2])
    column = columns[0] if len(columns) == 1 else _join_columns(columns)
    try:
        if time_format and is_strict:
            timestamps = parse_timestamps(column, time_format)
        else:
            timestamps = infer_timestamps(column, options.date_format, time_format)
    except DateParseError as error:
        is_inferred = not (options.date_format or time_format or isinstance(error, AmbiguousDateError))
        if is_inferred and time_columns.has_yearless_labels(column):
            warn_user(f"Column {column.name!r} has no year, so rows are read in order. If it has, set date_format.")
            return table, None
        raise ValueError(f"{table.describe_cell(column, column.find_first_row(error.mask))}, which {error}") from None
    if options.timezone and timestamps.format.kind == "step":
        raise ValueError(f"timezone={options.timezone!r} needs dates, but column {column.name!r} holds step numbers.")
    if not time_format:
        zone = ZoneInfo(options.timezone) if options.timezone else infer_zone(timestamps)
    return table, RowTimes.from_codes(columns, column.codes, apply_zone(timestamps, zone))


def separate_repeated_hour(times: RowTimes, groups: np.ndarray) -> RowTimes:
    """Move each id's second row of a wall-clock time that a clock change repeats to the later instant."""
    distinct = times.distinct
    assert distinct.zone is not None
    later = localize_times(distinct.local, distinct.zone, is_dst=False).asi8
    rows = np.flatnonzero((later > distinct.utc)[times.ranks])
    rows = rows[::-1] if times.ranks[0] > times.ranks[-1] else rows
    rows = rows[pd.DataFrame({"group": groups[rows], "rank": times.ranks[rows]}).duplicated()]
    utc = np.append(distinct.utc, later[times.ranks[rows]])
    codes = times.ranks.copy()
    codes[rows] = len(later) + np.arange(len(rows))
    distinct = replace(distinct, local=convert_to_local(utc, distinct.zone), utc=utc)
    return RowTimes.from_codes(times.columns, codes, distinct)


def _drop_timeless_rows(table: RawTable, columns: list[Column]) -> RawTable:
    """Drop rows with no time that are totals or hold no number. Refuse any other row with no time."""
    is_timeless = np.zeros(len(table), bool)
    for column in columns:
        is_blank = find_missing(column)
        if column.is_text and (may_be_total := column.texts.str.contains(_TOTAL_HINT)).any():
            is_blank[may_be_total] = column.texts[may_be_total].map(is_total)
        if is_blank.any():
            is_timeless |= is_blank[column.codes]
    if len(rows := np.flatnonzero(is_timeless)) == 0:
        return table
    cells = pd.DataFrame({column.name: cast_to_text(column.cells.take(rows)).to_pandas() for column in table.columns})
    numeric = [column for column in table.columns if column.is_numeric and column not in columns and column.has_name]
    has_value = cells[[column.name for column in numeric or table.columns]].map(is_number).any(axis=1).to_numpy()
    unexplained = rows[has_value & ~cells.map(is_total).any(axis=1).to_numpy()]
    if len(unexplained) == 1 and numeric:
        # A single unlabelled row may be a spreadsheet's =SUM().
        values = time_columns.parse_distinct_numbers(numeric[-1])[numeric[-1].codes]
        unexplained = unexplained[~np.isclose(np.nansum(values), 2 * values[unexplained], rtol=1e-4)]
    if len(unexplained):
        raise ValueError(
            f"There are values but no time in {table.describe_row(unexplained[0])}: column {columns[0].name!r} is "
            "empty or incomplete there. Fill it in, or remove the row."
        )
    if len(rows) == len(table):
        raise ValueError(f"Column {columns[0].name!r} holds no time. Name another column in time_column.")
    if has_value.any():
        table = table.with_note(f"Left out totals: row {format_list(table.row_numbers[rows[has_value]])}.")
    return table.drop_rows(rows)


def _join_columns(columns: list[Column]) -> Column:
    """Concatenate a date and a time of day, or a year, a month and so on, into one text column."""
    codes = np.zeros(len(columns[0].cells), np.int64)
    for column in columns:
        codes = pd.factorize(codes * len(column.distinct) + column.codes)[0]
    rows = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))  # the first row of each code
    components = [time_columns.get_named_component(c) if all(map(str.isdigit, c.sample)) else None for c in columns]
    text = pd.Series("", range(len(rows)), "str")
    for column, component in zip(columns, components, strict=True):
        field = column.texts.str.replace(r" 00:00:00(\.0+)?$", "", regex=True).array.take(column.codes[rows])
        text += {"quarter": " Q", "week": " W", "day_of_year": " D", "minute": ":"}.get(component or "", " ")
        text += pd.Series(field).str.zfill(2) if component == "minute" else field  # type: ignore[operator]
        text += ":00" if component == "hour" and "minute" not in components else ""
    name = " + ".join(column.name for column in columns)
    return Column(name, pa.chunked_array([pa.array(text.str.lstrip()).take(codes)]))
