"""The trainer's own behaviour, on batches that a test supplies."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel, TrainerCallback

from hf_tsfm.training import schedule
from hf_tsfm.training.optimizers import MuonWithAdamW
from hf_tsfm.training.run_directory import RunDirectory
from hf_tsfm.training.settings import TrainingSettings
from hf_tsfm.training.trainer import TsfmTrainer
from tests.training.runs import read_log_values


class Block(nn.Sequential):
    pass


class Regressor(PreTrainedModel):
    config_class = PreTrainedConfig
    _no_split_modules = ("Block",)

    def __init__(self):
        super().__init__(PreTrainedConfig(provenance=None, patch_length=8))
        self.layers = nn.Sequential(*(Block(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(2)))
        self.post_init()

    def forward(self, past_values):
        return SimpleNamespace(loss=(self.layers(past_values) - past_values.flip(1)).square().mean())


def load_batch(index, rank):
    return {"past_values": np.random.default_rng([index, rank]).normal(size=(4, 8)).astype(np.float32)}


def train(directory, fields, callbacks=(), load_batch=load_batch, **options):
    torch.manual_seed(0)
    settings, run_directory = TrainingSettings(**{"batch_size": 4} | fields), RunDirectory(directory)
    limits = {"max_steps": settings.max_steps, "time_limit": settings.time_limit}
    with run_directory.lock(limits, overwrite=False, extendable=limits):
        arguments = settings.build_arguments(directory, use_cpu=True)
        trainer = TsfmTrainer(
            Regressor(), arguments, settings, run_directory, load_batch, lambda _: {"loss": 1.0}, **options
        )
        for callback in callbacks:
            trainer.add_callback(callback)
        if not run_directory.finished:
            trainer.train_and_save_best()
    return trainer


class SynchronizationRecorder(TorchFunctionMode, TrainerCallback):
    """Records the steps in which a tensor's value reaches Python."""

    NAMES = ("item", "tolist", "cpu", "numpy", "nonzero", "equal", "__bool__", "__float__", "__int__", "__index__")
    step = 0

    def __init__(self):
        super().__init__()
        self.steps = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.NAMES:
            self.steps.add(self.step)
        return function(*args, **kwargs or {})

    def on_step_begin(self, args, state, control, **_):
        self.step = state.global_step + 1


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_only_logging_steps_synchronize_with_the_device(optimizer, tmp_path):
    fields = {"max_steps": 12, "logging_steps": 4, "optimizer": optimizer, "time_limit": 3600}
    with SynchronizationRecorder() as recorder:
        train(tmp_path, fields | {"batch_size": 8, "gradient_accumulation_steps": 2}, [recorder])
    assert recorder.steps - {0} == {4, 8, 12}


def test_nested_batches_are_prepared_with_their_index_and_reach_a_custom_loss(tmp_path):
    indices = []

    def prepare_batch(batch, index, device):
        indices.append(index)
        generated = {"past_values": torch.ones(2, 8, device=device)}
        return {"groups": [*batch["groups"], generated], "sources": {"corpus": 4, "generated": 2}}

    trainer = train(
        tmp_path,
        {"max_steps": 3, "gradient_accumulation_steps": 2, "batch_size": 12, "peak_flops": 1e9},
        load_batch=lambda index, rank: {"groups": [load_batch(index, rank)]},
        prepare_batch=prepare_batch,
        compute_loss=lambda model, batch: sum(model(**group).loss for group in batch["groups"]),
    )
    assert indices == [0, 1, 2, 3, 4, 5]
    assert trainer.config.provenance["windows"] == {"corpus": 24, "generated": 12}
    windows, tokens, utilization = (
        read_log_values(tmp_path, key)[3]
        for key in ("windows_per_second", "tokens_per_second", "model_flop_utilization")
    )
    assert tokens == pytest.approx(windows)
    assert utilization == pytest.approx(6 * (4 * 8 * 16) * tokens / 1e9)


class FakeClock(TrainerCallback):
    """Advances by one second per step."""

    def __init__(self, monkeypatch):
        self.now = self.start = time.monotonic()
        monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: self.now))

    def on_optimizer_step(self, *_, **__):
        self.now += 1


def test_the_learning_rate_follows_the_clock_and_a_higher_limit_extends_the_run(tmp_path, monkeypatch):
    clock, fields = FakeClock(monkeypatch), {"logging_steps": 1, "schedule": "linear", "warmup_steps": 0.1}
    train(tmp_path, fields | {"time_limit": 42}, [clock])
    assert 40 <= clock.now - clock.start <= 42
    rates = np.array([*read_log_values(tmp_path, "learning_rate").values()]) / 1e-3
    # The schedule spans 40 seconds. A step's rate is set from the clock of two steps before.
    np.testing.assert_allclose(rates[[4, 6, 24, -1]], [0.5, 1, 0.5, 0], atol=0.06)
    train(tmp_path, fields | {"time_limit": 84}, [clock])
    assert 80 <= clock.now - clock.start <= 84


def test_raising_max_steps_continues_a_finished_run_as_if_uninterrupted(tmp_path):
    fields = {"schedule": "constant", "warmup_steps": 2, "optimizer": "muon", "logging_steps": 1}
    for name, max_steps in [("extended", 4), ("extended", 8), ("uninterrupted", 8)]:
        train(tmp_path / name, fields | {"max_steps": max_steps})
    assert read_log_values(tmp_path / "extended", "loss") == read_log_values(tmp_path / "uninterrupted", "loss")
    with pytest.raises(ValueError, match="max_steps was 8"):
        train(tmp_path / "extended", fields | {"max_steps": 6})


def test_muon_agrees_with_the_torch_optimizer():
    model, reference = Regressor(), Regressor()
    reference.load_state_dict(model.state_dict())
    initial, matrices = model.layers[0][0].weight.clone(), [p for p in reference.parameters() if p.ndim == 2]
    optimizers = {
        model: MuonWithAdamW(model, (), 0.01, 0.1),
        reference: torch.optim.Muon(matrices, 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
    }
    for step in range(3):
        for network, optimizer in optimizers.items():
            torch.manual_seed(step)
            for parameter in network.parameters():
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
    # Both iterate in bf16, which has 8 bits.
    tolerance = 0.05 * (model.layers[0][0].weight - initial).abs().max().item()
    torch.testing.assert_close([p for p in model.parameters() if p.ndim == 2], matrices, atol=tolerance, rtol=0)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(
    "environment",
    [{"LOCAL_RANK": "0", "WORLD_SIZE": "8"}, {"ACCELERATE_USE_CPU": "False", "ACCELERATE_MIXED_PRECISION": "bf16"}],
    ids=["ddp.yaml", "one-gpu.yaml"],
)
def test_a_gpu_launch_without_a_gpu_is_refused(environment, tmp_path, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=r"configured for GPUs.*ACCELERATE_USE_CPU=true"):
        TrainingSettings().build_arguments(tmp_path)
