"""Read a workbook's sheets, and stack sheets or archive members that have the same columns."""

import io
import mmap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, MergedCellsNotSupported

from ....utils.messages import format_list, warn_user
from .layout import extract_table
from .pivoted import unpivot_table
from .raw_table import Column, RawTable, concatenate_cells


def read_workbook(data: bytes | mmap.mmap) -> RawTable:
    merges = b"opendocument" not in data[:100]  # calamine cannot list the merged cells of ods files
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(data)) as workbook:
            sheets = {n: workbook.get_sheet_by_name(n, load_merged_cells=merges) for n in workbook.sheet_names}
    except CalamineError as error:
        raise OSError(error) from None
    sizes = {name: sheet.height * sheet.width for name, sheet in sheets.items() if sheet.height}
    return stack_tables(sizes, lambda name: _read_sheet(sheets[name]), "sheet")


def stack_tables(sizes: dict[str, int], read: Callable[[str], RawTable], kind: str) -> RawTable:
    """Read the first sizeable table and those with its columns. A new column, named `kind`, holds their names."""
    tables = {}
    for name in sizes if len(sizes) > 1 else ():
        with suppress(ValueError):  # a cover page or a page of notes
            tables[name] = read(name)
    tables = {name: table for name, table in tables.items() if any(column.is_numeric for column in table.columns)}
    if not tables:
        return read(max(sizes, key=sizes.__getitem__)) if sizes else extract_table([])
    first = next(table for name, table in tables.items() if 10 * sizes[name] >= max(map(sizes.__getitem__, tables)))
    headers = {column.name.casefold() for column in first.columns}
    tables = {name: table for name, table in tables.items() if {c.name.casefold() for c in table.columns} == headers}
    names = format_list(map(repr, tables))
    if skipped := format_list(repr(name) for name in sizes if name not in tables):
        warn_user(f"Read the {kind} {names}, but not {skipped}. To forecast another {kind}, save it separately.")
    if len(tables) == 1:
        return first
    parts = {c: [table.get_columns([c.name], kind)[0] for table in tables.values()] for c in first.columns}
    columns = [replace(column, cells=concatenate_cells(parts[column])) for column in first.columns]
    sources = pa.array(list(tables)).take(np.repeat(np.arange(len(tables)), list(map(len, tables.values()))))
    source_column = Column(kind + "_" * (kind in headers), pa.chunked_array([sources]))
    columns.insert(-2 if first.is_pivoted else 1, source_column)
    rows = pd.Index([f"{row} of {kind} {name!r}" for name, table in tables.items() for row in table.row_numbers])
    notes = [f"In {kind} {name!r}: {note}" for name, table in tables.items() for note in table.notes][:5]
    return replace(first, columns=columns, row_numbers=rows, notes=(f"Read {names} as one table.", *notes))


def _read_sheet(sheet: CalamineSheet) -> RawTable:
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    columns = [np.array(list(map(_format_cell, column)), object) for column in zip(*rows, strict=True)]
    with suppress(MergedCellsNotSupported):
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:  # A merged id or date belongs to all its rows.
            if left < len(columns) and top < len(rows) and (left == 0 or not isinstance(rows[top][left], float)):
                columns[left][top : bottom + 1] = columns[left][top]
    return unpivot_table(extract_table([pa.chunked_array([column], pa.string()) for column in columns]))


def _format_cell(cell: object) -> str:
    """Return a cell as lossless text. Layout detection needs text, and a second, typed conversion is slower."""
    if isinstance(cell, float):  # With a fourth decimal, 1.234 cannot be read as 1234.
        return str(int(cell)) if cell.is_integer() else f"{cell:.4f}" if round(cell, 3) == cell else repr(cell)
    if isinstance(cell, datetime) and not 10_000 <= cell.microsecond <= 990_000:  # Fractions of a day drift.
        cell = (cell + timedelta(milliseconds=500)).replace(microsecond=0)
    return str(getattr(cell, "value", cell))  # A formula error has its text in `value`.
