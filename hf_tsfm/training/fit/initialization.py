"""The model that a fit starts from: a new one or a checkpoint, validated against the table."""

import copy
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModel, set_seed

from ...checkpoints import compute_sampled_digest, load, resolve_model
from ...data.tables import Panel, TableOptions
from ...forecasting.covariates.native import get_fitted_columns, hash_name, validate_covariate_support
from ...forecasting.forecaster import Forecaster
from ...models import ARCHITECTURES, TsfmConfig, TsfmPreTrainedModel
from ...utils.messages import format_list
from .arguments import FitArguments
from .covariates import configure_features, initialize_static_scaling
from .hyperparameters import build_scratch_config
from .series import FitSeries, measure_observed_spans

FitSource = str | os.PathLike[str] | TsfmPreTrainedModel | TsfmConfig

MAX_SCRATCH_CONTEXT_LENGTH = 32_768
MAX_SCRATCH_PARAMETERS = 500_000_000
ARCHITECTURE_NAMES = format_list(ARCHITECTURES, limit=len(ARCHITECTURES))


class FitStart(NamedTuple):
    """The model before training, its data, and the method: `scratch`, `full`, `lora` or `head_only`."""

    model: TsfmPreTrainedModel
    data: FitSeries
    method: str


def is_architecture(source: object) -> bool:
    return isinstance(source, TsfmConfig) or (isinstance(source, str) and source in ARCHITECTURES)


def initialize_fit(
    source: FitSource, panel: Panel, options: TableOptions, arguments: FitArguments, recorded_model: Mapping[str, Any]
) -> FitStart:
    """Prepare a fit. `recorded_model` is `describe_model` of the run to resume, whose sizes replace the defaults."""
    method = arguments.fine_tuning_method
    if not is_architecture(source):
        start = _load_checkpoint(source, panel, options, arguments)
    elif method == "full":
        start = _create_model(source, panel, options, arguments, recorded_model)  # type: ignore[arg-type]
    else:
        raise ValueError(f"{method} fine-tunes a trained model. Name a directory or a Hub id, or omit {method}.")
    if options.quantile_levels:
        start.model.validate_quantile_levels(options.quantile_levels)
    return start


def describe_model(model: TsfmPreTrainedModel, method: str) -> dict[str, Any]:
    """Return what identifies a model wherever it is stored. New weights follow from the seed."""
    names = [name for name in model.config.get_own_fields() if name not in ("provenance", "covariate_names")]
    description = {"type": model.config.model_type, "weights": method == "scratch" or compute_sampled_digest(model)}
    return {name: getattr(model.config, name) for name in names} | description


def _create_model(
    source: str | TsfmConfig,
    panel: Panel,
    options: TableOptions,
    arguments: FitArguments,
    recorded_model: Mapping[str, Any],
) -> FitStart:
    config = ARCHITECTURES[source].config_class() if isinstance(source, str) else copy.deepcopy(source)
    _validate_trainable(config)
    if (context_length := options.context_length or 0) > MAX_SCRATCH_CONTEXT_LENGTH and isinstance(source, str):
        raise ValueError(
            f"context_length must be at most {MAX_SCRATCH_CONTEXT_LENGTH:,} for a new model, not {context_length:,}."
        )
    naive = load("naive", device=options.device or "auto")
    plain_panel = replace(panel, covariates=None, past_covariates=None, static_covariates=None)
    plain_options = replace(options, past_covariates=(), static_covariates=(), multivariate=False)
    panel = _select_series(panel, _find_valid_series(naive, plain_panel, plain_options))
    known = panel.covariates if "known" in config.capabilities.fittable_covariates else None
    native_covariates = [] if known is None else [hash_name(name) for name in known.names]
    data = FitSeries(panel, options, arguments.horizon, config.capabilities, native_covariates)
    if isinstance(source, str):
        config = build_scratch_config(source, data, arguments, options, naive.device)
        if recorded_model.get("type") == config.model_type and recorded_model["weights"] is True:
            config.update({name: recorded_model[name] for name in config.get_own_fields() if name in recorded_model})
    configure_features(config, data)
    validate_covariate_support(config, panel, options)
    with torch.device("meta"):
        if (parameter_count := AutoModel.from_config(config).num_parameters()) > MAX_SCRATCH_PARAMETERS:
            raise ValueError(
                f"context_length={config.context_length:,} and horizon={arguments.horizon:,} make a model of "
                f"{parameter_count:,} parameters, and the maximum is {MAX_SCRATCH_PARAMETERS:,}. Reduce either."
            )
    set_seed(arguments.seed)
    model = AutoModel.from_config(config)
    model.initialize_head()
    initialize_static_scaling(model, data)
    return FitStart(resolve_model(model, "fp32", options.device or "auto"), data, "scratch")


def _load_checkpoint(
    source: str | os.PathLike[str] | TsfmPreTrainedModel, panel: Panel, options: TableOptions, arguments: FitArguments
) -> FitStart:
    try:
        model = resolve_model(source, "fp32", options.device)
    except ValueError as error:
        raise ValueError(f"{error} To train from scratch, name one of {ARCHITECTURE_NAMES}.") from error
    if not isinstance(model, TsfmPreTrainedModel):
        raise ValueError("This model is wrapped by peft. Call its merge_and_unload() first, and fit the result.")
    _validate_trainable(model.config)
    panel = _select_series(panel, _find_valid_series(model, panel, options))
    native_covariates = get_fitted_columns(model.config, "covariates")
    data = FitSeries(panel, options, arguments.horizon, model.capabilities, native_covariates)
    return FitStart(model, data, arguments.fine_tuning_method)


def _validate_trainable(config: TsfmConfig) -> None:
    if not config.capabilities.is_trainable:
        raise ValueError(
            f"A {config.model_type} model has nothing to train. Name a checkpoint, or one of {ARCHITECTURE_NAMES}."
        )


def _find_valid_series(model: TsfmPreTrainedModel, panel: Panel, options: TableOptions) -> np.ndarray:
    """Validate each series as for a forecast from its last value. A series without values is harmless, and kept."""
    lengths, _ = measure_observed_spans(panel.values[:, None], panel.offsets)
    is_valid, series = np.ones(len(panel), dtype=bool), np.flatnonzero(lengths)
    is_valid[series] = Forecaster(model, panel, options).validate_series(series, lengths[series], 0)
    return is_valid


def _select_series(panel: Panel, mask: np.ndarray) -> Panel:
    return panel if mask.all() else panel.select(mask)
