"""A fit's default model sizes, batch size and learning rate, from its data and time limit.

They assume a nominal speed and never a measured one, so that a resumed fit makes the same choices. The schedule
compensates for the difference.
"""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import numpy as np
import torch

from ...data.tables import TableOptions
from ...data.windows import Window
from ...models import ARCHITECTURES, TsfmConfig, TsfmPreTrainedModel
from ...models.patching import round_up
from ..settings import UNLIMITED_STEPS, TrainingSettings
from .arguments import DEFAULT_TIME_LIMIT, FitArguments
from .fine_tuning import needs_new_head
from .series import MIN_HISTORY, FitSeries
from .validation import ValidationSize

DEFAULT_LEVELS = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95)
CPU_MULTIPLY_ADDS_PER_SECOND, ACCELERATOR_SPEEDUP = 1e11, 20
SCRATCH_CONTEXT_LENGTH, PATCH_COUNT = 336, 16
MAX_ALIGNED_PATCH_LENGTH = 24
MAX_BATCH_VALUES = 100_000_000
NEGATED_FRACTION = 0.4
FIRST_CYCLE_EPOCHS, MIN_CYCLE_STEPS = 3, 300
MAX_VALIDATION_COUNT, MAX_VALIDATION_WINDOWS, VALIDATION_TIME_FRACTION = 10, 1024, 0.03
REFIT_FRACTION = 0.2
# These are divided by the model's hidden size.
FINE_TUNING_LEARNING_RATES = {"full": 0.02, "lora": 0.2, "head_only": 0.1}


@dataclass(frozen=True)
class ArchitectureDefaults:
    """How an architecture is trained. The values were selected on the validation rows of short fits.

    Args:
        context_multiplier: The context, in horizons or seasons. It spans at least two seasons.
        width_multiplier: The hidden size, relative to that of a transformer on patches.
        step_cost: For a network that runs at every step of the context, the multiply-adds that take as long as one
            parameter does there.
        aligns_patches: Whether the patch length should divide the season length.
        update_fraction: The fraction of its change in the weights that a full fine-tune prefers to keep.
    """

    context_multiplier: int = 8
    width_multiplier: int = 1
    learning_rate: float = 2e-3
    batch_size: int = 64
    step_cost: int | None = None
    optimizer: Literal["adamw", "muon"] = "adamw"
    aligns_patches: bool = False
    fine_tuning_context_length: int = 512
    update_fraction: float = 1.0
    config_fields: dict[str, Any] = field(default_factory=dict)


ARCHITECTURE_DEFAULTS = {
    # CATS must learn to copy a season through attention, which regularization and AdamW's updates make slow.
    "cats": ArchitectureDefaults(
        width_multiplier=2,
        learning_rate=6e-3,
        optimizer="muon",
        aligns_patches=True,
        config_fields={"dropout": 0.0, "query_mask_start": 0.0, "query_mask_end": 0.0, "mean_loss_weight": 0.1},
    ),
    "dlinear": ArchitectureDefaults(learning_rate=5e-4),
    "nhits": ArchitectureDefaults(3, width_multiplier=8, learning_rate=3e-4, config_fields={"dropout": 0.3}),
    "autoformer": ArchitectureDefaults(1, learning_rate=5e-3, batch_size=32, step_cost=12),
    "fedformer": ArchitectureDefaults(1, learning_rate=2e-2, batch_size=32, step_cost=4),
    "timesfmx": ArchitectureDefaults(fine_tuning_context_length=1024, update_fraction=0.7),
    "tft": ArchitectureDefaults(
        2, learning_rate=5e-3, batch_size=32, step_cost=5, config_fields={"num_hidden_layers": 1}
    ),
}


@dataclass(frozen=True)
class FitHyperparameters:
    """`cycle_steps` is the length of the first cycle. With `head_first`, that starts with the head alone."""

    settings: TrainingSettings
    cycle_steps: int
    window: Window
    validation_size: ValidationSize
    validation_count: int
    head_first: bool
    negated_fraction: float
    update_fraction: float


