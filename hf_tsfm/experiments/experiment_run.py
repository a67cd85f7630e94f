"""Train one experiment, and score it by the long-horizon protocol."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from accelerate import PartialState
from transformers import AutoModel, TrainerState, set_seed

from ..checkpoints import load
from ..data.fingerprint import add_fingerprint
from ..data.tables import Panel
from ..data.tables.frequency.calendars import FixedIntervalCalendar
from ..data.tables.frequency.frequency import Frequency
from ..data.tables.frequency.timeline import Timeline
from ..data.windows import Window
from ..evaluation.benchmarks.datasets import BenchmarkDataset
from ..evaluation.benchmarks.runner import Task, compute_sums_by_origin, validate_model
from ..evaluation.metrics import MetricSums, compute_scores
from ..models import TsfmConfig, TsfmPreTrainedModel
from ..training.hardware import get_device_name
from ..training.history import STATE_FILE, get_training_seconds, get_validation_scores
from ..training.pretrain.recipe import build_model_config
from ..training.run_directory import RunDirectory
from ..training.trainer import TsfmTrainer
from .batches import ShuffledWindows
from .grid import PROTOCOL, Experiment
from .plots import draw_samples

# A run has converged if the last third of its epochs lowered the validation error by less than this fraction.
CONVERGENCE_TOLERANCE = 0.01


class ExperimentRun:
    """One experiment on its data. The constructor only validates them against each other."""

    def __init__(self, experiment: Experiment, data: BenchmarkDataset, output_dir: Path) -> None:
        self.experiment, self.settings, self.data = experiment, experiment.settings, data
        self.directory = RunDirectory(output_dir / experiment.run_path)
        self.window = Window(self.settings.context_length, experiment.horizon)
        if experiment.horizon > len(data.validation):
            raise ValueError(f"The {data.name} set has too few validation rows for horizon {experiment.horizon:,}.")
        if self.settings.checkpoint is None:
            self._build_config()
            if (windows := max(len(data.train) - self.window.length + 1, 0)) < self.settings.batch_size:
                raise ValueError(
                    f"{experiment} has {windows:,} training windows, which is less than a batch. "
                    "Lower context_length or batch_size."
                )

    def train(self) -> None:
        """Every process of a launch takes part. The test rows are never read."""
        settings, seed = self.settings, self.experiment.seed
        if settings.checkpoint is not None:
            return
        ranks = PartialState().num_processes
        rows = self.data.standardize().values[: self.data.train.stop]
        batches = ShuffledWindows(
            rows, self.window, settings.batch_size, seed, ranks, settings.gradient_accumulation_steps
        )
        epoch_steps = settings.epoch_steps or batches.steps
        training = settings.build_training_settings(seed, epoch_steps)
        arguments = training.build_arguments(self.directory.path, adam_beta1=settings.beta1)
        # A result must not depend on the launch configuration, which may request bf16.
        arguments.mixed_precision = "no"
        task, provenance = self._build_task("validation"), self._build_provenance()
        # The data are identified by the fields of a version 1 fingerprint, so that runs of that version resume.
        hashes = {name: provenance["fingerprints"][0][name] for name in ("long", "short")}
        identity = provenance | {"fingerprints": [{"version": 1} | hashes]}
        with self.directory.lock(settings.get_identity() | {"data": identity}, overwrite=False):
            if self.directory.finished:
                return
            set_seed(seed)
            model = AutoModel.from_config(self._build_config())
            model.config.provenance = provenance

            def validate(model: TsfmPreTrainedModel) -> dict[str, float]:
                return {"loss": _compute_errors(self._compute_sums(model, task))["mse"]}

            create_scheduler = partial(settings.create_scheduler, epoch_steps=epoch_steps)
            trainer = TsfmTrainer(
                model,
                arguments,
                training,
                self.directory,
                batches,
                validate,
                create_scheduler=create_scheduler,
                validate_first=False,
            )
            if trainer.is_fsdp_enabled:
                raise ValueError("Validation needs unsharded weights, so FSDP is not supported. Launch with ddp.yaml.")
            trainer.train_and_save_best()

    def compute_test_scores(self) -> dict[str, Any]:
        """Score the epoch with the best validation error, and plot sample forecasts in the run directory."""
        settings, task = self.settings, self._build_task("test")
        model = load(settings.checkpoint or self.directory.path).with_season(self.data.season)
        validate_model(self.experiment.model, model, PROTOCOL, self.data, "test")
        totals, windows = self._compute_sums(model, task), len(task.origins)
        row = {"windows": windows, **_compute_errors(totals)}
        if settings.drop_last and settings.stride == 1 and windows >= settings.batch_size:
            truncated = _compute_errors(totals, windows - windows % settings.batch_size)
            row |= {f"{metric}_dropped": value for metric, value in truncated.items()}
        self.directory.path.mkdir(parents=True, exist_ok=True)
        draw_samples(model, task, settings.context_length, str(self.experiment), self.directory.path / "forecasts.png")
        return (
            row | {"parameters": model.num_parameters()} | ({} if settings.checkpoint else self._summarize_training())
        )

    def _build_config(self) -> TsfmConfig:
        if "architecture" not in self.settings.model:
            raise ValueError(f"The recipe's {self.experiment.model} needs a model.architecture, or a checkpoint.")
        shape = {"context_length": self.window.context, "prediction_length": self.window.horizon}
        if fixed := sorted(shape.keys() & self.settings.model.keys()):
            raise ValueError(f"Remove model.{fixed[0]}: the experiment's context_length and horizon set the model's.")
        return build_model_config({"num_input_channels": len(self.data.columns)} | self.settings.model | shape)

    def _build_provenance(self) -> dict[str, Any]:
        """Validation rows count as fitted, since they select the epoch."""
        fitted_rows, zeros = (
            self.data.values[: self.data.validation.stop],
            np.zeros(len(self.data.columns), dtype=np.int64),
        )
        keys = pd.DataFrame({"id": "", "target": self.data.columns})
        timeline = Timeline(Frequency(FixedIntervalCalendar(1)), None, zeros, zeros)
        panel = Panel(
            fitted_rows.T.ravel(), np.arange(len(keys) + 1) * len(fitted_rows), keys, timeline, self.data.season
        )
        return add_fingerprint({"benchmark": self.data.name}, panel)

    def _build_task(self, split: str) -> Task:
        split, rows = PROTOCOL.get_scored_rows(self.data, split)
        origins = PROTOCOL.origins(rows, self.experiment.horizon)[:: self.settings.stride]
        return Task(self.data.standardize(), self.experiment.horizon, origins, split, rows)

    def _compute_sums(self, model: TsfmPreTrainedModel, task: Task) -> MetricSums:
        return compute_sums_by_origin(model, task, self.settings.context_length, PROTOCOL.metrics)

    def _summarize_training(self) -> dict[str, Any]:
        state = TrainerState.load_from_json(str(self.directory.path / STATE_FILE))
        errors = list(get_validation_scores(state).values())
        epochs = [entry for entry in state.log_history if "loss" in entry]
        best = errors.index(min(errors))
        early = errors[: 2 * len(errors) // 3]
        stopped_early = state.global_step < state.max_steps
        return {
            "training_loss": epochs[best]["loss"],
            "validation_mse": errors[best],
            "best_epoch": best + 1,
            "epochs": len(errors),
            "converged": stopped_early or (bool(early) and errors[best] > (1 - CONVERGENCE_TOLERANCE) * min(early)),
            "step_seconds": round(get_training_seconds(state, self.settings.batch_size)),
            "hardware": f"{PartialState().num_processes} x {get_device_name()}",
        }


def _compute_errors(totals: MetricSums, windows: int | None = None) -> dict[str, float]:
    """Return the errors over the first `windows` windows; by default, over all."""
    scores = compute_scores({term: values[:windows].sum() for term, values in totals.items()})
    return {metric: float(scores[metric]) for metric in PROTOCOL.metrics}
