"""Deriving a trainable copy of a checkpoint, whose own weights stay unchanged."""

import copy
from pathlib import Path
from typing import Any

from torch import nn

from ...checkpoints import NANO, compute_sampled_digest, load
from ...models import TsfmPreTrainedModel
from ..optimizers import get_transformer_layers

LORA_RANK = 8


def is_head(parameter_name: str) -> bool:
    """CATS's queries are part of its head, since they represent the forecast steps."""
    return any(part.endswith("head") or part == "queries" for part in parameter_name.split("."))


def needs_new_head(model: TsfmPreTrainedModel, horizon: int) -> bool:
    """Whether the head has untrained weights, whose large gradients would damage the layers."""
    return _is_masked(model) or _get_prediction_length(model, horizon) > model.config.prediction_length


def resize_head(model: TsfmPreTrainedModel, horizon: int) -> TsfmPreTrainedModel:
    """Return the model with a head for `horizon` and only the forecasting objective. Overlapping weights are kept."""
    prediction_length = _get_prediction_length(model, horizon)
    if prediction_length == model.config.prediction_length and not _is_masked(model):
        return model
    config = copy.deepcopy(model.config)
    config.update({"prediction_length": prediction_length} | ({"mask_ratio": None} if _is_masked(model) else {}))
    resized, weights = type(model)(config), model.state_dict()
    for name, tensor in resized.state_dict().items():
        overlap = tuple(slice(min(sizes)) for sizes in zip(tensor.shape, weights[name].shape, strict=True))
        tensor[overlap] = weights[name][overlap]
    return nn.Module.to(resized, model.device)


def create_trainable_copy(model: TsfmPreTrainedModel, method: str) -> Any:
    """Return a copy that shares the storage of frozen weights. With `lora`, it is a `PeftModel`."""
    shared_parameters = {id(parameter): nn.Parameter(parameter.detach().float()) for parameter in model.parameters()}
    model = copy.deepcopy(model, shared_parameters).float()
    model.trains_one_horizon = method != "scratch"
    if method == "lora":
        return _add_lora_adapters(model)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad_(method != "head_only" or is_head(name)).requires_grad:
            parameter.data = parameter.data.clone()
    return model


def interpolate_weights(start: TsfmPreTrainedModel, end: TsfmPreTrainedModel, fraction: float) -> TsfmPreTrainedModel:
    """Return a copy of `end` whose weights lie `fraction` of the way from `start` to it."""
    parameters = {
        id(last): nn.Parameter(first.detach().to(last).lerp(last.detach(), fraction))
        for first, last in zip(start.parameters(), end.parameters(), strict=True)
    }
    return copy.deepcopy(end, parameters)


def find_checkpoint_source(model: TsfmPreTrainedModel) -> str | None:
    """Return the directory or Hub id that loads with the same weights as `model`, if there is one."""
    name = model.config.name_or_path or ""
    try:
        stored_digest = name and compute_sampled_digest(load(name, device="cpu", local_files_only=True))
    except (ValueError, OSError):
        return None
    if stored_digest != compute_sampled_digest(model):
        return None
    return str(path.resolve()) if (path := Path(name).expanduser()).is_dir() and name != NANO else name


def _add_lora_adapters(model: TsfmPreTrainedModel) -> Any:
    from peft import LoraConfig, get_peft_model

    modules = [item for layer in get_transformer_layers(model) for item in layer.named_modules()]
    target_names = sorted({name.rpartition(".")[2] for name, module in modules if isinstance(module, nn.Linear)})
    if not target_names:
        raise ValueError(f"A {model.config.model_type} model has no layers for lora=True. Fine-tune it in full.")
    # A head that was resized for the horizon must train too.
    head_names = [name for name, _ in model.named_children() if is_head(name)] or None
    config = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules=target_names, modules_to_save=head_names)
    return get_peft_model(model, config)


def _is_masked(model: TsfmPreTrainedModel) -> bool:
    return getattr(model.config, "mask_ratio", None) is not None


def _get_prediction_length(model: TsfmPreTrainedModel, horizon: int) -> int:
    return horizon if model.capabilities.has_fixed_window else model.config.prediction_length
