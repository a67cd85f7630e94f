"""The two training phases of a fit: selecting the best step on validation rows, and refitting on all rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerState

from ...data.windows import WindowSampler
from ...models import TsfmPreTrainedModel
from ...utils.messages import warn_user
from ...utils.progress import disable_progress_bars
from ..history import SCORE_KEY, find_best_step
from ..run_directory import RunDirectory
from ..schedule import Deadline
from ..trainer import Batch, DivergenceError, TsfmTrainer
from .covariates import BatchBuilder
from .fine_tuning import is_head
from .hyperparameters import FitHyperparameters
from .schedule import FitScheduleCallback
from .validation import ValidationSet

HEAD_FIRST_FRACTION = 1 / 3
# A run whose last validation score exceeds the initial one by this factor has diverged, although it is finite.
DIVERGENCE_FACTOR = 2


@dataclass
class TrainingPhase:
    """Trains `model` in place."""

    model: Any
    method: str
    hyperparameters: FitHyperparameters
    directory: RunDirectory
    sampler: WindowSampler
    build_batch: BatchBuilder
    deadline: Deadline

    def train_and_load_best(
        self, initial_model: TsfmPreTrainedModel, validation_set: ValidationSet, save_last: bool
    ) -> tuple[int, TrainerState]:
        """Return the best step, whose weights `model` then has, and the log.

        Step 0 is scored on `initial_model`. It is returned unless the best step is at least as good on both scores.
        """

        def validate(model: Any) -> dict[str, float]:
            if not trainer.state.global_step:
                return validation_set.score_model(initial_model)
            try:
                return validation_set.score_model(model)
            except ValueError as error:
                # The initial model forecast the same windows, so the weights are the cause.
                raise trainer.create_divergence_error("forecast") from error

        trainer = self._create_trainer(
            validate,
            validation_count=self.hyperparameters.validation_count,
            save_last=save_last,
            reserved_validations=self.deadline.forecast_count / len(validation_set)
            + (self.hyperparameters.update_fraction < 1),
        )
        unsaved_steps, divergence = set(), None
        try:
            trainer.train_or_resume()
            unsaved_steps = {trainer.state.global_step} - {*self.directory.get_saved_steps()}
        except DivergenceError as error:
            divergence = error
        best_step = find_best_step(trainer.state, {*self.directory.get_saved_steps(), *unsaved_steps}) or 0
        entries = {entry["step"]: entry for entry in trainer.state.log_history if SCORE_KEY in entry}
        if best_step and all(entries[best_step][key] <= entries[0][key] for key in ("eval_mase", "eval_crps")):
            if best_step not in unsaved_steps:
                self._load_weights(best_step)
        elif divergence and (self.method == "scratch" or self.directory.is_overwriting or not entries):
            raise divergence
        elif (
            self.directory.is_overwriting
            and entries[max(entries)][SCORE_KEY] > DIVERGENCE_FACTOR * entries[0][SCORE_KEY]
        ):
            raise DivergenceError(
                f"Training diverged at learning_rate={self.hyperparameters.settings.learning_rate:g}, so the previous "
                f"run in {self.directory.path} was kept. Start again with a lower learning_rate."
            )
        else:
            best_step = 0
        if divergence:
            warn_user(f"Training diverged within {trainer.state.global_step:,} steps. Lower learning_rate.")
        return best_step, trainer.state

    def train_without_validation(self) -> int:
        """Return the number of steps taken."""
        trainer = self._create_trainer(lambda _: {})
        trainer.train_or_resume()
        return trainer.state.global_step

    def _create_trainer(self, validate: Callable[[Any], dict[str, float]], **schedule_options: Any) -> TsfmTrainer:
        settings, head_first = self.hyperparameters.settings, self.hyperparameters.head_first
        arguments = settings.build_arguments(self.directory.work_path, use_cpu=self.model.device.type == "cpu")
        if arguments.world_size > 1:
            raise ValueError("fit runs in one process. Start it without `accelerate launch`, or use pretrain.")
        cycle_steps = self.hyperparameters.cycle_steps
        schedule = FitScheduleCallback(settings, self.deadline, self.model, cycle_steps, **schedule_options)
        batch_norms = [module for module in self.model.modules() if isinstance(module, nn.BatchNorm1d)]
        body_parameters = [parameter for name, parameter in self.model.named_parameters() if not is_head(name)]

        def is_body_frozen(step: int) -> bool:
            is_first_cycle = schedule.cycle.start_step == 0
            return head_first and is_first_cycle and schedule.get_cycle_progress(step) < HEAD_FIRST_FRACTION

        def get_lr_multiplier(step: int) -> float:
            return schedule.get_lr_multiplier(step) * (0.5 if head_first and not is_body_frozen(step - 1) else 1)

        def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
            is_frozen = is_body_frozen(trainer.state.global_step)
            for parameter in body_parameters if head_first else ():
                parameter.requires_grad_(not is_frozen)
            # Running statistics are part of the frozen weights.
            for batch_norm in batch_norms if is_frozen or self.method in ("lora", "head_only") else ():
                batch_norm.eval()
            return model(**batch).loss

        def load_batch(index: int, rank: int) -> Batch:
            batch = self.build_batch(self.sampler.sample_batch(index, rank))
            # MPS has no float64.
            dtype = np.float32 if arguments.device.type == "mps" else np.float64
            return {
                name: array.astype(dtype, copy=False) if array.dtype == float else array
                for name, array in batch.items()
            }

        trainer = TsfmTrainer(
            self.model,
            arguments,
            settings,
            self.directory,
            load_batch,
            validate,
            compute_loss=compute_loss,
            schedule=schedule,
            create_scheduler=lambda optimizer: LambdaLR(optimizer, get_lr_multiplier),
            validate_first=bool(schedule.validation_count),
        )
        return trainer

    def _load_weights(self, step: int) -> None:
        checkpoint = self.directory.get_checkpoint_path(step)
        if self.method == "lora":
            self.model.load_adapter(str(checkpoint), "default", is_trainable=True)
        else:
            with disable_progress_bars():
                self.model.load_state_dict(type(self.model).from_pretrained(checkpoint).state_dict())
