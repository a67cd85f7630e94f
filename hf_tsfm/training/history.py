"""Select the best step from a run's log history, decide on early stopping, and save the log and its curves."""

import math
from collections.abc import Collection
from pathlib import Path

from transformers import TrainerState

from ..utils.files import atomic_write

STATE_FILE, CURVES_FILE = "trainer_state.json", "loss.png"
SCORE_KEY = "eval_relative_crps"


def get_validation_scores(state: TrainerState) -> dict[int, float]:
    """Return the score of each validation after step 0: the relative CRPS, or the loss in a run without one."""
    scores = ((int(entry["step"]), entry.get(SCORE_KEY, entry.get("eval_loss"))) for entry in state.log_history)
    return {step: score for step, score in scores if step and score is not None}


def find_best_step(state: TrainerState, steps: Collection[int] | None = None) -> int | None:
    """Return the one of `steps` with the lowest score. Steps with a higher MAE than step 0 rank last."""
    scores = {step: score for step, score in get_validation_scores(state).items() if steps is None or step in steps}
    errors = {entry["step"]: entry["eval_relative_mae"] for entry in state.log_history if SCORE_KEY in entry}
    return min(scores, key=lambda step: (errors.get(step, 0) > errors.get(0, math.inf), scores[step]), default=None)


def should_stop_early(state: TrainerState, early_stopping_patience: int | None) -> bool:
    """Whether the best step is followed by `early_stopping_patience` validations."""
    best_step = find_best_step(state) or 0
    return sum(step > best_step for step in get_validation_scores(state)) >= (early_stopping_patience or math.inf)


def get_training_seconds(state: TrainerState, batch_size: int) -> float:
    """Return the time spent in training steps across all resumptions, without validation and saving."""
    seconds, previous_step = 0.0, 0
    for entry in state.log_history:
        if "windows_per_second" in entry:
            seconds += (entry["step"] - previous_step) * batch_size / entry["windows_per_second"]
            previous_step = int(entry["step"])
    return seconds


def save_history(state: TrainerState, directory: Path) -> None:
    """Write the log and its curves into `directory`."""
    with atomic_write(directory / STATE_FILE) as temporary_path:
        state.save_to_json(str(temporary_path))
    with atomic_write(directory / CURVES_FILE) as temporary_path:
        draw_curves(state, temporary_path)


def draw_curves(state: TrainerState, path: Path) -> None:
    """Plot the losses and the relative validation errors, whichever the log has."""
    from matplotlib.figure import Figure

    panels = {"Loss": {"loss": "training", "eval_loss": "validation"}}
    if any(SCORE_KEY in entry for entry in state.log_history):
        panels["Validation error, relative to seasonal naive"] = {"eval_relative_mae": "MAE", SCORE_KEY: "CRPS"}
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (title, labels) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for key, label in labels.items():
            if points := {entry["step"]: entry[key] for entry in state.log_history if key in entry}:
                axes.plot([*points], [*points.values()], "-" if key == "loss" else "o-", label=label, markersize=3)
        if SCORE_KEY in labels:
            axes.axhline(1, color="grey", linestyle=":", label="seasonal naive")
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)
