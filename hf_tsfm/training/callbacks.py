"""Trainer callbacks that measure throughput, report progress, and record provenance and the log history."""

import json
import logging
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from accelerate.utils import gather_object
from transformers import PreTrainedConfig, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .distributed import run_on_main_process
from .history import SCORE_KEY, save_history
from .run_directory import RunDirectory
from .schedule import ScheduleCallback

logger = logging.getLogger(__name__)

HISTORY_INTERVAL_SECONDS = 60
LOG_FORMATS = {
    "loss": "loss {:.4f}",
    "windows_per_second": "{:,.0f} windows/s",
    "tokens_per_second": "{:,.0f} tokens/s",
    "model_flop_utilization": "{:.1%} model FLOP utilization",
    "waiting_share": "{:.1%} waiting for data",
    "eval_loss": "validation loss {:.4f}",
    "eval_relative_mae": "MAE {:.3f}",
    SCORE_KEY: "CRPS {:.3f} relative to seasonal naive",
}


class ThroughputMeter:
    """Measures the steps between two log entries. Logging synchronizes with the device, so the wall time is exact."""

    def __init__(self, peak_flops: float | None) -> None:
        self.peak_flops = peak_flops
        self.flops_per_token: float | None = None
        self._start: float | None = None
        self._totals: Counter[str] = Counter()

    def record_step(self, start: float, window_count: int, token_count: float) -> None:
        """Record a step whose batches were requested at `start` and are ready now. Counts are for this process."""
        self._start = self._start or start
        self._totals.update(windows=window_count, tokens=token_count, waiting=time.perf_counter() - start)  # type: ignore[call-overload]

    def pop_metrics(self, process_count: int) -> dict[str, float]:
        seconds = time.perf_counter() - (self._start or 0)
        totals, self._totals, self._start = self._totals, Counter(), None
        metrics = {
            "windows_per_second": process_count * totals["windows"] / seconds,
            "tokens_per_second": process_count * totals["tokens"] / seconds,
            "waiting_share": totals["waiting"] / seconds,
        }
        if self.peak_flops and self.flops_per_token:
            metrics["model_flop_utilization"] = self.flops_per_token * totals["tokens"] / seconds / self.peak_flops
        return metrics


class ReportCallback(TrainerCallback):
    """Logs each entry at level INFO, or else advances a progress bar in percent."""

    def __init__(self, schedule: ScheduleCallback, advance_progress_bar: Callable[[int], object]) -> None:
        self.schedule, self.advance_progress_bar, self._percent = schedule, advance_progress_bar, 0

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        previous_percent, self._percent = self._percent, int(100 * self.schedule.get_progress(state.global_step))
        if state.is_world_process_zero and not logger.isEnabledFor(logging.INFO):
            self.advance_progress_bar(self._percent - previous_percent)

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        entry = state.log_history[-1]
        values = [template.format(entry[key]) for key, template in LOG_FORMATS.items() if key in entry]
        if values and state.is_world_process_zero:
            progress = f"({self._percent}%)" if self.schedule.has_deadline else f"of {state.max_steps}"
            logger.info("Step %d %s: %s", state.global_step, progress, ", ".join(values))


class ProvenanceCallback(TrainerCallback):
    """Keeps `steps` and `windows` (counts by source) of `config.provenance` current for each checkpoint."""

    def __init__(self, config: PreTrainedConfig, run_directory: RunDirectory, source_counts: Counter[str]) -> None:
        self.config, self.run_directory, self.source_counts = config, run_directory, source_counts

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if state.global_step:
            config_file = self.run_directory.get_checkpoint_path(state.global_step) / "config.json"
            self.config.provenance = json.loads(config_file.read_bytes())["provenance"]

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        provenance = self.config.provenance or {}
        counts = sum(gather_object([self.source_counts]), Counter(provenance.get("windows", {})))
        self.config.provenance = provenance | {"steps": state.global_step, "windows": dict(sorted(counts.items()))}
        self.source_counts.clear()


class HistoryCallback(TrainerCallback):
    """Refreshes the log and the curves in `directory` during a run."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._last_write = directory, time.monotonic()

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        def write_history() -> None:
            if time.monotonic() - self._last_write > HISTORY_INTERVAL_SECONDS:
                save_history(state, self.directory)
                self._last_write = time.monotonic()

        run_on_main_process(write_history)
