"""`hf_tsfm.forecast`: from a table of series to a table of forecasts."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import pandas as pd

from ..checkpoints import ModelSource
from ..data.tables import Panel, TableKeywords, TableOptions, read_panel
from ..data.tables.io.sources import TableSource
from ..models import Forecast
from ..utils.arguments import validate_booleans
from .aggregation.hierarchy import HierarchyLevels, list_hierarchy_columns
from .aggregation.totals import forecast_totals
from .calibration.conformal import forecast_calibrated
from .forecaster import DEFAULT_LEVELS, Forecaster
from .frames import build_forecast_frame
from .limits import validate_horizon, validate_result_size
from .model_selection import resolve_table_model
from .output import TABLE_SUFFIXES, OutputPath, validate_output_path, validate_row_count, write_table
from .plot import PLOT_SUFFIXES, plot_forecast


def forecast(
    table: TableSource,
    horizon: int = 24,
    model: ModelSource = None,
    future: TableSource | None = None,
    calibrate: bool = False,
    plot: OutputPath | None = None,
    output: OutputPath | None = None,
    *,
    cumulative: bool = False,
    hierarchy: HierarchyLevels | None = None,
    plot_ids: str | Sequence[str] | None = None,
    **options: Unpack[TableKeywords],
) -> pd.DataFrame:
    """Forecast every series in a table, each from its own end.

    Args:
        table: A path, a pandas or polars frame, an Arrow table or a `datasets.Dataset`; long or wide.
        horizon: The number of steps to forecast.
        model: A name, a path or a loaded model. The default is TimesFM 2.5, or Chronos-2 with covariates.
        future: A table of the known covariates' values over the horizon.
        calibrate: Adjust the quantiles by the model's errors on earlier rows.
        plot: A .png, .svg or .pdf file in which to draw the history, the forecast and its intervals.
        output: A .csv, .csv.gz, .parquet or .xlsx file to which the result is also written.
        cumulative: Give the mean and quantiles of the running total through each step.
        hierarchy: Lists of id columns whose reconciled totals are added. `[]` is the grand total.
        plot_ids: The `id` of each series or total to draw. By default, the largest.
        **options: The table options.

    Returns:
        A row for each series and step: `id`, `target`, `timestamp`, `forecast`, and a column such as `q0.1` for
        each quantile level.
    """
    settings = TableOptions.from_keywords(**options)
    validate_horizon(horizon)
    validate_booleans(calibrate=calibrate, cumulative=cumulative)
    validate_output_path(plot, PLOT_SUFFIXES, inputs=[table, future])
    validate_output_path(output, TABLE_SUFFIXES, inputs=[table, future])
    panel = read_panel(table, settings, future, extra_id_columns=list_hierarchy_columns(hierarchy))
    validate_row_count(output, len(panel) * horizon)
    frame = forecast_panel(
        model, panel, settings, horizon, calibrate, plot, cumulative=cumulative, hierarchy=hierarchy, plot_ids=plot_ids
    )
    if output is not None:
        write_table(frame, output)
    return frame


def forecast_panel(
    model: ModelSource,
    panel: Panel,
    options: TableOptions,
    horizon: int,
    calibrate: bool = False,
    plot: OutputPath | None = None,
    *,
    cumulative: bool = False,
    hierarchy: HierarchyLevels | None = None,
    plot_ids: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    """Do all that `forecast` does between reading the table and writing the result."""
    validate_result_size(len(panel), horizon, len(options.quantile_levels or DEFAULT_LEVELS))
    if plot_ids is not None and plot is None:
        raise ValueError(f"plot_ids={plot_ids!r} requires plot, the file to draw.")
    forecaster = Forecaster(resolve_table_model(model, panel, options), panel, options)
    if cumulative or hierarchy is not None:
        panel, series, result = forecast_totals(forecaster, horizon, calibrate, cumulative, hierarchy)
    else:
        series, result = forecast_from_ends(forecaster, horizon, calibrate)
    if plot is not None:
        plot_forecast(panel, series, result, plot, plot_ids, cumulative)
    return build_forecast_frame(panel, series, result)


def forecast_from_ends(forecaster: Forecaster, horizon: int, calibrate: bool = False) -> tuple[np.ndarray, Forecast]:
    """Return the indices of the series that are not skipped, and the forecast from the end of each."""
    lengths = forecaster.panel.lengths
    series = np.flatnonzero(forecaster.validate_series(np.arange(len(lengths)), lengths, horizon))
    if not calibrate:
        return series, forecaster.predict_at_cutoffs(series, lengths[series], horizon)
    levels = forecaster.options.quantile_levels or DEFAULT_LEVELS
    return series, forecast_calibrated(forecaster, series, lengths[series], horizon, levels)
