"""`read_table`: open a file of any supported format, or a frame, as a `RawTable`."""

import csv
import io
import json
import lzma
import mmap
import os
import re
import sys
import tarfile
import zipfile
import zlib
from functools import reduce
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds

from ..options import TableOptions
from .delimited import read_delimited
from .frames import Frame, read_frame
from .pivoted import select_frequency
from .raw_table import RawTable
from .workbook import read_workbook, stack_tables

TableSource = str | os.PathLike[str] | Frame
# A file may decompress to MAX_COMPRESSION_RATIO times its size, or to a minimum number of bytes if that is more.
MAX_COMPRESSION_RATIO = 100
MIN_LIMIT, MIN_PARQUET_LIMIT = 32 << 20, 1 << 30  # Parquet encodes regular columns in almost no bytes.
MAX_ARCHIVE_BYTES = 4 << 30
_CODECS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz"}
_READ_ERRORS = (
    *(OSError, EOFError, RuntimeError, csv.Error, json.JSONDecodeError, pa.ArrowException),
    *(lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error),
)


def read_table(table: TableSource, options: TableOptions | None = None) -> RawTable:
    """Read a path, "-" for standard input, or a frame. A file's format is identified by its content."""
    options = options or TableOptions()
    if not isinstance(table, str | os.PathLike):
        return select_frequency(read_frame(table, options), options)
    path = Path(table).expanduser()
    if table != "-" and not path.exists():
        raise ValueError(f"There is no file {str(path)!r}. Check the path.")
    try:
        if table != "-" and path.is_dir():
            dataset = ds.dataset(path, format="parquet", partitioning=get_string_partitioning(path))
            for fragment in dataset.get_fragments():
                _validate_parquet_size(fragment, Path(fragment.path).stat().st_size)
            result = read_frame(dataset.to_table(), options)
        else:
            data = sys.stdin.buffer.read() if table == "-" else _map_file(path)
            result = _read_bytes(data, options, min(_compute_limit(len(data)), MAX_ARCHIVE_BYTES))
    except _READ_ERRORS as error:
        raise ValueError(f"Cannot read {path} as a table ({error}). Save it again as CSV, Parquet or xlsx.") from None
    return select_frequency(result, options)


def get_string_partitioning(path: Path) -> ds.Partitioning:
    """Return a directory's Hive partitioning with string keys. Arrow would read `store=007` as the integer 7."""
    dataset = ds.dataset(path, format="parquet", partitioning="hive")
    stored: list[str] = next((fragment.physical_schema.names for fragment in dataset.get_fragments()), [])
    keys = [(name, pa.string()) for name in dataset.schema.names if name not in stored]
    return ds.partitioning(pa.schema(keys), flavor="hive")


def _map_file(path: Path) -> bytes | mmap.mmap:
    with path.open("rb") as file:
        return file.read() if path.stat().st_size < 1 << 20 else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _read_bytes(data: bytes | mmap.mmap, options: TableOptions, limit: int) -> RawTable:
    """Dispatch on the file signature. `limit` is the number of bytes that decompression may still produce."""
    head = data[:262]
    if codec := next((codec for signature, codec in _CODECS.items() if head.startswith(signature)), None):
        source, output = pa.BufferReader(data), io.BytesIO()
        with lzma.open(source) if codec == "xz" else pa.CompressedInputStream(source, codec) as stream:
            while output.write(stream.read(1 << 22)):
                _validate_size(output.tell(), limit)
        return _read_bytes(output.getvalue(), options, limit - output.tell())
    if head.startswith(b"PK\x03\x04") or head[257:] == b"ustar":
        return _read_archive(data, options, limit)
    if head.startswith(b"\xd0\xcf\x11\xe0"):  # xls
        return read_workbook(data)
    if head.startswith(b"PAR1"):
        fragment = ds.ParquetFileFormat().make_fragment(pa.py_buffer(data))
        _validate_parquet_size(fragment, len(data))
        return read_frame(fragment.to_table(), options)
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return read_frame(_read_arrow_ipc(pa.py_buffer(data)), options)
    if re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', head):
        return read_frame(_read_json(data[:]), options)
    if re.match(rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html|table|meta)", head):
        raise ValueError("The file is HTML or XML. Open it in a spreadsheet program, and save it as CSV or xlsx.")
    return read_delimited(data, options)


