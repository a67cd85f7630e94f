"""Plots of series with their expected range and their anomalies."""

import numpy as np

from ...data.tables import Panel
from ..output import OutputPath
from ..plot import MAX_PLOTTED_SERIES, create_figure, draw_history, get_plot_times, save_figure
from .thresholds import CLEAR_ANOMALY_SCORE, Scores

MAX_PLOTTED_STEPS = 1_500
RANGE_COLOR, ANOMALY_COLOR = "#c9dcf3", "#d92b1e"


def plot_anomalies(panel: Panel, scores: Scores, path: OutputPath) -> None:
    """Draw the series with the highest scores. Of a long one, draw the window around its highest."""
    score = np.nan_to_num(scores.score)
    shown = np.sort(np.argsort(-np.maximum.reduceat(score, panel.offsets[:-1]), kind="stable")[:MAX_PLOTTED_SERIES])
    titles = [f"the {len(shown)} of {len(panel):,} series with the highest scores"] * (len(shown) < len(panel))
    if panel.lengths[shown].max() > MAX_PLOTTED_STEPS:
        titles.append(f"{MAX_PLOTTED_STEPS:,} steps around each series' highest score")
    with create_figure(len(shown), "; ".join(titles).capitalize()) as (figure, charts):
        for axes, series in zip(charts, shown, strict=True):
            first, length = panel.offsets[series], panel.lengths[series]
            start = max(
                min(score[first : first + length].argmax() - MAX_PLOTTED_STEPS // 2, length - MAX_PLOTTED_STEPS), 0
            )
            stop = min(start + MAX_PLOTTED_STEPS, length)
            draw_history(axes, panel, series, start, stop)
            times, window = get_plot_times(panel, series, np.arange(start, stop)), slice(first + start, first + stop)
            axes.fill_between(
                times, scores.lower[window], scores.upper[window], color=RANGE_COLOR, lw=0, label="Expected range"
            )
            is_clear = score[window] > CLEAR_ANOMALY_SCORE
            for marked, fill, label in (
                ((score[window] > 1) & ~is_clear, "none", "Anomaly"),
                (is_clear, ANOMALY_COLOR, f"Anomaly with a score above {CLEAR_ANOMALY_SCORE}"),
            ):
                values = panel.values[window][marked]
                axes.plot(times[marked], values, "o", ms=5, color=ANOMALY_COLOR, mfc=fill, label=label)
        save_figure(figure, path)
