"""The CPU backend's gradients equal those of the plain model in float64."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

from hf_tsfm.backends import apply_training_backend
from hf_tsfm.models import ARCHITECTURES
from tests.tiny import ADAPTED, tiny_model

pytestmark = pytest.mark.usefixtures("force_onednn")
NAMES = ["patchtst", "cats", "timesfm", "dlinear", "nhits", "autoformer", "fedformer", "tft"]


def build_optimized_model(name, **settings):
    model = tiny_model(name, quantile_levels=None, **settings)
    if name == "fedformer":
        # Small keys keep the complex tanh away from its poles, where any float32 gradient is ill-conditioned.
        for parameter in model.decoder[0].blocks[1].k_proj.parameters():
            parameter.data *= 1e-4
    apply_training_backend(model)
    return model


def compute_gradients(model):
    values = torch.randn(5, 112, 2, generator=torch.Generator().manual_seed(0)).cumsum(1)
    torch.manual_seed(1)
    model.zero_grad()
    model.train()(values[:, :96], values[:, 96:]).loss.backward()
    return {name: parameter.grad.double() for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_gradients_match_float64(model, tolerance=1e-4):
    """Each tensor is held to its own magnitude. Only gradients that are exactly 0 in theory use the model's."""
    expected_gradients, gradients = compute_gradients(copy.deepcopy(model).double()), compute_gradients(model)
    max_norm = max(gradient.norm() for gradient in expected_gradients.values())
    for name, expected in expected_gradients.items():
        is_zero = expected.norm() < 1e-12 * max_norm
        assert (gradients[name] - expected).norm() <= tolerance * (0.01 * max_norm if is_zero else expected.norm()), (
            name
        )


@pytest.mark.parametrize("name", NAMES)
def test_gradients_match_the_plain_model(name):
    assert_gradients_match_float64(build_optimized_model(name))


@pytest.mark.parametrize(
    "settings",
    [{"residual_scores": False}, {"hidden_size": 16, "intermediate_size": 128}, {"patch_lengths": [8, 16]}],
)
def test_gradients_match_for_patchtst_variants(settings):
    assert_gradients_match_float64(build_optimized_model("patchtst", **settings))


@pytest.mark.parametrize(
    "settings", [{}, {"num_input_channels": 2}, {"num_input_channels": 2, "shared_queries": True}]
)
def test_cats_with_many_small_heads_needs_no_batched_matmul_and_matches(settings):
    model = build_optimized_model("cats", num_attention_heads=16, query_mask_start=0, query_mask_end=0, **settings)
    assert_gradients_match_float64(model)
    past = torch.randn(3, 96, 2)
    with FlopCounterMode(display=False) as counter:
        actual = model.eval()(past).point
    assert torch.ops.aten.bmm not in counter.get_flop_counts()["Global"]
    torch.testing.assert_close(actual, copy.deepcopy(model)(past).point, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_gradients_match_through_frozen_layers_before_and_after_a_write(name):
    model = build_optimized_model(name)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_("_proj.weight" not in key)
    compute_gradients(model)
    for parameter in model.parameters():
        parameter.data[-1] *= 2
    assert_gradients_match_float64(model)


def test_gradients_match_where_attention_scores_would_overflow():
    model = build_optimized_model("patchtst")
    model.layers[0].attention.q_proj.weight.data *= 300
    assert_gradients_match_float64(model, 1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_adapters_get_gradients_under_reentrant_checkpointing(name):
    model = get_peft_model(build_optimized_model(name), LoraConfig(target_modules=ADAPTED, init_lora_weights=False))
    expected = compute_gradients(model)
    model.enable_input_require_grads()
    model.activation_checkpointing_enable({"use_reentrant": True})
    torch.testing.assert_close(compute_gradients(model), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_input_gradients_are_finite_for_padding_gaps_and_constants(name):
    past = torch.randn(3, 50, 1, generator=torch.Generator().manual_seed(0))
    past[1, 10:20], past[2] = torch.nan, 7
    model = tiny_model(name)
    apply_training_backend(model)
    output = model(past.requires_grad_(), torch.zeros(3, 4, 1))
    (output.loss + output.point.sum()).backward()
    assert past.grad.isfinite().all()
    assert past.grad[0].abs().min() > 0


@pytest.mark.parametrize("name", ["cats", "patchtst"])
def test_second_derivatives_raise_unless_onednn_is_disabled(name):
    model, values = build_optimized_model(name), torch.randn(2, 98, 1)

    def compute_first_derivative():
        loss = model(values[:, :96], values[:, 96:]).loss
        return torch.autograd.grad(loss, model.embedding.positions, create_graph=True)[0]

    with pytest.raises(RuntimeError, match="no second derivatives"):
        compute_first_derivative()
    with torch.backends.mkldnn.flags(enabled=False):
        assert compute_first_derivative().requires_grad


@pytest.mark.parametrize("layer_index", [0, 1])
def test_a_compiled_layer_is_one_graph_and_works_beside_optimized_layers(layer_index):
    model = build_optimized_model("patchtst", dropout=0.0)
    expected = compute_gradients(model)
    model.layers[layer_index].compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(compute_gradients(model), expected, rtol=1e-4, atol=1e-5)
