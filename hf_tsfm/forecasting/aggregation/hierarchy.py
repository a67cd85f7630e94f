"""Build the totals of a nested or crossed hierarchy from a panel's id columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from ...data.panel import Covariates, Panel
from ...utils.arrays import compute_offsets, concatenate_ranges
from ...utils.messages import suggest_name, warn_user

GRAND_TOTAL = "total"

HierarchyLevels = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Hierarchy:
    """The series of a table, which all end at the same time, and their totals.

    Args:
        bottom: The table's series.
        totals: The totals as a model sees them: a series' missing value counts as its last observed one.
        matrix: (totals, bottom series), with 1 where a series is part of a total.
        panel: The totals, then the table's series, with a `level` key. A total is NaN where any part is missing.
    """

    bottom: Panel
    totals: Panel
    matrix: sparse.csr_array
    panel: Panel


def list_hierarchy_columns(hierarchy: HierarchyLevels | None) -> list[str]:
    """Validate the form of `hierarchy`, and return the columns that it names."""
    if hierarchy is None:
        return []
    if not (
        isinstance(hierarchy, list | tuple)
        and hierarchy
        and all(
            isinstance(level, list | tuple) and all(isinstance(name, str) for name in level) for level in hierarchy
        )
    ):
        raise ValueError(
            f'hierarchy must be a list of lists of id columns, such as [[], ["state"]], not {hierarchy!r:.80}. '
            "[] is the grand total."
        )
    return list(dict.fromkeys(name for level in hierarchy for name in level))


def build_hierarchy(panel: Panel, hierarchy: HierarchyLevels) -> Hierarchy:
    """Sum each target over each level, for a panel that `select_current_series` returned."""
    for name in list_hierarchy_columns(hierarchy):
        if name not in panel.id_columns:
            hint = suggest_name(name, panel.id_columns, "id columns")
            raise ValueError(f"hierarchy names {name!r}, which is not an id column. {hint}")
    levels = {frozenset(level): list(dict.fromkeys(level)) for level in hierarchy}
    levels.pop(frozenset(panel.id_columns), None)
    if not levels:
        raise ValueError(
            f"hierarchy={hierarchy!r} adds no total to a table whose id columns are {list(panel.id_columns)}."
        )
    # `keys` holds the id columns separately only if there are several.
    key_columns = dict(zip(panel.id_columns, panel.keys.columns[len(panel.id_columns) > 1 :], strict=False))
    bottom_keys = panel.keys.rename(columns={"level": "level_id"})
    key_columns = {name: "level_id" if key == "level" else key for name, key in key_columns.items()}

    level_keys: list[pd.DataFrame] = []
    memberships = []
    for level in levels.values():
        columns = [key_columns[name] for name in level]
        groups = bottom_keys.groupby([*columns, "target"], sort=False, dropna=False).ngroup().to_numpy()
        keys = bottom_keys.iloc[np.unique(groups, return_index=True)[1]][[*columns, "target"]].convert_dtypes()
        ids = ["/".join(map(str, row)) or GRAND_TOTAL for row in keys[columns].to_numpy(dtype=object)]
        memberships.append(groups + sum(len(keys) for keys in level_keys))
        level_keys.append(keys.assign(id=ids, level="/".join(level) or GRAND_TOTAL))
    all_keys = pd.concat([*level_keys, bottom_keys.assign(level="/".join(panel.id_columns))], ignore_index=True)
    all_keys = all_keys[["level", *bottom_keys.columns]].astype({"id": "str", "target": "str"})

    total_count, members = len(all_keys) - len(panel), np.tile(np.arange(len(panel)), len(levels))
    total_indices = np.concatenate(memberships)
    matrix = sparse.csr_array((np.ones(len(members)), (total_indices, members)), shape=(total_count, len(panel)))
    longest = members[pd.Series(panel.lengths[members]).groupby(total_indices).idxmax()]
    offsets = compute_offsets(panel.lengths[longest])
    last_observed = np.where(np.isnan(panel.values), 0, np.arange(len(panel.values)))
    last_observed[panel.offsets[:-1]] = panel.offsets[:-1]
    filled_values = np.nan_to_num(panel.values[np.maximum.accumulate(last_observed)], posinf=np.inf, neginf=-np.inf)
    exact_sums, filled_sums = np.zeros((2, offsets[-1]))
    for groups in memberships:
        indices = concatenate_ranges(offsets[groups + 1] - panel.lengths, panel.lengths)
        exact_sums += np.bincount(indices, panel.values, offsets[-1])
        filled_sums += np.bincount(indices, filled_values, offsets[-1])

    delays = [panel.lengths[longest][groups] - panel.lengths for groups in memberships]
    totals = replace(
        panel,
        values=filled_sums,
        offsets=offsets,
        # Series with one id are forecast as a group, and two levels can have the same ids.
        keys=all_keys.assign(id=all_keys["level"] + "=" + all_keys["id"])[:total_count],
        timeline=panel.timeline.select(longest),
        covariates=_average_covariates(panel.covariates, memberships, delays),
        past_covariates=_average_covariates(panel.past_covariates, memberships, delays),
        static_covariates=_average_covariates(panel.static_covariates, memberships, [0 * delay for delay in delays]),
    )
    combined = replace(
        panel,
        values=np.concatenate([exact_sums, panel.values]),
        offsets=np.concatenate([offsets[:-1], offsets[-1] + panel.offsets]),
        keys=all_keys,
        timeline=panel.timeline.select(np.concatenate([longest, np.arange(len(panel))])),
        covariates=None,
        past_covariates=None,
        static_covariates=None,
    )
    return Hierarchy(panel, totals, matrix, combined)


def select_current_series(panel: Panel, skip: bool) -> Panel:
    """Return the series that end when the table does. Any other is an error or, with `skip`, a warning."""
    end_times = panel.get_timestamps(np.arange(len(panel)), panel.lengths - 1)
    if not len(ended := np.flatnonzero(end_times < end_times.max())):
        return panel
    first_end, last_end = end_times[[int(ended[0]), int(end_times.argmax())]].astype(str)
    reason = f"Series {panel.format_name(ended[0])} ends at {first_end}, before the table does at {last_end}."
    if not skip:
        raise ValueError(
            f"hierarchy requires series that end at the same time, and {len(ended):,} do not. {reason} Set fill to "
            "zero if absent rows are zeros, or on_error to skip to leave such series out of every total."
        )
    warn_user(f"Skipped {len(ended):,} series, which are part of no total: {panel.format_names(ended)}. {reason}")
    return panel.select(np.flatnonzero(end_times == end_times.max()))


def _average_covariates(
    covariates: Covariates | None, memberships: list[np.ndarray], delays: list[np.ndarray]
) -> Covariates | None:
    """Give each total, at each step, the mean of its series' numeric covariates and the mode of categorical ones.

    Args:
        memberships: For each level, the index of each series' total.
        delays: For each level, the number of steps by which each series starts later than its total.
    """
    if covariates is None:
        return None
    counts = covariates.lengths.clip(min=0)
    lengths = np.zeros(memberships[-1].max() + 1, dtype=np.int64)
    np.maximum.at(lengths, np.concatenate(memberships), np.concatenate([delay + counts for delay in delays]))
    offsets, rows = compute_offsets(lengths), concatenate_ranges(covariates.starts, counts)
    values = np.full((offsets[-1], len(covariates.names)), np.nan)
    for groups, delay in zip(memberships, delays, strict=True):
        indices = concatenate_ranges(offsets[groups] + delay, counts)
        for column, categories in enumerate(covariates.categories):
            grouped = pd.Series(covariates.values[rows, column], name="value").groupby(indices)
            if categories is None:
                averages = grouped.mean()
            else:
                averages = grouped.value_counts().reset_index("value")["value"].groupby(level=0).first()
            values[averages.index, column] = averages
    return replace(covariates, values=values, starts=offsets[:-1], lengths=lengths)
