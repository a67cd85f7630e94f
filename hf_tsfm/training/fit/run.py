"""One fit, from a panel to a finished run directory."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import TrainerState, set_seed

from ...checkpoints import compute_weights_digest, load
from ...data.fingerprint import add_fingerprint
from ...data.tables import Panel, TableOptions
from ...data.windows import WindowSampler
from ...forecasting.covariates.native import NativeCovariates
from ...hub.card_metadata import METADATA_FILE
from ...hub.cards import write_card
from ...models import TsfmPreTrainedModel
from ...utils.messages import warn_user
from ...utils.progress import disable_progress_bars
from ..card_metadata import build_fit_metadata
from ..history import SCORE_KEY, save_history
from ..run_directory import ADAPTER_DIRECTORY, RunDirectory, read_run_record
from ..schedule import Deadline
from .arguments import FitArguments
from .covariates import BatchBuilder, list_required_covariates
from .fine_tuning import create_trainable_copy, find_checkpoint_source, interpolate_weights, resize_head
from .hyperparameters import REFIT_FRACTION, FitHyperparameters, derive_refit_settings, select_hyperparameters
from .initialization import FitSource, FitStart, describe_model, initialize_fit
from .phases import TrainingPhase
from .series import compute_panel_digest
from .validation import ValidationSet

logger = logging.getLogger(__name__)

INTERPOLATION_TOLERANCE = 0.02
METHOD_LABELS = {"scratch": "from scratch", "full": "in full", "lora": "with LoRA", "head_only": "in its head only"}


def fit_panel(
    panel: Panel,
    options: TableOptions,
    source: FitSource,
    arguments: FitArguments,
    deadline: Deadline,
    output_dir: str | os.PathLike[str] | None,
    overwrite: bool,
) -> TsfmPreTrainedModel:
    """Run or resume a fit, and return its result."""
    with open_run_directory(output_dir, [source]) as directory:
        identity = build_identity(panel, options, arguments)
        # A run that an earlier release started keeps that release's default sizes and optimizer.
        record = None if overwrite else read_run_record(directory.path)
        recorded = record.identity if record and identity.items() <= record.identity.items() else {}
        start = initialize_fit(source, panel, options, arguments, recorded.get("model", {}))
        hyperparameters = select_hyperparameters(start.model, start.method, start.data, arguments, options)
        optimizer = recorded.get("optimizer", "adamw") if recorded else hyperparameters.settings.optimizer
        settings = hyperparameters.settings.model_copy(update={"optimizer": optimizer})
        run = FitRun(start, replace(hyperparameters, settings=settings), options, arguments, directory)
        identity["model"] = describe_model(start.model, start.method)
        with directory.lock(identity | ({} if optimizer == "adamw" else {"optimizer": optimizer}), overwrite):
            if directory.finished:
                logger.info("The fit in %s is already finished. Pass --overwrite to train again.", directory.path)
            else:
                run.train_and_save(panel, deadline, saves_history=output_dir is not None)
        model = load(directory.path, device=options.device or "auto", precision="fp32")
    if output_dir is None:
        model.config.name_or_path = model.name_or_path = ""
    if not (directory.path / METADATA_FILE).exists():
        write_card(None if output_dir is None else directory.path, model, build_fit_metadata(model))
    _report_scores(model.config.provenance["fits"][-1])  # type: ignore[index]
    if (overrun := -deadline.remaining_seconds) > 0.1 * arguments.allowed_seconds:
        logger.warning(
            f"fit exceeded time_limit={arguments.allowed_seconds:g} by {overrun:.1f} s: start-up, one step, the "
            "validations and saving take longer than the limit."
        )
    return model


@contextmanager
def open_run_directory(output_dir: str | os.PathLike[str] | None, sources: Iterable[object]) -> Iterator[RunDirectory]:
    """Yield `output_dir`, or a temporary directory. It must not contain a model that the run reads."""
    with TemporaryDirectory(prefix="hf-tsfm-", ignore_cleanup_errors=True) as temporary_directory:
        directory = RunDirectory(temporary_directory if output_dir is None else output_dir)
        for source in sources:
            if isinstance(source, str | os.PathLike) and directory.contains_model(Path(source)):
                raise ValueError(f"The result would replace the model {source}. Choose another output_dir.")
        yield directory


def build_identity(panel: Panel, options: TableOptions, arguments: FitArguments) -> dict[str, Any]:
    """Return what a run is bound to, as JSON values. Options for reading the table count only through its digest."""
    identity = arguments.model_dump() | {
        **{name: getattr(options, name) for name in ("holidays", "quantile_levels", "non_negative", "context_length")},
        "point": "mean" if options.point == "mean" else "median",
        "data": [compute_panel_digest(panel)],
    }
    return json.loads(json.dumps(identity | ({"multivariate": True} if options.multivariate else {})))


class FitRun:
    """The constructor validates everything that can be refused, and writes nothing."""

    def __init__(
        self,
        start: FitStart,
        hyperparameters: FitHyperparameters,
        options: TableOptions,
        arguments: FitArguments,
        directory: RunDirectory,
    ) -> None:
        self.initial_model, self.data, self.method = start
        self.hyperparameters, self.arguments, self.directory = hyperparameters, arguments, directory
        self.validation_set = ValidationSet(
            self.data, options, start.model.config, self.hyperparameters.validation_size
        )
        set_seed(arguments.seed)
        self.base_model = resize_head(start.model, arguments.horizon)
        self.model = create_trainable_copy(self.base_model, self.method)

    def train_and_save(self, panel: Panel, deadline: Deadline, saves_history: bool) -> None:
        """Save the best weights as the run's result, or the initial ones if no step improved both scores."""
        if saves_history:
            # The import must not fall into the time reserved for saving.
            import_module("matplotlib.backends.backend_agg")
            import_module("matplotlib.figure")
        source = None if self.method == "scratch" else find_checkpoint_source(self.initial_model)
        provenance = self.model.config.provenance = add_fingerprint(self.initial_model.config.provenance, panel)
        self._log_summary()
        phase, refit = self._create_phase(deadline), self.arguments.refit
        best_step, state = phase.train_and_load_best(self.initial_model, self.validation_set, save_last=refit)
        if not best_step:
            self.base_model = self.initial_model
            self.model = create_trainable_copy(self.base_model, "lora" if self.method == "lora" else "head_only")
        entries = {entry["step"]: entry for entry in state.log_history if SCORE_KEY in entry}
        before, after = ({name: entries[step][f"eval_{name}"] for name in ("mase", "crps")} for step in (0, best_step))
        if best_step and self.hyperparameters.update_fraction < 1:
            after = self._interpolate_weights(before, after)
        record = {
            "horizon": self.arguments.horizon,
            "method": self.method,
            "base_model": None if source is None or Path(source).is_dir() else source,
            "covariates": len(self.data.regression_covariates) + len(self.data.regression_holidays),
            "steps": best_step,
            "refit_steps": self._refit(phase, best_step, deadline) if refit and best_step else 0,
            "validation": {
                "windows": len(self.validation_set),
                "before": before,
                "after": after,
                "seasonal_naive": self.validation_set.baseline_scores,
            },
        }
        self.model.config.provenance = provenance | {"fits": [*provenance.get("fits", []), record]}
        self.model.config.covariate_names = list_required_covariates(self.model.config, self.data) or None
        self._save_result(state if saves_history else None, source if self.base_model is self.initial_model else None)

    def _create_phase(self, deadline: Deadline) -> TrainingPhase:
        data, hyperparameters = self.data, self.hyperparameters
        sampler = WindowSampler(
            data.values,
            data.offsets[:-1],
            data.training_lengths,
            hyperparameters.window,
            hyperparameters.settings.batch_size,
            hyperparameters.settings.seed,
            negated_fraction=hyperparameters.negated_fraction,
            target_count=data.channels.count,
        )
        builder = BatchBuilder(data, NativeCovariates(data.channels, self.model.config), sampler.window.context)
        deadline = deadline.take_fraction(1 - REFIT_FRACTION) if self.arguments.refit else deadline
        return TrainingPhase(self.model, self.method, hyperparameters, self.directory, sampler, builder, deadline)

    def _interpolate_weights(
        self, initial_scores: dict[str, float], best_scores: dict[str, float]
    ) -> dict[str, float]:
        """Keep `update_fraction` of the update, unless a score exceeds `INTERPOLATION_TOLERANCE`. Return the scores.

        A table's latest rows resemble its training rows more than its future does, so they favor too large a change.
        """
        model = interpolate_weights(self.initial_model, self.model, self.hyperparameters.update_fraction)
        scores = self.validation_set.score_model(model)
        for name, best_score in best_scores.items():
            if scores[name] > min(initial_scores[name], (1 + INTERPOLATION_TOLERANCE) * best_score):
                return best_scores
        self.model.load_state_dict(model.state_dict())
        return {name: scores[name] for name in best_scores}

    def _refit(self, phase: TrainingPhase, best_step: int, deadline: Deadline) -> int:
        logger.info("Training on the validation rows too.")
        # Its checkpoints are stored inside the one that it starts from, so that they are removed together.
        directory = RunDirectory(self.directory.get_checkpoint_path(best_step) / "refit")
        directory.path.mkdir(exist_ok=True)
        settings, data = derive_refit_settings(self.hyperparameters.settings, best_step), self.data
        hyperparameters = replace(
            self.hyperparameters, settings=settings, cycle_steps=settings.max_steps, head_first=False
        )
        sampler = replace(
            phase.sampler, lengths=data.lengths, recent_starts=data.training_lengths, seed=settings.seed + 1
        )
        phase = replace(
            phase, hyperparameters=hyperparameters, directory=directory, sampler=sampler, deadline=deadline
        )
        return phase.train_without_validation()

    def _save_result(self, state: TrainerState | None, base_source: str | None) -> None:
        with self.directory.write_result() as staging_directory, disable_progress_bars():
            if self.method == "lora":
                self._save_adapter(staging_directory / ADAPTER_DIRECTORY, base_source)
                # The default merge writes in place, into weights that the initial model shares.
                self.model = self.model.merge_and_unload(safe_merge=True)
            self.model.save_pretrained(staging_directory)
            if state is not None:
                save_history(state, staging_directory)
        self.directory.remove_checkpoints()

    def _save_adapter(self, path: Path, base_source: str | None) -> None:
        """Save the adapter, with a copy of its base model if no directory or Hub id holds that."""
        copy_path = (self.directory.path / ADAPTER_DIRECTORY / "base").resolve()
        self.model.peft_config["default"].base_model_name_or_path = base_source or str(copy_path)
        self.model.save_pretrained(path, save_embedding_layers=False)
        (path / "README.md").unlink(missing_ok=True)
        # The adapter has no config.json, and a backtest must know the rows that it was trained on.
        (path / "provenance.json").write_text(json.dumps(self.model.config.provenance))
        (path / "base.json").write_text(json.dumps({"digest": compute_weights_digest(self.base_model)}))
        self.model.config.save_vocabulary(path)
        if base_source is None:
            # Saving writes to the config, which may be the caller's.
            create_trainable_copy(self.base_model, "head_only").save_pretrained(path / copy_path.name)

    def _log_summary(self) -> None:
        parameter_count = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
        logger.info(
            f"Training {self.model.config.model_type.removeprefix('tsfm_')} {METHOD_LABELS[self.method]}: "
            f"{parameter_count:,} parameters, a context of {self.hyperparameters.window.context:,} steps, "
            f"{self.hyperparameters.settings.batch_size:,} windows per step. Validating on "
            f"{len(self.validation_set):,} windows of the latest rows."
        )


def _report_scores(record: dict[str, Any]) -> None:
    before, after, baseline = (record["validation"][name]["mase"] for name in ("before", "after", "seasonal_naive"))
    logger.info(f"Validation MASE: {before:.3f} before, {after:.3f} after, {baseline:.3f} for seasonal naive.")
    if not record["steps"]:
        warn_user("Training did not beat the starting model on the validation rows, so that model was kept.")
    if after > baseline:
        warn_user(
            f"On the validation rows this model loses to seasonal naive: MASE {after:.3f} against {baseline:.3f}. "
            "Use compare to find a better one."
        )
