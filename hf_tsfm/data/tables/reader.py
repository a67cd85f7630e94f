"""`read_panel`: the reader's stages `read_table`, `infer_schema` and `build_panel`, and the summary of them."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ...utils.arrays import compute_offsets, concatenate_ranges
from ...utils.messages import format_list, warn_user
from ..panel import Panel
from .frequency.calendars import ScheduleCalendar
from .frequency.timeline import Timeline
from .io.raw_table import RawTable
from .io.sources import TableSource, read_table
from .options import Names, TableOptions
from .resample.aggregation import resample_targets
from .resample.covariates import extract_static_covariates, impute_filled_steps, resample_covariates
from .resample.future_table import match_ids, read_future_table, warn_of_unknown_ids
from .resample.grid import Grid
from .schema.indexed_table import IndexedTable, RowIds
from .schema.schema_inference import infer_schema
from .schema.table_schema import TableSchema

logger = logging.getLogger(__name__)

# A series has ended if its last value is more than a season, and more than this many steps, before the table's.
MAX_TRAILING_GAP = 10
_FREQUENCY_NAMES = {"min": "every minute", "h": "hourly", "D": "daily", "B": "business days", "W": "weekly"}
_FREQUENCY_NAMES |= {"C": "some days of the week", "M": "monthly", "Q": "quarterly", "Y": "yearly"}


def read_panel(
    table: TableSource,
    options: TableOptions | None = None,
    future: TableSource | None = None,
    quiet: bool = False,
    extra_id_columns: Sequence[str] = (),
) -> Panel:
    """Read a table as regular series. Log what was inferred, and warn of decisions that change the result.

    Args:
        table: A path, "-" for standard input, a pandas or polars frame, an Arrow table or a `datasets.Dataset`.
        options: Overrides of what would be inferred.
        future: A table of known covariates, joined by id and time or by time alone.
        quiet: Keep the summary in `Panel.notes`, and do not log it.
        extra_id_columns: Columns that are ids in addition to the inferred or named ones.
    """
    options = options or TableOptions()
    raw_table, future_table = read_table(table, options), read_future_table(future, options)
    schema, indexed_table = infer_schema(raw_table, options, future_table, extra_id_columns)
    panel = build_panel(indexed_table, schema, options, future_table)
    if future_table is not None:
        warn_of_unknown_ids(future_table, schema.columns.id_columns, match_ids(future_table, indexed_table.ids)[0] < 0)
    for note in () if quiet else panel.notes:
        logger.info("%s", note)
    return panel


def build_panel(table: IndexedTable, schema: TableSchema, options: TableOptions, future: RawTable | None) -> Panel:
    """Resample a table, or one partition of it, into series. Skipped ids are left out."""
    columns, frequency, grid = schema.columns, schema.frequency, Grid(table, schema, options)
    values = resample_targets(grid)
    first, end, has_ended, is_empty = _find_spans(values, grid, bool(columns.covariates) and future is None)
    id_ends = end.max(axis=1)
    known = resample_covariates(columns.covariates, grid, id_ends, future) if columns.covariates else None
    past = resample_covariates(options.past_covariates, grid, id_ends) if options.past_covariates else None
    static = extract_static_covariates(grid) if options.static_covariates else None
    if known and options.fill == "zero":
        impute_filled_steps(known, grid, id_ends, values[0])

    target_count = len(columns.targets)
    groups, lengths = np.repeat(np.arange(len(id_ends)), target_count), (end - first).ravel()
    flat_values = values.ravel()
    if target_count > 1 or lengths.sum() < values.size:
        starts = grid.offsets[:-1, None] + np.arange(target_count) * values.shape[1] + first
        flat_values = flat_values[concatenate_ranges(starts.ravel(), lengths)]
    first_periods = grid.starts[groups] + first.ravel() * frequency.stride
    timeline = Timeline(frequency, columns.zone, first_periods, grid.phases[groups])
    keys, season_length = _build_keys(table.ids, groups, columns.targets), options.season_length or frequency.season
    panel = Panel(flat_values, compute_offsets(lengths), keys, timeline, season_length, [], known, past, static)
    panel = replace(panel.with_covariates_of(groups, first.ravel()), id_columns=columns.id_columns)

    is_kept = ~grid.is_skipped[groups]
    if schema.is_aggregated and len(empty := np.flatnonzero(is_empty.ravel() & is_kept)) and not is_empty.all():
        warn_user(f"Left out {len(empty):,} series with no value in a complete period: {panel.format_names(empty)}.")
        is_kept[empty] = False
    if len(ended := np.flatnonzero(has_ended.ravel() & is_kept)):
        warn_user(
            f"{len(ended):,} series end long before the table does, and are forecast from their own ends: "
            f"{panel.format_names(ended, limit=5)}. If absent rows mean zero, set fill='zero'."
        )
    panel = panel if is_kept.all() else panel.select(is_kept)
    return replace(panel, notes=_summarize_panel(panel, grid))


def _find_spans(values: np.ndarray, grid: Grid, blanks_are_future: bool) -> tuple[np.ndarray, ...]:
    """Return each series' first step, its end, whether it ended early and whether it is empty, shaped (ids, targets).

    Blanks after a series' last value stay in its history while other series have values there.
    """
    schema, starts, stops = grid.schema, grid.offsets[:-1], grid.offsets[1:]
    first, end = np.zeros((len(starts), len(values)), int), np.repeat(grid.lengths[:, None], len(values), axis=1)
    for target in np.flatnonzero(np.isnan(values[:, np.append(starts, stops - 1)]).any(axis=1)):
        cells = np.append(np.flatnonzero(~np.isnan(values[target])), stops[-1])
        low, high = np.searchsorted(cells, starts), np.searchsorted(cells, stops)
        first[:, target], end[:, target] = np.where(high > low, [cells[low] - starts, cells[high - 1] + 1 - starts], 0)
    is_empty, table_end = end == 0, (schema.last_step + 1 - grid.first_steps)[:, None]
    has_ended = ~is_empty & (table_end - end > max(MAX_TRAILING_GAP, grid.frequency.season))
    shared_end = end.max(axis=1, keepdims=True) if blanks_are_future else np.minimum(grid.lengths[:, None], table_end)
    # An empty series keeps one step, so that forecasting refuses it by name.
    end = np.maximum(np.where(has_ended, end, np.maximum(shared_end, end)), 1)
    return first, end, has_ended & bool(schema.columns.time_columns), is_empty


def _build_keys(ids: RowIds, groups: np.ndarray, targets: Names) -> pd.DataFrame:
    keys = {"id": ids.names.array.take(groups)}
    if len(ids.columns) > 1:
        for name, labels in ids.labels.items():
            keys[f"{name}_id" if name in ("id", "target") else str(name)] = labels.array.take(groups)
    keys["target"] = pd.array(targets, dtype="str").take(np.arange(len(groups)) % len(targets))
    return pd.DataFrame(keys)


def _summarize_panel(panel: Panel, grid: Grid) -> list[str]:
    """Return the lines that tell how a table was read."""
    table, schema, options, columns = grid.table, grid.schema, grid.options, grid.schema.columns
    by_ids = f" by {_quote(columns.id_columns)}" if columns.id_columns else ""
    lines = [_describe_times(panel, table), f"Series: {len(panel):,}, of {_quote(columns.targets)}{by_ids}."]
    used = {*columns.time_columns, *columns.id_columns, *columns.targets}
    roles = [panel.covariates, panel.past_covariates, panel.static_covariates]
    for role, covariates in zip(("Covariates", "Past covariates", "Static covariates"), roles, strict=True):
        if covariates:
            used.update(covariates.names)
            lines.append(f"{role}: {_quote(covariates.names)}.")
    named = table.raw.columns[0 if table.raw.columns[0].has_name else 1 :]
    if ignored := [column.name for column in named if column.name not in used]:
        lines.append(f"Ignored columns: {_quote(ignored)}.")
    if options.fill == "zero" and (absent_count := np.count_nonzero(~grid.has_row)):
        lines.append(f"Gaps: {absent_count:,} steps with no row are read as zero.")
    is_missing = np.isnan(panel.values)
    if count := np.count_nonzero(is_missing):
        series = int(np.searchsorted(panel.offsets, is_missing.argmax(), side="right")) - 1
        time = panel.get_timestamps(series, is_missing.argmax() - panel.offsets[series]).astype(str)[0]
        example = f"first at {time} in {panel.format_name(series)}"
        lines.append(f"Gaps: {count:,} of {len(is_missing):,} values are missing, {example}.")
    if grid.is_shifted:
        method = f"combined by their {options.aggregate}" if options.aggregate else "although their times vary"
        lines.append(f"Rows are assigned to steps of {panel.freq}, {method}.")
    has_blank_rows = (grid.first_steps + grid.lengths).max() > schema.last_step + 1 and not schema.is_aggregated
    if has_blank_rows:
        lines.append("The last rows have no value, so the forecast starts at them.")
    has_blank_cells = len(columns.targets) > 1 and is_missing[panel.offsets[1:] - 1].any()
    if not any(roles) and ((has_blank_rows and ignored) or has_blank_cells):
        lines.append("The last rows are partly blank. Name columns that are known ahead in covariates (--covariates).")
    return lines + list(dict.fromkeys(table.raw.notes))


def _describe_times(panel: Panel, table: IndexedTable) -> str:
    times, frequency = table.times, panel.timeline.frequency
    if not times.columns:
        return "Time: no column of dates, so the table is forecast by row."
    step = "step numbers"
    if alias := frequency.alias:
        name = _FREQUENCY_NAMES.get(alias.split("-")[0].rstrip("SE"))
        step = f"{name} ({alias})" if name else f"steps of {alias}"
        if isinstance(frequency.calendar, ScheduleCalendar) and alias.endswith(("h", "min", "s")):
            step += " in working hours"
    zone = f" ({times.distinct.zone})" if times.distinct.zone else ""
    span = f"from {times.format_time(0)} to {times.format_time(-1)}{zone}"
    return f"Time: {_quote(column.name for column in times.columns)}, {step}, {span}; season of {panel.season_length}."


def _quote(names: Iterable[str]) -> str:
    return format_list(map(repr, names), limit=8)
