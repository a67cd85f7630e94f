import copy

import numpy as np
import pytest
import torch
from transformers import AutoModel

import hf_tsfm
from hf_tsfm.data.corpus.validation_windows import ValidationSource
from hf_tsfm.data.variates import VariateWindows
from hf_tsfm.models import TsfmOutput
from hf_tsfm.training.optimizers import MuonWithAdamW
from hf_tsfm.training.pretrain.recipe import load_recipe
from hf_tsfm.training.pretrain.validation import Validation
from tests.corpora import waves, write_subset
from tests.training.runs import TINY, TINY_MODEL, read_log_values

MODELS = {
    "timesfm": {"architecture": "timesfm", "quantile_horizon": 48},
    "timesfmx": {"architecture": "timesfmx", "input_patch_length": 16, "output_patch_length": 16},
    "patchtst": {"architecture": "patchtst"},
    "masked patchtst": {"architecture": "patchtst", "mask_ratio": 0.4, "quantile_levels": [0.1, 0.5, 0.9]},
    "cats": {"architecture": "cats", "shared_queries": True},
}


def create_model(name):
    torch.manual_seed(0)
    return AutoModel.from_config(
        load_recipe({"model": TINY_MODEL | MODELS[name] | {"dropout": 0.0}}, {}).build_config()
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_each_objective_learns_to_forecast(name, tmp_path):
    write_subset(tmp_path / "corpus", "waves", waves(20, period=10))
    recipe = TINY | {"model": TINY_MODEL | MODELS[name], "data_root": tmp_path / "corpus", "synthetic_share": 0}
    model = hf_tsfm.pretrain(recipe, output_dir=tmp_path, max_steps=80, batch_size=32, eval_steps=80, save_steps=80)
    losses = read_log_values(tmp_path, "eval_loss")
    assert losses[80] < 0.6 * losses[0]
    series = np.array(waves(50, 80, period=10, seed=7))
    result = model.forecast(series[:, :32], horizon=48)
    # The mean of such a wave is off by 0.64.
    assert np.abs(result.point - series[:, 32:])[:, :8].mean() < 0.25
    if name == "timesfm":
        low, high = result.quantiles[:, -8:, 0], result.quantiles[:, -8:, -1]
        assert ((low < series[:, -8:]) & (series[:, -8:] < high)).mean() > 0.6 and (high - low).mean() < 1.5


def test_a_later_value_leaves_earlier_positions_as_they_are():
    model = create_model("timesfm").train()
    past, future = torch.randn(4, 32, 1), torch.randn(4, 8, 1)
    before = model(past, future)
    assert torch.equal(model(past, 1e6 * future).point, before.point)
    past[:, 24] = 1e6
    after = model(past, future).last_hidden_state
    assert torch.equal(after[:, :, :3], before.last_hidden_state[:, :, :3])
    assert not torch.allclose(after[:, :, 3], before.last_hidden_state[:, :, 3])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("wiggle", [0, 1e-6])
@pytest.mark.parametrize("jump", [16, 34])
def test_a_jump_after_a_flat_opening_does_not_blow_up_the_loss(name, wiggle, jump):
    model = create_model(name).train()
    series = wiggle * torch.randn(4, 40, 1) + 1e9 * (torch.arange(40) >= jump)[:, None]
    loss = model(series[:, :32], series[:, 32:]).loss
    loss.backward()
    assert loss < 100
    assert torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]) < 1000


def test_a_masked_runs_encoder_learns_nothing_from_the_future():
    def gradients(future):
        model = create_model("masked patchtst").train()
        model(torch.randn(4, 32, 1), future).loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    rising, falling = gradients(torch.ones(4, 8, 1)), gradients(-torch.ones(4, 8, 1))
    assert {name for name in rising if not torch.equal(rising[name], falling[name])} == {"head.weight", "head.bias"}


def test_validation_is_relative_to_seasonal_naive_whatever_a_windows_scale():
    class Constant(torch.nn.Module):
        device, config = torch.device("cpu"), hf_tsfm.TsfmConfig()

        def forward(self, past_values, future_values):
            return TsfmOutput(loss=torch.tensor(float(len(past_values))), point=torch.zeros_like(future_values))

    def create_source(rows, season):
        roles = np.zeros((len(rows), 1), int)
        return ValidationSource(VariateWindows(np.array(rows, np.float32)[:, None], roles, roles), season)

    # Errors of zero against those of seasonal naive: 3.5 to 2, 5 to 2 with a gap, and 2 to 1.
    rising = np.array([9, 9, 1, 2, 3, 4])
    sources = [
        create_source([rising, 1e9 * rising], 2),
        create_source([[1, 1, 1, 3, np.nan, 5]], 1),
        create_source([[0, 0, 0, 1, 2, 2]], 1),
    ]
    actual = Validation(sources, context_length=4, batch_size=3)(Constant())
    expected = (1.75 * 2.5 * 2) ** (1 / 3)
    assert actual == pytest.approx({"loss": 1.5, "relative_mae": expected, "relative_crps": expected})


def test_muon_moves_the_layers_as_torchs_own_does():
    model = create_model("cats")
    before = copy.deepcopy(model)
    twin = copy.deepcopy(model)
    matrices = {name: w for name, w in twin.named_parameters() if name.startswith("layers") and w.ndim == 2}
    optimizers = {
        model: MuonWithAdamW(model, [], lr=0.01, weight_decay=0.5),
        twin: torch.optim.Muon(list(matrices.values()), lr=0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
    }
    for trained, optimizer in optimizers.items():
        torch.manual_seed(0)
        for _ in range(3):
            for weight in trained.parameters():
                weight.grad = torch.randn_like(weight)
            optimizer.step()
    assert len({weight.shape for weight in matrices.values()}) > 1
    for name, expected in matrices.items():
        assert (model.get_parameter(name) - expected).norm() < 0.05 * (before.get_parameter(name) - expected).norm()
