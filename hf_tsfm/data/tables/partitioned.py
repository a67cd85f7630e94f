"""Read a directory of Parquet files in partitions of whole series, with one schema inferred from a sample."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from ...utils.arrays import compute_offsets
from ...utils.messages import TsfmWarning
from .io.parquet_directory import ParquetDirectory, RowSelection, hash_ids
from .io.raw_table import RawTable
from .options import TableOptions
from .parsing.values import find_missing, parse_numbers
from .resample.future_table import warn_of_unknown_ids
from .schema.indexed_table import IndexedTable, count_repeats, format_names
from .schema.roles import find_unassigned_columns, infer_id_columns
from .schema.schema_inference import index_table, infer_columns, infer_schema
from .schema.table_schema import ColumnSchema
from .schema.times import parse_times

# The limit on a partition's steps, gaps and horizon included, times its targets and covariates.
MAX_PARTITION_VALUES = 4_000_000
DEFAULT_PARTITION_COUNT = 64
SAMPLE_ROWS, SAMPLE_SERIES, SAMPLE_EXTREMES, SAMPLE_ROW_GROUPS = 200_000, 40, 6, 8
_NO_TIME = np.iinfo(np.int64).min + 1
_AGGREGATIONS = {"row_count": "sum", "first": "min", "last": "max", "last_valued": "max"}


class PartitionedTable:
    """Every process that opens the same files infers the same schema and partitions, with no communication.

    `index` has each id's row count and UTC times by its hash, in order of first appearance, so that neighbours share
    row groups. Row group g holds only the ids from `id_ranges[g, 0]` to `id_ranges[g, 1]`.
    """

    def __init__(self, directory: ParquetDirectory, options: TableOptions, future: RawTable | None) -> None:
        self.directory, self.options, self.future = directory, options, future
        with warnings.catch_warnings(action="ignore", category=TsfmWarning):
            columns = self._infer_columns(self._read_row_group_heads(), options)
            sample = self._scan(columns)
            # Whole series show what the heads of a few row groups hide. A sample of them may hide an id column.
            options = replace(options, time_column=columns.time_columns)
            revised = self._infer_columns(sample.table, options)
            if len(np.unique(sample.keys)) < len(self.index) and set(revised.id_columns) <= set(columns.id_columns):
                revised = self._infer_columns(sample.table, replace(options, id_column=columns.id_columns))
            if replace(revised, formats={}) != replace(columns, formats={}):
                sample = self._scan(revised)
        options = replace(options, id_column=revised.id_columns, target=revised.targets, covariates=revised.covariates)
        self.schema, _ = infer_schema(sample.table, options, future)
        self.resolved_options = options
        if future is not None and all(id_columns := list(map(future.find_column, revised.id_columns))):
            keys = hash_ids([column.cells for column in id_columns if column], len(future))
            warn_of_unknown_ids(future, revised.id_columns, ~np.isin(keys, self.index.index))

    def split_ids(self, horizon: int, min_series: int = 0) -> Iterator[np.ndarray]:
        """Yield each partition's ids. With `min_series`, partitions are as large as possible, and none has fewer."""
        index, frequency, columns = self.index, self.schema.frequency, self.schema.columns
        first, last = frequency.calendar.get_period(index[["first", "last"]].to_numpy().T) // frequency.stride
        last = np.maximum(last, self.schema.last_step) if self.options.fill == "zero" else last
        steps = np.maximum(index["row_count"].to_numpy(), last - first + 1)
        totals = compute_offsets((steps + horizon) * self._get_width(columns))
        min_ids, start = -(-min_series // len(columns.targets)), 0
        row_group_ends = np.maximum.accumulate(self.id_ranges[:, 1]) + 1
        target_size = totals[-1] / (1 if min_ids else DEFAULT_PARTITION_COUNT)
        # A partition ends with a row group where it can, since a split row group is read once for each piece.
        max_size = np.clip(2 * target_size, MAX_PARTITION_VALUES / 8, MAX_PARTITION_VALUES)
        while start < len(steps):
            target_stop = min(np.searchsorted(totals, totals[start] + target_size), len(steps))
            max_stop = np.searchsorted(totals, totals[start] + max_size, side="right") - 1
            stop = min(row_group_ends[np.searchsorted(row_group_ends, target_stop)], max_stop)
            stop = max(stop, start + max(min_ids, 1))
            stop = len(steps) if len(steps) - stop < min_ids else stop
            yield np.arange(start, stop)
            start = stop

    def read_rows(self, ids: np.ndarray, columns: ColumnSchema | None = None) -> RowSelection:
        ids, (lows, highs) = np.sort(ids), self.id_ranges.T
        row_groups = np.flatnonzero(np.searchsorted(ids, lows) < np.searchsorted(ids, highs, "right"))
        return self.directory.read_rows(row_groups, (columns or self.schema.columns).id_columns, self.index.index[ids])

    def index_rows(self, rows: RowSelection) -> IndexedTable:
        """Parse a partition. Refuse it if the inferred ids would merge two of its series."""
        table = index_table(rows.table, self.schema.columns, self.options)
        if self.options.id_column is None and count_repeats(table.ids.groups, table.times):
            candidates = find_unassigned_columns(table.raw, self.options, table.times)
            inferred = infer_id_columns(table.raw, candidates, table.times, self.options)
            if additional := [column for column in inferred if column not in table.ids.columns]:
                raise ValueError(
                    f"The sampled series are identified by {format_names(table.ids.columns)}, but others "
                    f"also by {format_names(additional)}. Name the ids in id_column (--id-column)."
                )
        return table

    def _get_width(self, columns: ColumnSchema) -> int:
        return len(columns.targets) + len(columns.covariates) + len(self.options.past_covariates)

    def _read_row_group_heads(self) -> RawTable:
        """Read spaced pairs of row groups: neighbours often differ in one id column, distant ones in another."""
        last = len(self.directory.row_groups) - 1
        indices = np.linspace(0, last, SAMPLE_ROW_GROUPS).astype(int)
        max_rows = min(SAMPLE_ROWS, 5 * SAMPLE_ROWS // len(self.directory.schema))
        indices = np.unique(np.minimum([indices, indices + 1], last))
        return self.directory.read_rows(indices, (), max_rows=max_rows).table

    def _infer_columns(self, table: RawTable, options: TableOptions) -> ColumnSchema:
        columns, _ = infer_columns(table, options, self.future)
        if not columns.time_columns or table.is_pivoted:
            raise ValueError(f"The files in {self.directory.path} need a time column. Name it in time_column.")
        return columns

    def _scan(self, columns: ColumnSchema) -> RowSelection:
        """Build `index` in one pass over the files, and return the rows of a sample of whole series."""
        directory, options = self.directory, replace(self.options, time_column=columns.time_columns)
        self.index, id_ranges = pd.DataFrame(), []
        batches = (directory.row_counts.cumsum() - 1) * len(directory.schema) // MAX_PARTITION_VALUES
        for batch in np.split(np.arange(len(batches)), np.flatnonzero(np.diff(batches)) + 1):
            rows = directory.read_rows(batch, columns.id_columns)
            table, times = parse_times(rows.table, options, columns.time_format, columns.zone)
            assert times is not None
            is_blank = np.ones(len(table), bool)
            for column in table.get_columns(columns.targets, "target"):
                if column.is_text:
                    is_blank &= find_missing(column, options.na_values)[column.codes]
                else:
                    is_blank &= np.isnan(parse_numbers(column, table, options, ".", rows.keys[table.row_numbers]))
            utc = times.distinct.utc[times.ranks]
            summary = {"row_count": 1, "first": utc, "last": utc, "last_valued": np.where(is_blank, _NO_TIME, utc)}
            frames = [self.index, pd.DataFrame(summary, rows.keys[table.row_numbers])]
            self.index = pd.concat(frames).groupby(level=0, sort=False).agg(_AGGREGATIONS)
            parts = np.split(
                self.index.index.get_indexer(pd.Index(rows.keys)), directory.row_counts[batch].cumsum()[:-1]
            )
            id_ranges += [(ids.min(), ids.max()) for ids in parts]
        self.id_ranges = np.array(id_ranges)
        return self.read_rows(self._select_sample(self._get_width(columns)), columns)

    def _select_sample(self, width: int) -> np.ndarray:
        """Return the ids that end last and start first, and then random ones. A small directory is sampled whole."""
        extremes = np.argsort(self.index[["last_valued", "first", "last"]].to_numpy() * [-1, 1, -1], 0, kind="stable")
        shuffled = np.random.default_rng(0).permutation(len(extremes))
        ids = np.asarray(pd.unique(np.append(extremes[:SAMPLE_EXTREMES], shuffled)))
        totals = self.index["row_count"].to_numpy()[ids].cumsum()
        count = max(np.searchsorted(totals, SAMPLE_ROWS) + 1, SAMPLE_SERIES)
        return ids[: max(min(count, np.searchsorted(totals * width, MAX_PARTITION_VALUES, side="right")), 2)]
