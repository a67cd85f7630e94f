"""Draw the report's charts as SVG data URIs. They contain no user text: the page labels models and series."""

from base64 import b64encode
from collections.abc import Mapping
from io import BytesIO
from typing import TYPE_CHECKING, Any

import numpy as np

from ..forecasting.plot import create_figure, draw_history, get_plot_times
from .metrics import METRICS
from .results import Backtest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_WINDOWS_DRAWN = 4
ACTUAL_COLOR = "#33383f"


def draw_step_chart(run: Backtest, metric: str, colors: Mapping[str, str]) -> str:
    """Draw each model's `metric` by step. Coverage also gets a dashed line at its nominal value."""
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    with create_figure(1) as (figure, (axes,)):
        for name, rows in run.by_step.groupby("model", sort=False):
            style: dict[str, Any] = {"linewidth": 1.6, "marker": "o" if len(rows) <= 14 else "", "markersize": 3}
            # The axis would hide a model whose error is near zero.
            axes.plot(rows["step"], rows[metric], color=colors[str(name)], clip_on=False, zorder=3, **style)
        if metric == "coverage":
            for coverage in {entry.nominal_coverage for entry in run.entries.values() if entry.nominal_coverage > 0}:
                axes.axhline(coverage, color=ACTUAL_COLOR, linestyle="--", linewidth=0.9)
            axes.set_ylim(0, 1.03)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlabel="Steps after the cutoff", ylabel=METRICS[metric].label)
        return _encode_figure(figure)


def draw_series_chart(run: Backtest, series: int, colors: Mapping[str, str], interval_model: str) -> str:
    """Draw a series' latest disjoint windows: every model's forecast, and the intervals of `interval_model`."""
    windows = run.windows
    selected: list[int] = []
    for window in np.flatnonzero(windows.series == series)[::-1]:
        is_disjoint = not selected or windows.cutoffs[window] + windows.horizon <= windows.cutoffs[selected[-1]]
        if is_disjoint and len(selected) < MAX_WINDOWS_DRAWN:
            selected.append(window)
    with create_figure(1) as (figure, (axes,)):
        for window in selected:
            steps = windows.cutoffs[window] + np.arange(windows.gap, windows.span)
            times, marker = get_plot_times(windows.panel, series, steps), "." if len(steps) == 1 else ""
            if (quantiles := run.entries[interval_model].forecast.quantiles) is not None:
                low, high = quantiles[window].T[[0, -1]]
                axes.fill_between(times, low, high, color=colors[interval_model], alpha=0.16, lw=6 * len(marker))
            for name in reversed(run.ranking):
                axes.plot(times, run.entries[name].forecast.point[window], color=colors[name], marker=marker)
            if windows.cumulative:
                axes.plot(times, windows.actual[window], color=ACTUAL_COLOR, marker=marker)
        if not windows.cumulative:
            start = max(windows.cutoffs[selected[-1]] - max(windows.horizon, 12), 0)
            draw_history(axes, windows.panel, series, start, windows.cutoffs[selected[0]] + windows.span)
            axes.set_title("")
        return _encode_figure(figure)


def _encode_figure(figure: "Figure") -> str:
    figure.set_size_inches(5.4, 2.6)
    figure.savefig(svg := BytesIO(), format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"
