"""Find the table among a file's cells: its header rows, the metadata above it and the footer below it."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from statistics import median_low

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ....utils.parallel import find_rows
from ..parsing.cells import is_date, is_missing, is_number, is_parsable_number, is_total
from .pivoted import UNNAMED_PATTERN, find_period_headers
from .raw_table import Column, RawTable, cast_to_text, is_majority, validate_shape

MAX_HEADER_ROWS = 200
SAMPLED_ROWS = 60
SAMPLED_COLUMNS = 200
_REMARK = re.compile(r"[#*©(\[]|[^\d:]+:(\s|$)|(source|notes?|generated|exported|printed|page|count|rows|end)\b", re.I)

Row = list[str]


def extract_table(cells: list[pa.ChunkedArray]) -> RawTable:
    """Return the data rows of a file's columns of text, under the names in their header."""
    validate_shape(1, len(cells))
    row_count = len(cells[0]) if cells else 0
    table = RawTable([Column("", column) for column in cells], pd.RangeIndex(1, row_count + 1), is_file=True)
    if row_count == 0 or len(table := table.drop_rows(_find_rows_equal_to(table, [""] * len(cells)))) == 0:
        raise ValueError("The file is empty. Provide a table with a row for each time.")
    head, shape = _get_rows(table, 0, MAX_HEADER_ROWS), _RowShape(table)
    header, start = _find_header(head, shape)
    end = _find_footer(table, start, shape)
    _validate_single_table(table, head[:start], end)
    if start > (header is not None):
        table = table.with_note(f"Read rows up to {table.row_numbers[start - 1]} as the header and its metadata.")
    if end < len(table):
        table = table.with_note(f"Skipped the footer, from row {table.row_numbers[end]}.")

    names = [""] * len(cells) if header is None else _join_header_rows(table, head[:start], header, shape)
    rows = table.row_numbers[start:end]
    columns = [Column(name, column.cells[start:end]) for name, column in zip(names, table.columns, strict=True)]
    if len(cells) == 1 and len(rows) and rows[-1] - rows[0] < 1.5 * len(rows):
        # In a single column, an empty row is a missing value unless the file is double-spaced.
        rows = pd.RangeIndex(rows[0], rows[-1] + 1)
        columns = [Column(names[0], cells[0][rows.start - 1 : rows.stop - 1])]
    table = replace(table, columns=columns, row_numbers=rows)
    if header is None:
        return table
    _validate_no_overflow(table)
    repeated = _find_rows_equal_to(table, names)
    return table.drop_rows(repeated).with_note("Skipped repetitions of the header.") if len(repeated) else table


