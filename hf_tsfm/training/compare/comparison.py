"""Running a comparison: each candidate within its fraction of the time limit, then their ensemble."""

import logging
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ...checkpoints import load, resolve_model
from ...data.tables import Panel, TableOptions
from ...evaluation.backtest import forecast_windows, score_with_baseline, select_shared_levels, validate_unseen_rows
from ...evaluation.model_resolution import SEASONAL_NAIVE, load_models, make_unique_name
from ...evaluation.results import Backtest, ModelForecasts
from ...evaluation.windows import Windows
from ...forecasting.forecaster import Forecaster
from ...forecasting.model_selection import resolve_table_model
from ...hub.card_metadata import METADATA_FILE
from ...hub.cards import write_card
from ...models import Ensemble, TsfmPreTrainedModel
from ...utils.digests import compute_digest
from ...utils.messages import warn_user
from ...utils.progress import disable_progress_bars
from ..card_metadata import build_fit_metadata
from ..fit.arguments import FitArguments
from ..fit.initialization import describe_model
from ..fit.run import build_identity, fit_panel, open_run_directory
from ..fit.schedule import estimate_result_seconds
from ..fit.series import InsufficientDataError, truncate_panel
from ..run_directory import CANDIDATES_DIRECTORY, RunDirectory
from ..schedule import Deadline
from .candidates import Candidate, drop_unsupported_options, plan_weighting_windows

logger = logging.getLogger(__name__)

# A member's weight is (lowest loss / its loss) ** WEIGHT_EXPONENT. All but the best two need MIN_WEIGHT to be kept.
WEIGHT_EXPONENT, MIN_WEIGHT = 4, 0.25


