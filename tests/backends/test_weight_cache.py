"""Packed weights are reused while parameters are unchanged, and never after a write."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import hf_tsfm
from hf_tsfm.backends import apply_training_backend, matmul
from hf_tsfm.checkpoints.loading import resolve_model
from hf_tsfm.models.layers import LinearChain
from tests.tiny import assert_close, tiny_model, wave

pytestmark = pytest.mark.usefixtures("force_onednn")


def predict(model):
    return model.forecast([wave(50)], 20, non_negative="no").quantiles


def step_fused_optimizer(weight):
    weight.grad = torch.zeros_like(weight)
    weight.grad[37] = 1
    torch.optim.SGD([weight], lr=1.0, fused=True).step()


WRITES = {
    "data": lambda weight: weight.data[37].add_(1),
    "data-assignment": lambda weight: setattr(weight, "data", weight.data.roll(1, 0)),
    "no-grad": torch.no_grad()(lambda weight: weight[37].add_(1)),
    "view-data": lambda weight: weight.T.data[:, 37].add_(1),
    "numpy": lambda weight: weight.detach().numpy()[37].fill(1),
    "storage": lambda weight: torch.empty(0).set_(weight.untyped_storage())[-64:].fill_(1),
    "out": torch.no_grad()(lambda weight: torch.ones(64, 64, out=weight)),
    "rewrapped": lambda weight: nn.Parameter(weight).data[37].add_(1),
    "fused-optimizer": step_fused_optimizer,
}


@pytest.fixture
def pack_count(monkeypatch):
    """A list that grows by one for each weight that is packed."""
    calls = []
    for kernel in (matmul.OneDnnKernel, matmul.OneDnnInt8Kernel, matmul.RoundedWeightKernel):
        monkeypatch.setattr(
            kernel, "pack", lambda self, weight, pack=kernel.pack: calls.append(1) or pack(self, weight)
        )
    return calls


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_one_weight_is_seen(precision, write):
    model = tiny_model("timesfm").set_precision(precision)
    before = predict(model)
    # v_proj is the last of three weights that are packed together.
    WRITES[write](model.network.layers[0].attention.v_proj.weight)
    after = predict(model)
    assert np.abs(after - before).max() > 1e-3
    assert_close(after, predict(copy.deepcopy(model)), tolerance=1e-6)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("get_view", [lambda weight: weight.data, lambda weight: weight.detach().numpy()])
def test_a_write_through_a_view_that_predates_the_forecast_is_seen(precision, get_view):
    model = tiny_model("timesfm").set_precision(precision)
    view = get_view(model.network.layers[0].up_proj.weight)
    before = predict(model)
    view[37] += 1
    after = predict(model)
    assert np.abs(after - before).max() > 1e-3
    assert_close(after, predict(copy.deepcopy(model)), tolerance=1e-5 if precision == "fp32" else 0.02)


def test_models_that_share_parameters_both_see_a_write():
    model = tiny_model("timesfm")
    models = [model, resolve_model(model, "int8")]
    before = [predict(each) for each in models]
    model.network.layers[0].up_proj.weight.data[37] += 1
    for each, previous in zip(models, before, strict=True):
        assert np.abs(predict(each) - previous).max() > 1e-3


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("source", ["constructor", "load", "from_pretrained"])
def test_unchanged_weights_are_packed_once(pack_count, precision, source, tmp_path):
    model = tiny_model("timesfm")
    if source != "constructor":
        model.save_pretrained(tmp_path)
        model = hf_tsfm.load(tmp_path, device="cpu") if source == "load" else type(model).from_pretrained(tmp_path)
    predict(model.set_precision(precision))
    assert pack_count
    pack_count.clear()
    assert (model.device.type, model.dtype) == ("cpu", torch.float32)
    model.zero_grad()
    predict(model.train().eval())
    assert not pack_count


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("name", ["timesfm", "patchtst"])
def test_copies_are_plain_torch_and_keep_the_precision(duplicate, name):
    model = tiny_model(name).set_precision("int8")
    expected, result = predict(model), duplicate(model)
    assert b"backends" not in pickle.dumps(result)
    assert not any("backends" in type(module).__module__ for module in result.modules())
    assert {type(parameter) for parameter in result.parameters()} == {nn.Parameter}
    np.testing.assert_array_equal(predict(result), expected)


def test_a_forward_hook_on_a_fused_layer_is_called():
    model = tiny_model("timesfm")
    before = predict(model)
    model.network.layers[0].attention.v_proj.register_forward_hook(lambda module, inputs, output: -output)
    assert np.abs(predict(model) - before).max() > 1e-3


@torch.no_grad()
def test_a_linear_chain_follows_both_weights(pack_count):
    modules = nn.ModuleList([LinearChain(), nn.Linear(8, 16, bias=False), nn.Linear(16, 4, bias=False)]).eval()
    apply_training_backend(modules)
    (chain, first, second), inputs = modules, torch.randn(2, 3, 8)
    for layer in (first, second):
        layer.weight.data[1] += 1
        outputs = [chain(inputs, first, second) for _ in range(2)]
        torch.testing.assert_close(outputs, [inputs @ first.weight.T @ second.weight.T] * 2)
    assert len(pack_count) == 2


def test_a_model_with_packed_weights_compiles_and_exports():
    model, past = tiny_model("dlinear"), torch.randn(2, 96, 1)
    with torch.no_grad():
        expected = model(past).point
        torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(past).point, expected)
        model(past)
    torch.testing.assert_close(torch.export.export(model, (past,)).module()(past).point, expected)
