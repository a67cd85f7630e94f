"""Convert pandas, polars, Arrow and `datasets` frames, also with one list per series, to a `RawTable`."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol, Union

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ....utils.arrays import concatenate_ranges
from ....utils.messages import format_list, warn_user
from ..frequency.frequency import parse_frequency
from ..options import TableOptions
from .pivoted import unpivot_table
from .raw_table import Column, RawTable, validate_shape

if TYPE_CHECKING:
    import datasets
    import polars


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


Frame = Union[pd.DataFrame, pd.Series, ArrowStream, "polars.LazyFrame", "datasets.Dataset"]


def read_frame(frame: Frame, options: TableOptions) -> RawTable:
    table = _convert_to_arrow(frame)
    if table.schema.pandas_metadata and table.schema.pandas_metadata["index_columns"]:
        table = _convert_pandas(table.to_pandas())  # restores a saved index, and periods
    validate_shape(1, table.num_columns)
    table, row_numbers = _explode_series(table.flatten(), options)
    columns = [Column(name.strip(), _normalize_cells(table[index])) for index, name in enumerate(table.column_names)]
    return unpivot_table(RawTable(columns, row_numbers))


def _normalize_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast to one of the types that a `Column` holds."""
    kind = cells.type
    if isinstance(kind, pa.BaseExtensionType | pa.DurationType):
        return pa.chunked_array([_convert_series(cells.to_pandas())])
    if pa.types.is_dictionary(kind):
        decoded = (_normalize_cells(pa.chunked_array([part.dictionary])).take(part.indices) for part in cells.chunks)
        return pa.chunked_array([chunk for part in decoded for chunk in part.chunks] or [pa.array([], pa.string())])
    if pa.types.is_decimal(kind):  # DECIMAL holds ids as well as amounts, and float64 is exact only up to 2**53.
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.int64())
        numbers = cells.cast(pa.float64())
        return numbers if pc.max(pc.abs(numbers)).as_py() < 2**53 else cells.cast(pa.large_string())
    if pa.types.is_floating(kind):
        return cells.cast(pa.float64())
    if pa.types.is_date(kind):
        return cells.cast(pa.timestamp("us"))
    is_supported = pa.types.is_integer(kind) or pa.types.is_timestamp(kind) or pa.types.is_string(kind)
    return cells if is_supported else cells.cast(pa.large_string())


def _convert_to_arrow(frame: Frame) -> pa.Table:
    if isinstance(frame, pd.Series):
        frame = frame.to_frame("value" if frame.name is None else frame.name)
    if isinstance(frame, pd.DataFrame):
        return _convert_pandas(frame)
    if hasattr(frame, "with_format") and hasattr(frame, "num_columns") and not isinstance(frame, dict):
        return frame.with_format("arrow")[:]  # a datasets.Dataset, with its selection and order
    if hasattr(frame, "collect_schema") and hasattr(frame, "collect"):  # a polars.LazyFrame
        frame = frame.collect()
    if hasattr(frame, "__arrow_c_stream__"):
        return pa.table(frame)
    raise ValueError(f"table must be a path or a pandas, polars, Arrow or datasets table, not {type(frame).__name__}.")


def _convert_pandas(frame: pd.DataFrame) -> pa.Table:
    validate_shape(1, frame.shape[1])
    columns = [
        ("/".join(str(part) for part in label if part != "") if isinstance(label, tuple) else str(label), values)
        for label, values in frame.items()
    ]
    for level in reversed(range(frame.index.nlevels)):
        values = frame.index.get_level_values(level)
        name = "" if values.name is None else str(values.name)
        if (name or not isinstance(values, pd.RangeIndex) or values.start) and name not in dict(columns):
            columns.insert(0, (name, values.to_series()))
    return pa.table([_convert_series(values) for _, values in columns], names=[name for name, _ in columns])


