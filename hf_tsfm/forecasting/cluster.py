"""`forecast_spark` and `forecast_ray`: forecast a distributed table by partition, with one inferred schema."""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np
import pandas as pd
import pyarrow as pa

from ..checkpoints import NANO
from ..data.tables import NoValidSeriesError, TableKeywords, TableOptions
from ..data.tables.io.parquet_directory import hash_ids
from ..data.tables.io.raw_table import RawTable
from ..data.tables.io.sources import TableSource, read_table
from ..data.tables.reader import build_panel
from ..data.tables.resample.future_table import read_future_table
from ..data.tables.schema.schema_inference import index_table, infer_columns, infer_schema
from ..data.tables.schema.table_schema import ColumnSchema, TableSchema
from ..models import TsfmPreTrainedModel, validate_count
from ..utils.arguments import validate_booleans
from .forecast import forecast_panel
from .limits import validate_horizon
from .model_selection import resolve_table_model

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from ray.data import Dataset

ModelName = str | PathLike[str] | None
BatchFunction = Callable[[pa.Table], pa.Table]

HEAD_ROWS = 50_000
SAMPLE_SERIES, SAMPLE_EXTREMES = 40, 3
PARTITION_ROWS = 500_000
PARTITION_COLUMN = "_hf_tsfm_partition"
SUMMARY_SCHEMA = pa.schema(dict.fromkeys(["key", "first", "last", "last_valued", "row_count"], pa.int64()))

# The model of the latest job in this process, by job id. Spark and Ray reuse a worker process for many tasks.
_loaded_models: dict[str, TsfmPreTrainedModel] = {}


@dataclass(frozen=True)
class PartitionForecaster:
    """What a worker needs to forecast any partition of one table. It is pickled, and holds no weights."""

    schema: TableSchema
    options: TableOptions
    future: RawTable | None
    model: ModelName
    horizon: int
    calibrate: bool
    partition_count: int
    output_schema: pa.Schema | None = None
    job_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def assign_partitions(self, rows: pa.Table) -> pa.Table:
        keys = _hash_rows(rows, self.schema.columns)
        return rows.append_column(PARTITION_COLUMN, pa.array(keys % self.partition_count))

    def forecast(self, rows: pa.Table) -> pa.Table:
        """Forecast a table of whole series."""
        raw_table = read_table(
            rows.select([name for name in rows.column_names if name != PARTITION_COLUMN]), self.options
        )
        try:
            indexed_table = index_table(raw_table, self.schema.columns, self.options)
            panel = build_panel(indexed_table, self.schema, self.options, self.future)
            if (model := _loaded_models.get(self.job_id)) is None:
                _loaded_models.clear()
                model = _loaded_models[self.job_id] = resolve_table_model(self.model, panel, self.options)
            frame = forecast_panel(model, panel, self.options, self.horizon, self.calibrate)
        except NoValidSeriesError:
            if self.output_schema is None:
                raise
            return self.output_schema.empty_table()
        return pa.Table.from_pandas(frame, self.output_schema, preserve_index=False).replace_schema_metadata()


