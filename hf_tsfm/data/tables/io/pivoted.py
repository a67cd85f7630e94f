"""Convert a table with periods as headers to long form, and separate periods of several frequencies."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ....utils.messages import format_list, warn_user
from ..options import TableOptions
from ..parsing.cells import YEAR, is_date, is_number, parse_month
from .raw_table import Column, RawTable, cast_to_text, concatenate_cells

UNNAMED_PATTERN = re.compile(r"[\s,;]*|Unnamed: \d+|__index_level_\d+__")
_YEAR_IN_TEXT = re.compile(rf"(?<!\d){YEAR}(?!\d)")
_TOTAL = "(?i)(grand )?total"
_YEAR_LABEL = re.compile(rf"(?:fy ?)?{YEAR}(?:[-/–]\d{{2,4}})?|fy ?\d\d(?:[-/]\d\d)?", re.I)
_MONTH = r"(?:m?\d\d?|[^\W\d]{3,}\.?)"
_PERIOD_PATTERNS = {
    "YS": YEAR,
    "QS": rf"{YEAR}\W*q[1-4]|q[1-4]\W*{YEAR}",
    "MS": rf"{YEAR}(?:[ /-]+{_MONTH}|m\d\d?)|{_MONTH}[ /-]+{YEAR}",
}


def find_period_headers(names: list[str]) -> list[int]:
    """Return the indices of the headers that are periods: `2023`, `2024-01`, `Jan 24`, `Q1`, `13:00`."""
    indices = [index for index, name in enumerate(names) if _is_period(name)]
    periods = [names[index] for index in indices]
    if len(set(periods)) < max(2, len(indices)) or 2 * len(indices) < indices[-1] - indices[0] + 1:
        return []
    if all(map(str.isdigit, periods)):
        # Products and sensors are numbered too. Years have regular steps, and are not among other numbers.
        steps = set(np.diff([int(period) for period in periods]))
        is_irregular = len(periods[0]) == 4 and not (steps <= {1, 2, 5, 10} or steps <= {-1, -2, -5, -10})
        if is_irregular or sum(map(str.isdigit, names)) > 2 * len(periods):
            return []
    return indices if len({re.sub(r"\w+", "", period) for period in periods} - {"."}) <= 2 else []


def unpivot_table(table: RawTable) -> RawTable:
    """Name the unnamed columns and, if the headers are periods, return one row for each cell under a period."""
    table = _name_columns(table)
    names = [column.name for column in table.columns]
    headers = {index: names[index] for index in find_period_headers(names)} or _find_years_in_names(table)
    is_numbered = not headers or _lacks_years(table, headers)
    if is_numbered:
        headers = _find_step_numbers(table, headers)
    if not any(table.columns[index].is_numeric for index in headers):
        return table
    first = min(headers)
    others = [column for index, column in enumerate(table.columns) if index not in headers]
    if not is_numbered and _has_date_column(table, others, names[first]):
        return table
    # To the right of the first period, numbers are totals or changes, and unnamed columns are status flags.
    dropped = [column for column in others[first:] if column.is_numeric or not column.has_name]
    if dropped:
        table = table.with_note(f"Skipped the columns among the periods: {format_list(c.name for c in dropped)}.")
    labels = [column for column in others if column not in dropped]
    table = _drop_empty_rows(table, labels, [table.columns[index] for index in headers])

    labels, periods = table.columns[: -len(headers)], table.columns[-len(headers) :]
    rows = np.tile(np.arange(len(table)), len(periods))
    times = pa.array(list(headers.values())).take(np.repeat(np.arange(len(periods)), len(table)))
    new_columns = {"step" if is_numbered else "period": pa.chunked_array([times]), "value": concatenate_cells(periods)}
    columns = [replace(column, cells=column.cells.take(rows)) for column in labels]
    columns += [Column(name + "_" * (name in names), cells) for name, cells in new_columns.items()]
    return replace(table, columns=columns, row_numbers=table.row_numbers[rows], is_pivoted=True)


def select_frequency(table: RawTable, options: TableOptions) -> RawTable:
    """Where one column mixes years, quarters and months, keep the rows of `options.freq`, or raise ValueError."""
    candidates = table.columns[-2:-1] if table.is_pivoted else table.columns[:10]
    any_period = re.compile("|".join(_PERIOD_PATTERNS.values()), re.I)
    periods = [c for c in candidates if c.is_text and c.sample and all(map(any_period.fullmatch, c.sample))]
    dated = periods and [c for c in candidates if _holds_dates(c) or c.name in options.time_column]
    if len(dated) != 1 or (column := dated[0]) not in periods:
        return table
    matches = {freq: column.texts.str.fullmatch(pattern, case=False) for freq, pattern in _PERIOD_PATTERNS.items()}
    masks = {freq: mask.to_numpy() for freq, mask in matches.items() if mask.any()}
    if len(masks) < 2:
        return table
    selected = masks.get(f"{(options.freq or '').upper()[:1]}S")
    if selected is None:
        examples = (f"{column.texts[mask.argmax()]!r} (freq={freq!r})" for freq, mask in masks.items())
        raise ValueError(
            f"Column {column.name!r} holds stacked frequencies: {format_list(examples)}. "
            "Select the rows of one frequency with freq (--freq)."
        )
    is_other = np.logical_or.reduce(list(masks.values())) & ~selected
    table = table.with_note(f"Skipped the rows of frequencies other than {options.freq}.")
    return table.drop_rows(np.flatnonzero(is_other[column.codes]))


def _name_columns(table: RawTable) -> RawTable:
    """Name each unnamed column by its position, or drop it if it is empty."""
    columns: list[Column] = []
    for column in table.columns:
        if not UNNAMED_PATTERN.fullmatch(column.name):
            columns.append(column)
        elif any(text.strip(",; ") for text in column.sample):
            columns.append(Column(f"column {len(columns) + 1}", column.cells, has_name=False))
    if len(table) == 0 or not columns:
        raise ValueError("The table has no rows of data. Provide a table with a row for each time.")
    name, count = Counter(column.name for column in columns).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} columns are named {name!r}. Rename them, or save several tables separately.")
    return replace(table, columns=columns)


def _drop_empty_rows(table: RawTable, labels: list[Column], periods: list[Column]) -> RawTable:
    """Return the columns `labels` and `periods`, without a final total and rows with no number, such as headings."""
    rows = np.arange(0 if any(map(_holds_dates, labels)) else len(table))  # An empty date is a gap, and stays.
    for column in periods:
        if len(rows):
            cells = column.cells.take(rows)
            has_value = pc.match_substring_regex(cells, r"\pN") if column.is_text else pc.is_finite(cells)
            rows = rows[~has_value.fill_null(False).to_numpy()]
    if labels and list(np.flatnonzero(labels[0].texts.str.fullmatch(_TOTAL)[labels[0].codes])) == [len(table) - 1]:
        rows = np.union1d(rows, [len(table) - 1]) if len(table) > 2 else rows
    if len(rows) and labels:
        texts = labels[0].texts.to_numpy()[labels[0].codes]
        warn_user(f"Skipped totals and rows with no values: {format_list(map(repr, texts[rows]))}.")
        if pd.DataFrame([column.codes for column in labels]).T.drop(rows).duplicated().any():
            # Labels that repeat are told apart by the heading above them.
            headings = pd.Series(texts[rows], rows).reindex(range(len(table)), method="ffill")
            labels = [Column("heading", pa.chunked_array([cast_to_text(pa.array(headings))])), *labels]
    return replace(table, columns=labels + periods).drop_rows(rows)


def _find_years_in_names(table: RawTable) -> dict[int, str]:
    """Return the years in otherwise equal headers, by index: `FY2023`, `Sales 2023`, `2023 [YR2023]`."""
    years = {i: match[0] for i, column in enumerate(table.columns) if (match := _YEAR_IN_TEXT.search(column.name))}
    if len(years) < 3 or not find_period_headers(list(years.values())):
        return {}
    templates = [re.sub(r"\d+", "0", column.name) for column in table.columns]
    # `sensor 1` to `sensor 2000` share a template too, but most have no year.
    is_consistent = [index for index, name in enumerate(templates) if name == templates[min(years)]] == list(years)
    return years if is_consistent and _has_row_labels(table, min(years)) else {}


def _lacks_years(table: RawTable, headers: dict[int, str]) -> bool:
    """Return whether the headers are months or quarters and no other column holds years."""
    others = (column for index, column in enumerate(table.columns) if index not in headers)
    has_years = any(column.sample and all(map(_YEAR_LABEL.fullmatch, column.sample)) for column in others)
    return parse_month(headers[min(headers)]) is not None and not has_years


def _find_step_numbers(table: RawTable, months: dict[int, str]) -> dict[int, str]:
    """Return step numbers by index, for headers such as `d_1` or `Week 1`, or for `months` without a year."""
    if months:
        steps = {index: str(step) for step, index in enumerate(months, 1)}
        differences = set(np.diff([parse_month(name) or 0 for name in months.values()]) % 12)
        is_sequence = len(steps) >= 4 and differences in ({1}, {3})
    else:
        pattern = re.compile(r"(d|day|w|wk|week|month|period|step)_?(\d+)")
        matches = {i: match for i, column in enumerate(table.columns) if (match := pattern.fullmatch(column.key))}
        steps = {index: match[2] for index, match in matches.items()}
        is_sequence = len(steps) >= 8 and len({match[1] for match in matches.values()}) == 1
    return steps if is_sequence and _has_row_labels(table, min(steps)) else {}


def _has_row_labels(table: RawTable, first_period: int) -> bool:
    """Return whether text labels precede the periods, and the table has neither dates nor a target column."""
    labels = [column for column in table.columns[:first_period] if not column.is_numeric]
    has_year = re.compile(rf"(?=.{{,16}}$).*({_YEAR_IN_TEXT.pattern}|\bfy ?\d\d)", re.I).match
    is_dated = any(_holds_dates(column) or column.is_mostly(has_year) for column in labels)
    return bool(labels) and not is_dated and not any(column.key in ("y", "target") for column in table.columns)


def _has_date_column(table: RawTable, others: list[Column], first_header: str) -> bool:
    """Return whether the rows are dates, so that the headers name series and not those dates' hours or months."""
    if re.fullmatch(r"\d\d?:\d\d(:\d\d)?", first_header) or parse_month(first_header):
        return False
    # Stores may be numbered 2001, 2002. A cohort's start date beside later months is only a label.
    leading = table.columns[0] if re.fullmatch(r"\d{4}", first_header) else None
    named = (c for c in others if c is leading or c.key in ("", "date", "ds", "time", "timestamp", "datetime"))
    return any(len(column.sample) > 1 and _holds_dates(column) for column in named)


def _holds_dates(column: Column) -> bool:
    if not column.is_text:
        return pa.types.is_timestamp(column.cells.type)
    return column.is_mostly(lambda text: is_date(text) and not is_number(text))


def _is_period(name: str) -> bool:
    if is_number(name):
        return re.fullmatch(rf"{YEAR}(?:(?:0[1-9]|1[0-2])(?:[0-3]\d)?)?", name) is not None
    is_code = re.fullmatch(r"\D*\d+|\d\d?-\d\d?", name) and not parse_month(re.sub(r"[\W\d]", "", name))
    return parse_month(name) is not None or (not is_code and is_date(name))
