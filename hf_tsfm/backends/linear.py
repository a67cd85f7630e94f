"""The optimized linear layer: packed weights in inference, and oneDNN's matmuls in training on a CPU."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .matmul import (
    AcceleratorBf16Kernel,
    OneDnnKernel,
    apply_fp32_linear,
    is_onednn_faster,
    onednn_linear,
    select_kernel,
)
from .weight_cache import WatchedParameter, get_cached, suspend_watching


class OptimizedModule(nn.Module):
    """The base of subclasses that replace `plain_class` in place. Copies and pickles have `plain_class` again."""

    plain_class: ClassVar[type[nn.Module]]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = {name: value for name, value in self.__getstate__().items() if name != "precision"}
        return object.__new__, (self.plain_class,), state


def is_eager_fp32(inputs: Tensor) -> bool:
    """Whether `inputs` is an ordinary float32 tensor, outside autocast, tracing and `torch.func` transforms."""
    return (
        not torch.compiler.is_compiling()
        and type(inputs) is Tensor
        and inputs.dtype == torch.float32
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and (inputs.is_meta or not torch.is_autocast_enabled(inputs.device.type))
    )


class OptimizedLinear(OptimizedModule, nn.Linear):
    plain_class = nn.Linear
    precision = "fp32"

    def forward(self, inputs: Tensor) -> Tensor:
        if not is_eager_fp32(inputs) or not self.has_plain_weight():
            return super().forward(inputs)
        with suspend_watching():
            if not self.training and not torch.is_grad_enabled():
                return _run_inference(inputs, [self])[0]
            weight = self.weight
            if not weight.is_cpu or not is_onednn_faster(inputs.numel() // self.in_features, *weight.shape):
                return super().forward(inputs)
            if weight.requires_grad or not inputs.requires_grad:
                return OneDnnLinearFunction.apply(inputs, weight, self.bias, None)
            kernel = OneDnnKernel(torch.float32)
            packed = get_cached([weight], "frozen", lambda: (kernel.pack(weight), kernel.pack(weight.T)))
            return OneDnnLinearFunction.apply(inputs, None if packed else weight, self.bias, packed)

    def has_plain_weight(self) -> bool:
        """Whether the weight is a float32 parameter, and not sharded, pruned or parametrized."""
        with suspend_watching():
            return type(self.weight) in (nn.Parameter, WatchedParameter) and self.weight.dtype == torch.float32


def apply_linear_layers(
    inputs: Tensor, layers: Sequence[Any], output_count: int | None = None, allows_bf16: bool = False
) -> list[Tensor]:
    """Return `layer(inputs)[..., :output_count]` for each layer. In inference, their weights are fused.

    With `allows_bf16`, the results may be bfloat16 on an accelerator.
    """
    if can_fuse(inputs, *layers):
        with suspend_watching():
            return _run_inference(inputs, layers, output_count, allows_bf16)
    return [layer(inputs) if output_count is None else layer(inputs)[..., :output_count] for layer in layers]


def apply_linear_chain(inputs: Tensor, first: Any, second: Any) -> Tensor:
    """Return `second(first(inputs))`. In inference, layers without biases use the cached product of their weights."""
    if can_fuse(inputs, first, second) and first.bias is None and second.bias is None:
        rows = inputs.reshape(-1, first.in_features)
        kernel = select_kernel(first.precision, len(rows), second.out_features, first.in_features, rows.device)
        pack, multiply = (kernel.pack, kernel.multiply) if kernel else (torch.clone, apply_fp32_linear)
        packed = get_cached([first.weight, second.weight], kernel, lambda: pack(second.weight @ first.weight))
        if packed is not None:
            return multiply(rows, packed, None).view(*inputs.shape[:-1], -1)
    return second(first(inputs))


def can_fuse(inputs: Tensor, *layers: nn.Module) -> bool:
    """Whether inference may read the weights of `layers` without calling them. peft and hooks need the call."""
    return (
        not torch.is_grad_enabled()
        and is_eager_fp32(inputs)
        and all(type(layer) is OptimizedLinear and not layer.training and layer.has_plain_weight() for layer in layers)
        and not any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)
    )


def _run_inference(
    inputs: Tensor, layers: Sequence[OptimizedLinear], output_count: int | None = None, allows_bf16: bool = False
) -> list[Tensor]:
    """Apply `layers`, which have one shape and precision. Watching must be suspended."""
    first, weights, biases = layers[0], [layer.weight for layer in layers], [layer.bias for layer in layers]
    output_size, input_size = output_count or first.out_features, first.in_features
    kernel = select_kernel(first.precision, inputs.numel() // input_size, output_size, input_size, inputs.device)

    def crop(tensors: list[Any]) -> list[Any]:
        return [tensor if tensor is None or output_count is None else tensor[:output_count] for tensor in tensors]

    def pack_weights() -> Any:
        return kernel and kernel.pack(_concatenate(crop(weights)))

    packed = kernel and get_cached(weights, (kernel, output_size), pack_weights)
    if packed is None and first.precision != "fp32":
        packed = pack_weights()
    if kernel is None or packed is None:
        return [apply_fp32_linear(inputs, *pair) for pair in zip(crop(weights), crop(biases), strict=True)]
    options = {"returns_bf16": True} if allows_bf16 and isinstance(kernel, AcceleratorBf16Kernel) else {}
    bias = None if biases[0] is None else _concatenate(crop(biases))
    fused = kernel.multiply(inputs.reshape(-1, input_size), packed, bias, **options).view(*inputs.shape[:-1], -1)
    return list(fused.chunk(len(layers), dim=-1)) if len(layers) > 1 else [fused]


def _concatenate(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def validate_first_order() -> None:
    """Raise in a backward pass that records a graph. `once_differentiable` would let `autograd.grad` skip it."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "The CPU backend has no second derivatives. For create_graph=True, run the model inside "
            "torch.backends.mkldnn.flags(enabled=False)."
        )


class OneDnnLinearFunction(torch.autograd.Function):
    """A linear layer whose forward and backward matmuls run in oneDNN."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: Tensor | None, bias: Tensor | None, packed: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        """A frozen weight can be given as `packed` instead: the weight and its transpose in oneDNN's layout."""
        inputs, context.packed = inputs.contiguous(), packed
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return onednn_linear(inputs, packed[0] if packed else weight, bias)  # type: ignore[arg-type]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        validate_first_order()
        (inputs, weight), is_needed = context.saved_tensors, context.needs_input_grad
        gradient = gradient.contiguous()
        return (
            onednn_linear(gradient, context.packed[1] if context.packed else weight.T) if is_needed[0] else None,
            _compute_weight_gradient(gradient, inputs, weight) if is_needed[1] else None,
            gradient.view(-1, gradient.shape[-1]).sum(0) if is_needed[2] else None,
            None,
        )


def _compute_weight_gradient(gradient: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    if inputs.ndim < 3 or min(weight.shape) < 64:
        return gradient.view(-1, weight.shape[0]).T @ inputs.view(-1, weight.shape[1])
    # oneDNN exposes this matmul only as the weight gradient of a convolution, here over images one token high.
    images = (part.flatten(0, -3).unsqueeze(1).permute(0, 3, 1, 2) for part in (gradient, inputs))
    geometry = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    _, result, _ = torch.ops.aten.convolution_backward(
        *images, weight[..., None, None], None, *geometry, [False, True, False]
    )
    return result.view_as(weight)