def forecast_spark(
    frame: "DataFrame",
    horizon: int = 24,
    model: ModelName = None,
    future: TableSource | None = None,
    calibrate: bool = False,
    partition_count: int | None = None,
    **options: Unpack[TableKeywords],
) -> "DataFrame":
    """Return `hf_tsfm.forecast` of a Spark DataFrame, as a lazy DataFrame. `id_column` is required.

    Args:
        model: A name, or a directory that every worker can read. Each worker process loads it once.
        future: A table that fits in memory. It is sent to every worker.
        partition_count: The number of groups of series. Default: one for every 500,000 rows, or for every core.
    """
    validate_booleans(calibrate=calibrate)
    from pyspark.sql.pandas.types import from_arrow_schema

    def map_batches(function: BatchFunction, schema: pa.Schema) -> "DataFrame":
        def map_partition(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                yield from function(pa.table(batch)).to_batches()

        return frame.mapInArrow(map_partition, from_arrow_schema(schema, prefer_timestamp_ntz=True))

    def collect(result: "DataFrame") -> pa.Table:
        """Workers receive zoned timestamps in the session's time zone, but `toArrow` returns them in UTC."""
        return _convert_time_zone(result.toArrow(), frame.sparkSession.conf.get("spark.sql.session.timeZone"))

    head = collect(frame.limit(HEAD_ROWS))
    core_count = frame.sparkSession.sparkContext.defaultParallelism
    arguments = horizon, model, future, calibrate, partition_count, core_count, TableOptions.from_keywords(**options)
    forecaster = _plan_job(head, lambda function, schema: collect(map_batches(function, schema)), *arguments)
    rows = map_batches(forecaster.assign_partitions, head.schema.append(pa.field(PARTITION_COLUMN, pa.int64())))
    # An explicit count keeps Spark from coalescing partitions that are small in bytes but slow to forecast.
    groups = rows.repartition(forecaster.partition_count, PARTITION_COLUMN).groupBy(PARTITION_COLUMN)
    output_schema = from_arrow_schema(forecaster.output_schema, prefer_timestamp_ntz=True)
    return groups.applyInArrow(lambda table: _convert_time_zone(forecaster.forecast(table), "UTC"), output_schema)


def forecast_ray(
    dataset: "Dataset",
    horizon: int = 24,
    model: ModelName = None,
    future: TableSource | None = None,
    calibrate: bool = False,
    partition_count: int | None = None,
    num_gpus: float | None = None,
    **options: Unpack[TableKeywords],
) -> "Dataset":
    """Return `hf_tsfm.forecast` of a Ray Dataset, as a lazy Dataset. `num_gpus` is per task; see `forecast_spark`."""
    validate_booleans(calibrate=calibrate)
    import ray

    def map_batches(function: BatchFunction) -> "Dataset":
        return dataset.map_batches(lambda table: function(table), batch_format="pyarrow", batch_size=None)

    def collect(result: "Dataset") -> pa.Table:
        tables = list(result.iter_batches(batch_format="pyarrow", batch_size=None))
        return pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({})

    head = collect(dataset.limit(HEAD_ROWS))
    core_count = int(ray.cluster_resources().get("CPU", 1))
    arguments = horizon, model, future, calibrate, partition_count, core_count, TableOptions.from_keywords(**options)
    forecaster = _plan_job(head, lambda function, _: collect(map_batches(function)), *arguments)
    groups = map_batches(forecaster.assign_partitions).groupby(PARTITION_COLUMN, forecaster.partition_count)
    return groups.map_groups(lambda table: forecaster.forecast(table), batch_format="pyarrow", num_gpus=num_gpus)


def _plan_job(
    head: pa.Table,
    map_and_collect: Callable[[BatchFunction, pa.Schema], pa.Table],
    horizon: int,
    model: ModelName,
    future: TableSource | None,
    calibrate: bool,
    partition_count: int | None,
    core_count: int,
    options: TableOptions,
) -> PartitionForecaster:
    """Infer the table's schema from a sample of whole series, and the output's by forecasting that sample."""
    validate_horizon(horizon)
    if not options.id_column:
        raise ValueError("id_column is required for a distributed table: name the columns that identify a series.")
    if not isinstance(model, str | PathLike | None):
        raise ValueError(f"model must be a name or a directory that workers can load, not a {type(model).__name__}.")
    if partition_count is not None:
        partition_count = validate_count("partition_count", partition_count)
    if model not in (None, NANO) and Path(model).expanduser().is_dir():
        model = Path(model).expanduser().resolve()
    future_table = read_future_table(future, options)
    columns, _ = infer_columns(read_table(head, options), options, future_table)
    if not columns.time_columns:
        raise ValueError("The rows of a distributed table have no order, so it needs a time column. Set time_column.")
    summary = map_and_collect(partial(_summarize_batch, columns, options), SUMMARY_SCHEMA).to_pandas()
    keys = _select_sample(summary)["key"].to_numpy()
    sample = map_and_collect(lambda rows: rows.filter(np.isin(_hash_rows(rows, columns), keys)), head.schema)
    schema, _ = infer_schema(read_table(sample, options), options, future_table)
    options = replace(options, target=schema.columns.targets, covariates=schema.columns.covariates)
    partition_count = partition_count or max(int(summary["row_count"].sum()) // PARTITION_ROWS + 1, core_count)
    forecaster = PartitionForecaster(schema, options, future_table, model, horizon, calibrate, partition_count)
    output = forecaster.forecast(sample)
    _loaded_models.clear()
    types = [_get_portable_type(dtype) for dtype in output.schema.types]
    return replace(forecaster, output_schema=pa.schema(zip(output.column_names, types, strict=True)))


def _convert_time_zone(table: pa.Table, zone: str | None) -> pa.Table:
    types = [pa.timestamp("us", zone) if getattr(dtype, "tz", None) else dtype for dtype in table.schema.types]
    return table.cast(pa.schema(zip(table.column_names, types, strict=True)))


def _get_portable_type(dtype: pa.DataType) -> pa.DataType:
    """Spark exchanges only 32-bit string offsets and microsecond timestamps."""
    if pa.types.is_timestamp(dtype):
        return pa.timestamp("us", dtype.tz)
    return pa.string() if pa.types.is_large_string(dtype) else dtype


def _hash_rows(rows: pa.Table, columns: ColumnSchema) -> np.ndarray:
    """Return a 64-bit key for each row, equal for the rows of one id."""
    return hash_ids([rows[name] for name in columns.id_columns], len(rows)).view(np.int64)


def _summarize_batch(columns: ColumnSchema, options: TableOptions, rows: pa.Table) -> pa.Table:
    """Return the batch's candidates for the sample. The first one's `row_count` is the batch's."""
    if not len(rows):
        return SUMMARY_SCHEMA.empty_table()
    table = index_table(read_table(rows, options), columns, options)
    keys = hash_ids([column.cells for column in table.ids.columns], len(table.raw)).view(np.int64)
    times = table.times.distinct.utc[table.times.ranks]
    valued_times = np.where(table.find_valued_rows(), times, np.iinfo(np.int64).min)
    frame = pd.DataFrame({"key": keys, "first": times, "last": times, "last_valued": valued_times})
    candidates = _select_sample(frame).assign(row_count=0)
    candidates.loc[candidates.index[0], "row_count"] = len(rows)
    return pa.Table.from_pandas(candidates, SUMMARY_SCHEMA, preserve_index=False)


def _select_sample(summary: pd.DataFrame) -> pd.DataFrame:
    """Return the ids that start first and end last, and those with the smallest keys, which are a random sample."""
    ids = summary.groupby("key", as_index=False).agg({"first": "min", "last": "max", "last_valued": "max"})
    latest = [ids.nlargest(SAMPLE_EXTREMES, name) for name in ("last", "last_valued")]
    earliest = ids.nsmallest(SAMPLE_EXTREMES, "first")
    return pd.concat([ids.head(SAMPLE_SERIES), earliest, *latest]).drop_duplicates("key")
