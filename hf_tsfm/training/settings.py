"""The recipe fields that configure the trainer, and their conversion to `TrainingArguments`."""

import os
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate.utils import parse_flag_from_env
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from ..data.corpus.settings import Names, Seed, Settings

# These do not affect the weights, so they may change when a run is resumed.
REPORTING_FIELDS = {
    "save_steps",
    "logging_steps",
    "report_to",
    "activation_checkpointing",
    "ddp_timeout",
    "peak_flops",
}
UNLIMITED_STEPS = 10**9


class SingleDeviceArguments(TrainingArguments):
    """Uses one GPU per process: the replicas of `DataParallel` expose no parameters, and the networks read them."""

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


class TrainingSettings(Settings):
    """Described in docs/pretraining.md."""

    seed: Seed = 0
    max_steps: PositiveInt = 1000
    time_limit: PositiveFloat | None = None
    batch_size: PositiveInt = 64
    gradient_accumulation_steps: PositiveInt = 1
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.05
    max_grad_norm: NonNegativeFloat = 1.0
    schedule: Literal["cosine", "linear", "constant", "warmup_stable_decay"] = "cosine"
    warmup_steps: NonNegativeFloat = 0.05
    bf16: bool = False
    compile: bool = False
    activation_checkpointing: bool = False
    workers: NonNegativeInt = 0
    eval_steps: PositiveInt = 200
    patience: PositiveInt | None = None
    save_steps: PositiveInt = 200
    logging_steps: PositiveInt = 50
    report_to: Names = Field(default_factory=list)
    ddp_timeout: PositiveInt = 1800
    peak_flops: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _remove_default_step_limit(cls, values: Any) -> Any:
        """`time_limit` without `max_steps` is the only limit."""
        has_time_limit = isinstance(values, dict) and values.get("time_limit")
        return {"max_steps": UNLIMITED_STEPS} | values if has_time_limit else values

    def build_arguments(self, output_dir: Path, use_cpu: bool = False, **overrides: Any) -> TrainingArguments:
        """Return the settings as `Trainer` takes them. This initializes the process group of a distributed launch."""
        if missing := sorted(set(self.report_to) - set(get_available_reporting_integrations())):
            raise ValueError(f"report_to={missing[0]!r} is not an installed tracker. Install it first.")
        has_accelerator = torch.accelerator.is_available()
        if not has_accelerator and _is_gpu_launch():
            raise ValueError(
                f"The launch is configured for GPUs, but torch {torch.__version__} finds none. Check the driver and "
                "CUDA_VISIBLE_DEVICES, or set ACCELERATE_USE_CPU=true (--cpu for one process) to train on the CPU."
            )
        arguments = SingleDeviceArguments(
            output_dir=str(output_dir),
            use_cpu=use_cpu or not has_accelerator,
            seed=self.seed,
            max_steps=self.max_steps,
            gradient_accumulation_steps=self.gradient_accumulation_steps,
            learning_rate=self.learning_rate,
            weight_decay=self.weight_decay,
            max_grad_norm=self.max_grad_norm,
            bf16=self.bf16,
            activation_checkpointing=self.activation_checkpointing,
            dataloader_num_workers=self.workers,
            report_to=self.report_to,
            ddp_timeout=self.ddp_timeout,
            # `ScheduleCallback` decides when to log, validate and save.
            logging_strategy="no",
            save_strategy="no",
            # The filter synchronizes with the device at every step, and would hide a non-finite loss.
            logging_nan_inf_filter=False,
            ignore_data_skip=True,
            disable_tqdm=True,
            **overrides,
        )
        batch_count = arguments.world_size * self.gradient_accumulation_steps
        if self.batch_size % batch_count:
            raise ValueError(
                f"batch_size={self.batch_size} is the number of windows in a step, so it must be a multiple of "
                f"{batch_count}: {arguments.world_size} process(es) times gradient_accumulation_steps."
            )
        arguments.per_device_train_batch_size = self.batch_size // batch_count
        return arguments


def _is_gpu_launch() -> bool:
    """Whether `accelerate launch` or `torchrun` set up several ranks or mixed precision without selecting the CPU."""
    uses_gpu_options = "LOCAL_RANK" in os.environ or (
        "ACCELERATE_USE_CPU" in os.environ and os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
    )
    return uses_gpu_options and not parse_flag_from_env("ACCELERATE_USE_CPU")
