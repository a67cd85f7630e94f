"""A panel's covariates as rows of a `ForecastRequest`, for a model that takes them in context."""

from dataclasses import replace

import numpy as np

from ...data.tables import Panel
from ...models import ForecastRequest, VariateRole
from ...utils.arrays import compute_offsets, concatenate_ranges


def add_covariate_rows(
    request: ForecastRequest, panel: Panel, series: np.ndarray, first_steps: np.ndarray
) -> ForecastRequest:
    """Append to group g of `request` the covariates of `series[g]`, from step `first_steps[g]` on.

    The model hides past covariates after each cutoff, and encodes categories from the steps before it.
    """
    sources = {VariateRole.PAST_COVARIATE: panel.past_covariates, VariateRole.KNOWN_COVARIATE: panel.covariates}
    groups, lengths = np.arange(len(series)), np.zeros(len(series), dtype=np.int64)
    np.maximum.at(lengths, request.groups, request.cutoffs + request.horizon)
    values, row_lengths = [request.values], [np.diff(request.offsets)]
    row_groups, roles = [groups.repeat(np.diff(request.group_offsets))], [request.roles]
    is_categorical = [request.is_categorical]
    for role, covariates in sources.items():
        if covariates is not None:
            columns = covariates.get_values(series.repeat(lengths), concatenate_ranges(first_steps, lengths)).T
            values.append(columns.ravel())
            row_lengths.append(np.tile(lengths, len(columns)))
            row_groups.append(np.tile(groups, len(columns)))
            roles.append(np.full(len(columns) * len(groups), role))
            is_categorical.append(np.repeat([names is not None for names in covariates.categories], len(groups)))

    all_lengths, all_groups = np.concatenate(row_lengths), np.concatenate(row_groups)
    order = np.argsort(all_groups, kind="stable")
    return replace(
        request,
        values=np.concatenate(values)[concatenate_ranges(compute_offsets(all_lengths)[order], all_lengths[order])],
        offsets=compute_offsets(all_lengths[order]),
        group_offsets=compute_offsets(np.bincount(all_groups)),
        roles=np.concatenate(roles)[order],
        is_categorical=np.concatenate(is_categorical)[order],
    )
