"""The candidates of a comparison, the windows that score them, and the windows that weight their ensemble."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...checkpoints import load, resolve_model
from ...data.tables import Panel, TableOptions
from ...evaluation.model_resolution import NAIVE, SEASONAL_NAIVE, make_unique_name
from ...evaluation.significance import MIN_BLOCKS
from ...evaluation.windows import DEFAULT_WINDOWS, Cutoffs, Windows, plan_windows
from ...forecasting.forecaster import Forecaster
from ...forecasting.model_selection import get_default_model
from ...models import ARCHITECTURES
from ...utils.arrays import concatenate_ranges
from ...utils.messages import format_list, warn_user
from ..fit.initialization import is_architecture
from ..fit.series import split_series

FINE_TUNING_METHODS = ("full", "lora", "head_only")
MAX_WEIGHTING_WINDOWS = 5


class Candidate(NamedTuple):
    """`method` is `scratch`, one of `FINE_TUNING_METHODS`, or None for a model that is not trained."""

    source: Any
    method: str | None


def parse_candidates(models: Any, panel: Panel, options: TableOptions) -> dict[str, Candidate]:
    """Return the candidates by name. A source of None is the default model for the table."""
    default_model = get_default_model(panel, options)
    if models is None:
        models = ["patchtst", "cats", None, NAIVE]
    if not isinstance(models, Mapping):
        sources, models = models if isinstance(models, list | tuple) else [models], {}
        for source in sources:
            models[make_unique_name(_get_name(default_model if source is None else source), models)] = source
    if not models:
        raise ValueError("The list of models is empty. Name at least one.")
    return {str(name): _parse_source(source) for name, source in models.items()}


def drop_unsupported_options(name: str, source: Any, options: TableOptions) -> TableOptions:
    """Return `options` without the groups and covariates that a model, architecture or checkpoint cannot take."""
    unset_values: dict[str, Any] = {"multivariate": False, "past_covariates": (), "static_covariates": ()}
    if not (unsupported := {option: value for option, value in unset_values.items() if getattr(options, option)}):
        return options
    if is_new := is_architecture(source):
        configs = [ARCHITECTURES[source].config_class() if isinstance(source, str) else source]
    else:
        model = resolve_model(source)
        configs = [member.config for member in getattr(model, "members", [model])]
    for config in configs:
        capabilities, (_, past_count, static_count) = config.capabilities, config.feature_counts
        fittable = capabilities.fittable_covariates if is_new else ()
        is_supported = {
            "multivariate": capabilities.variates != "independent",
            "past_covariates": past_count or "past" in fittable or capabilities.covariates == "in_context",
            "static_covariates": static_count or "static" in fittable,
        }
        unsupported = {option: value for option, value in unsupported.items() if not is_supported[option]}
    if unsupported:
        warn_user(f"{name} cannot use {format_list(unsupported)}, and takes part without.")
    return replace(options, **unsupported)


def plan_comparison_windows(
    panel: Panel, options: TableOptions, horizon: int, windows: int | None, step: int | None, cutoffs: Cutoffs
) -> Windows:
    """By default the windows leave two thirds of the median series to fit on, or half if a verdict needs that."""
    if windows is None and cutoffs is None:
        length = int(np.median(panel.lengths))
        count_in_third, count_in_half = ((length // divisor - horizon) // (step or horizon) + 1 for divisor in (3, 2))
        windows = int(np.clip(max(count_in_third, MIN_BLOCKS * (count_in_half >= MIN_BLOCKS)), 1, DEFAULT_WINDOWS))
    plan = plan_windows(panel, horizon, windows, step, cutoffs, skip=options.on_error == "skip", shared_cutoffs=True)
    plain_panel = replace(panel, past_covariates=None, static_covariates=None)
    plain_options = replace(options, past_covariates=(), static_covariates=(), multivariate=False)
    forecaster = Forecaster(load(SEASONAL_NAIVE, device="cpu"), plain_panel, plain_options)
    return plan.select(forecaster.validate_series(plan.series, plan.cutoffs, plan.span))


def plan_weighting_windows(plan: Windows) -> Windows:
    """Return windows that end by the first cutoff of `plan`, in the rows that its fits hold out for validation."""
    lengths, timeline, horizon = plan.training_lengths, plan.panel.timeline, plan.horizon
    _, validation_starts = split_series(timeline.starts, timeline.frequency.stride, lengths, horizon)
    counts = np.minimum((lengths - validation_starts) // horizon, MAX_WEIGHTING_WINDOWS)
    counts *= np.isin(np.arange(len(counts)), plan.series)
    series, positions = np.arange(len(counts)).repeat(counts), concatenate_ranges(-counts, counts) * horizon
    return replace(plan, series=series, cutoffs=lengths[series] + positions, positions=positions)


def _parse_source(source: Any) -> Candidate:
    if isinstance(source, str):
        checkpoint, separator, method = source.rpartition("+")
        if separator and method in FINE_TUNING_METHODS:
            return Candidate(checkpoint, method)
    return Candidate(source, "scratch" if is_architecture(source) else None)


def _get_name(source: Any) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    config = getattr(source, "config", source)
    architecture = getattr(config, "model_type", type(source).__name__).removeprefix("tsfm_")
    return getattr(config, "name_or_path", None) or architecture
