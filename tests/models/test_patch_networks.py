"""PatchTST, CATS and TimesFM: agreement with their authors' models, losses and causality."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hf_tsfm import (
    TsfmCATSConfig,
    TsfmCATSForPrediction,
    TsfmPatchTSTConfig,
    TsfmPatchTSTForPrediction,
    TsfmTimesFmConfig,
    TsfmTimesFmForPrediction,
)
from tests.tiny import LEVELS, assert_close, tiny_model, wave

REFERENCE_KEY_RENAMES = {
    r"^weights\.model\.(backbone\.)?(encoder\.|decoder\.)?": "",
    r"W_P": "embedding.projection",
    r"W_pos|PE": "embedding.positions",
    r"dummies": "queries",
    r"(self|cross)_attn": "attention",
    r"W_([QKV])": lambda match: f"{match[1].lower()}_proj",
    r"to_out\.0": "o_proj",
    r"ffn?\.0": "up_proj",
    r"ffn?\.3": "down_proj",
    r"norm_attn(\.1)?": "attention_norm",
    r"norm_ffn(\.1)?": "feed_forward_norm",
    r"(head|proj)\.linear": "head",
}
REFERENCE_SIZES = {
    "context_length": 64,
    "num_input_channels": 3,
    "patch_length": 16,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "scaling": "revin",
}


@pytest.mark.parametrize(
    ("file", "model_class", "settings"),
    [
        ("patchtst", TsfmPatchTSTForPrediction, {"prediction_length": 24, "patch_stride": 8}),
        ("cats", TsfmCATSForPrediction, {"prediction_length": 32}),
    ],
)
def test_the_authors_weights_give_the_authors_output(data_root, file, model_class, settings):
    reference = load_file(data_root.parent / "reference" / f"{file}.safetensors")
    past, expected = reference.pop("input"), reference.pop("output")
    weights = {}
    for name, tensor in reference.items():
        for pattern, replacement in REFERENCE_KEY_RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if "sdp_attn.scale" in name:
            assert tensor == 4**-0.5
        else:
            weights[name] = tensor
    model = model_class(model_class.config_class(**REFERENCE_SIZES, **settings)).eval()
    model.load_state_dict(weights)
    assert_close(model(past).point.detach(), expected)
    assert_close(model.forecast(past, non_negative="no").point, expected)


@pytest.mark.parametrize(
    ("model_class", "config", "count"),
    [
        (TsfmPatchTSTForPrediction, TsfmPatchTSTConfig(), 81_728),
        (TsfmPatchTSTForPrediction, TsfmPatchTSTConfig(hidden_size=128, intermediate_size=256), 921_184),
        (
            TsfmPatchTSTForPrediction,
            TsfmPatchTSTConfig(context_length=104, prediction_length=24, patch_length=24, patch_stride=2),
            33_400,
        ),
        (TsfmCATSForPrediction, TsfmCATSConfig(num_input_channels=7), 1_411_024),
        (TsfmCATSForPrediction, TsfmCATSConfig(num_input_channels=7, prediction_length=720), 1_415_392),
        (TsfmCATSForPrediction, TsfmCATSConfig(num_input_channels=7, patch_length=24, shared_queries=True), 1_398_648),
        (
            TsfmCATSForPrediction,
            TsfmCATSConfig(
                num_input_channels=7, context_length=512, patch_length=24, hidden_size=128, intermediate_size=256
            ),
            358_072,
        ),
        (TsfmTimesFmForPrediction, TsfmTimesFmConfig.from_preset("tiny"), 17_652_160),
        (TsfmTimesFmForPrediction, TsfmTimesFmConfig.from_preset("small"), 67_810_176),
        (TsfmTimesFmForPrediction, TsfmTimesFmConfig.from_preset("base"), 203_436_480),
        (TsfmTimesFmForPrediction, TsfmTimesFmConfig.from_preset("base", quantile_horizon=1024), 231_289_280),
    ],
)
def test_parameter_counts_are_the_published_ones(model_class, config, count):
    with torch.device("meta"):
        assert model_class(config).num_parameters() == count


@pytest.mark.parametrize(
    ("config_class", "settings", "message"),
    [
        (TsfmCATSConfig, {"context_length": 0}, "context_length must be a whole number"),
        (TsfmCATSConfig, {"hidden_size": 30}, "multiple of num_attention_heads"),
        (TsfmCATSConfig, {"scaling": "robust"}, "scaling must be one of"),
        (TsfmCATSConfig, {"query_mask_end": 20}, "from 0 to 1"),
        (TsfmCATSConfig, {"shared_queries": "no"}, "True or False"),
        (TsfmPatchTSTConfig, {"quantile_levels": [0.1, 0.9]}, r"must include 0\.5"),
        (TsfmPatchTSTConfig, {"quantile_levels": [10, 50, 90]}, "between 0 and 1"),
        (TsfmPatchTSTConfig, {"mask_ratio": 0.4}, "overlapping patches"),
        (TsfmTimesFmConfig, {"quantile_levels": [0.2, 0.5, 0.9]}, "symmetric"),
        (TsfmTimesFmConfig, {"quantile_horizon": 64}, "at least prediction_length"),
    ],
)
def test_invalid_settings_raise(config_class, settings, message):
    with pytest.raises(ValueError, match=message):
        config_class(**settings)


@pytest.mark.parametrize(("loss_units", "weight"), [("scaled", 1.0), ("input", 1.0), ("scaled", 0.01)])
def test_the_loss_is_squared_error_plus_pinball(loss_units, weight):
    model = tiny_model("patchtst", loss_units=loss_units, mean_loss_weight=weight)
    with torch.no_grad():
        # Quantiles this far apart never cross, so the output shows the head's own values.
        model.head.bias.view(16, -1)[:, 1:] += 10 * torch.arange(-2, 3)
    past, future = (7 * torch.tensor(wave(length))[None, :, None] for length in (96, 16))
    output = model(past, future)
    unit = past.std(correction=0) if loss_units == "scaled" else 1
    error, levels = (future[..., None] - output.quantiles) / unit, torch.tensor(LEVELS)
    squared = ((future - output.mean) / unit).square().mean()
    expected = weight * squared + torch.max(levels * error, (levels - 1) * error).mean()
    assert output.loss.item() == pytest.approx(expected.item(), rel=1e-5)


class TestCATS:
    def test_each_channel_has_its_own_queries(self):
        model = tiny_model("cats", num_input_channels=2)
        point = model.forecast([np.stack([wave(50)] * 2, axis=1)], 40).point
        assert np.abs(point[..., 0] - point[..., 1]).max() > 0.01
        with pytest.raises(ValueError, match="takes 2 channels, not 1"):
            model.forecast([wave(50)], 5)

    def test_training_masks_whole_queries_without_rescaling(self):
        model = tiny_model("cats", dropout=0.0, query_mask_start=0.0, query_mask_end=1.0)
        past = torch.tensor(np.stack([wave(96, 1), wave(96, 2)]))[..., None]
        trained, plain = (model.train(mode)(past).last_hidden_state.detach() for mode in (True, False))
        assert_close(trained[:, :, 0], plain[:, :, 0])
        assert_close(trained[0, :, 1], trained[1, :, 1])


def test_masked_patchtst_trains_its_head_on_detached_features():
    model = tiny_model("patchtst", mask_ratio=0.4, repeat_end=False)
    past, future = (torch.tensor(wave(length))[None, :, None] for length in (96, 16))
    encoder = list(model.layers.parameters())
    without_future = torch.autograd.grad(model(past).loss, encoder)
    *with_future, head = torch.autograd.grad(model(past, future).loss, [*encoder, model.head.weight])
    torch.testing.assert_close(with_future, without_future)
    assert head.abs().sum() > 0
    assert without_future[0].abs().sum() > 0


class TestTimesFM:
    def test_a_later_value_does_not_change_earlier_positions(self):
        model, past = tiny_model("timesfm"), torch.tensor(wave(96))[None, :, None]
        changed = past.clone()
        changed[0, 48] = 1e6
        before, after = (model(values).last_hidden_state.detach()[0, 0] for values in (past, changed))
        assert torch.equal(before[:6], after[:6])
        assert (before[6:] != after[6:]).any(-1).all()

    @pytest.mark.parametrize("steps", [10, 16, 40])
    def test_every_position_is_trained_on_the_following_steps(self, steps):
        model = tiny_model("timesfm", quantile_levels=None, flip_invariance=False, loss_units="input")
        values = wave(32 + steps)
        errors = []
        for cutoff in range(8, max(len(values) - 16, 32) + 1, 8):
            actual = values[cutoff : cutoff + 16]
            errors.extend(model.forecast([values[:cutoff]], len(actual), non_negative="no").point[0] - actual)
        past, future = torch.tensor(values)[None, :, None].split([32, steps], dim=1)
        assert model(past, future).loss.item() == pytest.approx(np.mean(np.square(errors)), rel=1e-4)

    def test_the_cache_equals_a_full_forward_pass(self):
        model, values = tiny_model("timesfm", flip_invariance=False), wave(37)
        cached = model.forecast([values], 48, non_negative="no").point[0]
        for _ in range(3):
            values = np.append(values, model(torch.tensor(values)[None, :, None]).point.detach())
        assert_close(cached, values[37:])

    def test_a_negated_series_gets_mirrored_quantiles_at_every_step(self):
        result = tiny_model("timesfm", quantile_horizon=32).forecast([wave(70), -wave(70)], 70)
        assert_close(result.quantiles[0], -result.quantiles[1, :, ::-1])
        assert_close(result.mean[0], -result.mean[1])

    def test_whole_patches_of_padding_stay_finite_in_every_attention_kernel(self):
        model, past = tiny_model("timesfm", context_length=1024), torch.full((1, 1024, 1), torch.nan)
        past[0, -70:, 0] = torch.tensor(wave(70))
        for backend in (torch.nn.attention.SDPBackend.MATH, torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            with torch.nn.attention.sdpa_kernel(backend):
                assert_close(model(past).point.detach(), model.forecast(past).point)
