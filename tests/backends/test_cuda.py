"""The CUDA backend on a GPU: agreement with the CPU, graph replay, staleness and synchronizations."""

import copy
import warnings

import numpy as np
import pytest
import torch

import hf_tsfm
from hf_tsfm.backends import matmul
from hf_tsfm.models import ARCHITECTURES
from tests.tiny import assert_close, tiny_model, wave

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
TOLERANCES = {"fp32": 1e-4, "auto": 0.05}


def predict(model, seed=0, horizon=40):
    series = [1e9 + wave(length, seed) for length in (1, 20, 33, 70, 96)]
    series[3][[10, 11, 69]] = np.nan
    return model.forecast(series, horizon).quantiles


def count_graphs(model):
    return sum(recording is not None for recording in model.backend.recordings.values())


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_eager_and_replayed_forecasts_agree_with_the_cpu(name, precision):
    cpu_model = tiny_model(name)
    model = copy.deepcopy(cpu_model).cuda().set_precision(precision)
    for seed in range(3):
        # cuDNN's LSTM uses TF32 by default.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert_close(predict(model, seed), predict(cpu_model, seed), tolerance=TOLERANCES[precision])
    assert count_graphs(model) > 0


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("parameter_name", ["attention.v_proj.weight", "post_attention_norm.weight"])
def test_a_graph_is_not_stale_after_a_write_to_one_row(precision, parameter_name):
    model = tiny_model("timesfm", missing="interpolate", quantile_horizon=32).cuda().set_precision(precision)
    before = [predict(model) for _ in range(3)][-1]
    assert count_graphs(model) == 1
    model.network.layers[0].get_parameter(parameter_name).data[37] += 3
    expected = predict(copy.deepcopy(model))
    assert np.abs(expected - before).max() > 1e-2
    for _ in range(3):
        assert_close(predict(model), expected)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_timesfm_forecast_synchronizes_once(precision):
    model = tiny_model("timesfm", missing="interpolate").cuda().set_precision(precision)
    predict(model, horizon=5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            predict(model, horizon=40)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    locations = [(each.filename, each.lineno) for each in caught if "called a synchronizing" in str(each.message)]
    assert len(locations) == 1, locations


def test_the_split_kernel_has_float32_accuracy():
    torch.manual_seed(0)
    kernel, inputs, weight = matmul.SplitFp16Kernel(), *torch.randn(2, 1280, 1280, device="cuda")
    expected = inputs.double() @ weight.double().T
    assert (kernel.multiply(inputs, kernel.pack(weight), None) - expected).norm() < 5e-6 * expected.norm()


def test_a_large_float32_batch_agrees_with_small_batches():
    model = tiny_model("timesfm", hidden_size=512, intermediate_size=512).cuda()
    series = [wave(96, seed) for seed in range(256)]
    assert_close(model.forecast(series, 16).quantiles, model.forecast(series, 16, batch_size=16).quantiles)


def test_auto_precision_is_bf16():
    assert hf_tsfm.load("nano").precision == "bf16"
