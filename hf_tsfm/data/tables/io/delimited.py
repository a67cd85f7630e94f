"""Decode delimited text and split it into columns of strings."""

import csv
import io
import mmap
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice

import chardet
import clevercsv
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ....utils.messages import warn_user
from ....utils.parallel import map_chunks
from ..options import TableOptions
from ..parsing.cells import is_missing, is_number
from .layout import extract_table
from .pivoted import unpivot_table
from .raw_table import RawTable, validate_shape

# Single-byte code pages cannot be told apart by a few accents, so Windows-1252 is the only candidate among them.
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
ENCODINGS += ["gb18030", "big5hkscs", "cp932", "euc_jis_2004", "cp949"]
# An accent and a letter form a valid Chinese character, so chardet reports Big5 for `Köln`, below this confidence.
MIN_CONFIDENCE = {"big5hkscs": 0.04, "gb18030": 0.04}
_BLOCK_SIZE = 1 << 20


def read_delimited(data: bytes | mmap.mmap, options: TableOptions) -> RawTable:
    data = _transcode_to_utf8(data, options.encoding)
    lines = data[:_BLOCK_SIZE].decode("utf-8-sig", "ignore").replace("\0", "").splitlines()[:1000]
    delimiter = options.delimiter or _detect_delimiter(lines)
    width = len(next(csv.reader(lines[:1], delimiter=delimiter), []))
    validate_shape(1, width)
    cells = _split_rectangular(data, delimiter, width or 1) or _split_ragged(data, delimiter)
    return unpivot_table(replace(extract_table(cells), delimiter=delimiter))


def _transcode_to_utf8(data: bytes | mmap.mmap, encoding: str | None) -> bytes | mmap.mmap:
    if encoding in (None, "utf-8") and b"\0" not in data[:1000]:
        with suppress(pa.ArrowInvalid):  # Validation needs no copy, and is many times faster than chardet.
            offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
            pa.LargeStringArray.from_buffers(1, offsets, pa.py_buffer(data)).validate(full=True)
            return data
    if not (codec := encoding):
        guess = chardet.detect(data[:], max_bytes=len(data), include_encodings=ENCODINGS, compat_names=False)
        if guess["encoding"] is None:
            raise ValueError("The file is not text, nor a workbook, an archive, Parquet or Arrow. Save it as CSV.")
        codec = guess["encoding"] if guess["confidence"] >= MIN_CONFIDENCE.get(guess["encoding"], 0) else "cp1252"
    try:
        text = str(data, codec)
    except UnicodeError as error:
        raise ValueError(f"The file is not valid {codec} ({error}). Set encoding (--encoding).") from None
    if not encoding and not codec.startswith("utf") and not text.isascii():
        line = next(line for line in io.StringIO(text) if not line.isascii()).strip()[:80]
        warn_user(f"Guessed the encoding {codec}, which gives {line!r}. If that is wrong, set encoding (--encoding).")
    return text.encode()


def _detect_delimiter(lines: list[str]) -> str:
    lines = [line[:500] for line in lines if line.strip("# ") and not line.startswith("# ")][:60]
    candidates = ["\t"] if all("\t" in line for line in lines) else [",", ";", "\t", "|"]
    # A spreadsheet that delimits by semicolons saves a single column with none, and its decimal commas unquoted.
    is_one_column = all(is_number(line.strip()) or is_missing(line) for line in lines[1:])
    if is_one_column and any("," in line for line in lines[1:]) and not all("," in line for line in lines):
        candidates = [";"]
    dialect = clevercsv.Detector().detect("\n".join(lines), delimiters=candidates)
    return (dialect and dialect.delimiter) or candidates[0]


def _split_rectangular(data: bytes | mmap.mmap, delimiter: str, width: int) -> list[pa.ChunkedArray]:
    """Split with Arrow's parallel parser. Return [] unless every line is a row of `width` cells."""
    names, has_quotes = [str(index) for index in range(width)], data.find(b'"', 0) >= 0
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=max(_BLOCK_SIZE, width << 13)),
            pyarrow.csv.ParseOptions(delimiter=delimiter, quote_char=has_quotes and '"', ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return []
    if has_quotes:  # Fewer rows than lines means a quoted line break, or an unclosed quote.
        octets = np.frombuffer(data, np.uint8)
        counts = map_chunks(lambda chunk: np.count_nonzero(octets[chunk] == ord("\n")), len(octets) - 1, _BLOCK_SIZE)
        if len(table) != sum(counts) + 1:
            return []
    return table.columns


def _split_ragged(data: bytes | mmap.mmap, delimiter: str) -> list[pa.ChunkedArray]:
    """Split rows of unequal length, padding them with empty cells."""
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", newline="")
    reader = csv.reader(chain(lines, [""]), delimiter=delimiter, skipinitialspace=True)
    batches = iter(lambda: list(islice(reader, 1000)), [])
    rows = pa.concat_arrays([pa.array(batch, pa.large_list(pa.large_string())) for batch in batches])
    offsets = rows.offsets.to_numpy()
    lengths = np.diff(offsets)
    if lengths[-1]:  # The appended empty line is an empty row, unless it lies inside quotes.
        raise csv.Error(f"a quote in row {len(rows)} is never closed")
    validate_shape(len(rows), int(lengths.max()))
    indices = (pa.array(offsets[:-1] + index, mask=lengths <= index) for index in range(lengths.max()))
    return [pa.chunked_array([pc.take(rows.values, column).fill_null("")]) for column in indices]