@dataclass
class ModelComparison:
    """Collects each candidate's model and forecasts, or its error."""

    candidates: dict[str, Candidate]
    plan: Windows
    options: TableOptions
    arguments: FitArguments
    deadline: Deadline
    metric: str
    adds_ensemble: bool
    models: dict[str, TsfmPreTrainedModel] = field(default_factory=dict)
    forecasts: dict[str, ModelForecasts] = field(default_factory=dict)
    candidate_options: dict[str, TableOptions] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    ensemble_weights: dict[str, float] = field(default_factory=dict)
    candidates_path: Path | None = None

    def __post_init__(self) -> None:
        self.fitted_names = [name for name, candidate in self.candidates.items() if candidate.method]
        self.fit_count = len(self.fitted_names) + self.arguments.refit
        self.ensemble_name = make_unique_name("ensemble", self.candidates)

    def run_in_directory(
        self, output_dir: str | os.PathLike[str] | None, overwrite: bool
    ) -> tuple[Backtest, TsfmPreTrainedModel]:
        """Return the backtest of the models that did not fail, and the winner."""
        # Names can be paths, so only their hash is stored.
        names = repr([(name, candidate.method) for name, candidate in self.candidates.items()])
        identity = build_identity(self.plan.panel, self.options, self.arguments) | {
            "metric": self.metric,
            "models": [compute_digest(names.encode(errors="replace"))],
            "windows": [compute_digest(self.plan.series.tobytes(), self.plan.cutoffs.tobytes())],
            "ensemble": None if self.adds_ensemble else False,
        }
        sources = [candidate.source for candidate in self.candidates.values()]
        with open_run_directory(output_dir, sources) as directory, directory.lock(identity, overwrite):
            self.candidates_path = None if output_dir is None else directory.work_path / CANDIDATES_DIRECTORY
            self._run_candidates()
            backtest = self._score_models(self.forecasts, self.plan)
            winner = self._get_winner(backtest.ranking[0])
            if output_dir is not None:
                self._save_winner(backtest.ranking[0], winner, directory)
        return backtest, winner

    def _run_candidates(self) -> None:
        weighting_plan, start = plan_weighting_windows(self.plan), time.monotonic()
        # Untrained candidates run first, since their time cannot be shortened.
        for name, candidate in self.candidates.items():
            if not candidate.method:
                with self._record_failure(name):
                    self._add_model(name, resolve_table_model(candidate.source, self.plan.panel, self.options))
        # The ensemble forecasts with each member again, after the weighting windows.
        repeat_factor = self.adds_ensemble * (1 + len(weighting_plan) / len(self.plan))
        reserved_seconds = repeat_factor * (time.monotonic() - start)
        history = truncate_panel(self.plan.panel, self.plan.training_lengths)
        for index, name in enumerate(self.fitted_names):
            with self._record_failure(name):
                forecast_count = math.ceil((1 + repeat_factor * (index + 1)) * len(self.plan))
                deadline = self._get_deadline(reserved_seconds).take_fraction(
                    1 / (self.fit_count - index), forecast_count
                )
                self._add_model(name, self._fit_candidate(name, history, deadline, refit=False))
        if not self.models:
            raise ValueError(f"Every model failed. {' '.join(map(': '.join, self.failures.items()))}")
        members = [name for name, model in self.models.items() if model.capabilities.quantile_levels]
        if self.adds_ensemble and len(members) > 1:
            with self._record_failure(self.ensemble_name):
                self.ensemble_weights = self._compute_ensemble_weights(members, weighting_plan)
                self._add_model(self.ensemble_name, self._build_ensemble(self.models))

    @contextmanager
    def _record_failure(self, name: str) -> Iterator[None]:
        """Omit a model that fails, so that it does not cost the others their results."""
        logger.info("Running %s.", name)
        try:
            yield
        except Exception as error:
            self.failures[name] = str(error)
            if not isinstance(error, ValueError | OSError):
                self.failures[name] = repr(error)
                logger.exception("%s raised an unexpected exception.", name)
            if isinstance(error, InsufficientDataError):
                self.failures[name] += " Only the rows before the first cutoff count here: fewer windows leave more."
            warn_user(f"{name} failed, and is left out. {self.failures[name]}")

    def _add_model(self, name: str, source: TsfmPreTrainedModel) -> None:
        model = load_models({name: source}, self.options.precision, self.options.device)[name]
        validate_unseen_rows(name, model.config.provenance, self.plan)
        if name not in self.candidate_options:
            self.candidate_options[name] = drop_unsupported_options(name, model, self.options)
        self.forecasts[name] = forecast_windows(self._create_forecaster(name, model), self.plan)
        self.models[name] = model

    def _create_forecaster(
        self, name: str, model: TsfmPreTrainedModel, levels: tuple[float, ...] | None = None
    ) -> Forecaster:
        levels = (levels or self.options.quantile_levels) if model.capabilities.quantile_levels else ()
        return Forecaster(model, self.plan.panel, replace(self.candidate_options[name], quantile_levels=levels))

    def _score_models(self, forecasts: dict[str, ModelForecasts], plan: Windows) -> Backtest:
        """Score at the quantile levels that all models have, and forecast again where the levels differ."""
        options = select_shared_levels(self.options, self.models.values())
        for name, entry in forecasts.items():
            if entry.forecast.quantile_levels not in (None, list(options.quantile_levels or ())):
                forecaster = self._create_forecaster(name, self.models[name], options.quantile_levels)
                forecasts[name] = forecast_windows(forecaster, plan)
        return score_with_baseline(forecasts, plan, options, self.metric)

    def _compute_ensemble_weights(self, members: list[str], plan: Windows) -> dict[str, float]:
        """Weight the members by their losses on `plan`, or equally if it has no window to score."""
        forecasters = {name: self._create_forecaster(name, self.models[name]) for name in members}
        for forecaster in forecasters.values():
            plan = plan.select(forecaster.find_valid_pairs(plan.series, plan.cutoffs, plan.span))
        if not len(plan) or np.isnan(plan.actual).all():
            return dict.fromkeys(members, 1.0)
        forecasts = {name: forecast_windows(forecaster, plan) for name, forecaster in forecasters.items()}
        losses = self._score_models(forecasts, plan).scores.set_index("model")[self.metric][members]
        # A loss of zero, or none at all, makes the ratio NaN.
        weights = ((losses.min() / losses) ** WEIGHT_EXPONENT).fillna(1).sort_values(ascending=False, kind="stable")
        return weights[(weights >= MIN_WEIGHT) | (np.arange(len(weights)) < 2)].clip(lower=1e-3).to_dict()

    def _build_ensemble(self, models: dict[str, TsfmPreTrainedModel]) -> TsfmPreTrainedModel:
        members = [models[name].with_season(self.plan.panel.season_length) for name in self.ensemble_weights]
        return Ensemble(members, [*self.ensemble_weights.values()])

    def _fit_candidate(self, name: str, panel: Panel, deadline: Deadline, refit: bool) -> TsfmPreTrainedModel:
        source, method = self.candidates[name]
        # Model sizes follow an equal fraction of the limit, not the remaining time, so that a fit can be resumed.
        seconds = self.arguments.allowed_seconds / self.fit_count
        changes = {"time_limit": seconds if math.isfinite(seconds) else None, "refit": refit}
        arguments = self.arguments.model_copy(
            update=changes | {"lora": method == "lora", "head_only": method == "head_only"}
        )
        label = re.sub(r"[^A-Za-z0-9_+.]+", "-", Path(name).name)[-60:]
        directory_name = f"{'refit-' * refit}{self.fitted_names.index(name) + 1}-{label}"
        path = self.candidates_path and self.candidates_path / directory_name
        if not refit:
            self.candidate_options[name] = drop_unsupported_options(name, source, self.options)
        return fit_panel(panel, self.candidate_options[name], source, arguments, deadline, path, overwrite=False)

    def _get_winner(self, name: str) -> TsfmPreTrainedModel:
        """Return the winner, with its fitted models trained again on the whole table if `refit` is set."""
        models, season_length = dict(self.models), self.plan.panel.season_length
        if name not in models:
            return load(SEASONAL_NAIVE).with_season(season_length)
        members = self.ensemble_weights if name == self.ensemble_name else [name]
        refitted_names = [member for member in members if member in self.fitted_names and self.arguments.refit]
        for index, member in enumerate(refitted_names):
            with self._record_failure(f"{member} on the whole table"):
                deadline = self._get_deadline().take_fraction(1 / (len(refitted_names) - index))
                model = self._fit_candidate(member, self.plan.panel, deadline, refit=True)
                models[member] = resolve_model(model, self.options.precision)
        return self._build_ensemble(models) if name == self.ensemble_name else models[name].with_season(season_length)

    def _save_winner(self, name: str, winner: TsfmPreTrainedModel, directory: RunDirectory) -> None:
        if not directory.finished:
            try:
                with directory.write_result() as staging_directory, disable_progress_bars():
                    winner.save_pretrained(staging_directory)
            except ValueError as error:
                warn_user(f"The winner, {name}, was not saved in {directory.path}. {error}")
                return
        elif describe_model(load(directory.path, device="cpu"), "full") != describe_model(winner, "full"):
            raise ValueError(
                f"{directory.path} holds the winner of this finished comparison, but a candidate has since moved or "
                f"changed, and {name} would now win. Pass --overwrite to replace it, or choose another output_dir."
            )
        if not (directory.path / METADATA_FILE).exists():
            write_card(directory.path, winner, build_fit_metadata(winner))
        logger.info("The winner, %s, is in %s.", name, directory.path)

    def _get_deadline(self, reserved_seconds: float = 0) -> Deadline:
        """Return the deadline for all remaining fits."""
        saving_seconds = max(map(estimate_result_seconds, self.models.values()), default=0)
        return Deadline(self.deadline.timestamp - reserved_seconds - saving_seconds * bool(self.candidates_path))
