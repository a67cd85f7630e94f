"""When a fit ends, and how it resumes. A fake clock advances only with steps and validations."""

import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from transformers import Trainer

import hf_tsfm
from hf_tsfm.training import schedule, trainer
from hf_tsfm.training.fit import hyperparameters, validation
from hf_tsfm.training.fit import schedule as fit_schedule
from tests.tiny import tiny_model
from tests.training.runs import read_log_values
from tests.training.tables import have_equal_weights, record, shops

pytestmark = pytest.mark.filterwarnings("ignore:.*(loses to seasonal naive|did not beat)")


class FakeClock:
    """Counts steps, advances for them and for validations, and can interrupt a run."""

    def __init__(self, monkeypatch):
        self.steps, self.interrupt_at, self.step_seconds = 0, None, 1.0
        self.now = self.start = time.monotonic()
        for module in (schedule, fit_schedule, trainer):
            monkeypatch.setattr(
                module, "time", SimpleNamespace(monotonic=lambda: self.now, perf_counter=time.perf_counter)
            )
        step, scores = Trainer.training_step, validation.score

        def run_timed_step(*args, **kwargs):
            if self.steps == self.interrupt_at:
                self.interrupt_at = None
                raise KeyboardInterrupt
            self.steps, self.now = self.steps + 1, self.now + self.step_seconds
            return step(*args, **kwargs)

        def run_timed_score(*args):
            self.now += 2
            return scores(*args)

        monkeypatch.setattr(Trainer, "training_step", run_timed_step)
        monkeypatch.setattr(validation, "score", run_timed_score)

    @property
    def elapsed(self):
        return self.now - self.start


@pytest.fixture
def clock(monkeypatch):
    return FakeClock(monkeypatch)


@pytest.mark.parametrize(("step_seconds", "refit"), [(1, False), (4, False), (1, True)])
def test_the_schedule_finishes_within_the_time_limit(clock, step_seconds, refit, tmp_path):
    clock.step_seconds = step_seconds
    arguments = {"time_limit": 80, "max_steps": 10**6, "batch_size": 8, "refit": refit, "started": clock.now}
    model = hf_tsfm.fit(shops(200), 12, output_dir=tmp_path, **arguments)
    assert 68 <= clock.elapsed <= 80
    assert bool(record(model)["refit_steps"]) == refit
    rates = list(read_log_values(tmp_path, "learning_rate").values())
    assert rates[-1] < 0.25 * max(rates)
    assert max(rates) > 1e-3


def test_a_resumed_fit_takes_only_the_time_that_was_left(clock, tmp_path):
    arguments = {"output_dir": tmp_path, "time_limit": 80, "max_steps": 10**6, "batch_size": 8}
    clock.interrupt_at = 40
    with pytest.raises(KeyboardInterrupt):
        hf_tsfm.fit(shops(200), 12, started=clock.now, **arguments)
    first_part = clock.elapsed
    hf_tsfm.fit(shops(200), 12, started=clock.now, **arguments)
    assert 20 < clock.elapsed - first_part < 50


def test_compare_divides_its_time_limit(clock, tmp_path):
    models = ["patchtst", "no-such-model+lora", "cats"]
    with pytest.warns(UserWarning, match="left out"):
        hf_tsfm.compare(shops(200), 6, models, 90, None, tmp_path, max_steps=10**6, ensemble=False, started=clock.now)
    assert 80 <= clock.elapsed <= 90
    steps = [max(read_log_values(directory, "loss")) for directory in sorted((tmp_path / "candidates").iterdir())]
    assert len(steps) == 2
    assert 15 < steps[0] < steps[1]


