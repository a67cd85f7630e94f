"""`hf_tsfm.backtest`: forecast from cutoffs in a table's history, and score the forecasts."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any, Unpack

import numpy as np

from ..checkpoints import load
from ..data.fingerprint import count_fitted_steps
from ..data.tables import TableOptions, read_panel
from ..data.tables.io.sources import TableSource
from ..data.tables.options import TableKeywords
from ..forecasting.aggregation.hierarchy import (
    HierarchyLevels,
    build_hierarchy,
    list_hierarchy_columns,
    select_current_series,
)
from ..forecasting.aggregation.totals import predict_totals
from ..forecasting.calibration.conformal import forecast_calibrated, get_min_history_length
from ..forecasting.covariates.native import distribute_options
from ..forecasting.forecaster import DEFAULT_LEVELS, Forecaster, clip_quantile_levels
from ..forecasting.model_selection import resolve_table_model
from ..forecasting.output import validate_output_path
from ..models import Forecast, TsfmPreTrainedModel
from ..utils.arguments import validate_booleans
from ..utils.messages import warn_user
from .metrics import LOSSES, resolve_metric, validate_metric
from .model_resolution import SEASONAL_NAIVE, Models, load_models
from .report import REPORT_SUFFIXES, write_report
from .results import Backtest, ModelForecasts
from .windows import Cutoffs, Windows, format_cutoff, plan_windows, validate_window_plan


def backtest(
    table: TableSource,
    horizon: int = 24,
    model: Models = None,
    windows: int | None = None,
    step: int | None = None,
    cutoffs: Cutoffs = None,
    calibrate: bool = False,
    gap: int = 0,
    metric: str | None = None,
    report: str | PathLike[str] | None = None,
    *,
    future: TableSource | None = None,
    cumulative: bool = False,
    hierarchy: HierarchyLevels | None = None,
    **options: Unpack[TableKeywords],
) -> Backtest:
    """Forecast from several cutoffs in a table's history, and score the forecasts beside seasonal naive's.

    Args:
        table: A path, a pandas or polars frame, an Arrow table or a `datasets.Dataset`; long or wide.
        horizon: The number of steps on which each window is scored.
        model: A name, a path or a loaded model; a list of them; or a mapping from names to them.
        windows: The number of windows; the last ends at each series' last row. Default: 10, or as many as fit.
        step: The number of steps between cutoffs. Default: `horizon`.
        cutoffs: Instead of `windows` and `step`, the last time that each forecast sees.
        calibrate: Calibrate the quantiles on the model's errors before each cutoff.
        gap: The number of steps after each cutoff that are neither seen nor scored.
        metric: The loss that ranks the models. Default: RMSSE if most series are intermittent, otherwise MASE.
        report: The path of an .html file to write.
        future: A table of the known covariates, such as a promotion calendar, if `table` does not hold them.
        cumulative: Forecast and score the running total from the cutoff through each step.
        hierarchy: Lists of id columns, whose totals are forecast, reconciled and scored too. `[]` is the grand total.
        **options: Any of `TableOptions`.
    """
    table_options = TableOptions.from_keywords(**options)
    validate_window_plan(horizon, windows, step, cutoffs, gap)
    validate_metric(metric, LOSSES)
    validate_booleans(calibrate=calibrate, cumulative=cumulative)
    validate_output_path(report, REPORT_SUFFIXES, inputs=[table, future])
    panel = read_panel(table, table_options, future, extra_id_columns=list_hierarchy_columns(hierarchy))
    skip, structure = table_options.on_error == "skip", None
    if hierarchy is not None:
        structure = build_hierarchy(panel := select_current_series(panel, skip), hierarchy)
    scored_panel = panel if structure is None else structure.panel
    levels, span = table_options.quantile_levels or DEFAULT_LEVELS, min(gap + horizon, len(panel.values))
    min_history = get_min_history_length(span, levels, panel.season_length) if calibrate else 1
    plan = plan_windows(scored_panel, horizon, windows, step, cutoffs, gap, skip, min_history)
    plan = replace(plan, cumulative=cumulative, hierarchy=structure)

    model = resolve_table_model(None, panel, table_options) if model is None else model
    models = load_models(model, table_options.precision, table_options.device)
    if not calibrate:
        table_options = select_shared_levels(table_options, models.values())
    forecasters = {}
    options_by_model = distribute_options(table_options, list(models.values()))
    for (name, loaded), model_options in zip(models.items(), options_by_model, strict=True):
        # In a list of models, `quantile_levels` applies only to those that have quantiles.
        if len(models) > 1 and not calibrate and loaded.capabilities.quantile_levels is None:
            model_options = replace(model_options, quantile_levels=())
        forecasters[name] = Forecaster(loaded, panel, model_options)
        # The totals come first in `scored_panel`, and are valid if their series are.
        series = plan.series - (len(scored_panel) - len(panel))
        is_valid = series < 0
        is_valid[series >= 0] = forecasters[name].validate_series(
            series[~is_valid], plan.cutoffs[~is_valid], plan.span
        )
        plan = plan.select(is_valid)
        validate_unseen_rows(name, loaded.config.provenance, plan)
    entries = {name: forecast_windows(forecaster, plan, calibrate) for name, forecaster in forecasters.items()}
    run = score_with_baseline(entries, plan, table_options, metric)
    for note in run.notes:
        warn_user(note)
    if report is not None:
        write_report(run, report, table)
    return run


def select_shared_levels(options: TableOptions, models: Iterable[TsfmPreTrainedModel]) -> TableOptions:
    """Default to quantile levels that every model has, since CRPS and WQL are comparable only at equal levels."""
    if options.quantile_levels is not None:
        return options
    return replace(options, quantile_levels=clip_quantile_levels(DEFAULT_LEVELS, models) or None)


def forecast_windows(forecaster: Forecaster, plan: Windows, calibrate: bool = False) -> ModelForecasts:
    """Return one model's forecasts of the scored steps."""
    if plan.cumulative or plan.hierarchy:
        result = predict_totals(
            forecaster, plan.series, plan.cutoffs, plan.span, calibrate, plan.cumulative, plan.hierarchy
        )
    elif calibrate:
        levels = forecaster.options.quantile_levels or DEFAULT_LEVELS
        result = forecast_calibrated(forecaster, plan.series, plan.cutoffs, plan.span, levels)
    else:
        result = forecaster.predict_at_cutoffs(plan.series, plan.cutoffs, plan.span)
    scored = np.s_[:, plan.gap :]
    quantiles = None if result.quantiles is None else result.quantiles[scored]
    forecast = Forecast(result.point[scored], result.mean[scored], quantiles, result.quantile_levels)
    return ModelForecasts(forecast, min(forecaster.context, int(plan.cutoffs.max())))