class _RowShape:
    """The width of a data row and its columns of numbers and of dates, sampled from the middle or end of a file."""

    def __init__(self, table: RawTable) -> None:
        for start in (len(table) // 2 - SAMPLED_ROWS // 4, len(table) - SAMPLED_ROWS // 2):
            sample = _get_rows(table, max(0, start), SAMPLED_ROWS // 2)
            if rows := [row for row in sample if any(map(_is_value, row))]:
                break
        self.width = median_low(map(_count_filled, rows or sample))
        columns = [[cell for cell in column if not is_missing(cell)] for column in zip(*rows, strict=True)]
        self.numbers = [index for index, cells in enumerate(columns) if is_majority(cells, is_number)]
        self.predicates = dict.fromkeys(self.numbers, is_parsable_number)
        for index, cells in enumerate(columns):
            if index not in self.predicates and is_majority(cells, _is_value):
                self.predicates[index] = lambda text: is_date(text) and (text.isdigit() or not is_number(text))

    def count_values(self, row: Row) -> int:
        return sum(predicate(row[index]) for index, predicate in self.predicates.items())

    def is_data(self, row: Row) -> bool:
        is_valid = all(predicate(row[index]) or is_missing(row[index]) for index, predicate in self.predicates.items())
        return is_valid and self.count_values(row) > 0

    def is_complete(self, row: Row) -> bool:
        return _count_filled(row) >= self.width and self.is_data(row)

    def is_dated_record(self, row: Row) -> bool:
        """Return whether a row of full width has a date and a number, whatever its other cells hold."""
        valid = {index for index, predicate in self.predicates.items() if predicate(row[index])}
        return _count_filled(row) >= self.width and bool(valid & {*self.numbers}) and bool(valid - {*self.numbers})

    def is_wide(self, row: Row) -> bool:
        return 2 * _count_filled(row) > self.width or (not row[0] and _count_filled(row) + 1 >= self.width)

    def is_metadata(self, row: Row) -> bool:
        """Return whether a row has no values, as units do, or a key in the date column, as `Base year,2015` does."""
        has_key = self.predicates.keys() - self.numbers == {0} and not re.search(r"\d", row[0])
        return (has_key and not is_missing(row[0])) or not self.count_values(row)


def _find_header(head: list[Row], shape: _RowShape) -> tuple[int | None, int]:
    """Return the indices of the main header row, if any, and of the first data row."""
    first_complete = next((index for index, row in enumerate(head) if shape.is_complete(row)), len(head) - 1)
    wide = [index for index in range(first_complete + 1) if shape.is_wide(head[index])] or [0]
    if not shape.predicates:
        return wide[0], wide[0] + 1
    candidates = [index for index in wide if not shape.is_data(head[index])]
    for index in wide:
        # Only remarks, or the upper level of a pandas header, may precede a header of values.
        above = [head[row] for row in candidates if row < index]
        if _is_header_of_values(head, index) and all(_REMARK.match(row[0]) or len(set(row[1:])) < 2 for row in above):
            has_index_row = any(len(set(row[1:])) < 2 for row in above) and shape.is_metadata(head[index + 1])
            return index, index + 1 + has_index_row
    if not candidates:
        return None, next((index for index, row in enumerate(head) if shape.is_data(row)), 0)

    def score(index: int) -> tuple[bool, int, bool, int]:
        row = head[index]
        names_metadata = index + 1 in candidates and any(map(is_number, head[index + 1]))
        value_count = sum(_is_value(row[column]) for column in shape.predicates)
        return not _REMARK.match(row[0]), -value_count, not names_metadata, len(set(row) - {""})

    best_score = max(map(score, candidates))
    best = [index for index in candidates if score(index) == best_score]
    header = best[0] if best_score[1] else best[-1]
    start = next((row for row in range(header + 1, len(head)) if not shape.is_metadata(head[row])), header + 1)
    # Several rows above the data are key-value metadata, whose first row is the title.
    return best[0] if start - header > 2 else header, start


def _is_header_of_values(head: list[Row], index: int) -> bool:
    """Return whether a row that resembles data names the columns, with periods or with pandas' 0, 1, 2."""
    row, below = head[index], head[index + 1 : index + 4]
    names = [cell for cell in row if cell]
    if names == [str(number) for number in range(len(names))] and (len(names) > 2 or not row[0]):
        return True
    return bool(below and find_period_headers(row)) and not any(map(find_period_headers, below))


def _join_header_rows(table: RawTable, head: list[Row], header: int, shape: _RowShape) -> Row:
    """Return the column names. A header of several levels gives names such as `Close/AAPL`."""
    names = [column.get_text(header) for column in table.columns]
    numbers = [index for index in shape.numbers if index > 0]
    block = [row for row in range(max(0, header - 2), len(head)) if not _REMARK.match(head[row][0])]
    levels = [row for row in block if any(head[row][index] for index in numbers)]
    if len(levels) < 2 or len(head) - header > 3:
        return names
    # pandas writes complete levels, and then a row that names only the index.
    is_from_pandas = block[-1] not in levels and all(head[row][index] for row in levels for index in numbers)
    if not is_from_pandas and len({names[index] for index in numbers} - {""}) == len(numbers):
        return names
    rows = [[column.get_text(row) for column in table.columns[numbers[0] :]] for row in levels]
    # A merged cell spans the blanks to its right.
    fill_right: Callable[[str, str], str] = lambda left, cell: cell or left  # noqa: E731
    filled = [list(accumulate(row, fill_right)) for row in rows]
    varying = [row for row in filled if len(set(row)) > 1] or filled[:1]
    joined = ["/".join(dict.fromkeys(filter(None, parts))) for parts in zip(*varying, strict=True)]
    labels = [[head[row][index] for row in block if row >= levels[0]] for index in range(numbers[0])]
    names = [next(filter(None, reversed(cells)), "") for cells in labels]
    return names + [name if any(cells) else "" for name, *cells in zip(joined, *rows, strict=True)]


def _find_footer(table: RawTable, start: int, shape: _RowShape) -> int:
    """Return the index of the footer's first row. An invalid data row is kept, so that an error can name it."""
    first, end = max(start + 1, len(table) - SAMPLED_ROWS), len(table)
    for index, row in reversed(list(enumerate(_get_rows(table, first, SAMPLED_ROWS), first))):
        if shape.is_complete(row) or shape.is_dated_record(row) or not shape.predicates:
            break
        label = next((cell for cell in row if not is_missing(cell)), "")
        follows_gap = table.row_numbers[index] > table.row_numbers[index - 1] + 1
        is_prose = label and not shape.count_values(row) and (shape.width > 1 or " " in label or follows_gap)
        is_remark = (is_total(label) or _REMARK.match(label)) and not _is_value(label) and not shape.is_data(row)
        if not (is_prose or is_remark or (is_total(label) and _count_filled(row) < shape.width - 1)):
            break
        end = index
    return end


def _validate_single_table(table: RawTable, head: list[Row], end: int) -> None:
    """Raise if the text above the data holds a table, or if another header follows an empty row in the data."""
    starts = (index for index in range(len(head) - 4) if _is_header_above(*head[index : index + 2]))
    others = [i for i in starts if all(sum(map(_is_value, below)) > 1 for below in head[i + 1 : i + 4])]
    has_gaps = table.row_numbers[-1] - table.row_numbers[0] >= len(table)
    gaps: np.ndarray | list[int]
    gaps = np.flatnonzero(np.diff(table.row_numbers[len(head) : end]) > 1) + len(head) + 1 if has_gaps else []
    for gap in sorted({*gaps[:5], *gaps[-5:]}):
        for index, (row, below) in enumerate(pairwise(_get_rows(table, gap, min(12, end - gap))), gap):
            if row not in head and _is_header_above(row, below):
                others.append(index)
            if any(map(_is_value, row)):
                break
    if others:
        first, second = sorted(table.row_numbers[[others[0], max(0, len(head) - 1)]])
        raise ValueError(
            f"The file holds several tables, with different headers in rows {first} and {second}. "
            "Save the table to forecast as a file of its own."
        )


def _is_header_above(row: Row, below: Row) -> bool:
    """Return whether `row` names numbers in `below`, with text or with periods."""
    periods = [] if find_period_headers(below) else find_period_headers(row)
    if _count_filled(row) < 2 or any(_is_value(cell) for index, cell in enumerate(row) if index not in periods):
        return False
    return any(is_number(cell) and not is_missing(name) for name, cell in zip(row[1:], below[1:], strict=True))


def _validate_no_overflow(table: RawTable) -> None:
    """Raise for a value to the right of the header, which indicates an unquoted delimiter, as in 1,234."""
    for column in reversed(table.columns):
        if not UNNAMED_PATTERN.fullmatch(column.name):
            return
        if (is_overflow := column.texts.map(_is_value)).any():
            row = column.find_first_row(is_overflow)
            raise ValueError(
                f"There are more cells in {table.describe_row(row)} than names in the header: "
                f"{column.get_text(row)!r} has no column. Quote cells that contain the delimiter, or name the column."
            )


def _find_rows_equal_to(table: RawTable, texts: Row) -> np.ndarray:
    # A blank cell sorts before any digit, letter or minus sign.
    predicate = partial(pc.equal, texts[0]) if texts[0] else partial(pc.greater, "-")
    rows = find_rows(predicate, table.columns[0].cells)
    for column, text in zip(table.columns, texts, strict=True):
        if len(rows) == 0:
            break
        cells = column.cells.take(rows)
        rows = rows[find_rows(partial(pc.equal, text), cells if text else pc.ascii_trim(cells, " \t,;\x1a"))]
    return rows


def _get_rows(table: RawTable, start: int, count: int) -> list[Row]:
    columns = (cast_to_text(column.cells.slice(start, count)) for column in table.columns[:SAMPLED_COLUMNS])
    return [list(row) for row in zip(*(column.to_pylist() for column in columns), strict=True)]


def _is_value(text: str) -> bool:
    return is_number(text) or is_date(text)


def _count_filled(row: Row) -> int:
    return sum(map(bool, row))
