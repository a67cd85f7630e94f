"""`hf_tsfm.explain_forecast`: each covariate's effect on each step of a forecast, for any model."""

from dataclasses import replace
from typing import Unpack

import numpy as np
import pandas as pd

from ...checkpoints import ModelSource
from ...data.tables import Covariates, Panel, TableKeywords, TableOptions, read_panel
from ...data.tables.io.sources import TableSource
from ...utils.arrays import compute_offsets, concatenate_ranges
from ..forecaster import Forecaster
from ..frames import build_step_frame
from ..limits import validate_horizon, validate_result_size
from ..model_selection import resolve_table_model
from ..output import TABLE_SUFFIXES, OutputPath, validate_output_path, validate_row_count, write_table
from ..plot import MAX_PLOTTED_SERIES, PLOT_SUFFIXES, create_figure, get_plot_times, save_figure, set_series_title
from .public_holidays import HOLIDAY_COLUMN, add_holiday_covariates

MAX_PLOTTED_COVARIATES = 6


def explain_forecast(
    table: TableSource,
    horizon: int = 24,
    model: ModelSource = None,
    future: TableSource | None = None,
    plot: OutputPath | None = None,
    output: OutputPath | None = None,
    **options: Unpack[TableKeywords],
) -> pd.DataFrame:
    """Return each covariate's effect: the forecast minus the forecast with that covariate at its baseline.

    The baseline is the covariate's median over the series' history, or its most frequent category. For `holidays` it
    is no holiday. A known covariate takes it over the horizon, and a past covariate over the whole history.

    Args:
        plot: A .png, .svg or .pdf file in which to draw the effects. The other arguments are those of `forecast`.

    Returns:
        A row for each series, covariate and step: `id`, `target`, `timestamp`, `covariate` and `effect`.
    """
    settings = TableOptions.from_keywords(**options)
    validate_horizon(horizon)
    validate_output_path(plot, PLOT_SUFFIXES, inputs=[table, future])
    validate_output_path(output, TABLE_SUFFIXES, inputs=[table, future])
    if settings.quantile_levels is not None:
        raise ValueError("explain_forecast does not take quantile_levels: effects are on the point forecast.")
    panel = read_panel(table, settings, future=future)
    with_holidays = add_holiday_covariates(panel, settings.holidays, horizon)
    roles = {
        name: role
        for role in ("covariates", "past_covariates")
        if (covariates := getattr(with_holidays, role))
        for name in covariates.names
    }
    if not roles:
        raise ValueError("There is no covariate to explain. Give future, covariates, past_covariates or holidays.")
    validate_result_size(len(panel) * len(roles), horizon, 0)
    validate_row_count(output, len(panel) * len(roles) * horizon)

    forecaster = Forecaster(resolve_table_model(model, panel, settings), panel, settings)
    series = np.flatnonzero(forecaster.validate_series(np.arange(len(panel)), panel.lengths, horizon))
    cutoffs = panel.lengths[series]
    point = forecaster.predict_at_cutoffs(series, cutoffs, horizon, ()).point
    effects = np.empty((len(series), len(roles), horizon))
    for index, (name, role) in enumerate(roles.items()):
        source = with_holidays if name == HOLIDAY_COLUMN else panel
        baseline = _set_to_baseline(getattr(source, role), name, panel.lengths, horizon, role == "covariates")
        counterfactual = Forecaster(forecaster.model, replace(panel, **{role: baseline}), settings)  # type: ignore[arg-type]
        effects[:, index] = point - counterfactual.predict_at_cutoffs(series, cutoffs, horizon, ()).point

    names = np.broadcast_to(np.array(list(roles), dtype=object)[:, None], effects.shape)
    steps = np.broadcast_to(cutoffs[:, None, None] + np.arange(horizon), effects.shape).reshape(len(series), -1)
    frame = build_step_frame(panel, series[:, None], steps, {"covariate": names, "effect": effects})
    if output is not None:
        write_table(frame, output)
    if plot is not None:
        _plot_effects(panel, series, list(roles), effects, plot)
    return frame


def _set_to_baseline(
    covariates: Covariates, name: str, lengths: np.ndarray, horizon: int, is_known: bool
) -> Covariates:
    """Return a copy in which the columns called `name` hold their baseline. Series i has `lengths[i]` past steps."""
    totals = lengths + horizon
    series, steps = np.arange(len(totals)).repeat(totals), concatenate_ranges(np.zeros_like(totals), totals)
    values, is_past = covariates.get_values(series, steps), steps < lengths[series]
    is_replaced = ~is_past if is_known else is_past
    for column in np.flatnonzero(np.array(covariates.names) == name):
        history, is_numeric = (
            pd.Series(values[is_past, column]).groupby(series[is_past]),
            covariates.categories[column] is None,
        )
        if name == HOLIDAY_COLUMN:
            baseline = pd.Series(0.0, range(len(totals)))
        elif is_numeric:
            baseline = history.median()  # type: ignore[assignment]
        else:
            baseline = history.value_counts().reset_index(level=1).iloc[:, 0].groupby(level=0).first()
        replacement = baseline.reindex(series[is_replaced]).to_numpy()
        # A covariate without any past value has no baseline, and so no effect.
        values[is_replaced, column] = np.where(np.isnan(replacement), values[is_replaced, column], replacement)
    return replace(covariates, values=values, starts=compute_offsets(totals)[:-1], lengths=totals)


def _plot_effects(panel: Panel, series: np.ndarray, names: list[str], effects: np.ndarray, path: OutputPath) -> None:
    """Draw (series, covariates, steps) effects, for the series and the covariates with the largest ones."""
    rows, columns = (
        np.sort(np.argsort(-np.abs(effects).sum(axis=axes), kind="stable")[:count])
        for axes, count in (((1, 2), MAX_PLOTTED_SERIES), ((0, 2), MAX_PLOTTED_COVARIATES))
    )
    title = "Effect on the forecast, against each covariate's typical past value"
    if len(rows) < len(series) or len(columns) < len(names):
        title += f" (largest {len(rows)} of {len(series):,} series, {len(columns)} of {len(names):,} covariates)"
    with create_figure(len(rows), title) as (figure, charts):
        for axes, row in zip(charts, rows, strict=True):
            times = get_plot_times(panel, series[row], panel.lengths[series[row]] + np.arange(effects.shape[-1]))
            axes.axhline(0, color="#9aa0a6", linewidth=0.8)
            for column in columns:
                # matplotlib leaves a label that starts with an underscore out of the legend.
                axes.plot(times, effects[row, column], ".-", drawstyle="steps-mid", label=f" {names[column]}")
            set_series_title(axes, panel, series[row])
        save_figure(figure, path)
