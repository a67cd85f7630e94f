"""`hf_tsfm.detect_anomalies`: flag the values of a table that differ too much from their forecasts."""

import logging
from numbers import Real
from typing import Unpack

import numpy as np
import pandas as pd

from ...checkpoints import ModelSource
from ...data.tables import Panel, TableKeywords, TableOptions, read_panel
from ...data.tables.io.sources import TableSource
from ...models import MAX_HORIZON, validate_count
from ...models.histories import compute_lower_bounds
from ...utils.messages import warn_user
from ..forecaster import Forecaster
from ..frames import build_step_frame
from ..model_selection import resolve_table_model
from ..output import TABLE_SUFFIXES, OutputPath, validate_output_path, validate_row_count, write_table
from ..plot import PLOT_SUFFIXES
from .plot import plot_anomalies
from .scores import LEVEL_SHIFT_LENGTH, compute_anomaly_scores
from .thresholds import MIN_ERROR_COUNT, Scores

logger = logging.getLogger(__name__)


def detect_anomalies(
    table: TableSource,
    model: ModelSource = None,
    false_alarm_rate: float = 0.01,
    step: int | None = None,
    plot: OutputPath | None = None,
    output: OutputPath | None = None,
    **options: Unpack[TableKeywords],
) -> pd.DataFrame:
    """Score each value in a table against a calibrated forecast from before it.

    Args:
        table: A path, a pandas or polars frame, an Arrow table or a `datasets.Dataset`; long or wide.
        model: A name, a path or a loaded model. The default is that of `forecast`.
        false_alarm_rate: The fraction of an ordinary series' values that may be flagged.
        step: The number of steps between forecast origins. A smaller one is more sensitive and slower.
        plot: A .png, .svg or .pdf file in which to draw the series, their expected range and the anomalies.
        output: A .csv, .csv.gz, .parquet or .xlsx file to which the result is also written.
        **options: The table options, except `quantile_levels`.

    Returns:
        A row for each value: `id`, `target`, `timestamp`, `actual`, `forecast`, the expected range from `lower` to
        `upper`, `score` (above 1 outside that range; NaN for a series' first values), `is_anomaly`, and `event`,
        which numbers the runs of anomalies from 1 and is 0 elsewhere.
    """
    settings = TableOptions.from_keywords(**options)
    if not isinstance(false_alarm_rate, Real) or not 0 < false_alarm_rate <= 0.5:
        raise ValueError(f"false_alarm_rate must be above 0 and at most 0.5, such as 0.01, not {false_alarm_rate!r}.")
    if step is not None:
        validate_count("step", step, MAX_HORIZON)
    if settings.quantile_levels is not None:
        raise ValueError("detect_anomalies does not take quantile_levels. Set the range with false_alarm_rate.")
    validate_output_path(plot, PLOT_SUFFIXES, inputs=[table])
    validate_output_path(output, TABLE_SUFFIXES, inputs=[table])
    panel = read_panel(table, settings)
    validate_row_count(output, int(np.count_nonzero(~np.isnan(panel.values))))

    forecaster = Forecaster(resolve_table_model(model, panel, settings), panel, settings)
    if not (is_valid := forecaster.validate_series(np.arange(len(panel)), panel.lengths, 0)).all():
        panel = panel.select(is_valid)
        forecaster = Forecaster(forecaster.model, panel, settings)
    scores = compute_anomaly_scores(forecaster, float(false_alarm_rate), step)
    _validate_scores(panel, scores)
    frame = _build_anomaly_frame(panel, scores, settings.non_negative)
    logger.info(
        f"Flagged {frame['is_anomaly'].sum():,} of {frame['score'].count():,} points, in {frame['event'].max():,} "
        f"events. Chance alone would flag about {false_alarm_rate * frame['score'].count():,.0f}."
    )
    if output is not None:
        write_table(frame, output)
    if plot is not None:
        plot_anomalies(panel, scores, plot)
    return frame


def _validate_scores(panel: Panel, scores: Scores) -> None:
    if len(unscored := np.flatnonzero(np.logical_and.reduceat(np.isnan(scores.score), panel.offsets[:-1]))):
        name = panel.format_name(unscored[0])
        reason = f"Series {name} is too short: a score takes {MIN_ERROR_COUNT} earlier forecast errors."
        if len(unscored) == len(panel):
            raise ValueError(f"No point can be scored. {reason} Give more history, or a smaller step.")
        warn_user(f"{len(unscored):,} of {len(panel):,} series have no scores. {reason}")


def _build_anomaly_frame(panel: Panel, scores: Scores, non_negative: str) -> pd.DataFrame:
    """Also clamps `scores.lower` at zero in place, up to each series' first negative value."""
    observed = np.flatnonzero(~np.isnan(panel.values))
    series = np.searchsorted(panel.offsets, observed, "right") - 1
    steps = observed - panel.offsets[series]
    if non_negative != "no":
        bounds = compute_lower_bounds(panel.values, panel.offsets, series, steps + 1, len(panel.values), "auto")
        scores.lower[observed] = np.maximum(scores.lower[observed], bounds)
    columns = {"actual": panel.values[observed]} | {name: array[observed] for name, array in scores._asdict().items()}
    columns["is_anomaly"] = columns["score"] > 1
    flagged = np.flatnonzero(columns["is_anomaly"])
    signs = np.sign(columns["actual"] - columns["forecast"])[flagged]
    starts_event = np.ones(len(flagged), dtype=bool)
    starts_event[1:] = (
        (np.diff(flagged) > LEVEL_SHIFT_LENGTH) | (np.diff(series[flagged]) != 0) | (np.diff(signs) != 0)
    )
    columns["event"] = np.zeros(len(observed), dtype=np.int64)
    columns["event"][flagged] = starts_event.cumsum()
    return build_step_frame(panel, series, steps, columns)
