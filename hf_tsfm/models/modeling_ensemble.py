"""`Ensemble`: the weighted average of several models' quantiles, as one model."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from torch import nn

from .architectures import ARCHITECTURES
from .capabilities import ModelCapabilities
from .configuration_base import VOCABULARY_FIELDS, TsfmConfig
from .forecast_mixin import ProgressCallback
from .histories import compute_lower_bounds
from .modeling_base import TsfmPreTrainedModel
from .modeling_external import ExternalModel
from .modeling_naive import TsfmNaiveForPrediction
from .outputs import Forecast
from .request import ForecastRequest

_MODEL_CLASSES: list[Any] = [*ARCHITECTURES.values(), TsfmNaiveForPrediction, ExternalModel]
MEMBER_CLASSES: dict[str, Any] = {model_class.config_class.model_type: model_class for model_class in _MODEL_CLASSES}


class TsfmEnsembleConfig(TsfmConfig):
    """The settings of an ensemble.

    Args:
        members: The config of each member. Their row fingerprints are in the ensemble's `provenance`.
        weights: The weight of each member. They sum to 1.
        member_vocabularies: The covariate names of each member, which are saved apart from the config.
    """

    model_type = "tsfm_ensemble"

    members: list[dict[str, Any]] | None = None
    weights: list[float] | None = None
    member_vocabularies: list[dict[str, Any]] | None = None

    @classmethod
    def from_members(cls, configs: Sequence[TsfmConfig], weights: list[float]) -> Self:
        if len(channel_counts := {config.num_input_channels for config in configs} - {1}) > 1:
            raise ValueError(f"The models of an ensemble must agree on num_input_channels, not {channel_counts}.")
        bounded = [
            config.quantile_levels
            for config in configs
            if config.quantile_levels and not config.capabilities.supports_any_quantile_level
        ]
        lowest, highest = max(map(min, bounded), default=0), min(map(max, bounded), default=1)
        levels = {level for config in configs for level in config.quantile_levels or () if lowest <= level <= highest}
        members = [config.to_diff_dict() for config in configs]
        provenance: dict[str, list[Any]] = {"fingerprints": [], "fits": []}
        for member in (member for member in members if member.get("provenance")):
            provenance["fingerprints"] += member["provenance"].pop("fingerprints", [])
            provenance["fits"] += member["provenance"].get("fits", [])
        vocabularies = [
            {name: value for name in VOCABULARY_FIELDS if (value := getattr(config, name, None))} for config in configs
        ]
        return cls(
            members=members,
            weights=weights,
            member_vocabularies=vocabularies if any(vocabularies) else None,
            context_length=max(config.context_length for config in configs),
            prediction_length=min(config.prediction_length for config in configs),
            num_input_channels=max(channel_counts, default=1),
            quantile_levels=sorted(levels) or None,
            provenance=provenance if any(provenance.values()) else None,
        )

    def build_member_configs(self) -> list[TsfmConfig]:
        return [MEMBER_CLASSES[member["model_type"]].config_class(**member) for member in self.members or ()]

    @property
    def has_fitted_covariates(self) -> bool:
        return any(config.has_fitted_covariates for config in self.build_member_configs())

    @property
    def capabilities(self) -> ModelCapabilities:
        base, members = super().capabilities, [config.capabilities for config in self.build_member_configs()]
        is_joint = base.variates == "independent" and any(member.variates == "any" for member in members)
        return replace(
            base,
            supports_any_quantile_level=base.quantile_levels is not None
            and all(member.supports_any_quantile_level for member in members if member.quantile_levels),
            variates="any" if is_joint else base.variates,
            covariates="in_context" if all(member.covariates == "in_context" for member in members) else "none",
            has_mean=any(member.has_mean for member in members),
            has_fixed_window=False,
            is_trainable=False,
        )


class Ensemble(TsfmPreTrainedModel):
    """The weighted average of its members' point forecasts, means and quantiles.

    Args:
        models: Models, or names that `hf_tsfm.load` opens. A nested ensemble contributes its members.
        weights: A non-negative weight for each model; by default they are equal.
    """

    config: TsfmEnsembleConfig

    def __init__(
        self,
        models: Sequence[TsfmPreTrainedModel | str | os.PathLike[str]] | TsfmEnsembleConfig,
        weights: Sequence[float] | None = None,
    ) -> None:
        if isinstance(models, TsfmEnsembleConfig):
            # `from_pretrained` constructs a model from its config.
            config = models
            members = [MEMBER_CLASSES[member.model_type](member) for member in config.build_member_configs()]
        else:
            members, weights = _flatten_members(models, weights)
            config = TsfmEnsembleConfig.from_members([member.config for member in members], weights)
        super().__init__(config)
        # post_init would initialize the members' weights again, so they are attached after it.
        self.post_init()
        self.members: Any = nn.ModuleList(members)
        self.precision, self.training = _get_common_precision(members), False

    @property
    def weights(self) -> list[float]:
        return list(self.config.weights or ())

    @classmethod
    def from_pretrained(cls, *args: Any, **options: Any) -> Any:
        loaded = super().from_pretrained(*args, **options)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        for member, vocabulary in zip(model.members, model.config.member_vocabularies or (), strict=False):
            member.config.update(vocabulary)
        return loaded

    def save_pretrained(self, *args: Any, **options: Any) -> None:
        for member in self.members:
            if isinstance(member, ExternalModel):
                member.save_pretrained()
        super().save_pretrained(*args, **options)

    def set_precision(self, precision: str) -> Self:
        for member in self.members:
            member.set_precision(precision)
        self.precision = _get_common_precision(self.members)
        return self

    def with_season(self, season_length: int) -> Self:
        members = [member.with_season(season_length) for member in self.members]
        if members == list(self.members):
            return self
        ensemble = type(self)(members, self.weights)
        ensemble.config.update({"name_or_path": self.config.name_or_path, "provenance": self.config.provenance})
        return ensemble

    def predict(self, request: ForecastRequest, progress: ProgressCallback | None = None) -> Forecast:
        levels = self.validate_quantile_levels(request.quantile_levels)
        self._validate_request(request)
        forecasts = [
            member.predict(
                replace(request, quantile_levels=levels if member.config.quantile_levels else None),
                progress if index == len(self.members) else None,
            )
            for index, member in enumerate(self.members, 1)
        ]
        forecast = self.combine_forecasts(forecasts)
        if forecast.quantiles is not None:
            histories = request.values, request.offsets, request.target_rows, request.cutoffs[request.target_forecasts]
            context_length = request.context_length or self.config.context_length
            bounds = compute_lower_bounds(*histories, context_length, request.non_negative)
            forecast.quantiles.clip(min=np.minimum(bounds[:, None], forecast.point)[..., None], out=forecast.quantiles)
        return forecast

    def combine_forecasts(self, forecasts: Sequence[Forecast]) -> Forecast:
        """Average one forecast for each member. A point model moves the quantiles but not their spread."""
        pairs = list(zip(self.weights, forecasts, strict=True))
        point, mean = (
            _average([(weight, getattr(each, name)) for weight, each in pairs]) for name in ("point", "mean")
        )
        spreads = [(weight, each.quantiles - each.point[..., None]) for weight, each in pairs if each.quantile_levels]
        if not spreads:
            return Forecast(point, mean, None, None)
        levels = next(each.quantile_levels for each in forecasts if each.quantile_levels)
        return Forecast(point, mean, point[..., None] + _average(spreads), levels)


def _get_common_precision(members: Sequence[TsfmPreTrainedModel]) -> str:
    """Return the precision that all members have, or `auto` if they differ."""
    return members[0].precision if len({member.precision for member in members}) == 1 else "auto"


def _average(weighted_arrays: list[tuple[float, np.ndarray]]) -> np.ndarray:
    """Return the weighted mean. It sums differences from the first array, so equal arrays give that array exactly."""
    first, total = weighted_arrays[0][1], sum(weight for weight, _ in weighted_arrays)
    return first + sum(weight / total * (array - first) for weight, array in weighted_arrays)


def _flatten_members(
    models: Sequence[TsfmPreTrainedModel | str | os.PathLike[str]], weights: Sequence[float] | None
) -> tuple[list[TsfmPreTrainedModel], list[float]]:
    """Return the distinct members whose weight is positive, and their normalized weights."""
    if not isinstance(models, list | tuple) or not models:
        raise ValueError(f"models must be a list of at least one model, not {type(models).__name__} {models!r:.40}.")
    values = np.ones(len(models)) if weights is None else np.asarray(weights, dtype=np.float64)
    if values.shape != (len(models),) or not (np.isfinite(values).all() and values.min() >= 0 and values.sum() > 0):
        raise ValueError(f"weights must be {len(models)} non-negative numbers with a positive sum, not {weights!r}.")
    totals: dict[TsfmPreTrainedModel, float] = {}
    for model, weight in zip(models, (values / values.sum()).tolist(), strict=True):
        # A checkpoint's copy of this file may run without the package, and so cannot import it.
        model = sys.modules["hf_tsfm"].load(model) if isinstance(model, str | os.PathLike) else model
        if not isinstance(model, TsfmPreTrainedModel):
            raise ValueError(f"models must hold models or their names, not {type(model).__name__}.")
        pairs = zip(model.members, model.weights, strict=True) if isinstance(model, Ensemble) else [(model, 1.0)]
        for member, fraction in pairs if weight else ():
            totals[member] = totals.get(member, 0.0) + weight * fraction
    return list(totals), list(totals.values())