def _convert_series(values: pd.Series) -> pa.Array:
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.start_time
    if values.dtype.kind == "m":  # As integers, durations would be read as times since 1970.
        values = values.astype("str")
    if values.dtype != object:
        return pa.array(np.asarray(values) if isinstance(values.dtype, pd.SparseDtype) else values)
    kind = pd.api.types.infer_dtype(values)
    has_one_zone = kind == "datetime" and len({getattr(cell, "tzinfo", None) for cell in values}) == 1
    if has_one_zone or kind in ("floating", "integer", "mixed-integer-float", "decimal", "mixed"):
        with suppress(pa.ArrowException, OverflowError):
            cells = pa.array(values, from_pandas=True)
            if kind != "mixed" or pa.types.is_nested(cells.type):
                return cells
    return pa.array(values.astype("str"))  # Text preserves mixed types, and each cell's UTC offset.


def _explode_series(table: pa.Table, options: TableOptions) -> tuple[pa.Table, pd.Index]:
    """Convert one row per series (fev, LOTSA, GluonTS) to one row per time. Also return each row's source row."""
    nested = {field.name: field.type for field in table.schema if pa.types.is_nested(field.type)}
    if not nested:
        return table, pd.RangeIndex(len(table))
    requested = (*options.target, *options.covariates, *options.past_covariates, *options.static_covariates)
    lists: dict[str, pa.ChunkedArray] = {}
    for name in (name for name, kind in nested.items() if hasattr(kind, "value_type")):
        if not pa.types.is_nested(nested[name].value_type):
            lists[name] = table[name]
        elif name == "target" or any(other.startswith(f"{name}_") for other in requested):  # (variates, time)
            if len(counts := pc.list_value_length(table[name]).drop_null().unique().to_pylist()) != 1:
                raise ValueError(f"Column {name!r} has {format_list(counts)} variates; it needs one count.")
            lists |= {f"{name}_{index}": pc.list_element(table[name], index) for index in range(counts[0])}
    series = [name for name in lists if re.fullmatch(r"timestamp|date|ds|y|target(_\d+)?", name)]
    series += [name for name in lists if name in (*options.time_column, *requested)]
    scalars = table.drop_columns(list(nested))
    if not series:
        warn_user(f"Ignored the lists in {format_list(map(repr, nested))}. To forecast one, name it in target.")
        return scalars, pd.RangeIndex(len(table))
    lengths = pc.list_value_length(lists[series[0]]).fill_null(0).to_numpy()
    rows = np.repeat(np.arange(len(table)), lengths)
    is_dated_by_start = "start" in scalars.column_names
    columns = {"item_id": pa.array(rows)} if set(scalars.column_names) <= {"start", "freq"} else {}
    columns |= {n: _normalize_cells(scalars[n]).take(rows) for n in scalars.column_names if n not in ("start", "freq")}
    if is_dated_by_start:
        columns["timestamp"] = _generate_timestamps(scalars, lengths, options.freq)
    for name, cells in lists.items():
        is_misaligned = pc.list_value_length(cells).fill_null(0).to_numpy() != lengths
        if name in series and is_misaligned.any():
            raise ValueError(f"Lists {name!r} and {series[0]!r} differ in length in row {is_misaligned.argmax()}.")
        if name in series or not (is_misaligned.any() or is_dated_by_start):
            columns[name] = pc.list_flatten(cells)
    return pa.table(columns), pd.Index(rows)


def _generate_timestamps(table: pa.Table, lengths: np.ndarray, freq: str | None) -> pa.Array:
    """Return `lengths[i]` times for each row i, from its `start` at the table's `freq`."""
    aliases = table["freq"].unique().to_pylist() if "freq" in table.column_names else [freq]
    if len(aliases) != 1 or not aliases[0]:
        raise ValueError(f"A table with a 'start' column needs one frequency, in a 'freq' column or freq: {aliases}.")
    index = pd.DatetimeIndex(table["start"].to_pandas()).as_unit("us")
    frequency = parse_frequency(str(aliases[0]), int(index.asi8.min()))
    calendar, zone = frequency.calendar, index.tz if frequency.is_intraday else None  # Days follow the wall clock.
    starts = np.repeat((index if zone else index.tz_localize(None)).asi8, lengths)
    periods = calendar.get_period(starts) + concatenate_ranges(0 * lengths, lengths) * frequency.stride
    return pa.array(calendar.get_time(periods, calendar.get_phase(starts)), pa.timestamp("us", zone))
