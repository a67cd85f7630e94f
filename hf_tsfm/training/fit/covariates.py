"""Covariates in a fit: the features that a new model gets, and the covariate inputs of each training batch."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from ...data.panel import Covariates, Panel
from ...data.windows import WindowBatch
from ...forecasting.covariates.native import ROLES, NativeCovariates, get_fitted_columns, hash_name
from ...models import TsfmConfig, TsfmPreTrainedModel
from ...models.category_encoding import encode_categories
from ...models.configuration_features import CALENDAR_PARTS
from ...utils.arrays import concatenate_ranges
from ...utils.messages import format_list
from .series import FitSeries

MIN_CALENDAR_CYCLES = 3
MAX_CATEGORIES = 10_000
# A window loses all its features, as an array without dates has none, or else each one independently.
DROP_ALL_PROBABILITY, DROP_ONE_PROBABILITY = 0.15, 0.03


def configure_features(config: TsfmConfig, data: FitSeries) -> None:
    """Give a new model's config the table's calendar and covariates, as far as its architecture takes them."""
    panel, kinds = data.channels.panel, config.capabilities.fittable_covariates
    if "calendar" in kinds:
        if config.calendar is None:
            config.calendar = _select_calendar_parts(panel, data.typical_length)
        config.num_features = len(config.calendar)
    if "known" in kinds:
        ends = data.training_lengths.repeat(data.channels.count)
        known, past, static = (_build_vocabulary(getattr(panel, role), ends) for role in ROLES)
        config.num_features += len(known)
        config.num_past_features, config.num_static_features = len(past), len(static)
        config.table_columns = [*known, *past, *static]
        category_counts = [len(column) - 1 for column in config.table_columns]
        config.num_categories = [0] * len(config.calendar) + category_counts or None


def initialize_static_scaling(model: TsfmPreTrainedModel, data: FitSeries) -> None:
    """Set the mean and standard deviation with which a new model standardizes its static covariates."""
    if model.config.feature_counts[2]:
        groups = np.flatnonzero(data.training_lengths)
        static = pd.DataFrame(NativeCovariates(data.channels, model.config).get_values(groups, 0 * groups[:, None])[1])
        mean, std = static.mean().fillna(0), static.std(ddof=0).replace(0, 1).fillna(1)
        model.get_buffer("static_encoder.centre").copy_(torch.tensor(mean.tolist()))
        model.get_buffer("static_encoder.deviation").copy_(torch.tensor(std.tolist()))


def list_required_covariates(config: TsfmConfig, data: FitSeries) -> dict[str, list[str]]:
    """Return `config.covariate_names`: by role, the features and regression covariates of the fitted model."""
    names = {}
    for role in ROLES:
        covariates, fitted_columns = getattr(data.channels.panel, role), get_fitted_columns(config, role)
        names[role] = [name for name in (covariates.names if covariates else ()) if hash_name(name) in fitted_columns]
    names["covariates"] += data.regression_covariates
    return {role: columns for role, columns in (names | {"holidays": data.regression_holidays}).items() if columns}


@dataclass
class BatchBuilder:
    """Converts sampled windows to the keyword arguments of a model's `forward`."""

    data: FitSeries
    features: NativeCovariates
    context_length: int

    def __call__(self, batch: WindowBatch) -> dict[str, np.ndarray]:
        steps = batch.cutoffs[:, None] + np.arange(-self.context_length, self.data.horizon)
        inputs, past, future = {}, np.s_[:, : self.context_length], np.s_[:, self.context_length :]
        if self.data.roles.any():
            self._encode_categories(batch.values, steps >= 0)
            inputs["variate_roles"] = np.tile(self.data.roles, (len(steps), 1))
        elif any(self.features.counts):
            dynamic, static = self.features.get_values(batch.series, steps)
            drops_all = batch.generator.random((len(steps), 1)) < DROP_ALL_PROBABILITY
            for columns in (dynamic.swapaxes(1, 2), static):
                columns[drops_all | (batch.generator.random(columns.shape[:2]) < DROP_ONE_PROBABILITY)] = np.nan
            known = dynamic[future][..., : self.features.counts[0]]
            inputs = {"past_features": dynamic[past], "future_features": known, "static_features": static}
        return {"past_values": batch.values[past], "future_values": batch.values[future], **inputs}

    def _encode_categories(self, values: np.ndarray, is_in_series: np.ndarray) -> None:
        """Encode the categorical channels of (batch, steps, channels) in place, from the context as in a forecast."""
        context = values[:, : self.context_length]
        targets = context[..., 0] if self.data.channels.count == 1 else None
        for channel in np.flatnonzero(self.data.is_categorical):
            mask = is_in_series[:, : self.context_length]
            encoded = encode_categories(values[..., channel], context[..., channel], mask, targets)
            values[..., channel] = np.where(is_in_series, encoded, np.nan)


def _select_calendar_parts(panel: Panel, length: int) -> list[str]:
    """Return the date parts that advance by under half a cycle per step, and repeat within `length` steps.

    A part that does not repeat would only identify a window's position in the table.
    """
    if panel.freq is None:
        return []
    first_time, last_time = panel.get_timestamps(0, [0, 100])
    step_seconds = (last_time - first_time).total_seconds() / 100
    return [
        name
        for name, (_, size, seconds) in CALENDAR_PARTS.items()
        if 2 * step_seconds <= size * seconds <= length * step_seconds / MIN_CALENDAR_CYCLES
    ]


def _build_vocabulary(covariates: Covariates | None, ends: np.ndarray) -> list[list[str]]:
    """Return, for each column, the hashes of its name and of the categories in its first `ends[i]` steps."""
    if covariates is None:
        return []
    if len({hash_name(name) for name in covariates.names}) < len(covariates.names):
        raise ValueError(f"Two of the covariates {format_list(covariates.names)} differ only in case. Rename one.")
    indices, columns = concatenate_ranges(covariates.starts, np.clip(ends, 0, covariates.lengths)), []
    for name, labels, values in zip(covariates.names, covariates.categories, covariates.values.T, strict=True):
        codes = pd.Series(values[indices]).value_counts().index[:MAX_CATEGORIES]
        if codes.empty:
            raise ValueError(f"The covariate {name!r} has no value in the training rows. Omit it.")
        columns.append([hash_name(name), *sorted(hash_name(labels[int(code)]) for code in codes if labels)])
    return columns
