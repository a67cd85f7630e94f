"""`RawTable` and `Column`: a table whose header is known and whose cells are not yet parsed."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ....utils.messages import suggest_name
from ....utils.parallel import dictionary_encode
from ..parsing.cells import is_missing, is_number, is_parsable_number

MAX_COLUMNS = 50_000
MAX_CELLS = 1_000_000_000
SAMPLE_SIZE = 50


@dataclass(frozen=True, eq=False)
class Column:
    """Integers, float64, timestamps or text. Text is parsed once per distinct cell: row r holds `texts[codes[r]]`."""

    name: str
    cells: pa.ChunkedArray
    has_name: bool = True

    @cached_property
    def key(self) -> str:
        """The name in snake case, or "" if the source has no name for the column."""
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.name).lower()
        return re.sub(r"[\W_]+", "_", words).strip("_") if self.has_name else ""

    @property
    def is_text(self) -> bool:
        return pa.types.is_string(self.cells.type) or pa.types.is_large_string(self.cells.type)

    @cached_property
    def _dictionary(self) -> tuple[np.ndarray, pa.Array]:
        return dictionary_encode(self.cells)

    @property
    def codes(self) -> np.ndarray:
        return self._dictionary[0]

    @property
    def distinct(self) -> pa.Array:
        return self._dictionary[1]

    @cached_property
    def texts(self) -> pd.Series:
        return pd.Series(cast_to_text(self.distinct), dtype="str")

    @cached_property
    def sample(self) -> list[str]:
        """Distinct, non-missing cells from random rows."""
        return _sample_texts(self.cells) or _sample_texts(self.distinct, 4 * SAMPLE_SIZE)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether most cells are numbers."""
        if not self.is_text:
            return pa.types.is_integer(self.cells.type) or pa.types.is_floating(self.cells.type)
        if not self.sample:
            return any(text.lower() == "nan" for text in self.texts)
        # A few distinct cells such as `3M` are labels; many are quantities.
        predicate = is_parsable_number if len(self.sample) > 12 else is_number
        return self.is_mostly(predicate) or is_majority(_sample_texts(self.distinct), predicate)

    @property
    def is_integer(self) -> bool:
        return self.is_numeric and all(text.removesuffix(".0").lstrip("-").isdigit() for text in self.sample)

    @property
    def has_repeats(self) -> bool:
        return len(self.distinct) < len(self.cells)

    def is_mostly(self, predicate: Callable[[str], object]) -> bool:
        return is_majority(self.sample, predicate)

    def get_text(self, row: int) -> str:
        return cast_to_text(self.cells.slice(row, 1))[0].as_py()

    def find_first_row(self, distinct_mask: np.ndarray | pd.Series) -> int:
        return int(np.argmax(np.asarray(distinct_mask)[self.codes]))


@dataclass(frozen=True)
class RawTable:
    """`row_numbers` count from 1 in a file and from 0 in a frame. `locate` overrides how one is described.

    A table that `is_pivoted` was converted to long form: its last two columns are the period and the value.
    """

    columns: list[Column]
    row_numbers: pd.Index
    is_file: bool = False
    delimiter: str | None = None
    is_pivoted: bool = False
    notes: tuple[str, ...] = ()
    locate: Callable[[int], str] | None = None
    title: str = ""

    def __len__(self) -> int:
        return len(self.row_numbers)

    def describe_row(self, row: int) -> str:
        if self.locate:
            return self.locate(self.row_numbers[row])
        return f"row {self.row_numbers[row]}{self.title}" + ("" if self.is_file else " (counting from 0)")

    def describe_cell(self, column: Column, row: int) -> str:
        return f"Column {column.name!r} holds {column.get_text(row)[:60]!r} in {self.describe_row(row)}"

    def find_column(self, name: str) -> Column | None:
        """Return the column of that name, ignoring letter case."""
        return self._columns_by_name.get(name) or self._columns_by_name.get(name.strip().casefold())

    @cached_property
    def _columns_by_name(self) -> dict[str, Column]:
        casefolded = {column.name.casefold(): column for column in reversed(self.columns)}
        return casefolded | {column.name: column for column in self.columns}

    def get_columns(self, names: Sequence[str], option: str) -> list[Column]:
        """Return the columns that `option` names, or raise ValueError."""
        if missing := [name for name in names if not self.find_column(name)]:
            suggestion = suggest_name(missing[0], [column.name for column in self.columns], "columns")
            raise ValueError(f"{option} names {missing[0]!r}, but the table has no such column. {suggestion}")
        return list(filter(None, map(self.find_column, names)))

    def drop_rows(self, rows: np.ndarray) -> Self:
        if len(rows) == 0:
            return self
        is_kept = np.bincount(rows, minlength=len(self)) == 0
        mask = pa.array(is_kept)
        columns = [replace(column, cells=column.cells.filter(mask)) for column in self.columns]
        return replace(self, columns=columns, row_numbers=self.row_numbers[is_kept])

    def with_note(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note))


def cast_to_text(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return trimmed strings, with "" for null and `007` for the spreadsheet formula `="007"`."""
    if pa.types.is_floating(cells.type):
        texts = ["" if pd.isna(cell) else repr(cell).removesuffix(".0") for cell in cells.to_pylist()]
        return pa.array(texts, pa.large_string())
    text = pc.utf8_trim_whitespace(cells.cast(pa.large_string())).fill_null("")
    if pc.any(pc.starts_with(text, '="')).as_py():
        return pc.replace_substring_regex(text, '^="(.*)"$', r"\1")
    return text


def concatenate_cells(columns: list[Column]) -> pa.ChunkedArray:
    """Concatenate columns in their common type: their own, float64 or text."""
    parts = [column.cells for column in columns]
    if len({part.type for part in parts}) > 1:
        if all(column.is_numeric and not column.is_text for column in columns):
            parts = [part.cast(pa.float64(), safe=False) for part in parts]
        else:
            parts = [pa.chunked_array(cast_to_text(part)) for part in parts]
    return pa.chunked_array([chunk for part in parts for chunk in part.chunks])


def validate_shape(row_count: int, column_count: int) -> None:
    if column_count > MAX_COLUMNS or row_count * column_count > MAX_CELLS:
        limits = f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells"
        raise ValueError(f"The table has {column_count:,} columns; the limit is {limits}. Save it in long form.")


def is_majority(texts: Sequence[str], predicate: Callable[[str], object]) -> bool:
    """Return whether at least half of `texts` satisfy `predicate`, evaluating as few as possible."""
    match_count = 0
    for count, text in enumerate(texts, 1):
        match_count += bool(predicate(text))
        if 2 * match_count >= len(texts) or 2 * (count - match_count) > len(texts):
            break
    return 2 * match_count >= len(texts) > 0


def _sample_texts(cells: pa.Array | pa.ChunkedArray, count: int = SAMPLE_SIZE) -> list[str]:
    if len(cells) > count:
        # The rows are random, since evenly spaced ones could hit the same step of every series.
        rows = np.sort(np.random.default_rng(0).integers(len(cells), size=count))
        is_chunked = isinstance(cells, pa.ChunkedArray) and cells.num_chunks > 1  # take() would concatenate chunks
        cells = pa.array([cells[int(row)] for row in rows], cells.type) if is_chunked else cells.take(rows)
    return [text for text in dict.fromkeys(cast_to_text(cells).to_pylist()) if not is_missing(text)]
