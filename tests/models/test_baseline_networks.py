"""DLinear, N-HiTS, Autoformer, FEDformer, TFT and PatchTST's extensions, against NumPy computations."""

import numpy as np
import pytest
import torch

import hf_tsfm
from hf_tsfm.models import ARCHITECTURES
from hf_tsfm.models.modeling_decomposition import Decomposition
from tests.tiny import assert_close, tiny_model, wave

UNSCALED_POINT_SETTINGS = {"quantile_levels": None, "scaling": "none"}


def get_weights(model):
    return {name: tensor.double().numpy() for name, tensor in model.state_dict().items()}


def apply_linear(weights, name, inputs):
    return inputs @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def predict_point(model, values):
    return model.forecast([values], non_negative="no").point[0]


def compute_moving_average(values, size):
    return np.convolve(np.pad(values, (size // 2, (size - 1) // 2), "edge"), np.ones(size) / size, "valid")


def test_dlinear_sums_a_map_of_the_trend_and_a_map_of_the_remainder():
    model, values = tiny_model("dlinear", **UNSCALED_POINT_SETTINGS), wave(96).cumsum()
    weights, trend = get_weights(model), compute_moving_average(values, 25)
    expected = apply_linear(weights, "head.trend_proj", trend) + apply_linear(
        weights, "head.remainder_proj", values - trend
    )
    assert_close(predict_point(model, values), expected)


def test_several_averages_are_mixed_by_each_value():
    split, values = Decomposition([4, 7]), wave(20)
    mixture = np.exp(apply_linear(get_weights(split), "mixture", values[:, None]))
    expected = (mixture * np.stack([compute_moving_average(values, 4), compute_moving_average(values, 7)], 1)).sum(
        1
    ) / mixture.sum(1)
    remainder, trend = (part.detach().flatten() for part in split(torch.tensor(values).float().view(1, -1, 1)))
    assert_close(trend, expected)
    assert_close(remainder, values - expected)


def test_nhits_adds_each_blocks_curve_to_the_last_value():
    model, values = (
        tiny_model("nhits", pooling_sizes=[7, 2, 1], downsampling=[24, 4, 1], **UNSCALED_POINT_SETTINGS),
        wave(96),
    )
    weights, residual, expected = get_weights(model), values[::-1], np.full(16, values[-1])
    for block, size in enumerate([7, 2, 1]):
        hidden = np.array([residual[start : start + size].max() for start in range(0, 96, size)])
        for layer in ("up_proj", "hidden.proj_1"):
            hidden = apply_linear(weights, f"blocks.{block}.{layer}", hidden).clip(0)
        knots = apply_linear(weights, f"head.knots.{block}", hidden)
        assert len(knots) == [1, 4, 16][block]
        expected += np.interp((np.arange(16) + 0.5) / 16, (np.arange(len(knots)) + 0.5) / len(knots), knots)
        if block < 2:
            residual = residual - apply_linear(weights, f"blocks.{block}.backcast_proj", hidden)
    assert_close(predict_point(model, values), expected)


@pytest.mark.parametrize(("loss", "error_function"), [("mae", torch.abs), ("mse", torch.square)])
def test_nhits_minimizes_the_configured_loss(loss, error_function):
    model, values = (
        tiny_model("nhits", point_loss=loss, **UNSCALED_POINT_SETTINGS),
        torch.tensor(wave(112)).view(1, -1, 1),
    )
    output = model(values[:, :96], values[:, 96:])
    assert output.loss.item() == pytest.approx(error_function(output.point - values[:, 96:]).mean().item(), rel=1e-5)


@pytest.mark.parametrize("length", [65, 96])
def test_auto_correlation_sums_the_values_at_the_best_lags(length):
    block = tiny_model("autoformer", label_length=length - 16).decoder[0].blocks[1]
    queries, memory = np.split(np.random.default_rng(0).normal(size=(length + 80, 64)), [length])
    weights = get_weights(block)
    key, value = (
        np.pad(apply_linear(weights, name, memory), ((0, 16), (0, 0)))[:length] for name in ("k_proj", "v_proj")
    )
    query = apply_linear(weights, "q_proj", queries)
    scores = np.array([(np.roll(query, -lag, 0) * key).sum(0).mean() for lag in range(length)])
    lags = np.argsort(-scores)[: int(3 * np.log(length))]
    summed = sum(np.exp(scores[lag]) * np.roll(value, -lag, 0) for lag in lags) / np.exp(scores[lags]).sum()
    actual = block(torch.tensor(queries[None]).float(), torch.tensor(memory[None]).float())
    assert_close(actual[0].detach(), apply_linear(weights, "o_proj", summed))


@pytest.mark.parametrize("is_cross_attention", [False, True])
def test_a_fourier_block_returns_each_kept_mode_to_its_own_frequency(is_cross_attention):
    block = tiny_model("fedformer", num_modes=5, hidden_size=8).decoder[0].blocks[int(is_cross_attention)].double()
    block.mode_weights.data.normal_()
    queries, memory = np.split(np.random.default_rng(0).normal(size=(160, 8)), [64])
    weights = get_weights(block)

    def select_modes(name, steps, indices):
        return np.fft.rfft(apply_linear(weights, name, steps), axis=0)[list(indices)].reshape(5, 4, 2)

    modes = select_modes("q_proj", queries, block.modes)
    if is_cross_attention:
        key, value = (select_modes(name, memory, block.memory_modes) for name in ("k_proj", "v_proj"))
        modes = np.einsum("mnh,nhe->mhe", np.tanh(np.einsum("mhe,nhe->mnh", modes, key)), value) / 8**2
    spectrum = np.zeros((33, 8), complex)
    spectrum[list(block.modes)] = np.einsum("mhi,hiom->mho", modes, weights["mode_weights"] @ [1, 1j]).reshape(5, 8)
    actual = block(torch.tensor(queries[None]), torch.tensor(memory[None]))
    assert_close(actual[0].detach(), apply_linear(weights, "o_proj", np.fft.irfft(spectrum, axis=0)), tolerance=1e-8)


def test_fedformers_modes_follow_from_its_config_and_must_never_change():
    modes = [tiny_model("fedformer", seed, num_modes=5).encoder[0].blocks[0].modes for seed in (0, 1)]
    assert modes[0] == modes[1] == (0, 7, 12, 36, 41)
    assert tiny_model("fedformer", num_modes=5, mode_seed=1).encoder[0].blocks[0].modes != modes[0]


def count_grn_parameters(size, inputs, outputs, context=False):
    skip = (inputs + 1) * outputs * ((inputs, outputs) != (size, size))
    return (inputs + 1 + context * size + size + 1) * size + 2 * (size + 2) * outputs + skip


def count_tft_parameters(d, heads, known, past, static):
    unit, gate = count_grn_parameters(d, d, d), 2 * (d + 2) * d
    selections = [(1 + known + past, True), (known, True), (static, False)]
    selection_count = sum(count_grn_parameters(d, n * d, n, context) + n * unit for n, context in selections)
    attention, lstms = 2 * d * d + 2 * d * d // heads, 2 * 8 * (d + 1) * d
    embedding, head = 3 * d * (1 + known + past + static), 4 * (d + 1)
    return embedding + selection_count + 4 * unit + lstms + (unit + d * d) + attention + unit + 3 * gate + head


D, F = 512, 2048
# Two embeddings, three feed-forward networks, two norms and the head, for 7 channels and 4 calendar features.
SHARED_PARAMETER_COUNT = 2 * (3 * 7 + 4) * D + 3 * 2 * D * F + 2 * D + (D + 1) * 7 + 3 * D * 7
ETT = {"num_input_channels": 7, "num_features": 4}
ENCODER_PARAMETER_COUNT = 81_728 - 17 * 16 - 42 * 16 - (42 * 16 + 1) * 96


@pytest.mark.parametrize(
    ("name", "settings", "count"),
    [
        ("dlinear", {}, 2 * 96 * 337),
        ("nhits", {}, (60 + 120 + 480 + 3) * D + (D + 1) * (3 * D + 2 * 480 + 4 + 8 + 96)),
        ("autoformer", ETT, SHARED_PARAMETER_COUNT + 4 * 4 * (D + 1) * D),
        ("fedformer", ETT, SHARED_PARAMETER_COUNT + 10 * (D + 1) * D + 2 * 8 * 64**2 * (48 + 48 + 64 + 64)),
        (
            "tft",
            {"num_features": 2, "num_past_features": 1, "num_static_features": 3},
            count_tft_parameters(128, 4, 2, 1, 3),
        ),
        (
            "patchtst",
            {"patch_lengths": [8, 16, 32], "repeat_end": False},
            ENCODER_PARAMETER_COUNT + (9 + 17 + 33 + 122 + 3) * 16 + (122 * 16 + 1) * 96,
        ),
        ("patchtst", {"cross_channel": True, "num_input_channels": 7}, 81_728 + (7 + 7 * 42) * 16),
    ],
)
def test_parameter_counts_follow_from_the_papers_sizes(name, settings, count):
    with torch.device("meta"):
        assert ARCHITECTURES[name](ARCHITECTURES[name].config_class(**settings)).num_parameters() == count


class TestPatchTSTExtensions:
    @pytest.mark.parametrize("settings", [{"patch_lengths": [8, 16, 32]}, {"cross_channel": True}])
    def test_extensions_equal_the_plain_encoder_on_other_sequences(self, settings):
        model = tiny_model("patchtst", num_input_channels=3, repeat_end=False, **settings, **UNSCALED_POINT_SETTINGS)
        plain = tiny_model("patchtst")
        plain.layers.load_state_dict(model.layers.state_dict())
        past, parts = torch.randn(2, 96, 3), []
        for scale in model.embedding.scales:
            tokens = (
                scale.projection(past.mT.unfold(-1, scale.patch_length, 8))
                + scale.positions
                + sum(scale.marks.values())
            )
            hidden, scores = tokens.flatten(1, 2)[:, None] if "cross_channel" in settings else tokens, []
            for layer in plain.layers:
                hidden, *scores = layer(hidden, *scores)
            parts.append(hidden.view_as(tokens))
        assert_close(model(past).point.detach(), model.head(torch.cat(parts, 2).mT.flatten(2)).mT.detach())


@pytest.mark.parametrize(
    ("name", "settings"),
    [("patchtst", {"cross_channel": True, "patch_lengths": [8, 16]}), ("autoformer", {}), ("fedformer", {})],
)
def test_joined_channels_affect_each_other_and_keep_their_own_units(name, settings, tmp_path):
    model = tiny_model(name, num_input_channels=2, **settings)
    table = np.stack([wave(70, 1), wave(70, 2)], axis=1)
    expected = predict_point(model, table)
    assert np.abs(predict_point(model, table * [1, -1]) - expected)[:, 0].max() > 1e-3
    model.save_pretrained(tmp_path)
    batched = hf_tsfm.load(tmp_path).forecast([table[:9], table * [1, 1e6] + 5], non_negative="no").point
    assert_close((batched[1] - 5) / [1, 1e6], expected)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("patchtst", {"cross_channel": True}, "needs num_input_channels"),
        ("patchtst", {"patch_lengths": [8, 400]}, "exceed context_length"),
        ("patchtst", {"patch_lengths": 8}, "must be a list of whole numbers"),
        ("patchtst", {"patch_lengths": [8], "mask_ratio": 0.4}, "mask_ratio does not work"),
        ("nhits", {"pooling_sizes": [2, 1]}, "equally long"),
        ("nhits", {"downsampling": [4, 0, 1]}, "at least 1"),
        ("autoformer", {"label_length": 97}, "exceeds context_length"),
        ("autoformer", {"calendar": ["week"]}, "calendar must be a list out of"),
        ("fedformer", {"calendar": ["hour", "day"], "num_features": 1}, "must count the calendar's 2"),
        ("fedformer", {"hidden_size": 30}, "multiple of num_attention_heads"),
        ("tft", {"num_static_features": -1}, "at least 0"),
        ("tft", {"num_features": 2, "num_categories": [3]}, "each of the 2 covariates"),
    ],
)
def test_invalid_settings_raise(name, settings, message):
    with pytest.raises(ValueError, match=message):
        ARCHITECTURES[name].config_class(**settings)
