"""A fit's schedule: learning-rate cycles until validation stops improving or the time limit is reached."""

import math
import time
from typing import NamedTuple

from torch import nn
from transformers import TrainerControl, TrainerState, TrainingArguments

from ..history import SCORE_KEY
from ..schedule import Deadline, ScheduleCallback
from ..settings import TrainingSettings

# Progress by the clock starts late, so that a fit with time to spare follows its steps alone and is reproducible.
TIME_PROGRESS_OFFSET = 0.05
MAX_WARMUP_FRACTION = 0.05
CYCLE_GROWTH, MIN_IMPROVEMENT = 2, 0.002
MIN_TRAINING_TO_PAUSE_RATIO = 5
SAVE_INTERVAL_SECONDS = 60
LOG_COUNT, DEFAULT_SAVE_COUNT = 50, 5
# The write speed of a slow disk, and the time for small files, the curves and the card.
BYTES_PER_SECOND, MIN_RESULT_SECONDS = 200e6, 0.9


def estimate_result_seconds(model: nn.Module) -> float:
    """Estimate the time that saving `model` as the result of a run takes."""
    return MIN_RESULT_SECONDS + sum(parameter.nbytes for parameter in model.parameters()) / BYTES_PER_SECOND


class Cycle(NamedTuple):
    start_step: int
    step_count: int
    start_time_fraction: float

    def get_progress(self, step: int) -> float:
        return (step - self.start_step) / self.step_count


class FitScheduleCallback(ScheduleCallback):
    """Trains in cycles, each with a short linear warmup and a linear decay of the learning rate to zero.

    The first cycle has `cycle_steps` steps. Within `settings.max_steps` and the deadline, a cycle that improves
    the validation score is followed by a longer one. A cycle that would pass the deadline is compressed to end on it.

    Args:
        validation_count: The validations in each cycle. Those that would take too much of the time are skipped.
        save_last: Whether the last step needs a checkpoint, because a refit follows.
        reserved_validations: The time to keep for forecasts after the fit, in validations.
    """

    def __init__(
        self,
        settings: TrainingSettings,
        deadline: Deadline,
        model: nn.Module,
        cycle_steps: int,
        validation_count: int = 0,
        save_last: bool = False,
        reserved_validations: float = 0,
    ) -> None:
        super().__init__(settings, deadline)
        self.cycle = Cycle(start_step=0, step_count=cycle_steps, start_time_fraction=0)
        self.validation_count, self.save_last = validation_count, save_last
        self.reserved_validations, self.result_seconds = reserved_validations, estimate_result_seconds(model)
        # The optimizer holds two values for each trained weight.
        trained_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
        self.checkpoint_seconds = 3 * trained_bytes / BYTES_PER_SECOND
        self._last_save_time = time.monotonic()

    def restore_state(self, state: TrainerState) -> None:
        super().restore_state(state)
        for entry in state.log_history:
            if "cycle_steps" in entry:
                self.cycle = Cycle(int(entry["step"]), int(entry["cycle_steps"]), entry["time_share"])

    def get_cycle_progress(self, step: int) -> float:
        time_progress = (self.time_fraction - self.cycle.start_time_fraction) / (1 - self.cycle.start_time_fraction)
        return max(self.cycle.get_progress(step), (time_progress - TIME_PROGRESS_OFFSET) / (1 - TIME_PROGRESS_OFFSET))

    def get_lr_multiplier(self, step: int) -> float:
        progress = self.get_cycle_progress(step)
        warmup_progress = (step - self.cycle.start_step + 1) / self.settings.warmup_steps
        return min(max(warmup_progress, progress / MAX_WARMUP_FRACTION), 1) * (1 - progress)

    def get_reserved_seconds(self) -> float:
        validation_seconds = self.validation_seconds * (1 + self.reserved_validations)
        return validation_seconds + self.result_seconds + self.checkpoint_seconds * self.save_last

    def schedule_actions(self, step: int, previous_progress: float, control: TrainerControl) -> None:
        progress = self.get_cycle_progress(step)

        def completes_interval(interval_count: int) -> bool:
            return math.floor(progress * interval_count + 1e-9) > math.floor(previous_progress * interval_count + 1e-9)

        pause_seconds = self.validation_seconds + self.checkpoint_seconds
        training_seconds = time.monotonic() - self._last_save_time
        has_time = self.deadline.remaining_seconds - self.get_reserved_seconds() > 2 * pause_seconds
        is_cheap = has_time and training_seconds > MIN_TRAINING_TO_PAUSE_RATIO * pause_seconds
        is_ahead_of_clock = has_time and progress <= self.cycle.get_progress(step)
        is_due = completes_interval(self.validation_count or DEFAULT_SAVE_COUNT) and (is_ahead_of_clock or is_cheap)
        is_save_due = is_due or (is_cheap and training_seconds > SAVE_INTERVAL_SECONDS)
        control.should_evaluate = bool(self.validation_count) and (control.should_training_stop or is_due)
        control.should_save = self.save_last if control.should_training_stop else is_save_due
        control.should_log = completes_interval(LOG_COUNT)

    def should_save_after_validation(self, state: TrainerState, control: TrainerControl) -> bool:
        return self.save_last or not control.should_training_stop

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if control.should_training_stop and (step_count := self._plan_next_cycle(state)):
            self.cycle = Cycle(state.global_step, step_count, self.time_fraction)
            state.log_history[-1] |= {"cycle_steps": step_count, "time_share": self.time_fraction}
            state.max_steps = self.settings.max_steps
        super().on_evaluate(args, state, control)

    def on_save(self, *_: object, **__: object) -> None:
        super().on_save()
        self._last_save_time = time.monotonic()

    def _plan_next_cycle(self, state: TrainerState) -> int:
        """Return the step count of the next cycle, or 0 if the fit is over."""
        scores = {entry["step"]: entry[SCORE_KEY] for entry in state.log_history if SCORE_KEY in entry}
        previous_best = min(score for step, score in scores.items() if step <= self.cycle.start_step)
        remaining_steps = self.settings.max_steps - state.global_step
        cycle_time, remaining_time = self.time_fraction - self.cycle.start_time_fraction, 1 - self.time_fraction
        if min(scores.values()) >= (1 - MIN_IMPROVEMENT) * previous_best or remaining_time <= cycle_time / 4:
            return 0
        # A cycle takes all the remaining time if it would leave less than its own duration.
        is_last = remaining_time < 2 * CYCLE_GROWTH * cycle_time
        return remaining_steps if is_last else min(CYCLE_GROWTH * self.cycle.step_count, remaining_steps)
