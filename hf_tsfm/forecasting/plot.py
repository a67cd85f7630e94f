"""Plots of history, forecast and prediction intervals, and the figure style that all plots share."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..data.tables import Panel
from ..models import Forecast
from ..utils.messages import suggest_name, warn_user
from .output import OutputPath, write_output

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
MAX_PLOTTED_SERIES = 8
MAX_TITLE_LENGTH = 60
HISTORY_COLOR, FORECAST_COLOR = "#33383f", "#1668c9"
# If installed, these supply the glyphs that matplotlib's default font lacks.
FALLBACK_FONTS = ("Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic", "Nirmala UI")
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a series name is literal
    "svg.fonttype": "none",
    "date.converter": "concise",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa0a6",
    "axes.formatter.limits": (-4, 7),
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.xmargin": 0.01,
    "grid.color": "#eceef1",
    "lines.linewidth": 1.1,
    "savefig.dpi": 130,
}


def plot_forecast(
    panel: Panel,
    series: np.ndarray,
    forecast: Forecast,
    path: OutputPath,
    ids: str | Sequence[str] | None = None,
    cumulative: bool = False,
) -> None:
    """Draw forecasts that start at their series' ends: the largest `MAX_PLOTTED_SERIES` of `ids`, or of all."""
    horizon = forecast.point.shape[1]
    rows = np.arange(len(series))
    if ids is not None:
        available, requested = panel.keys["id"].iloc[series], [str(name) for name in np.ravel(ids)]
        if unknown := sorted(set(requested or [""]) - set(available)):
            hint = suggest_name(unknown[0], available.unique().tolist(), "ids")
            raise ValueError(f"plot_ids names {unknown[0]!r}, which is not an id. {hint}")
        rows = rows[available.isin(requested)]
    shown = np.sort(rows[np.argsort(-np.abs(forecast.point[rows]).mean(axis=1), kind="stable")[:MAX_PLOTTED_SERIES]])
    title = f"The {len(shown)} largest of {len(rows):,} series" if len(shown) < len(rows) else ""
    with create_figure(len(shown), title) as (figure, charts):
        for axes, row in zip(charts, shown, strict=True):
            end = panel.lengths[series[row]]
            start = max(end - max(3 * horizon, min(3 * panel.season_length, 500), 48), 0)
            # A running total is drawn after that of the previous horizon.
            draw_history(axes, panel, series[row], max(end - horizon, 0) if cumulative else start, end, cumulative)
            quantiles = None if forecast.quantiles is None else forecast.quantiles[row]
            times = get_plot_times(panel, series[row], np.arange(end, end + horizon))
            draw_forecast(axes, times, forecast.point[row], quantiles, forecast.quantile_levels)
        save_figure(figure, path)


@contextmanager
def create_figure(count: int, title: str = "") -> Iterator[tuple["Figure", list["Axes"]]]:
    """Yield a figure with `count` axes in the package's style. Draw and save it inside the block."""
    import matplotlib.style
    from matplotlib.figure import Figure
    from matplotlib.font_manager import get_font_names

    fonts = ["DejaVu Sans", *sorted(set(FALLBACK_FONTS) & set(get_font_names())), "sans-serif"]
    columns = 1 if count <= 3 else 2
    rows = ceil(count / columns)
    with matplotlib.style.context(["default", STYLE | {"font.family": fonts}]):
        figure = Figure(figsize=(7 + 3 * columns, 2.2 * max(rows, 1.7) + 0.4), layout="constrained")
        if title:
            figure.suptitle(title, fontsize=11)
        yield figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def save_figure(figure: "Figure", path: OutputPath) -> None:
    """Add one legend for all axes, and write the figure atomically."""
    from matplotlib import rcParams
    from matplotlib.font_manager import FontProperties, findfont, get_font

    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=6, frameon=False)
    missing = set(map(ord, "".join([*entries, *(axes.get_title("left") for axes in figure.axes)]))) - set(range(128))
    for family in rcParams["font.family"] if missing else ():
        missing -= get_font(findfont(FontProperties(family=[family]))).get_charmap().keys()
    with write_output(path) as temporary_path, warnings.catch_warnings():
        # matplotlib would warn once for each missing glyph.
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(temporary_path)
    if missing and temporary_path.suffix.lower() != ".svg":
        warn_user(f"No installed font has all characters of the names in {path}. A browser shows them in an .svg.")


def get_plot_times(panel: Panel, series: int, steps: np.ndarray) -> np.ndarray:
    """Return the x coordinates of steps: the table's local times, or row numbers."""
    times = panel.get_timestamps(series, steps)
    return (times.tz_localize(None) if isinstance(times, pd.DatetimeIndex) else times).to_numpy()


def draw_history(axes: "Axes", panel: Panel, series: int, start: int, stop: int, cumulative: bool = False) -> None:
    """Draw a series' steps from `start` up to `stop`, and title the chart with its name."""
    steps = np.arange(start, stop)
    values = panel.values[panel.offsets[series] + steps]
    values = values.cumsum() if cumulative else values
    _draw_line(axes, get_plot_times(panel, series, steps), values, color=HISTORY_COLOR, label="History")
    set_series_title(axes, panel, series)


def set_series_title(axes: "Axes", panel: Panel, series: int) -> None:
    name = "".join(character if character.isprintable() else " " for character in panel.get_label(series))
    axes.set_title(name if len(name) <= MAX_TITLE_LENGTH else f"{name[:35]}…{name[36 - MAX_TITLE_LENGTH :]}")


def draw_forecast(
    axes: "Axes", times: np.ndarray, point: np.ndarray, quantiles: np.ndarray | None, levels: Sequence[float] | None
) -> None:
    """Draw a forecast, with an interval between each pair of (steps, levels) quantiles, outermost first."""
    _draw_line(axes, times, point, color=FORECAST_COLOR, linewidth=1.5, label="Forecast")
    if quantiles is None or levels is None:
        return
    interval_count = len(levels) // 2
    for low in range(interval_count):
        label = f"{levels[low] * 100:g}% to {levels[-1 - low] * 100:g}%"
        # Inner intervals overlay the outer ones, so each is opaque and darker, to match its legend patch.
        color = tuple(1 - (0.16 + 0.3 * low / interval_count) * np.array([0.91, 0.59, 0.21]))
        width = 8 if len(times) == 1 else 0
        axes.fill_between(times, quantiles[:, low], quantiles[:, -1 - low], color=color, lw=width, label=label)


def _draw_line(axes: "Axes", times: np.ndarray, values: np.ndarray, **style: Any) -> None:
    """Draw a line that breaks at gaps, with a dot for each isolated value."""
    missing = np.pad(np.isnan(values), 1, constant_values=True)
    (line,) = axes.plot(times, values, **style)
    is_isolated = missing[:-2] & missing[2:]
    axes.plot(times[is_isolated], values[is_isolated], ".", color=line.get_color())
