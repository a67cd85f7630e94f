"""Load a model by name, directory or Hub id, on a device and at a precision."""

import copy
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Unpack

import torch
from safetensors import SafetensorError

from ..backends import isolate_weights, resolve_precision
from ..models import ARCHITECTURES, TsfmPreTrainedModel
from ..models.modeling_naive import TsfmNaiveConfig, TsfmNaiveForPrediction
from ..utils.retry import limit_hub_timeout
from .files import NANO, CheckpointFiles, HubOptions, resolve_model_path
from .formats import load_checkpoint
from .lora import load_adapter

DEFAULT_MODEL = "google/timesfm-2.5-200m-pytorch"
NAIVE_SEASON_LENGTHS = {"naive": 1, "seasonal-naive": None}

ModelSource = str | PathLike[str] | TsfmPreTrainedModel | None


def load(
    name: str | PathLike[str] = DEFAULT_MODEL,
    precision: str = "auto",
    device: str = "auto",
    **hub_options: Unpack[HubOptions],
) -> TsfmPreTrainedModel:
    """Load a model, ready to forecast. No code from the checkpoint is run.

    Args:
        name: A directory or Hub id of an hf_tsfm checkpoint, a LoRA adapter, TimesFM 2.5, Chronos-2, Chronos-3 or
            Chronos-Bolt; or `nano`, which comes with the package, `naive` or `seasonal-naive`.
        precision: `fp32`, `bf16` or `int8`, for the matmuls in the layers. `auto` is bf16 on CUDA, except for
            Autoformer, and fp32 elsewhere.
        device: A torch device. `auto` selects an accelerator if there is one, except for `int8`.
        hub_options: `revision`, `token`, `cache_dir`, `subfolder`, `local_files_only` or `force_download`.
    """
    if unknown_names := set(hub_options) - HubOptions.__optional_keys__:
        raise ValueError(f"load has no option {min(unknown_names)}.")
    target_device = _resolve_device(device, precision)
    # This fails before any download. `auto` also depends on the model, so it is resolved after loading.
    resolve_precision(precision, target_device)
    if isinstance(name, PathLike) and fspath(name) == NANO:
        name = Path(name).resolve()
    model: TsfmPreTrainedModel
    if isinstance(name, str) and name in NAIVE_SEASON_LENGTHS:
        model = TsfmNaiveForPrediction(TsfmNaiveConfig(season_length=NAIVE_SEASON_LENGTHS[name]))
    else:
        with limit_hub_timeout():
            model = _open_model(fspath(name), hub_options)
    model.config.name_or_path = model.name_or_path = fspath(name)
    isolate_weights(model)
    return _move_to_device(model, target_device, precision)


def resolve_model(model: ModelSource, precision: str | None = None, device: str | None = None) -> TsfmPreTrainedModel:
    """Load a name, or return a loaded model. For another precision or device, a loaded model is copied."""
    if model is None or isinstance(model, str | PathLike):
        return load(DEFAULT_MODEL if model is None else model, precision or "auto", device or "auto")
    if not hasattr(model, "forecast_at"):
        raise ValueError(
            f"model must be a name, a directory or a model from hf_tsfm.load, not {type(model).__name__}. "
            "Wrap a function in hf_tsfm.ExternalModel."
        )
    precision = model.precision if precision is None or precision == "auto" else precision
    target_device = model.device if device is None else _resolve_device(device, precision)
    is_same_device = target_device.type == model.device.type and target_device.index in (None, model.device.index)
    if is_same_device and precision == model.precision:
        return model
    shared_parameters = {id(parameter): parameter for parameter in model.parameters()} if is_same_device else {}
    return _move_to_device(copy.deepcopy(model, shared_parameters), target_device, precision)


class PipelineModel:
    """Lets `transformers.pipeline` open whatever `load` opens. `AutoModel` misreads Google's checkpoint as 2.0."""

    @staticmethod
    def from_pretrained(name: str, **options: Any) -> TsfmPreTrainedModel:
        hub_options = {key: options[key] for key in HubOptions.__optional_keys__ if options.get(key) is not None}
        model = load(name, options.get("precision", "auto"), str(options.get("device_map") or "cpu"), **hub_options)
        if overrides := {key: options[key] for key in model.config.get_own_fields() if key in options}:
            model.config.update(overrides)
            with torch.device("meta"):
                rebuilt = type(model)(model.config)
            rebuilt.load_state_dict(model.state_dict(), assign=True)
            model = rebuilt.eval().set_precision(model.precision)
        if (dtype := options.get("dtype")) not in (None, "auto"):
            torch.nn.Module.to(model, getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        return model


def _open_model(name: str, hub_options: HubOptions) -> TsfmPreTrainedModel:
    if name == NANO or name.startswith("~"):
        name, hub_options = str(resolve_model_path(name)), {} if name == NANO else hub_options
    if not Path(name).is_dir() and (name.count("/") != 1 or name.startswith((".", "/"))):
        if name in ARCHITECTURES:
            raise ValueError(f"{name} is an architecture with no weights. Train it, then name the run's directory.")
        raise ValueError(
            f"There is no model {name!r}. Name a directory, a Hub id such as {DEFAULT_MODEL}, nano, naive or "
            "seasonal-naive."
        )
    files = CheckpointFiles(name, hub_options)
    try:
        if (settings := files.read_json("config.json")) is not None:
            model = load_checkpoint(files, settings)
        elif (settings := files.read_json("adapter_config.json")) is not None:
            model = load_adapter(files, settings, _open_model)
        else:
            raise ValueError(f"{name} holds no config.json, so it is not a model. If it is a run, it is unfinished.")
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"The weights of {name} are damaged, or do not fit its settings: {error}") from error
    except OSError as error:
        raise ValueError(f"The weights of {name} cannot be read: {error}") from error
    # Weights saved in 16 bits would otherwise decide the arithmetic, whatever the precision.
    return torch.nn.Module.float(model)


def _resolve_device(name: str, precision: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if name == "auto":
        return accelerator if accelerator is not None and precision != "int8" else torch.device("cpu")
    available_names = ["auto", "cpu"]
    if accelerator is not None:
        indices = range(torch.accelerator.device_count())
        available_names += [accelerator.type, *(f"{accelerator.type}:{index}" for index in indices)]
    if str(name) not in (*available_names, "cpu:0"):
        raise ValueError(f"The device {name!r} is not available here: choose {' or '.join(available_names)}.")
    return torch.device(name)


def _move_to_device(model: TsfmPreTrainedModel, device: torch.device, precision: str) -> TsfmPreTrainedModel:
    torch.nn.Module.to(model, device)
    return model.eval().set_precision(precision)
