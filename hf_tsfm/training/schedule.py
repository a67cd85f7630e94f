"""A run's progress by steps or by the clock, and the learning rate, logging, validation and saving that follow it."""

import math
import time
from dataclasses import dataclass
from typing import Self, cast

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .history import find_best_step, should_stop_early
from .settings import TrainingSettings

FINAL_DECAY_FRACTION = 0.25
# From the fraction of the run after warmup to the multiplier of the learning rate.
DECAY_FUNCTIONS = {
    "cosine": lambda fraction: 0.5 * (1 + math.cos(math.pi * fraction)),
    "linear": lambda fraction: 1 - fraction,
    "constant": lambda fraction: 1.0,
    "warmup_stable_decay": lambda fraction: min((1 - fraction) / FINAL_DECAY_FRACTION, 1.0),
}


@dataclass(frozen=True)
class Deadline:
    """The `time.monotonic()` at which work must end, and the number of forecasts to make with the model by then."""

    timestamp: float
    forecast_count: int = 0

    @property
    def remaining_seconds(self) -> float:
        return self.timestamp - time.monotonic()

    def take_fraction(self, fraction: float, forecast_count: int = 0) -> Self:
        """Return the deadline of a first phase, which may use `fraction` of the remaining time."""
        return type(self)(time.monotonic() + fraction * self.remaining_seconds, forecast_count)


class ScheduleCallback(TrainerCallback):
    """Ends a run at `max_steps`, at `deadline` or by early stopping, whichever comes first.

    Without a deadline, every decision depends on the step and the log alone, so a resumed run repeats an uninterrupted
    one. With one, the log records the fraction of the time used, and a resumed run gets only the remainder.
    """

    def __init__(self, settings: TrainingSettings, deadline: Deadline | None = None) -> None:
        self.settings = settings
        self.deadline = deadline or Deadline(time.monotonic() + (settings.time_limit or math.inf))
        self.has_deadline = math.isfinite(self.deadline.timestamp)
        self.time_fraction = self._resumed_time_fraction = 0.0
        self.validation_seconds = self.checkpoint_seconds = 0.0
        self._first_step_end: float | None = None
        self._clock_group: torch.distributed.ProcessGroup | None = None

    def restore_state(self, state: TrainerState) -> None:
        """Continue from the log of a checkpoint, whose `time_limit` may have been lower."""
        for entry in state.log_history:
            self.validation_seconds = entry.get("eval_seconds", self.validation_seconds)
            if "time_share" in entry:
                limit_ratio = entry.get("time_limit", 0) / self.settings.time_limit if self.settings.time_limit else 1
                self.time_fraction = self._resumed_time_fraction = entry["time_share"] * limit_ratio

    def get_log_values(self) -> dict[str, float]:
        """Return what `restore_state` reads."""
        values = {"time_share": self.time_fraction} if self.has_deadline else {}
        return values | ({"time_limit": self.settings.time_limit} if self.settings.time_limit else {})

    def get_progress(self, step: int) -> float:
        return max(step / self.settings.max_steps, self.time_fraction)

    def get_cycle_progress(self, step: int) -> float:
        """Return the progress of the current learning-rate cycle. By default the run is one cycle."""
        return self.get_progress(step)

    def is_finished(self, state: TrainerState) -> bool:
        return self.get_cycle_progress(state.global_step) >= 1 or should_stop_early(state, self.settings.patience)

    def get_lr_multiplier(self, step: int) -> float:
        """Return the learning rate as a fraction of its peak. `warmup_steps` below 1 is a fraction of the run."""
        max_steps, warmup = self.settings.max_steps, self.settings.warmup_steps
        warmup_steps, warmup_fraction = (int(warmup), 0) if warmup >= 1 else (math.ceil(warmup * max_steps), warmup)
        warmup_progress = max(step / warmup_steps if warmup_steps else 1, self.time_fraction / (warmup_fraction or 1))
        decay_progress = max(
            (step - warmup_steps) / max(max_steps - warmup_steps, 1),
            (self.time_fraction - warmup_fraction) / (1 - warmup_fraction),
            0,
        )
        return min(warmup_progress, 1) * DECAY_FUNCTIONS[self.settings.schedule](decay_progress)

    def get_reserved_seconds(self) -> float:
        """Return the time needed after the last step."""
        return self.validation_seconds + self.checkpoint_seconds

    def schedule_actions(self, step: int, previous_progress: float, control: TrainerControl) -> None:
        """Set `should_log`, `should_evaluate` and `should_save` of `control`."""
        control.should_evaluate = control.should_training_stop or step % self.settings.eval_steps == 0
        control.should_save = control.should_training_stop or step % self.settings.save_steps == 0
        control.should_log = step % self.settings.logging_steps == 0

    def should_save_after_validation(self, state: TrainerState, control: TrainerControl) -> bool:
        return control.should_save or control.should_training_stop or find_best_step(state) == state.global_step

    def on_train_begin(self, args: TrainingArguments, *_: object, **__: object) -> None:
        if args.world_size > 1 and self.has_deadline:
            # All ranks follow the clock of rank 0. Gloo sends it without synchronizing with the device.
            self._clock_group = cast("torch.distributed.ProcessGroup", torch.distributed.new_group(backend="gloo"))

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._step_start = time.monotonic()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        step = state.global_step
        previous_progress = self.get_cycle_progress(step - 1)
        self._update_time_fraction()
        control.should_training_stop = self.get_cycle_progress(step) >= 1
        if control.should_training_stop:
            state.max_steps = step
        self.schedule_actions(step, previous_progress, control)
        # Logging checks that the loss is finite, and records the time for a checkpoint.
        control.should_log |= control.should_evaluate or control.should_save or control.should_training_stop

    def on_log(self, *_: object, **__: object) -> None:
        self._last_log_time = time.monotonic()

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.validation_seconds = state.log_history[-1]["eval_seconds"]
        if state.global_step:
            control.should_training_stop = self.is_finished(state)
            control.should_save = self.should_save_after_validation(state, control)

    def on_save(self, *_: object, **__: object) -> None:
        self.checkpoint_seconds = time.monotonic() - self._last_log_time

    def _update_time_fraction(self) -> None:
        # The first step includes start-up and compilation, so the schedule spans the time after it.
        now = time.monotonic()
        self._first_step_end = self._first_step_end or now
        step_seconds = 0 if self.settings.compile else now - self._step_start
        remaining = self.deadline.remaining_seconds - self.get_reserved_seconds() - step_seconds
        elapsed = now - self._first_step_end
        fraction = self._resumed_time_fraction + elapsed / (elapsed + remaining) if remaining > 0 else 1
        if self._clock_group is not None:
            shared_fraction = torch.tensor(fraction, dtype=torch.float64)
            torch.distributed.broadcast(shared_fraction, src=0, group=self._clock_group)
            fraction = float(shared_fraction.numpy())
        self.time_fraction = min(max(self.time_fraction, fraction), 1)