def build_scratch_config(
    architecture: str, data: FitSeries, arguments: FitArguments, options: TableOptions, device: torch.device
) -> TsfmConfig:
    """Return a config of `architecture`, sized for the data and the time limit."""
    horizon, season, defaults = arguments.horizon, data.season_length, _get_defaults(architecture)
    context_length = min(
        max(defaults.context_multiplier * horizon, max(defaults.context_multiplier, 2) * season, 64),
        max(SCRATCH_CONTEXT_LENGTH, 2 * horizon, 2 * season),
    )
    context_length = options.context_length or max(min(context_length, data.typical_length // 2), MIN_HISTORY)
    patch_length = min(max(math.ceil(context_length / PATCH_COUNT), 4), context_length)
    if defaults.aligns_patches:
        lengths = range(max(patch_length // 4, 4), min(MAX_ALIGNED_PATCH_LENGTH, context_length // 2) + 1)
        patch_length = max((length for length in lengths if season % length == 0), default=patch_length)
    value_count, cpu_seconds = (
        data.training_lengths.sum(),
        _get_budget(arguments, device) / CPU_MULTIPLY_ADDS_PER_SECOND,
    )
    hidden_size = defaults.width_multiplier * min(
        16 if value_count < 5_000 else 32 if value_count < 200_000 else 64 if value_count < 2_000_000 else 128,
        32 if cpu_seconds < 120 else 64 if cpu_seconds < 1200 else 128,
    )
    sizes = {
        "hidden_size": hidden_size,
        "intermediate_size": 2 * hidden_size,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "dropout": 0.1,
        "patch_length": patch_length,
        "patch_stride": patch_length,
        **defaults.config_fields,
    }
    config_class: Any = ARCHITECTURES[architecture].config_class
    field_names = {field.name for field in fields(config_class)}
    levels = {*DEFAULT_LEVELS, *(round(level, 7) for level in options.quantile_levels or ())}
    if "flip_invariance" in field_names:
        levels |= {round(1 - level, 7) for level in levels}
    return config_class(
        context_length=options.context_length or round_up(context_length, patch_length),
        prediction_length=horizon,
        quantile_levels=None if options.quantile_levels == () else sorted(levels),
        **{name: size for name, size in sizes.items() if name in field_names},
    )


def select_hyperparameters(
    model: TsfmPreTrainedModel, method: str, data: FitSeries, arguments: FitArguments, options: TableOptions
) -> FitHyperparameters:
    config, capabilities, is_scratch = model.config, model.capabilities, method == "scratch"
    defaults, budget = _get_defaults(config.model_type), _get_budget(arguments, model.device)
    context_length = min(options.context_length or config.context_length, config.context_length)
    patch_stride = getattr(config, "patch_stride", None) or getattr(config, "patch_length", context_length)
    variate_count = len(data.roles) if capabilities.variates == "any" else 1
    cost_per_step = model.num_parameters() * (defaults.step_cost or 1 / patch_stride) * variate_count
    window_count, validated_steps = (
        int(data.training_lengths.sum()),
        VALIDATION_TIME_FRACTION * budget // cost_per_step,
    )
    max_length = context_length
    if not (capabilities.has_fixed_window or is_scratch):
        # Windows are padded to the context, so a few long series must not set it.
        window_length = min(int(data.training_lengths.max()), options.context_length or 2 * data.typical_length)
        max_length = min(context_length, round_up(window_length, patch_stride))
        context_length = min(options.context_length or defaults.fine_tuning_context_length, max_length)
    history_length = min(4 * context_length, max_length)
    count = int(np.clip(validated_steps // history_length, 16, MAX_VALIDATION_WINDOWS))
    validation_size = ValidationSize(count, count, history_length)
    if capabilities.supports_prefix_sharing and not is_scratch:
        # Each patch is a training window of its own, and one forward pass serves many validation cutoffs.
        window_count //= math.ceil(context_length / patch_stride)
        span = history_length + int((data.lengths - data.validation_starts).max())
        if span <= min(options.context_length or math.inf, config.context_length) and not data.is_categorical.any():
            count = int(np.clip(validated_steps // (2 * span), 4, MAX_VALIDATION_WINDOWS))
            validation_size = ValidationSize(
                count, min(16 * count, MAX_VALIDATION_WINDOWS), history_length, patch_stride
            )

    # A backward pass costs two forward passes.
    affordable_windows = budget / (3 * cost_per_step * context_length)
    batch_size = int(np.clip(2 ** math.floor(math.log2(affordable_windows / 200)), 4, defaults.batch_size))
    batch_size, window = arguments.batch_size or batch_size, Window(context_length, arguments.horizon)
    if (batch_values := batch_size * window.length * len(data.roles)) > MAX_BATCH_VALUES:
        raise ValueError(
            f"batch_size={batch_size:,} windows of context_length={context_length:,} make {batch_values:,} values, "
            f"and the maximum is {MAX_BATCH_VALUES:,}. Reduce either."
        )
    cycle_steps = arguments.max_steps or max(FIRST_CYCLE_EPOCHS * window_count // batch_size, MIN_CYCLE_STEPS)
    affordable_steps = math.inf if math.isinf(arguments.allowed_seconds) else affordable_windows // batch_size
    head_first = method == "full" and needs_new_head(model, arguments.horizon)
    learning_rate = defaults.learning_rate
    if not is_scratch:
        scaled_rate = FINE_TUNING_LEARNING_RATES["head_only" if head_first else method]
        learning_rate = min(learning_rate, scaled_rate / getattr(config, "hidden_size", 64))
    settings = TrainingSettings(
        seed=arguments.seed,
        max_steps=arguments.max_steps or UNLIMITED_STEPS,
        batch_size=batch_size,
        optimizer=defaults.optimizer if is_scratch else "adamw",
        learning_rate=arguments.learning_rate or learning_rate,
        weight_decay=0.05 if is_scratch else 0,
        warmup_steps=int(np.clip(cycle_steps // 20, 1, 50)),
    )
    validation_count = int(np.clip(min(cycle_steps, affordable_steps) // 10, 1, MAX_VALIDATION_COUNT))
    # A covariate's effect has a direction, which negation would blur.
    negates = is_scratch and not (any(config.feature_counts) or data.roles.any()) and config.scaling != "none"
    return FitHyperparameters(
        settings,
        cycle_steps,
        window,
        validation_size,
        validation_count,
        head_first,
        NEGATED_FRACTION * negates,
        defaults.update_fraction if method == "full" else 1,
    )


def derive_refit_settings(settings: TrainingSettings, best_step: int) -> TrainingSettings:
    """Return the settings of a shorter run at half the learning rate, which continues from the best weights."""
    steps = max(round(best_step * REFIT_FRACTION / (1 - REFIT_FRACTION)), 1)
    changes = {"max_steps": steps, "learning_rate": settings.learning_rate / 2, "warmup_steps": max(steps // 10, 1)}
    return settings.model_copy(update=changes)


def _get_defaults(architecture: str) -> ArchitectureDefaults:
    return ARCHITECTURE_DEFAULTS.get(architecture.removeprefix("tsfm_"), ArchitectureDefaults())


def _get_budget(arguments: FitArguments, device: torch.device) -> float:
    """Return the multiply-adds that the time limit allows at the nominal speed."""
    speed = CPU_MULTIPLY_ADDS_PER_SECOND * (1 if device.type == "cpu" else ACCELERATOR_SPEEDUP)
    return (arguments.time_limit or DEFAULT_TIME_LIMIT) * speed
