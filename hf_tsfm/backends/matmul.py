"""Matmul kernels for each precision and device, and the choice among them.

Kernels that round differently are chosen by hardware and layer size alone, so that results are reproducible. Only
float32 kernels, which agree to rounding error, are chosen by measurement.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from statistics import median
from time import perf_counter
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

# Below this input or output size, converting the activations costs more than a reduced precision saves on a CPU.
MIN_REDUCED_PRECISION_SIZE = 128
# From this size on, smoothing int8 inputs adds little to the time of the matmul.
MIN_SMOOTHED_SIZE = 512
# Below this many multiplications, oneDNN's call overhead exceeds its gain.
MIN_ONEDNN_MULTIPLICATIONS = 2**20
# A smaller weight stays in the processor's cache, where packing gains nothing.
MIN_PACKED_WEIGHT_COUNT = 2**17
# Up to this many rows, a matmul is bound by reading the weight, and only packing gains anything.
MAX_FEW_ROWS = 64
# A kernel must beat torch's default by this factor, so that timing noise rarely changes the choice.
MIN_SPEEDUP = 1.3
# From this many outputs on, MKL's matmul is slower on some processors, and a smaller gain is measurable.
MIN_WIDE_OUTPUTS, MIN_WIDE_SPEEDUP = 2048, 1.1
# The (rows, inputs, outputs) that are timed for each kind of matmul.
FEW_ROWS_PROBE, MANY_ROWS_PROBE, NARROW_PROBE = (32, 1024, 1024), (256, 512, 512), (2048, 16, 128)
WIDE_PROBE = (256, 768, 3072)
# This one is large enough that its kernels take longer than their launches.
CUDA_PROBE = (16_384, 1024, 1024)
MIN_SPLIT_ROWS = 1024


class Kernel(Hashable, Protocol):
    def pack(self, weight: Tensor) -> Any:
        """Convert `weight` (outputs, inputs) to the form that `multiply` reads."""

    def multiply(self, inputs: Tensor, packed: Any, bias: Tensor | None) -> Tensor:
        """Map float32 `inputs` (rows, inputs) to (rows, outputs)."""


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def apply_fp32_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `functional.linear` from the weight's own memory, with oneDNN where it is faster."""
    if weight.is_cpu and is_onednn_faster(inputs.numel() // inputs.shape[-1], *weight.shape):
        return onednn_linear(inputs.contiguous(), weight, bias)
    return functional.linear(inputs, weight, bias)


@dataclass(frozen=True)
class OneDnnKernel:
    """oneDNN's floating-point matmul, on weights in its blocked layout."""

    dtype: torch.dtype

    def pack(self, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(weight.to(self.dtype).contiguous(), 256)

    def multiply(self, inputs: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        if self.dtype == torch.float32:
            return onednn_linear(inputs.contiguous(), packed, bias)
        return _add_bias(onednn_linear(inputs.to(self.dtype).contiguous(), packed).float(), bias)


@dataclass(frozen=True)
class OneDnnInt8Kernel:
    """oneDNN's integer matmul. Each row has its own scale, so that its result does not depend on the batch."""

    max_weight: int

    def pack(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        integers, scale = _quantize_rows(weight, self.max_weight)
        zero_points = torch.zeros(len(weight), dtype=torch.int32)
        return torch.ops.onednn.qlinear_prepack(integers, [256, weight.shape[1]]), scale.flatten(), zero_points

    def multiply(self, inputs: Tensor, packed: tuple[Tensor, Tensor, Tensor], bias: Tensor | None) -> Tensor:
        scale = _compute_row_scale(inputs, 127)
        outputs = _multiply_int8(_round_to_bytes(inputs.contiguous(), scale, zero_point=128), packed)
        return outputs.mul_(scale) if bias is None else torch.addcmul(bias, outputs, scale, out=outputs)


@dataclass(frozen=True)
class SmoothedInt8Kernel:
    """An integer matmul that halves `OneDnnInt8Kernel`'s forecast error on TimesFM 2.5, with no calibration data.

    Large activations meet small weight columns, so the square root of each column's RMS moves from the weights to the
    inputs. Each input row is then centered on its midrange, whose contribution is added back in float32.
    """

    max_weight: int

    def pack(self, weight: Tensor) -> tuple[Any, Tensor, Tensor]:
        column_rms = weight.square().mean(0).sqrt_()
        smoothing = column_rms.clamp(min=1e-3 * column_rms.mean().item() + 1e-30).sqrt_()
        weight = weight / smoothing
        row_sums = torch.mul(*_quantize_rows(weight, self.max_weight)).sum(1)
        return OneDnnInt8Kernel(self.max_weight).pack(weight), smoothing, row_sums

    def multiply(self, inputs: Tensor, packed: tuple[Any, Tensor, Tensor], bias: Tensor | None) -> Tensor:
        weight, smoothing, row_sums = packed
        rows = (inputs * smoothing).contiguous()
        minimum, maximum = rows.amin(-1, keepdim=True), rows.amax(-1, keepdim=True)
        midrange = (minimum + maximum) / 2
        scale = torch.maximum(maximum - midrange, midrange - minimum).clamp_(min=1e-30) / 127
        integers = _round_to_bytes(rows.sub_(midrange), scale, zero_point=128, buffer=rows)
        return _add_bias(_multiply_int8(integers, weight).mul_(scale).addcmul_(midrange, row_sums), bias)


@dataclass(frozen=True)
class RoundedWeightKernel:
    """A float32 matmul on weights rounded to `precision`, for cases in which that precision's own matmul is slower."""

    precision: str

    def pack(self, weight: Tensor) -> Tensor:
        return weight.bfloat16().float() if self.precision == "bf16" else torch.mul(*_quantize_rows(weight, 127))

    def multiply(self, inputs: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        return apply_fp32_linear(inputs, packed, bias)


@dataclass(frozen=True)
class AcceleratorBf16Kernel:
    """A bfloat16 matmul on weights that are cast once. With `returns_bf16`, its output is not widened to float32."""

    def pack(self, weight: Tensor) -> Tensor:
        return weight.bfloat16()

    def multiply(self, inputs: Tensor, packed: Tensor, bias: Tensor | None, returns_bf16: bool = False) -> Tensor:
        inputs = inputs.bfloat16()
        return _add_bias(inputs @ packed.T if returns_bf16 else _multiply_to_fp32(inputs, packed.T), bias)


@dataclass(frozen=True)
class SplitFp16Kernel:
    """A matmul of float32 accuracy on tensor cores.

    Each operand is the sum of a high and a low float16 part, which together hold 22 significant bits. One matmul of
    three times the depth accumulates low × high + high × low + high × high in float32.
    """

    def pack(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        scale = _compute_row_scale(weight.reshape(1, -1), 2**14)
        return _split_to_fp16(weight / scale, low_index=1), scale

    def multiply(self, inputs: Tensor, packed: tuple[Tensor, Tensor], bias: Tensor | None) -> Tensor:
        scale = _compute_row_scale(inputs, 2**14)
        outputs = _multiply_to_fp32(_split_to_fp16(inputs / scale, low_index=0), packed[0].T)
        return _add_bias(outputs.mul_(scale * packed[1]), bias)


def select_kernel(
    precision: str, row_count: int, output_size: int, input_size: int, device: torch.device
) -> Kernel | None:
    """Return the kernel for a matmul, or None if `apply_fp32_linear` needs no packed weight to be as fast."""
    min_size = min(output_size, input_size)
    if device.type != "cpu":
        if precision == "int8":
            raise ValueError(f"precision='int8' runs on the CPU only, not on {device}. Call model.set_precision.")
        if precision == "bf16":
            is_supported = device.type != "cuda" or has_cuda_bf16(device)
            return AcceleratorBf16Kernel() if is_supported else RoundedWeightKernel(precision)
        is_large = row_count >= MIN_SPLIT_ROWS and min_size >= 512 and has_cuda_bf16(device)
        return SplitFp16Kernel() if is_large and _beats_default(SplitFp16Kernel(), CUDA_PROBE, device) else None
    if precision == "fp32":
        is_large = output_size * input_size >= MIN_PACKED_WEIGHT_COUNT
        return (
            OneDnnKernel(torch.float32)
            if is_large and is_onednn_faster(row_count, output_size, input_size, is_packed=True)
            else None
        )
    if min_size >= MIN_REDUCED_PRECISION_SIZE:
        if precision == "bf16" and has_cpu_bf16():
            return OneDnnKernel(torch.bfloat16)
        if precision == "int8" and (kernel := get_int8_kernel()):
            return SmoothedInt8Kernel(kernel.max_weight) if min_size >= MIN_SMOOTHED_SIZE else kernel
    return RoundedWeightKernel(precision)


def is_onednn_faster(row_count: int, output_size: int, input_size: int, is_packed: bool = False) -> bool:
    """Whether oneDNN's float32 matmul beats torch's default on this processor, for matmuls of this kind."""
    if row_count * output_size * input_size < MIN_ONEDNN_MULTIPLICATIONS or not torch.backends.mkldnn.enabled:
        return False
    if row_count <= MAX_FEW_ROWS and not is_packed:
        return False
    if row_count <= MAX_FEW_ROWS:
        probe = FEW_ROWS_PROBE
    elif min(output_size, input_size) <= 32:
        probe = NARROW_PROBE
    else:
        probe = WIDE_PROBE if output_size >= MIN_WIDE_OUTPUTS and row_count >= WIDE_PROBE[0] else MANY_ROWS_PROBE
    return has_onednn() and _beats_default(OneDnnKernel(torch.float32), probe, torch.device("cpu"))


@cache
def has_onednn() -> bool:
    """Whether this build of torch has oneDNN's linear operators, which are private."""
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


@cache
def has_cpu_bf16() -> bool:
    """Whether the processor has bfloat16 instructions. oneDNN also reports support where AVX-512 emulates them."""
    is_emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return has_onednn() and torch.ops.mkldnn._is_mkldnn_bf16_supported() and not is_emulated


@cache
def has_cuda_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def get_int8_kernel() -> OneDnnInt8Kernel | None:
    """Return the int8 kernel with the widest weights that it sums exactly, or None if there is no fast one.

    Without VNNI, x86 processors add pairs of products in 16 bits, which saturate unless the weights have 7 bits.
    """
    if not has_onednn() or not torch.cpu._is_avx2_supported():
        return None
    ones, kernel = torch.ones(32, 128, dtype=torch.float32, device="cpu"), OneDnnInt8Kernel(max_weight=127)
    is_exact = torch.allclose(kernel.multiply(ones, kernel.pack(ones), None), ones @ ones.T)
    return kernel if is_exact else OneDnnInt8Kernel(max_weight=63)


@cache
@torch.no_grad()
def _beats_default(kernel: Kernel, shape: tuple[int, int, int], device: torch.device) -> bool:
    """Time `kernel` and `functional.linear` alternately on `shape` (rows, inputs, outputs), once in each process."""
    row_count, input_size, output_size = shape
    # No random numbers are drawn, since that would change seeded runs.
    inputs, weight = (
        torch.arange(count * input_size, dtype=torch.float32, device=device).sin_().view(count, input_size)
        for count in (row_count, output_size)
    )
    packed, bias = kernel.pack(weight), weight[:, 0].clone()

    def measure_seconds(function: Callable[[], Tensor]) -> float:
        start = perf_counter()
        for _ in range(1 if device.type == "cpu" else 8):
            outputs = function()
        # Reading a value waits for an accelerator.
        outputs[0, 0].item()
        return perf_counter() - start

    candidates = lambda: kernel.multiply(inputs, packed, bias), lambda: functional.linear(inputs, weight, bias)
    seconds = [[measure_seconds(function) for function in candidates] for _ in range(11)]
    fastest = [min(times) for times in zip(*seconds, strict=True)]
    # On a busy machine, either statistic alone is sometimes wrong.
    speedup = min(fastest[1] / fastest[0], median(default / own for own, default in seconds))
    return speedup > (MIN_WIDE_SPEEDUP if shape == WIDE_PROBE else MIN_SPEEDUP)


def _add_bias(outputs: Tensor, bias: Tensor | None) -> Tensor:
    return outputs if bias is None else outputs.add_(bias)


def _multiply_to_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two 16-bit matrices. On CUDA, the float32 accumulator is written without rounding."""
    if left.is_cuda:
        return torch.mm(left, right, out_dtype=torch.float32)
    return (left @ right).float() if left.dtype == torch.bfloat16 else left.float() @ right.float()


def _compute_row_scale(rows: Tensor, max_value: int) -> Tensor:
    """Return the (rows, 1) divisor that makes each row's largest magnitude `max_value`."""
    if rows.is_cpu:
        # On a CPU, this is faster than the infinity norm.
        magnitude = rows.abs().amax(-1, keepdim=True)
    else:
        magnitude = torch.linalg.vector_norm(rows, torch.inf, dim=-1, keepdim=True)
    return magnitude.clamp_(min=1e-30).div_(max_value)


def _quantize_rows(rows: Tensor, max_value: int) -> tuple[Tensor, Tensor]:
    """Return (rows, columns) as int8 of magnitude up to `max_value`, and the (rows, 1) scale."""
    scale = _compute_row_scale(rows, max_value)
    return _round_to_bytes(rows, scale, zero_point=0), scale


def _round_to_bytes(rows: Tensor, scale: Tensor, zero_point: int, buffer: Tensor | None = None) -> Tensor:
    """Return `rows / scale + zero_point`, rounded, modulo 256. `buffer` is overwritten in place of an allocation."""
    # A float32 of this magnitude has no fraction bits, so the sum is rounded and its lowest byte is the result.
    offset = rows.new_full(rows.shape[-1:], 1.5 * 2**23 + zero_point)
    return torch.addcmul(offset, rows, scale.reciprocal(), out=buffer).view(torch.int32).to(torch.int8)


def _multiply_int8(integers: Tensor, packed: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    """Multiply bytes with a zero point of 128 by a packed weight. Only unsigned inputs are fast."""
    return torch.ops.onednn.qlinear_pointwise(
        integers.view(torch.uint8), 1.0, 128, *packed, None, 1.0, 0, torch.float32, "none", [], ""
    )


def _split_to_fp16(rows: Tensor, low_index: int) -> Tensor:
    """Map (rows, columns) to float16 (rows, 3 * columns): the low part at `low_index`, and the high part twice."""
    parts = rows.new_empty(len(rows), 3, rows.shape[1], dtype=torch.float16)
    parts[:, 1 - low_index :: 1 + low_index] = rows[:, None]
    torch.sub(rows, parts[:, 2], out=parts[:, low_index])
    return parts.flatten(1)
