"""With neuralforecast's weights, our networks give its outputs."""

import re

import pytest
import torch

from tests.tiny import assert_close, tiny_model

# Importing neuralforecast takes several seconds.
pytestmark = pytest.mark.slow

UNSCALED_POINT_SETTINGS = {"quantile_levels": None, "scaling": "none", "dropout": 0.0}
DECOMPOSITION_KEY_RENAMES = {
    r"^(enc|dec)_embedding": r"\1oder_embedding",
    r"value_embedding.tokenConv": "values",
    r"temporal_embedding.embed": "features",
    r"\.norm.layernorm": "_norm",
    r"decoder.projection": "head.seasonal",
    r"decoder.layers.0.projection": "head.trends.0",
    r"(attn_)?layers\.": "",
    r"cross_attention": "blocks.1",
    r"(self_)?attention": "blocks.0",
    r"(q|k|v|o)[a-z]+_projection": r"\1_proj",
    r"conv1": "up_proj",
    r"conv2": "down_proj",
    r"inner_correlation.weights1": "mode_weights",
}
TFT_KEY_RENAMES = {
    r"temporal_encoder.history_vsn": "past_selection",
    r"temporal_encoder.future_vsn": "future_selection",
    r"temporal_encoder.history_encoder": "past_lstm",
    r"temporal_encoder.future_encoder": "future_lstm",
    r"temporal_encoder.input_gate": "fusion.recurrent_gate",
    r"temporal_fusion_decoder": "fusion",
    r"\.vsn": ".selection",
    r"joint_grn": "chooser",
    r"var_grns": "variables",
    r"context_grns": "contexts",
    r"enrichment_grn": "enrichment",
    r"positionwise_grn": "feed_forward",
    r"attention.out_proj": "o_proj",
    r"out_proj": "skip_proj",
    r"lin_a": "input_proj",
    r"lin_c": "context_proj",
    r"lin_i": "hidden_proj",
    r"layer_norm.ln": "gate.norm",
    r"\.glu\.": ".gate.",
    r"\.decoder_": ".output_",
    r"(_gate)?_ln": "_gate.norm",
    r"\.lin\.": ".up_proj.",
    r"output_adapter": "head",
}


@pytest.fixture
def peers():
    module = pytest.importorskip("neuralforecast.models")
    torch.manual_seed(0)
    return module


def rename_weights(peer, names):
    """Perturb the peer's weights, and return them under our keys."""
    weights = {}
    for name, tensor in peer.named_parameters(remove_duplicate=False):
        tensor.data.add_(0.05 * torch.randn_like(tensor))
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor.data
    return weights


def assert_same_output(model, peer, known=None, past_only=None, static=None):
    past, features = torch.randn(3, 96, 1).cumsum(1) / 5, {}
    if known is not None:
        past_features = known[:, :96] if past_only is None else torch.cat([known[:, :96], past_only], dim=-1)
        features = {"past_features": past_features, "future_features": known[:, 96:], "static_features": static}
    batch = {"insample_y": past, "insample_mask": torch.ones_like(past)}
    for training in (True, False):
        expected = peer.train(training)(batch | {"futr_exog": known, "hist_exog": past_only, "stat_exog": static})
        assert_close(model.train(training)(past, **features).point.detach(), expected.detach())


def convert_decomposition_weights(peer, model):
    """A bias in the last norms cancels out, and a Fourier block reads only its queries."""
    weights, state = rename_weights(peer, DECOMPOSITION_KEY_RENAMES), model.state_dict()
    assert all(re.search(r"_norm.bias|blocks.0.[kv]_proj", name) for name in weights.keys() - state.keys())
    convolutions = {name: tensor.mT.flatten(1) for name, tensor in weights.items() if tensor.ndim == 3}
    modes = {name: torch.view_as_real(tensor) for name, tensor in weights.items() if tensor.is_complex()}
    return {name: (weights | convolutions | modes)[name] for name in state}


def test_dlinear_matches_neuralforecast(peers):
    model, peer = tiny_model("dlinear", quantile_levels=None, scaling="none"), peers.DLinear(16, 96)
    model.load_state_dict(
        rename_weights(peer, {"linear_trend": "head.trend_proj", "linear_season": "head.remainder_proj"})
    )
    assert_same_output(model, peer)


