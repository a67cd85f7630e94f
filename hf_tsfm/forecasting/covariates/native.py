"""Match a panel's calendar and covariates to a fitted model's inputs, and refuse missing or unsupported ones."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...data.tables import Covariates, Panel, TableOptions
from ...models import ForecastModel, TsfmConfig
from ...models.configuration_features import CALENDAR_PARTS
from ...models.features import FeatureReader
from ...utils.digests import compute_digest
from ...utils.messages import format_list
from ..groups import SeriesGroups

ROLES = ("covariates", "past_covariates", "static_covariates")


def hash_name(name: str) -> str:
    """Return the key of a column or category name in a model's vocabulary. It ignores case and outer spaces."""
    return compute_digest(name.strip().lower().encode(errors="replace"))[:16]


def build_calendar_features(times: pd.DatetimeIndex, parts: Sequence[str]) -> np.ndarray:
    """Return (times, parts), each scaled to the range from −0.5 to 0.5, as in the Autoformer paper."""
    features = np.empty((len(times), len(parts)))
    for column, part in zip(features.T, parts, strict=True):
        column[:] = (np.asarray(getattr(times, part)) - CALENDAR_PARTS[part].first) / (CALENDAR_PARTS[part].size - 1)
    return features - 0.5


def get_fitted_columns(config: TsfmConfig, role: str) -> dict[str, list[str]]:
    """Map the key of each of the model's input columns in this role, in order, to the keys of its categories."""
    known, past, _ = config.feature_counts
    known -= len(getattr(config, "calendar", None) or ())
    columns = dict(zip(ROLES, np.s_[:known, known : known + past, known + past :], strict=True))[role]
    return {name: labels for name, *labels in (getattr(config, "table_columns", None) or [])[columns]}


def validate_covariate_support(config: TsfmConfig, panel: Panel, options: TableOptions) -> None:
    """Refuse `multivariate`, and past or static covariates, if the model cannot take them."""
    if options.multivariate and config.capabilities.variates == "independent":
        raise ValueError(
            f"multivariate=True needs a model that forecasts targets jointly, and this one ({config.model_type}) "
            "forecasts each alone. Leave out model, or use amazon/chronos-2."
        )
    for role in ROLES[2 if config.capabilities.covariates == "in_context" else 1 :]:
        names = _get_names(panel, role) if getattr(options, role) else ()
        if unsupported := [name for name in names if hash_name(name) not in get_fitted_columns(config, role)]:
            alternative = "" if role == "static_covariates" else "amazon/chronos-2 or "
            raise ValueError(
                f"This model ({config.model_type}) cannot use {role} ({format_list(unsupported)}). Use {alternative}a "
                "tft that was fitted with them, or name them as covariates if their future values are known."
            )


def distribute_options(options: TableOptions, models: Sequence[ForecastModel]) -> list[TableOptions]:
    """Return each model's options, without those for groups and covariates that only the other models support."""
    results = [options] * len(models)
    for name, unset in {"multivariate": False, "past_covariates": (), "static_covariates": ()}.items():
        is_supported = [
            model.capabilities.variates != "independent"
            if name == "multivariate"
            else bool(get_fitted_columns(model.config, name))
            or (name == "past_covariates" and model.capabilities.covariates == "in_context")
            for model in models
        ]
        if getattr(options, name) and any(is_supported):
            results = [
                each if keeps else replace(each, **{name: unset})  # type: ignore[arg-type]
                for each, keeps in zip(results, is_supported, strict=True)
            ]
    return results


def validate_required_covariates(config: TsfmConfig, panel: Panel, options: TableOptions) -> None:
    """Refuse a table that lacks a covariate that the model was fitted with."""
    provided = {role: set(map(hash_name, _get_names(panel, role))) for role in ROLES}
    provided["holidays"] = {hash_name(options.holidays or "")}
    missing = [
        f"{role} ({format_list(absent, limit=25)})"
        for role, names in (config.covariate_names or {}).items()
        if (absent := [name for name in names if hash_name(name) not in provided[role]])
    ]
    # A checkpoint without its names still has their keys, or the number that went through the regression.
    missing = missing or [
        f"{count} of its {role}"
        for role in ROLES
        if (count := len(get_fitted_columns(config, role).keys() - provided[role]))
    ]
    fits = (config.provenance or {}).get("fits") or [{}]
    if not missing and fits[-1].get("covariates") and not (panel.covariates or options.holidays):
        missing = [f"its covariates or holidays ({fits[-1]['covariates']} in all)"]
    if missing:
        raise ValueError(
            f"This model was fitted with covariates, and this call lacks {' and '.join(missing)}. Name them as for "
            "the fit, and give the known ones' future values."
        )
    input_count = sum(config.feature_counts) - len(getattr(config, "calendar", None) or ())
    if input_count and fits[-1] and not getattr(config, "table_columns", None):
        raise ValueError(
            f"This model was fitted with {input_count} covariates, but the file that names them, vocabulary.json, is "
            "not beside its config.json. Copy it there, or publish the model with include_vocabulary=True."
        )


