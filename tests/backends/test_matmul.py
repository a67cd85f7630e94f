"""Every matmul kernel against float64, whichever of them this processor would select."""

import pytest
import torch

from hf_tsfm.backends import matmul

CPU = torch.device("cpu")
# Each kernel's factory, and the limit of its RMS error on outputs of unit variance.
KERNELS = {
    "onednn-fp32": (lambda: matmul.has_onednn() and matmul.OneDnnKernel(torch.float32), 1e-6),
    "onednn-bf16": (lambda: matmul.has_cpu_bf16() and matmul.OneDnnKernel(torch.bfloat16), 0.01),
    "onednn-int8": (matmul.get_int8_kernel, 0.02),
    "onednn-int7": (lambda: matmul.get_int8_kernel() and matmul.OneDnnInt8Kernel(max_weight=63), 0.02),
    "smoothed-int7": (lambda: matmul.get_int8_kernel() and matmul.SmoothedInt8Kernel(max_weight=63), 0.02),
    "rounded-bf16": (lambda: matmul.RoundedWeightKernel("bf16"), 0.003),
    "rounded-int8": (lambda: matmul.RoundedWeightKernel("int8"), 0.01),
    "accelerator-bf16": (matmul.AcceleratorBf16Kernel, 0.01),
    "split-fp16": (matmul.SplitFp16Kernel, 1e-6),
}


@pytest.fixture(params=KERNELS)
def kernel_and_tolerance(request):
    create_kernel, tolerance = KERNELS[request.param]
    return create_kernel() or pytest.skip("this processor lacks the instructions"), tolerance


@pytest.mark.parametrize(("row_count", "input_size", "output_size"), [(1, 64, 64), (30, 37, 11), (40, 1280, 16)])
def test_each_row_is_accurate_at_any_scale(kernel_and_tolerance, row_count, input_size, output_size):
    torch.manual_seed(0)
    (kernel, tolerance), scale = kernel_and_tolerance, 10.0 ** torch.randint(-6, 7, (row_count, 1))
    inputs, weight = torch.randn(row_count, input_size), torch.randn(output_size, input_size) / input_size**0.5
    error = kernel.multiply(inputs * scale, kernel.pack(weight), None) / scale - inputs.double() @ weight.double().T
    assert error.square().mean().sqrt() < tolerance


@pytest.mark.parametrize("row_count", [1, 20])
def test_extreme_sums_do_not_saturate_and_zero_rows_give_the_bias(kernel_and_tolerance, row_count):
    kernel, signs, bias = kernel_and_tolerance[0], torch.tensor([[1.0], [-1.0], [0.0]]), torch.tensor([1.0, 2.0, 3.0])
    outputs = kernel.multiply(signs.repeat(row_count, 256), kernel.pack(signs.repeat(1, 256)), bias)
    torch.testing.assert_close(outputs, (256 * signs * signs.T + bias).repeat(row_count, 1))


def test_smoothing_reduces_the_error_from_an_outlier_channel():
    plain = matmul.get_int8_kernel() or pytest.skip("this processor lacks the instructions")
    torch.manual_seed(0)
    inputs, weight = torch.randn(2, 64, 512)
    inputs[:, 7], weight[:, 7], weight[:, 8] = 100 * inputs[:, 7], weight[:, 7] / 100, 0
    plain_error, smoothed_error = (
        (kernel.multiply(inputs, kernel.pack(weight), None) - inputs @ weight.T).norm()
        for kernel in (plain, matmul.SmoothedInt8Kernel(plain.max_weight))
    )
    assert smoothed_error < plain_error / 4


@pytest.mark.parametrize("is_faster", [False, True])
def test_only_the_float32_kernel_depends_on_the_measurement(force_onednn, monkeypatch, is_faster):
    expected = [matmul.select_kernel(precision, 512, 1280, 1280, CPU) for precision in ("bf16", "int8")]
    monkeypatch.setattr(matmul, "_beats_default", lambda *arguments: is_faster)
    assert (matmul.select_kernel("fp32", 512, 1280, 1280, CPU) is not None) == is_faster
    for row_count in (1, 512):
        assert [matmul.select_kernel(name, row_count, 1280, 1280, CPU) for name in ("bf16", "int8")] == expected


def test_the_measurement_leaves_the_random_state_unchanged():
    matmul._beats_default.cache_clear()
    state = torch.get_rng_state()
    matmul.is_onednn_faster(512, 512, 512)
    assert torch.equal(torch.get_rng_state(), state)
