"""A directory of Parquet files, read by row group and filtered by a hash of each row's id."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds

from ....utils.messages import format_list
from ....utils.parallel import dictionary_encode
from ..options import Names, TableOptions
from ..schema.indexed_table import fold_ids
from .raw_table import RawTable, cast_to_text
from .sources import get_string_partitioning, read_table


@dataclass(frozen=True)
class RowSelection:
    """The row of `table` whose row number is n has the id hash `keys[n]`."""

    table: RawTable
    keys: np.ndarray
    file_names: list[str]


class ParquetDirectory:
    def __init__(self, path: Path, options: TableOptions | None = None) -> None:
        self.path, self.options = path, options
        try:
            dataset = ds.dataset(path, format="parquet", partitioning=get_string_partitioning(path))
            files = sorted(dataset.get_fragments(), key=lambda file: file.path)
            groups = (group for file in files for group in file.split_by_row_group())
            self.row_groups = [group for group in groups if group.row_groups[0].num_rows]
            if not self.row_groups:
                raise ValueError(f"There are no rows in Parquet files in {path}.")
            self.schema = _unify_schemas(files, dataset.schema)
        except pa.ArrowException as error:
            raise ValueError(f"Cannot read {path} as a directory of Parquet files: {error}") from None
        self.files = [Path(file.path) for file in files]
        self.row_counts = np.array([group.row_groups[0].num_rows for group in self.row_groups])

    def compute_digest(self) -> str:
        """Return a hash that changes when a file is added, removed or rewritten, but not when the directory moves."""
        entries = [(f.relative_to(self.path).parts, f.stat().st_size, f.stat().st_mtime) for f in self.files]
        return hashlib.sha256(repr(entries).encode()).hexdigest()

    def read_rows(
        self, indices: Iterable[int], id_columns: Names, keys: pd.Index | None = None, max_rows: int | None = None
    ) -> RowSelection:
        """Read from each row group in `indices` the first `max_rows` rows whose id hash is in `keys`."""
        tables, hashes, selected_rows = [], [], {}
        # Column names in a `RawTable` have no surrounding spaces.
        stored_names = {name.strip(): name for name in self.schema.names}
        for index in indices:
            try:
                table = self.row_groups[index].to_table(self.schema)
            except (pa.ArrowException, OSError) as error:
                raise ValueError(f"Cannot read {self.row_groups[index].path}: {error}") from None
            row_keys = hash_ids([table[stored_names[name]] for name in id_columns], len(table))
            rows = np.arange(len(table)) if keys is None else np.flatnonzero(pd.Index(row_keys).isin(keys))
            if len(rows := rows[:max_rows]):
                tables.append(table if len(rows) == len(table) else table.take(rows))
                hashes.append(row_keys[rows])
                selected_rows[index] = rows

        def describe_row(number: int) -> str:
            index = np.repeat(list(selected_rows), [len(rows) for rows in selected_rows.values()])[number]
            is_in_file = [group.path == self.row_groups[index].path for group in self.row_groups[:index]]
            row = np.concatenate(list(selected_rows.values()))[number] + self.row_counts[:index][is_in_file].sum()
            return f"row {row} of {self._get_file_name(index)} (counting from 0)"

        raw_table = replace(read_table(pa.concat_tables(tables), self.options), locate=describe_row)
        file_names = list(dict.fromkeys(map(self._get_file_name, selected_rows)))
        return RowSelection(raw_table, np.concatenate(hashes), file_names)

    def _get_file_name(self, index: int) -> str:
        return Path(self.row_groups[index].path).relative_to(self.path).as_posix()


def hash_ids(columns: list[pa.ChunkedArray], row_count: int) -> np.ndarray:
    """Hash each row's id. Ids that the reader may merge get one hash; ids that collide merely share a partition."""
    keys = np.zeros(row_count, np.uint64)
    for codes, distinct in map(dictionary_encode, columns):
        texts = fold_ids(pd.Series(cast_to_text(distinct), dtype="str"))
        keys = keys * np.uint64(1_000_003) + pd.util.hash_array(texts.to_numpy())[codes]
    return keys


def _unify_schemas(files: list[ds.ParquetFileFragment], dataset_schema: pa.Schema) -> pa.Schema:
    """Return the files' columns at their widest types, and the partition columns in their paths."""
    # Dictionaries differ from file to file, and pandas saves an unnamed index as a column.
    schemas = [
        pa.schema(
            field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field
            for field in file.physical_schema
            if not (field.name.startswith("__index_level_") and pa.types.is_integer(field.type))
        )
        for file in files
    ]
    for file, schema in zip(files, schemas, strict=True):
        if difference := sorted(set(schema.names) ^ set(schemas[0].names)):
            raise ValueError(f"{file.path} and {files[0].path} differ in the column(s) {format_list(difference)}.")
    partition_columns = pa.schema(f for f in dataset_schema if f.name not in files[0].physical_schema.names)
    return pa.unify_schemas([*schemas, partition_columns], promote_options="permissive")