def drop_native_covariates(panel: Panel, keys: Iterable[str]) -> Panel:
    """Return the panel without the known covariates whose names have these vocabulary keys."""
    if not (known := panel.covariates) or not (keys := set(keys)):
        return panel
    kept = [index for index, name in enumerate(known.names) if hash_name(name) not in keys]
    names, categories = tuple(known.names[i] for i in kept), tuple(known.categories[i] for i in kept)
    remainder = replace(known, names=names, categories=categories, values=known.values[:, kept])
    return replace(panel, covariates=remainder if kept else None)


class _Column(NamedTuple):
    """`codes` holds the model's index of each of the table's categories, and then that of a missing value."""

    model_index: int
    table_index: int
    codes: np.ndarray | None


class NativeCovariates:
    """A reader of the model's inputs from a panel, with columns and categories matched by name."""

    def __init__(self, groups: SeriesGroups, config: TsfmConfig) -> None:
        self.panel, self.first_series, self.counts = groups.panel, groups.offsets, config.feature_counts
        self.calendar = list(getattr(config, "calendar", None) or ())
        self.columns = {
            role: _match_columns(get_fitted_columns(config, role), getattr(self.panel, role), first_index)
            for role, first_index in zip(ROLES, (len(self.calendar), self.counts[0], 0), strict=True)
        }

    def get_values(self, groups: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (groups, steps, known and past) inputs, and the (groups, static) ones."""
        series = self.first_series[groups, None]
        dynamic = np.full((*steps.shape, sum(self.counts[:2])), np.nan)
        static = np.full((len(groups), 1, self.counts[2]), np.nan)
        if self.calendar and self.panel.freq is not None:
            times = pd.DatetimeIndex(self.panel.get_timestamps(series, np.maximum(steps, 0))).tz_localize(None)
            calendar = build_calendar_features(times, self.calendar)
            dynamic[..., : len(self.calendar)] = calendar.reshape(*steps.shape, -1)
        for role, inputs, role_steps in zip(
            ROLES, (dynamic, dynamic, static), (steps, steps, 0 * series), strict=True
        ):
            if not self.columns[role]:
                continue
            table = getattr(self.panel, role).get_values(series, role_steps)
            for model_index, table_index, codes in self.columns[role]:
                values = table[..., table_index]
                inputs[..., model_index] = (
                    values if codes is None else codes[np.nan_to_num(values, nan=-1).astype(int)]
                )
        return dynamic, static[:, 0]

    def make_reader(self, groups: np.ndarray, cutoffs: np.ndarray) -> FeatureReader | None:
        """Return the `features` of a request for these forecasts."""
        if not any(self.counts):
            return None
        return lambda forecasts, steps: self.get_values(groups[forecasts], cutoffs[forecasts, None] + steps)


def _get_names(panel: Panel, role: str) -> tuple[str, ...]:
    covariates: Covariates | None = getattr(panel, role)
    return covariates.names if covariates else ()


def _match_columns(fitted: dict[str, list[str]], provided: Covariates | None, first_index: int) -> list[_Column]:
    if provided is None:
        return []
    columns, table_indices = [], {hash_name(name): index for index, name in enumerate(provided.names)}
    for model_index, (key, category_keys) in enumerate(fitted.items(), first_index):
        if (table_index := table_indices.get(key)) is None:
            continue
        categories = provided.categories[table_index]
        if bool(categories) != bool(category_keys) and not np.isnan(provided.values[:, table_index]).all():
            actual, expected = ("categories", "numbers") if categories else ("numbers", "categories")
            raise ValueError(
                f"The column {provided.names[table_index]!r} holds {actual}, but the model was fitted on {expected}. "
                f"Convert it to {expected}."
            )
        codes = pd.Index(category_keys).get_indexer(pd.Index(map(hash_name, (*(categories or ()), ""))))
        columns.append(
            _Column(model_index, table_index, np.where(codes < 0, np.nan, codes) if category_keys else None)
        )
    return columns
