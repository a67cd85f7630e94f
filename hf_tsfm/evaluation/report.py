"""Render a backtest as one self-contained HTML page."""

from datetime import date
from itertools import cycle
from os import PathLike
from pathlib import Path

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..forecasting.output import validate_output_path, write_output
from .charts import draw_series_chart, draw_step_chart
from .metrics import METRICS
from .results import Backtest, format_number
from .significance import BETTER, MIN_BLOCKS

REPORT_SUFFIXES = (".html", ".htm")
SERIES_PER_SECTION = 2
MAX_TOTALS_DRAWN = 4
MODEL_COLORS = ("#1668c9", "#d9730d", "#1a8a5a", "#b5409b", "#6b4fc8", "#c62f3e", "#0e97a8", "#8a6d1f")
BASELINE_COLOR = "#8c939c"


def write_report(run: Backtest, path: str | PathLike[str], source: object = None) -> None:
    """Write the report. If `source`, the table that was backtested, is a path, the page shows its file name."""
    validate_output_path(path, REPORT_SUFFIXES)
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["number"] = format_number
    # Colors follow the order in which the models were named, so they do not change with the ranking.
    names = [name for name in run.entries if name != run.baseline]
    colors = dict(zip(names, cycle(MODEL_COLORS), strict=False)) | {run.baseline: BASELINE_COLOR}
    best_model = next((name for name in run.ranking if name != run.baseline), run.baseline)
    page = environment.get_template("report.html.jinja").render(
        run=run,
        file_name=Path(source).name if isinstance(source, str | PathLike) and source != "-" else None,
        today=date.today(),
        metrics=METRICS,
        min_blocks=MIN_BLOCKS,
        colors=colors,
        best_model=best_model,
        tied_models=[name for name in run.ranking[1:] if run.compare_models(run.ranking[0], name) != BETTER],
        coverages=sorted({entry.nominal_coverage for entry in run.entries.values() if entry.nominal_coverage > 0}),
        sections=_select_series(run, best_model),
        draw_step_chart=lambda metric: draw_step_chart(run, metric, colors),
        draw_series_chart=lambda series: draw_series_chart(run, series, colors, best_model),
    )
    with write_output(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")


def _select_series(run: Backtest, model: str) -> dict[str, list[tuple[int, str, dict[str, float]]]]:
    """Return, by section title, the series to draw: each one's index, label and loss by model."""
    series, panel = np.unique(run.windows.series), run.windows.panel
    losses = dict(zip(run.ranking, run.by_series[run.metric].to_numpy().reshape(len(run.ranking), -1), strict=True))
    order = np.argsort(losses[model], kind="stable")[: np.count_nonzero(~np.isnan(losses[model]))]
    count = min(SERIES_PER_SECTION, len(order) // 2)
    sections = {"Best series": order[:count], "Worst series": order[::-1][:count]} if count else {"Forecasts": order}
    if hierarchy := run.windows.hierarchy:
        sections = {"Totals": np.flatnonzero(series < len(hierarchy.totals))[:MAX_TOTALS_DRAWN]} | sections
    return {
        title: [
            (series[row], panel.get_label(series[row]), {name: values[row] for name, values in losses.items()})
            for row in rows
        ]
        for title, rows in sections.items()
    }