def test_nhits_matches_neuralforecast(peers):
    """The peer starts each block with two consecutive linear layers, which equal one."""
    model = tiny_model("nhits", pooling_sizes=[7, 2, 1], downsampling=[24, 4, 1], **UNSCALED_POINT_SETTINGS)
    peer = peers.NHITS(16, 96, mlp_units=[[64, 64]] * 2, n_pool_kernel_size=[7, 2, 1], n_freq_downsample=[24, 4, 1])
    for ours, knots, theirs in zip(model.blocks, model.head.knots, peer.blocks, strict=True):
        first, second, _, third, _, last = theirs.layers
        ours.up_proj.load_state_dict({"weight": second.weight @ first.weight, "bias": second(first.bias)})
        ours.hidden["proj_1"].load_state_dict(third.state_dict())
        knots.load_state_dict({name: tensor[96:] for name, tensor in last.state_dict().items()})
        if ours.backcast_proj is not None:
            ours.backcast_proj.load_state_dict({name: tensor[:96] for name, tensor in last.state_dict().items()})
    assert_same_output(model, peer)


def test_autoformer_matches_neuralforecast(peers):
    model = tiny_model("autoformer", num_features=2, **UNSCALED_POINT_SETTINGS)
    peer = peers.Autoformer(16, 96, futr_exog_list=["a", "b"], hidden_size=64, conv_hidden_size=64, dropout=0.0)
    model.load_state_dict(convert_decomposition_weights(peer, model))
    assert_same_output(model, peer, torch.rand(3, 112, 2) - 0.5)


def test_fedformer_matches_neuralforecast(peers):
    """The networks are equal if every mode is kept, the values are the keys, and the peer keeps its time axis."""
    model = tiny_model(
        "fedformer", num_features=2, num_attention_heads=8, moving_averages=[25], **UNSCALED_POINT_SETTINGS
    )
    peer = peers.FEDformer(16, 96, futr_exog_list=["a", "b"], hidden_size=64, conv_hidden_size=64, dropout=0.0)
    for block in {part.inner_correlation for part in peer.modules() if hasattr(part, "inner_correlation")}:
        block.register_forward_hook(lambda _, __, output: (output[0].permute(0, 3, 1, 2).contiguous(), None))
    cross = peer.decoder.layers[0].cross_attention
    cross.value_projection = cross.key_projection
    # Large enough to matter after the division by hidden_size squared.
    cross.inner_correlation.weights1.data.normal_(std=5)
    model.load_state_dict(convert_decomposition_weights(peer, model))
    assert_same_output(model, peer, torch.rand(3, 112, 2) - 0.5)


def test_tft_matches_neuralforecast(peers):
    model = tiny_model(
        "tft",
        num_features=2,
        num_past_features=1,
        num_static_features=3,
        num_hidden_layers=1,
        **UNSCALED_POINT_SETTINGS,
    )
    lists = {"futr_exog_list": ["a", "b"], "hist_exog_list": ["c"], "stat_exog_list": ["d", "e", "f"]}
    peer = peers.TFT(16, 96, hidden_size=64, dropout=0.0, **lists)
    weights = rename_weights(peer, TFT_KEY_RENAMES)
    for name, part in zip("qkv", weights.pop("fusion.attention.qkv_linears.weight").split(64), strict=True):
        weights[f"fusion.{name}_proj.weight"] = part
    for ours, kinds in (("embedding", ["tgt", "futr_exog", "hist_exog"]), ("static_encoder.embedding", ["stat_exog"])):
        vectors, biases = (
            torch.cat([weights.pop(f"embedding.{kind}_embedding_{part}") for kind in kinds])
            for part in ("vectors", "bias")
        )
        weights |= {f"{ours}.directions": vectors, f"{ours}.table": biases.repeat_interleave(2, dim=0)}
    # The peer has the series last and the past feature first. Ours has them the other way round.
    order, chooser = [3, 1, 2, 0], "past_selection.chooser"
    weights = {
        re.sub(r"(?<=past_selection.variables.)\d", lambda match: str(order[int(match[0])]), name): tensor
        for name, tensor in weights.items()
    }
    for name in (f"{chooser}.input_proj.weight", f"{chooser}.skip_proj.weight"):
        weights[name] = weights[name].unflatten(1, (4, -1))[:, order].flatten(1)
    for name in [name for name in weights if re.match(f"{chooser}.(skip_proj|gate)", name)]:
        weights[name] = weights[name].unflatten(0, (-1, 4))[:, order].flatten(0, 1)
    unused = {"static_encoder.selection.chooser.context_proj.weight"}
    unscaled = {"static_encoder.centre": torch.zeros(3), "static_encoder.deviation": torch.ones(3)}
    model.load_state_dict({name: weights[name] for name in weights.keys() - unused} | unscaled)
    assert_same_output(model, peer, torch.randn(3, 112, 2), torch.randn(3, 96, 1), torch.randn(3, 3))