def _read_archive(data: bytes | mmap.mmap, options: TableOptions, limit: int) -> RawTable:
    """Read a zip or tar archive. An xlsx or ods workbook is a zip archive too."""
    open_member: Any
    if data[:2] == b"PK":
        archive = zipfile.ZipFile(io.BytesIO(data))
        sizes, open_member = {info.filename: info.file_size for info in archive.infolist()}, archive.open
    else:
        tar = tarfile.TarFile(fileobj=io.BytesIO(data))
        sizes, open_member = {info.name: info.size for info in tar if info.isfile()}, tar.extractfile
    _validate_size(total_size := sum(sizes.values()), limit)
    if "[Content_Types].xml" in sizes or "mimetype" in sizes:
        for name in filter(re.compile(r"xl/worksheets/.*xml$").match, sizes):
            # The declared range includes cells that are only formatted, so it is confirmed by cells with values.
            if _compute_sheet_size(re.findall(rb':([A-Z]+)(\d+)"', open_member(name).read(4000))) > limit:
                references = re.findall(rb'<c r="([A-Z]+)(\d+)"[^>/]*>', open_member(name).read())
                _validate_size(_compute_sheet_size(references), limit)
        return read_workbook(data)
    sizes = {name: size for name, size in sizes.items() if size and not re.search(r"__MACOSX|(^|/)\.[^/]*$", name)}
    limit = (limit - total_size) // max(len(sizes), 1)
    return stack_tables(sizes, lambda name: _read_bytes(open_member(name).read(sizes[name]), options, limit), "file")


def _read_arrow_ipc(buffer: pa.Buffer) -> pa.Table:
    """Read the file format (Feather) or the stream format, one record batch at a time."""
    is_file = buffer[:6] == b"ARROW1"
    reader = pa.ipc.open_file(buffer) if is_file else pa.ipc.open_stream(buffer)
    batches, size = [], 0
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        _validate_size(size := size + batch.nbytes, _compute_limit(len(buffer)))
        batches.append(batch)
    return pa.Table.from_batches(batches, reader.schema)


def _read_json(data: bytes) -> pd.DataFrame:
    """Read JSON Lines, an array of records, an object that wraps such an array, or an object of columns."""
    if re.search(rb"\}\s*\n\s*\{", data):
        data = b"[%b]" % b",".join(line for line in data.removeprefix(b"\xef\xbb\xbf").splitlines() if line.strip())
    document = json.loads(data.decode("utf-8-sig", "replace"))
    if isinstance(document, dict) and {"columns", "data"} <= document.keys():  # pandas' orient="split"
        return pd.DataFrame(document["data"], document.get("index"), document["columns"])
    values = document.values() if isinstance(document, dict) else [document]
    arrays = [value for value in values if isinstance(value, list) and all(isinstance(row, dict) for row in value)]
    return pd.json_normalize(max(arrays, key=len)) if arrays else pd.DataFrame(document)


def _compute_limit(file_size: int, minimum: int = MIN_LIMIT) -> int:
    return max(MAX_COMPRESSION_RATIO * file_size, minimum)


def _compute_sheet_size(references: list[tuple[bytes, bytes]]) -> int:
    """Return the bytes that calamine allocates: 32 for each cell up to the farthest of `references`, such as C7."""
    columns = (reduce(lambda index, letter: 26 * index + letter - 64, letters, 0) for letters, _ in references)
    return 32 * max(columns, default=0) * max((int(row) for _, row in references), default=0)


def _validate_parquet_size(fragment: ds.ParquetFileFragment, file_size: int) -> None:
    groups = map(fragment.metadata.row_group, range(fragment.metadata.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    size = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
    _validate_size(size, _compute_limit(file_size, MIN_PARQUET_LIMIT))


def _validate_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(
            f"The file decompresses to at least {size:,} bytes; the limit for a file of its size is {limit:,}. "
            "If you trust it, decompress it first, or load it yourself and pass the frame."
        )
