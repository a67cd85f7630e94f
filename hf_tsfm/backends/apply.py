"""Choose a precision, and switch a model's modules to their optimized subclasses."""

from functools import cache
from typing import TypeVar

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..models import TsfmPreTrainedModel
from .concurrency import ConcurrentBackend
from .cuda_graphs import CudaGraphBackend
from .linear import OptimizedLinear
from .matmul import has_cuda_bf16
from .modules import OPTIMIZED_CLASSES
from .weight_cache import clear_weight_cache

PRECISIONS = ("fp32", "bf16", "int8")

Model = TypeVar("Model", bound=TsfmPreTrainedModel)


class OptimizedBackend(CudaGraphBackend, ConcurrentBackend):
    """Each base acts on its own device type, so a model can move between devices."""


def resolve_precision(precision: str, device: torch.device) -> str:
    """Validate `precision` for `device`, and resolve `auto`: bf16 on CUDA devices that support it, otherwise fp32."""
    if precision == "auto":
        return "bf16" if has_cuda_bf16(device) else "fp32"
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of auto, {', '.join(PRECISIONS)}, not {precision!r}.")
    if precision == "int8" and device.type != "cpu":
        raise ValueError(f"precision='int8' runs on the CPU only, not on device={str(device)!r}. Use 'bf16' there.")
    return precision


def apply_training_backend(model: nn.Module) -> None:
    """Switch the modules of `model` to their optimized subclasses. Parameters and state-dict keys are unchanged."""
    _raise_malloc_threshold()
    for module in model.modules():
        if optimized_class := OPTIMIZED_CLASSES.get(type(module)):
            module.__class__ = optimized_class


def apply_inference_backend(model: Model, precision: str = "auto") -> Model:
    """Optimize `model` in place, with matmuls in `precision` inside its `GradientCheckpointingLayer` blocks."""
    if precision == "auto" and (model.dtype != torch.float32 or model.capabilities.is_precision_sensitive):
        precision = "fp32"
    precision = resolve_precision(precision, model.device)
    if precision != "fp32" and model.dtype != torch.float32 and (precision, model.dtype) != ("bf16", torch.bfloat16):
        raise ValueError(f"precision={precision!r} needs float32 weights, not {model.dtype}. Call model.float().")
    apply_training_backend(model)
    for block in model.modules():
        for name, layer in block.named_modules() if isinstance(block, GradientCheckpointingLayer) else ():
            if isinstance(layer, OptimizedLinear) and "lora_" not in name and layer.precision != precision:
                if model._backend is not None:
                    clear_weight_cache(layer.weight)
                layer.precision = precision
    model.precision, model._backend = precision, OptimizedBackend(model)
    return model


def isolate_weights(model: nn.Module) -> None:
    """Give each linear weight on the CPU a storage object of its own, without copying its memory.

    Checkpoint readers return views, and a weight that shares its storage is never cached. Call this only on a model
    that has just been loaded: it hides existing views of the weights from the cache.
    """
    for module in model.modules():
        if isinstance(module, nn.Linear) and module.weight.is_cpu:
            module.weight.data = torch.from_dlpack(module.weight.data)


@cache
def _raise_malloc_threshold() -> None:
    """Allocate and free one large block, whose pages are never touched.

    glibc retains freed memory up to twice the largest block that it has freed. Below that, it returns every layer's
    activations to the operating system, and each reuse costs page faults.
    """
    torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")
