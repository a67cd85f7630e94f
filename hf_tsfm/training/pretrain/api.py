"""`hf_tsfm.pretrain`: build a recipe's model, batches and validation, and pass them to the trainer."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from transformers import AutoModel, TrainingArguments, set_seed

from ...checkpoints.loading import load
from ...data import fingerprint
from ...data.corpus.batches import MixtureBatches
from ...data.corpus.mixture import Mixture, plan_mixture
from ...data.corpus.validation_windows import build_validation_sources
from ...data.windows import Window
from ...hub.card_metadata import METADATA_FILE
from ...hub.cards import write_card
from ...models import TsfmConfig, TsfmPreTrainedModel
from ...utils.arguments import validate_booleans
from ...utils.digests import compute_json_digest
from ...utils.messages import format_list
from ..card_metadata import build_pretraining_metadata
from ..distributed import run_on_main_process
from ..pushing import PushSettings
from ..run_directory import RunDirectory
from ..settings import REPORTING_FIELDS
from ..trainer import TsfmTrainer
from .recipe import Recipe, load_recipe
from .validation import Validation

logger = logging.getLogger(__name__)

# These hold paths and users' names. A run's identity has digests of the data and the weights that they refer to.
LOCATION_FIELDS = {"data_root", "include", "exclude", "weights", "held_out", "cache_gb", "init_checkpoint"}
# These enter a run's identity only if they are set, since format 1 has none of them.
OPTIONAL_FIELDS = {"shapes", "gap_share", "negation_share"}


def pretrain(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    output_dir: str | os.PathLike[str],
    overwrite: bool = False,
    **fields: object,
) -> TsfmPreTrainedModel:
    """Train a model on a corpus and synthetic series, save it in `output_dir`, and return it.

    `recipe` is a YAML file or a mapping, and `fields` override it; with neither, a small TimesFM trains on synthetic
    series. The same call resumes an unfinished run, and a higher `max_steps` or `time_limit` extends a finished one.
    Other changes are refused unless `overwrite` is set.
    """
    validate_booleans(overwrite=overwrite)
    settings, directory = load_recipe(recipe, fields), RunDirectory(output_dir)
    arguments = settings.build_arguments(directory.path)
    # Only one process lists the corpus, since the Hub limits the rate of API calls.
    mixtures: list[Mixture | None] = []
    run_on_main_process(lambda: mixtures.append(plan_mixture(settings)))
    mixture = broadcast_object_list(mixtures or [None])[0]
    has_user_data = not all(subset.is_public for subset in (*mixture.probabilities, *mixture.held_out))
    run_on_main_process(lambda: settings.validate_push(directory.path, has_user_data))
    model = _create_model(settings)
    config, identity = model.config, _build_identity(settings, mixture, model, arguments.world_size)
    config.provenance = _build_provenance(mixture, config.provenance)
    batches = _create_batches(settings, config, mixture, arguments)
    # Reading precedes any write, so that an unreadable corpus leaves an existing run intact.
    window, max_variates = Window(config.context_length, config.prediction_length), batches.max_variates
    sources = build_validation_sources(mixture, window, settings.validation_windows, max_variates)
    with directory.lock(identity, overwrite, extendable=("max_steps", "time_limit")):
        if directory.finished:
            logger.info("The run in %s is already finished. Pass --overwrite to train again.", directory.path)
        else:
            if arguments.process_index == 0:
                logger.info("%s", _describe_run(model, mixture))
            validation = Validation(sources, config.context_length, batches.batch_size)
            trainer = TsfmTrainer(
                model,
                arguments,
                settings,
                directory,
                batches,
                validation,
                prepare_batch=lambda batch, index, device: batches.complete(batch, device),
                dynamic_shapes=len(batches.shapes) > 1,
            )
            with _enable_tf32(trainer.accelerator.mixed_precision == "bf16" and arguments.device.type == "cuda"):
                trainer.train_and_save_best()
        trained = load(directory.path)
        run_on_main_process(lambda: _write_card(trained, settings, directory, arguments.world_size))
    if arguments.process_index == 0:
        settings.push(trained, directory.path)
    return trained


@contextmanager
def _enable_tf32(enabled: bool) -> Iterator[None]:
    """Use TF32 for the matmuls that mixed precision leaves in float32, such as embeddings and heads."""
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if enabled else previous)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous)


def _create_model(recipe: Recipe) -> TsfmPreTrainedModel:
    set_seed(recipe.seed)
    if recipe.init_checkpoint is None:
        return AutoModel.from_config(recipe.build_config())
    initial = load(recipe.init_checkpoint, device="cpu")
    if not initial.capabilities.is_trainable:
        raise ValueError(f"init_checkpoint={recipe.init_checkpoint!r} has no weights to train.")
    model: TsfmPreTrainedModel = AutoModel.from_config(recipe.build_config(initial.config))
    try:
        model.load_state_dict(initial.state_dict())
    except RuntimeError as error:
        raise ValueError(
            f"The recipe's model does not fit init_checkpoint={recipe.init_checkpoint!r}: {error}"
        ) from None
    return model


def _create_batches(
    recipe: Recipe, config: TsfmConfig, mixture: Mixture, arguments: TrainingArguments
) -> MixtureBatches:
    # A model that averages the forecasts of x and -x must learn both.
    default_negation = 0.5 if getattr(config, "flip_invariance", False) else 0.0
    return MixtureBatches(
        mixture,
        Window(config.context_length, getattr(config, "quantile_horizon", None) or config.prediction_length),
        arguments.per_device_train_batch_size,
        recipe.get_shapes(config),
        seed=recipe.seed,
        ranks=arguments.world_size,
        workers=max(recipe.workers, 1),
        # Every token of a causal model predicts, so masking part of the first patch covers every history length.
        max_masked_prefix=(config.capabilities.prefix_stride or 1) - 1,
        negated_fraction=default_negation if recipe.negation_share is None else recipe.negation_share,
    )


def _write_card(model: TsfmPreTrainedModel, recipe: Recipe, directory: RunDirectory, process_count: int) -> None:
    if not (directory.path / METADATA_FILE).exists():
        write_card(directory.path, model, build_pretraining_metadata(model, recipe, directory, process_count))


def _build_identity(
    recipe: Recipe, mixture: Mixture, model: TsfmPreTrainedModel, process_count: int
) -> dict[str, Any]:
    unset = OPTIONAL_FIELDS - recipe.model_dump(exclude_defaults=True).keys()
    identity = recipe.model_dump(exclude=REPORTING_FIELDS | LOCATION_FIELDS | set(PushSettings.model_fields) | unset)
    if recipe.init_checkpoint is not None:
        identity["init_checkpoint"] = compute_json_digest(
            [float(weight.detach().double().sum()) for weight in model.parameters()]
        )
    data = {
        "shares": [[subset.digest, round(probability, 12)] for subset, probability in mixture.probabilities.items()],
        "held_out": [subset.digest for subset in mixture.held_out],
    }
    return identity | {"data": data, "processes": process_count}


def _build_provenance(mixture: Mixture, initial: dict[str, Any] | None) -> dict[str, Any]:
    """Held-out rows count as seen, since they select the checkpoint. So do the rows of the initial checkpoint."""
    subsets, initial = dict.fromkeys([*mixture.probabilities, *mixture.held_out]), initial or {}
    fingerprints = [entry for subset in subsets for entry in subset.read_fingerprints()]
    return {key: initial[key] for key in ("windows", "fits") if key in initial} | {
        fingerprint.KEY: [*initial.get(fingerprint.KEY, ()), *fingerprints],
        "corpus": mixture.origin,
        "excluded": [
            name for name in mixture.excluded_benchmarks if not initial or name in initial.get("excluded", ())
        ],
        "held_out_tails" if mixture.holds_out_tails else "held_out": [subset.label for subset in mixture.held_out],
    }


def _describe_run(model: TsfmPreTrainedModel, mixture: Mixture) -> str:
    opening = f"Training {model.num_parameters():,} parameters on"
    if not mixture.probabilities:
        return f"{opening} synthetic series alone; --data_root adds a corpus."
    names = format_list(subset.name for subset in mixture.held_out)
    return (
        f"{opening} {len(mixture.probabilities)} subset(s) and {mixture.settings.synthetic_share:.0%} synthetic "
        f"series. Held out: {'the last tenth of each series' if mixture.holds_out_tails else names}."
    )
