"""Validation of output paths, and atomic writing of tables as CSV, Parquet or Excel."""

import io
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from ..utils.files import atomic_write
from ..utils.messages import format_list

logger = logging.getLogger(__name__)

OutputPath = str | os.PathLike[str]

TABLE_SUFFIXES = (".csv", ".csv.gz", ".parquet", ".xlsx")
MAX_EXCEL_ROWS = 1_048_575
# Excel keeps 15 significant digits of a number.
MAX_EXCEL_INTEGER = 10**15 - 1
FORMULA_PATTERN = r"^(\s*[=+\-@]|[\t\r])"
SIGNED_NUMBER_PATTERN = r"^[+-]\d+(\.\d+)?$"


def validate_output_path(path: OutputPath | None, suffixes: Sequence[str], inputs: Iterable[object] = ()) -> None:
    """Refuse, before any work, a path that cannot be written or that is one of the input tables."""
    if path is None:
        return
    path = Path(path).expanduser()
    if path.exists() and any(_is_same_file(path, source) for source in inputs):
        raise ValueError(f"{path} is an input, and would be overwritten. Choose another name for the output.")
    if path.is_dir():
        raise ValueError(f"{path} is a directory. Name a file in it, such as {path / ('out' + suffixes[0])}.")
    if not path.name.lower().endswith(tuple(suffixes)):
        raise ValueError(
            f"Cannot infer the output format of {path}. End its name with one of {format_list(suffixes)}."
        )
    if not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: there is no directory {path.parent}. Create it first.")
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise ValueError(f"There is no permission to write {path}. Choose another path.")


def validate_row_count(path: OutputPath | None, row_count: int) -> None:
    """Refuse more rows than the file's format holds."""
    if path is not None and Path(path).suffix.lower() == ".xlsx" and row_count > MAX_EXCEL_ROWS:
        raise ValueError(f"{row_count:,} rows do not fit in a sheet of {MAX_EXCEL_ROWS:,}. Write .parquet or .csv.")


@contextmanager
def write_output(path: OutputPath) -> Iterator[Path]:
    """Yield the temporary path of an atomic write. An `OSError`, such as a full disk, names `path`."""
    try:
        with atomic_write(path) as temporary_path:
            yield temporary_path
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise OSError(error.errno, f"Cannot write {path}: {reason}. Any earlier file there is unchanged.") from error


def write_table(frame: pd.DataFrame, path: OutputPath) -> None:
    """Write a frame in the format that the file's name gives: one of `TABLE_SUFFIXES`."""
    validate_output_path(path, TABLE_SUFFIXES)
    validate_row_count(path, len(frame))
    with write_output(path) as temporary_path:
        match temporary_path.suffix.lower():
            case ".parquet":
                _write_parquet(frame, temporary_path)
            case ".xlsx":
                _write_excel(frame, temporary_path)
            case suffix:
                with pa.output_stream(temporary_path, compression="gzip" if suffix == ".gz" else None) as stream:
                    write_csv(frame, stream)
    logger.info(f"Wrote {len(frame):,} {'row' if len(frame) == 1 else 'rows'} to {path}.")


def write_csv(frame: pd.DataFrame, stream: BinaryIO) -> None:
    """Write UTF-8 CSV, with text that a spreadsheet would evaluate escaped."""
    names = _escape_formulas(pa.array(frame.columns.astype(str))).to_pylist()
    stream.write(pd.DataFrame(columns=names).to_csv(index=False, lineterminator="\n").encode())
    # Arrow is ten times faster than pandas here, but it quotes either all text or none.
    columns = [_convert_to_csv_column(column) for _, column in frame.items()]
    texts = [column for column in columns if column.type == pa.large_string()]
    needs_quotes = any(pc.any(pc.match_substring_regex(pc.unique(text), '[,"\r\n]')).as_py() for text in texts)
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="needed" if needs_quotes else "none")
    pyarrow.csv.write_csv(pa.table(columns, names=names), stream, options)


def format_timestamps(times: pd.Series) -> pa.Array:
    """Return ISO 8601 text, without the time of day if all are at midnight."""
    codes, distinct = pd.factorize(times, use_na_sentinel=False)
    return pa.array(distinct.astype(str), pa.large_string()).take(codes)


def _is_same_file(path: Path, source: object) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    try:
        status = os.fstat(sys.stdin.fileno()) if source == "-" else Path(source).expanduser().stat()
    except OSError:
        return False
    return os.path.samestat(path.stat(), status)


def _convert_to_csv_column(column: pd.Series) -> pa.Array:
    if pd.api.types.is_datetime64_any_dtype(column):
        return format_timestamps(column)
    if pd.api.types.is_numeric_dtype(column):
        return pa.array(column)
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    return _escape_formulas(pa.array(distinct.astype(str), pa.large_string())).take(codes)


def _escape_formulas(texts: pa.Array) -> pa.Array:
    """Prefix an apostrophe to any text that a spreadsheet would evaluate as a formula."""
    is_formula = pc.and_not(
        pc.match_substring_regex(texts, FORMULA_PATTERN), pc.match_substring_regex(texts, SIGNED_NUMBER_PATTERN)
    )
    return pc.if_else(is_formula, pc.binary_replace_slice(texts, 0, 0, "'"), texts)


def _write_parquet(frame: pd.DataFrame, path: Path) -> None:
    # Forecast values rarely repeat, so dictionary encoding and compression of them would only cost time.
    key_columns = [name for name, column in frame.items() if not pd.api.types.is_float_dtype(column)]
    pyarrow.parquet.write_table(
        pa.Table.from_pandas(frame, preserve_index=False),
        path,
        use_dictionary=key_columns,
        write_statistics=key_columns,
        compression=dict.fromkeys(key_columns, "snappy"),
    )


def _write_excel(frame: pd.DataFrame, path: Path) -> None:
    # Excel has no time zones, and would round a long integer id.
    long_ids = [
        name
        for name, column in frame.items()
        if pd.api.types.infer_dtype(np.asarray(column.dropna())) in ("integer", "decimal")
        and column.astype(float).abs().max() > MAX_EXCEL_INTEGER
    ]
    frame = frame.astype(dict.fromkeys([*frame.select_dtypes("datetimetz"), *long_ids], str))
    # In memory, the only write to disk is the last line's, which raises a plain OSError.
    buffer = io.BytesIO()
    with pd.ExcelWriter(buffer, engine="xlsxwriter", engine_kwargs={"options": {"in_memory": True}}) as writer:
        sheet = writer.book.add_worksheet()
        sheet.add_write_handler(str, type(sheet).write_string)
        frame.to_excel(writer, sheet_name=sheet.name, index=False, freeze_panes=(1, 0))
        sheet.set_column(0, frame.shape[1] - 1, 19)
    path.write_bytes(buffer.getbuffer())