def score_with_baseline(
    entries: Mapping[str, ModelForecasts], plan: Windows, options: TableOptions, metric: str | None
) -> Backtest:
    """Score `entries` beside the baseline: seasonal naive with no covariates and a full season of context."""
    panel = plan.hierarchy.bottom if plan.hierarchy else plan.panel
    name, metric = SEASONAL_NAIVE, resolve_metric(metric, panel)
    if name in entries:
        if panel.covariates or options.holidays:
            name += " (no covariates)"
        elif (options.context_length or np.inf) < panel.season_length:
            name += " (whole season)"
        else:
            return Backtest(plan, entries, name, list(entries), metric)
    panel = replace(panel, covariates=None, past_covariates=None, static_covariates=None)
    baseline_options = TableOptions(quantile_levels=options.quantile_levels, non_negative=options.non_negative)
    forecaster = Forecaster(load(SEASONAL_NAIVE, device="cpu"), panel, baseline_options)
    return Backtest(plan, {**entries, name: forecast_windows(forecaster, plan)}, name, list(entries), metric)


def validate_unseen_rows(name: str, provenance: Mapping[str, Any] | None, plan: Windows) -> None:
    """Raise an error if the model was fitted on rows after any window's cutoff."""
    panel = plan.panel
    fitted_steps = count_fitted_steps(provenance, panel)
    if not (is_leaked := plan.cutoffs < fitted_steps[plan.series]).any():
        return
    series = np.unique(plan.series[is_leaked])
    last_fitted_times = panel.get_timestamps(series, fitted_steps[series] - 1)
    latest = series[last_fitted_times.argmax()]
    advice = "Start there" if fitted_steps[latest] + plan.span <= panel.lengths[latest] else "Wait for more rows"
    raise ValueError(
        f"The model {name} was fitted on rows that {is_leaked.sum():,} of these {len(plan):,} windows would score, in "
        f"series such as {panel.format_name(latest)}, so it would look better than it is. The first safe cutoff is "
        f"{format_cutoff(last_fitted_times.max())}. {advice}, or use compare, which fits on the rows before the "
        "first cutoff."
    )