@pytest.mark.parametrize(
    ("architecture", "arguments", "interrupt_at"),
    [(None, {}, 13), ("timesfm", {"lora": True}, 13), ("cats", {}, 11), (None, {"refit": True}, 23)],
)
def test_an_interrupted_fit_resumes_to_the_same_weights(clock, architecture, arguments, interrupt_at, tmp_path):
    model = tiny_model(architecture) if architecture else "patchtst"
    arguments = {"table": shops(200), "horizon": 20, "model": model, "max_steps": 20, "batch_size": 8, **arguments}
    uninterrupted = hf_tsfm.fit(**arguments)
    steps, clock.steps, clock.interrupt_at = clock.steps, 0, interrupt_at
    with pytest.raises(KeyboardInterrupt):
        hf_tsfm.fit(output_dir=tmp_path, **arguments)
    with pytest.raises(ValueError, match="unfinished"):
        hf_tsfm.load(tmp_path)
    resumed = hf_tsfm.fit(output_dir=tmp_path, **arguments)
    assert clock.steps <= steps + 3
    assert have_equal_weights(resumed, uninterrupted)
    assert record(resumed) == record(uninterrupted)
    assert not list(tmp_path.glob("checkpoint-*"))


def test_a_fit_resumes_with_the_defaults_that_it_started_with(clock, tmp_path, monkeypatch):
    arguments = {"table": shops(200), "horizon": 20, "model": "cats", "max_steps": 20, "batch_size": 8}
    with monkeypatch.context() as patch:
        patch.delitem(hyperparameters.ARCHITECTURE_DEFAULTS, "cats")
        uninterrupted = hf_tsfm.fit(**arguments)
        clock.steps, clock.interrupt_at = 0, 11
        with pytest.raises(KeyboardInterrupt):
            hf_tsfm.fit(output_dir=tmp_path, **arguments)
    assert have_equal_weights(hf_tsfm.fit(output_dir=tmp_path, **arguments), uninterrupted)
    assert record(uninterrupted)["steps"] == 20


def make_slow_learning_table():
    """A long season with a sharp profile, which CATS learns only over several cycles."""
    generator = np.random.default_rng(0)
    return pd.DataFrame({"y": np.tile(generator.normal(size=20), 20) + generator.normal(size=400) / 20})


@pytest.fixture
def short_cycles(monkeypatch):
    monkeypatch.setattr(hyperparameters, "MIN_CYCLE_STEPS", 10)
    monkeypatch.setattr(hyperparameters, "FIRST_CYCLE_EPOCHS", 0)


@pytest.mark.usefixtures("short_cycles")
def test_a_fit_that_keeps_improving_uses_its_time_limit(clock, tmp_path):
    hf_tsfm.fit(make_slow_learning_table(), 10, "dlinear", tmp_path, time_limit=200, started=clock.now)
    assert 185 <= clock.elapsed <= 200
    assert list(read_log_values(tmp_path, "cycle_steps").items())[:2] == [(10, 20), (30, 40)]
    rates = list(read_log_values(tmp_path, "learning_rate").values())
    assert rates[-1] < 0.1 * max(rates)


@pytest.mark.usefixtures("short_cycles")
def test_a_fit_stops_after_a_cycle_without_improvement_and_resumes_within_any_cycle(clock, tmp_path):
    table = make_slow_learning_table()[:60]
    arguments = {"table": table, "horizon": 5, "model": "dlinear", "time_limit": 10**5, "learning_rate": 0.02}
    uninterrupted = hf_tsfm.fit(output_dir=tmp_path / "uninterrupted", started=clock.now, **arguments)
    last_cycle_start, last_cycle_steps = read_log_values(tmp_path / "uninterrupted", "cycle_steps").popitem()
    assert clock.steps == last_cycle_start + last_cycle_steps
    scores = read_log_values(tmp_path / "uninterrupted", "eval_crps")
    assert min(scores.values()) > 0.998 * min(score for step, score in scores.items() if step <= last_cycle_start)
    for steps in (10, 15):
        clock.steps, clock.interrupt_at = 0, steps
        with pytest.raises(KeyboardInterrupt):
            hf_tsfm.fit(output_dir=tmp_path / "resumed", started=clock.now, **arguments)
    assert have_equal_weights(
        hf_tsfm.fit(output_dir=tmp_path / "resumed", started=clock.now, **arguments), uninterrupted
    )
    assert read_log_values(tmp_path / "resumed", "eval_crps") == scores
