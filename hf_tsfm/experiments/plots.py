"""Plot a recipe's scores and an experiment's sample forecasts."""

from pathlib import Path
from textwrap import fill

import numpy as np
import pandas as pd

from ..evaluation.benchmarks.runner import Task
from ..forecasting.plot import HISTORY_COLOR, create_figure, draw_forecast, save_figure
from ..models import TsfmPreTrainedModel

SAMPLE_COUNT = 3
LEGEND_WIDTH = 20


def draw_scores(summary: pd.DataFrame, metric: str, path: Path) -> None:
    """Draw a chart per set, with a bar per model and horizon and a line at the published value."""
    labels, sets = list(summary["label"].unique()), summary.groupby("set", sort=False)
    with create_figure(sets.ngroups, f"Test {metric.upper()} by horizon, in standardised units") as (figure, charts):
        for axes, (name, rows) in zip(charts, sets, strict=True):
            horizons, width = np.unique(rows["horizon"]), 0.8 / rows["label"].nunique()
            for index, (label, model_rows) in enumerate(rows.groupby("label", sort=False)):
                color, legend_label = f"C{labels.index(label)}", fill(str(label), LEGEND_WIDTH)
                positions = np.searchsorted(horizons, model_rows["horizon"]) + (index + 0.5) * width - 0.4
                axes.bar(positions, model_rows[f"comparable_{metric}"], 0.9 * width, color=color, label=legend_label)
                if (published := model_rows[f"{metric}_published"]).notna().any():
                    axes.hlines(published, positions - width / 2, positions + width / 2, "black", label="Published")
            axes.set_xticks(range(len(horizons)), map(str, horizons))
            axes.set(title=name, xlim=(-0.5, len(horizons) - 0.5))
            axes.grid(False, axis="x")
        save_figure(figure, path)


def draw_samples(model: TsfmPreTrainedModel, task: Task, context: int, title: str, path: Path) -> None:
    """Draw the last channel in the first, middle and last windows, whatever their errors."""
    values, horizon = task.data.values, task.horizon
    origins = task.origins[np.linspace(0, len(task.origins) - 1, SAMPLE_COUNT).astype(int)]
    histories = [values[max(origin - context, 0) : origin] for origin in origins]
    forecasts = model.forecast(histories, horizon, context_length=context, non_negative="no").point
    with create_figure(SAMPLE_COUNT, title) as (figure, charts):
        for axes, origin, forecast in zip(charts, origins, forecasts, strict=True):
            rows = np.arange(max(origin - min(context, 2 * horizon), 0), origin + horizon)
            axes.plot(rows, values[rows, -1], color=HISTORY_COLOR, label="Actual")
            draw_forecast(axes, rows[-horizon:], forecast[:, -1], None, None)
            axes.set_title(f"{task.data.columns[-1]}, standardised, from row {origin:,}")
        save_figure(figure, path)
