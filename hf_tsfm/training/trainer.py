"""The `transformers.Trainer` subclass behind pretraining, fitting and the experiments."""

import logging
import math
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast, broadcast_object_list, gather_object, send_to_device
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from transformers import PreTrainedModel, PrinterCallback, Trainer, TrainerCallback, TrainerState, TrainingArguments

from ..backends import apply_training_backend
from ..utils.progress import disable_progress_bars, show_progress
from .callbacks import HistoryCallback, ProvenanceCallback, ReportCallback, ThroughputMeter
from .distributed import run_on_main_process
from .hardware import count_input_values, count_training_flops, get_device_name, get_peak_flops
from .history import STATE_FILE, find_best_step, save_history
from .optimizers import MuonWithAdamW, get_transformer_layers
from .run_directory import RunDirectory
from .schedule import ScheduleCallback
from .settings import TrainingSettings

logger = logging.getLogger(__name__)

# The workers of a fork server, the default on Linux, would outlive a killed run.
WORKER_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
MODEL_FILE_PATTERNS = ("*.py", "model*.safetensors*", "config.json")

Batch = dict[str, Any]


class DivergenceError(ValueError):
    """The weights or their loss are not finite."""


class TsfmTrainer(Trainer):
    """Resumes exactly, saves atomically, and synchronizes with the device only when it logs, validates or saves.

    Args:
        load_batch: A pure function of the batch index and the rank, called in the loader's workers. The index is
            `step * gradient_accumulation_steps + micro_step`. It returns nested dicts and lists of arrays.
        validate: Called on every process. Returns `loss`, and optionally `relative_mae` and `relative_crps`, which
            then select the best step. `map_across_processes` divides its work among the processes.
        prepare_batch: Receives each batch on the device, with its index and the device, and returns the batch to train
            on. Two optional entries of the result are removed: `sources` counts the windows by source, for
            `config.provenance`, and `token_count` replaces the number of patches in all `past_values`.
        compute_loss: From the model and a batch to a scalar. Default: `model(**batch).loss`.
        schedule: Default: the schedule that `settings` describe.
        create_scheduler: Replaces the learning rates of `schedule`.
        validate_first: Whether to validate before the first step.
        dynamic_shapes: With `settings.compile`, whether one graph serves batches of all shapes.
    """

    model: PreTrainedModel

    def __init__(
        self,
        model: PreTrainedModel,
        arguments: TrainingArguments,
        settings: TrainingSettings,
        run_directory: RunDirectory,
        load_batch: Callable[[int, int], Batch],
        validate: Callable[[Any], dict[str, float]],
        *,
        prepare_batch: Callable[[Batch, int, torch.device], Batch] = lambda batch, index, device: batch,
        compute_loss: Callable[[nn.Module, Batch], Tensor] = lambda model, batch: model(**batch).loss,
        schedule: ScheduleCallback | None = None,
        create_scheduler: Callable[[torch.optim.Optimizer], LRScheduler] | None = None,
        validate_first: bool = True,
        dynamic_shapes: bool = False,
    ) -> None:
        self.settings, self.run_directory, self.config = settings, run_directory, model.config
        self.load_batch, self.prepare_batch, self.validate = load_batch, prepare_batch, validate
        self.loss_function, self.scheduler_factory, self.validate_first = (
            compute_loss,
            create_scheduler,
            validate_first,
        )
        self.schedule = schedule or ScheduleCallback(settings)
        self.throughput = ThroughputMeter(settings.peak_flops or get_peak_flops(arguments.device))
        self.source_counts: Counter[str] = Counter()
        self.is_saving = False
        apply_training_backend(model)
        arguments.output_dir = str(run_directory.work_path)
        super().__init__(model, arguments, callbacks=[_CommitCallback(self), self.schedule])
        self.remove_callback(PrinterCallback)
        if settings.compile:
            # The layers share one compiled graph. Compiling the whole model takes ten times as long.
            for layer in get_transformer_layers(model):
                layer.compile(dynamic=dynamic_shapes)
        if self.is_fsdp_enabled:
            # FSDP's bf16 policy would round the series before they are scaled, so autocast replaces it. Only the
            # plugin has this setting: neither `fsdp_config` nor a launch configuration does.
            self.accelerator.state.fsdp_plugin.mixed_precision_policy = None

    def train_and_save_best(self) -> None:
        """Train to the end, and make the checkpoint with the best validation score the result of the run."""
        directory = self.run_directory
        self.add_callback(ProvenanceCallback(self.config, directory, self.source_counts))
        self.add_callback(HistoryCallback(directory.work_path))
        self.train_or_resume()
        best_step = find_best_step(self.state, directory.get_saved_steps())
        assert best_step is not None

        def write_result() -> None:
            with directory.write_result() as staging_directory:
                save_history(self.state, staging_directory)
                for pattern in MODEL_FILE_PATTERNS:
                    for file in directory.get_checkpoint_path(best_step).glob(pattern):
                        shutil.copyfile(file, staging_directory / file.name)

        run_on_main_process(write_result)
        self._log_message(f"The model of step {best_step}, which validated best, is in {directory.path}.")

    def train_or_resume(self) -> None:
        """Train from the last intact checkpoint, or from the start if there is none."""
        run_on_main_process(self.run_directory.remove_damaged_checkpoints)
        checkpoint = None
        if saved_steps := self.run_directory.get_saved_steps():
            checkpoint = self.run_directory.get_checkpoint_path(saved_steps[-1])
            self.state = TrainerState.load_from_json(str(checkpoint / STATE_FILE))
            self.schedule.restore_state(self.state)
            self._log_message(f"Resuming from step {saved_steps[-1]}.")
            # `Trainer.train` would add a step to a finished run.
            if self.schedule.is_finished(self.state):
                return
        self.args.eval_on_start = self.validate_first and not checkpoint
        self._log_message(f"Device: {self.args.world_size} process(es), each on {get_device_name(self.args.device)}.")
        with disable_progress_bars(), show_progress(100, "Training") as advance_progress_bar:
            self.add_callback(ReportCallback(self.schedule, advance_progress_bar))
            try:
                self.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
            # torch reports a failed write as a RuntimeError.
            except (OSError, RuntimeError, SafetensorError) as error:
                if self.is_saving:
                    self.run_directory.remove_incomplete_checkpoint(self.state.global_step)
                    raise self.run_directory.create_write_error(error) from error
                raise

    def create_divergence_error(self, quantity: str) -> DivergenceError:
        return DivergenceError(
            f"The {quantity} is not finite after {self.state.global_step} steps, so training stopped. "
            f"{self.run_directory.describe_last_checkpoint()} Start again with a lower learning_rate."
        )

    def get_train_dataloader(self) -> DataLoader:
        """Return a loader that accelerate has not prepared, since it would split each rank's batches again."""
        worker_count = self.args.dataloader_num_workers
        return DataLoader(
            _BatchDataset(self.load_batch, self._get_batch_index(), self.args.process_index),
            batch_size=None,
            num_workers=worker_count,
            multiprocessing_context=WORKER_START_METHOD if worker_count else None,
            pin_memory=self.args.device.type == "cuda",
            generator=torch.Generator(),
        )

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, None]:
        start, batches, token_count = time.perf_counter(), [], 0.0
        patch_stride = getattr(self.config, "patch_stride", None) or getattr(self.config, "patch_length", 1)
        for index, loaded in enumerate(islice(epoch_iterator, num_batches), self._get_batch_index()):
            if isinstance(loaded, Exception):
                raise loaded
            # Only a copy from pinned memory is safe without blocking.
            batch = self.prepare_batch(send_to_device(loaded, device, device.type == "cuda"), index, device)
            self.source_counts.update(batch.pop("sources", {}))
            token_count += batch.pop("token_count", None) or count_input_values(batch) / patch_stride
            batches.append(batch)
        self.throughput.record_step(start, self.settings.batch_size // self.args.world_size, token_count)
        if self.throughput.peak_flops and self.throughput.flops_per_token is None and token_count:
            with self.accelerator.autocast():
                run_forward = partial(self.loss_function, self.model.train())
                flops = count_training_flops(self.model, lambda: [run_forward(batch) for batch in batches])
            self.throughput.flops_per_token = flops / token_count
        # Dropout depends only on the seed, the step and the rank. Seeding all device types takes a millisecond.
        seed_sequence = np.random.SeedSequence([self.args.seed, self.state.global_step, self.args.process_index])
        set_seed = torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed
        set_seed(int(seed_sequence.generate_state(1)[0]))
        return batches, None

    def compute_loss(self, model: nn.Module, inputs: Batch, *_: object, **__: object) -> Tensor:
        return self.loss_function(model, inputs)

    def autocast_smart_context_manager(self, *_: object, **__: object) -> AbstractContextManager[None]:
        return self.accelerator.autocast()

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None and self.settings.optimizer == "muon":
            decayed_names = self.get_decay_parameter_names(self.model)
            self.optimizer = MuonWithAdamW(self.model, decayed_names, self.args.learning_rate, self.args.weight_decay)
        return super().create_optimizer(model)

    def create_scheduler(self, *_: object, **__: object) -> LRScheduler:
        create_scheduler = self.scheduler_factory or partial(LambdaLR, lr_lambda=self.schedule.get_lr_multiplier)
        assert self.optimizer is not None
        scheduler = create_scheduler(self.optimizer)
        self.lr_scheduler = scheduler  # type: ignore[assignment]
        return scheduler

    def evaluate(self, *_: object, **__: object) -> dict[str, float]:
        start = time.monotonic()
        # BatchNorm statistics differ among ranks. Checkpoints hold those of rank 0.
        broadcast([*self.model.buffers()])
        with torch.compiler.set_stance("force_eager"):
            scores = broadcast_object_list([self.validate(self.model)])[0]
        if not all(map(math.isfinite, scores.values())):
            raise self.create_divergence_error("validation loss")
        metrics = {f"eval_{name}": value for name, value in scores.items()} | {
            "eval_seconds": time.monotonic() - start
        }
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            if not math.isfinite(logs["loss"]):
                raise self.create_divergence_error("training loss")
            logs = logs | self.throughput.pop_metrics(self.args.world_size) | self.schedule.get_log_values()
        super().log(logs, start_time)

    def floating_point_ops(self, inputs: Batch) -> int:
        """Skip the default count, which traverses the model at every step and which nothing reads."""
        return 0

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        # Under FSDP a rank's shard of a parameter can be empty, which `all` accepts and a norm does not.
        shards = [weight.to_local() if hasattr(weight, "to_local") else weight for weight in self.model.parameters()]
        is_finite = torch.stack([shard.isfinite().all() for shard in shards if shard.requires_grad]).all()
        if not all(gather_object([bool(is_finite)])):
            raise self.create_divergence_error("largest weight")
        self.is_saving = True
        if isinstance(self.model, PreTrainedModel):
            super().save_model(output_dir, *args, **kwargs)
        else:
            # By default peft asks the Hub whether the embeddings changed.
            self.model.save_pretrained(output_dir, save_embedding_layers=False)

    def _get_batch_index(self) -> int:
        return self.state.global_step * self.args.gradient_accumulation_steps

    def _log_message(self, message: str) -> None:
        if self.is_world_process_zero():
            logger.info("%s", message)


@dataclass
class _CommitCallback(TrainerCallback):
    """Marks each checkpoint as complete, and keeps the previous one and the best one beside it."""

    trainer: TsfmTrainer

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        directory = self.trainer.run_directory
        kept_steps = [*directory.get_saved_steps()[-1:], find_best_step(state) or state.global_step]
        self.trainer.accelerator.wait_for_everyone()
        run_on_main_process(lambda: directory.commit_checkpoint(state.global_step, kept_steps))
        self.trainer.is_saving = False


@dataclass(eq=False)
class _BatchDataset(IterableDataset):
    """The infinite sequence of one rank's batches from `first_index`, interleaved among the loader's workers."""

    load_batch: Callable[[int, int], Batch]
    first_index: int
    rank: int

    def __iter__(self) -> Iterator[Batch | Exception]:
        worker = get_worker_info()
        offset, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        try:
            for index in count(self.first_index + offset, stride):
                yield self.load_batch(index, self.rank)
        except (ValueError, OSError) as error:
            # The loader would wrap the message of an error raised in a worker in a traceback.
            yield error
