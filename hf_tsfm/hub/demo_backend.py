"""The demo's computations: validate an upload, forecast and backtest it, and chart one series."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack
from zipfile import BadZipFile, ZipFile

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pyarrow.parquet
from pyarrow import ArrowException

from ..data.tables import Panel, TableKeywords, read_panel
from ..data.tables.io.sources import read_table
from ..evaluation.backtest import backtest
from ..forecasting.forecast import forecast_panel
from ..forecasting.output import format_timestamps
from ..models import TsfmPreTrainedModel
from .limits import MAX_CELLS, LimitedOptions, capture_warnings, validate_limit, validate_panel_size

Table = Path | pd.DataFrame

FILE_TYPES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".xls")
MAX_FILE_BYTES = 20 * 2**20
MAX_DECOMPRESSED_BYTES = 5 * MAX_FILE_BYTES
MAX_CHART_HISTORY = 5_000
# These have enough contrast on both a light and a dark background.
HISTORY_COLOR, FORECAST_COLOR = "#868e9b", "#3b82f6"
INTERVAL_COLOR, GRID_COLOR = "rgba(59, 130, 246, 0.25)", "rgba(134, 142, 155, 0.25)"


@dataclass(frozen=True)
class DemoResult:
    """`forecast` is the table of `hf_tsfm.forecast` for `panel`."""

    panel: Panel
    forecast: pd.DataFrame
    verdict: str
    warnings: list[str]

    def list_series(self) -> list[tuple[str, int]]:
        """Return the label and panel index of each forecast series."""
        keys = self.panel.keys[["id", "target"]].reset_index(names="index")
        keys = keys.merge(self.forecast[["id", "target"]].drop_duplicates())
        return [(f"{name} · {target}" if name else target, index) for index, name, target in keys.to_numpy()]

    def format_rows(self, series: int) -> pd.DataFrame:
        """Return the forecast of one series as text, without its id columns."""
        rows = self._select_rows(series)
        if pd.api.types.is_datetime64_any_dtype(rows["timestamp"]):
            rows["timestamp"] = format_timestamps(rows["timestamp"]).to_pylist()
            if rows["timestamp"].str.fullmatch(r"\S+ \d\d:\d\d:00").all():
                rows["timestamp"] = rows["timestamp"].str.removesuffix(":00")
        names = {"timestamp": "Time", "forecast": "Forecast"}
        names |= {column: f"{float(column[1:]):.0%} quantile" for column in rows.columns[2:]}
        numbers = rows.columns[1:]
        rows[numbers] = rows[numbers].map(lambda value: f"{value:,.0f}" if abs(value) >= 1e3 else f"{value:#.4g}")
        return rows.rename(columns=names)

    def create_chart(self, series: int) -> go.Figure:
        """Chart one series. Plotly interprets markup in text, so the figure contains none from the user's table."""
        rows, length = self._select_rows(series), int(self.panel.lengths[series])
        steps = np.arange(max(length - MAX_CHART_HISTORY, 0), length)
        times, values = self.panel.get_timestamps(series, steps), self.panel.values[self.panel.offsets[series] + steps]
        figure, mode = go.Figure(), "lines" if len(rows) > 1 else "markers"
        figure.add_scatter(x=times, y=values, name="History", line={"color": HISTORY_COLOR, "width": 1.5})
        if len(rows.columns) == 4:
            lower, upper = rows.columns[2:]
            name = f"{float(upper[1:]) - float(lower[1:]):.0%} interval"
            style = {"x": rows["timestamp"], "mode": mode, "line": {"width": 0, "color": FORECAST_COLOR}}
            figure.add_scatter(y=rows[upper], name=name, legendgroup=name, showlegend=False, **style)
            figure.add_scatter(
                y=rows[lower], name=name, legendgroup=name, fill="tonexty", fillcolor=INTERVAL_COLOR, **style
            )
        figure.add_scatter(
            x=rows["timestamp"], y=rows["forecast"], name="Forecast", mode=mode, line={"color": FORECAST_COLOR}
        )
        visible_count = min(max(4 * len(rows), 48), len(steps))
        axis = {"gridcolor": GRID_COLOR, "zerolinecolor": GRID_COLOR, "automargin": True}
        return figure.update_layout(
            template="none",
            height=340,
            margin={"l": 8, "r": 8, "t": 8, "b": 8},
            paper_bgcolor="rgba(0, 0, 0, 0)",
            plot_bgcolor="rgba(0, 0, 0, 0)",
            font={"size": 13, "family": "system-ui, sans-serif"},
            hovermode="x",
            showlegend=True,
            legend={"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
            xaxis={**axis, "range": [times[-visible_count], rows["timestamp"].iloc[-1]], "tickangle": 0, "nticks": 5},
            yaxis={**axis, "hoverformat": ",.4~r"},
        )

    def _select_rows(self, series: int) -> pd.DataFrame:
        """Return the timestamp, the point forecast and the outer quantiles of one series."""
        keys = self.panel.keys.iloc[series]
        rows = self.forecast[(self.forecast["id"] == keys["id"]) & (self.forecast["target"] == keys["target"])]
        quantiles = list(rows.loc[:, "forecast":].filter(regex=r"^q0\.").columns)
        return rows[["timestamp", "forecast", *(quantiles[:1] + quantiles[-1:] if len(quantiles) > 1 else [])]].copy()


def read_column_names(table: Table, **options: Unpack[TableKeywords]) -> list[str]:
    """Return a table's column names. An oversized file is rejected before it is decompressed."""
    if isinstance(table, Path):
        _validate_file(table)
    with capture_warnings():
        columns = read_table(table, LimitedOptions.from_keywords(**options)).columns
    validate_limit(sum(len(column.cells) for column in columns), MAX_CELLS, "cells in this table")
    return [column.name for column in columns]


def run_forecast_and_backtest(
    table: Table,
    future: Table | None,
    model_name: str,
    model: TsfmPreTrainedModel,
    horizon: int,
    **options: Unpack[TableKeywords],
) -> DemoResult:
    """Forecast and backtest a table. A point model gets calibrated intervals if the history is long enough."""
    table_options = LimitedOptions.from_keywords(**options)
    read_column_names(table, **options)
    if future is not None:
        read_column_names(future, **options)
    notes = []
    with capture_warnings() as messages:
        panel = read_panel(table, table_options, future)
        validate_panel_size(panel, horizon, None)
        forecast = forecast_panel(model, panel, table_options, horizon)
        if model.capabilities.quantile_levels is None:
            try:
                forecast = forecast_panel(model, panel, table_options, horizon, calibrate=True)
                notes.append("This model predicts no quantiles. The interval comes from its errors on earlier rows.")
            except ValueError as error:
                notes.append(f"There is no prediction interval. {error}")
        if future is not None and panel.covariates:
            options["covariates"] = panel.covariates.names
        try:
            scores = backtest(table, horizon, {model_name: model}, **options)
            verdict = f"{scores.verdict} {scores.description}"
        except ValueError as error:
            verdict = f"There is no backtest. {error}"
    return DemoResult(panel, forecast, verdict, messages + notes)


def _validate_file(path: Path) -> None:
    if path.suffix.lower() not in FILE_TYPES:
        raise ValueError(f"The file name must end in one of {', '.join(FILE_TYPES)}, not {path.suffix!r}.")
    validate_limit(path.stat().st_size, MAX_FILE_BYTES, "bytes in this file")
    # A corrupt file is left to the table reader, which describes the fault.
    with suppress(BadZipFile, ArrowException, OSError):
        if path.suffix.lower() == ".parquet":
            metadata = pyarrow.parquet.read_metadata(path)
            validate_limit(metadata.num_rows * metadata.num_columns, MAX_CELLS, "cells in this table")
            size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
        else:
            with ZipFile(path) as archive:
                size = sum(entry.file_size for entry in archive.infolist())
        validate_limit(size, MAX_DECOMPRESSED_BYTES, "decompressed bytes in this file")
