"""Refuse a hierarchy whose columns are the table's times, targets or covariates."""

from collections.abc import Sequence

import numpy as np

from ..io.raw_table import Column, RawTable
from ..options import TableOptions
from .indexed_table import RowIds, count_repeats, parse_ids
from .roles import find_unassigned_columns, infer_id_columns, infer_targets
from .times import RowTimes

MAX_CODE_CHANGE_FRACTION = 0.05
ROLE_DESCRIPTIONS = {"target": "a target", "covariates": "a covariate", "past_covariates": "a past covariate"}


def get_hierarchy_columns(
    table: RawTable, times: RowTimes | None, options: TableOptions, names: Sequence[str]
) -> list[Column]:
    """Return the columns `names`, or raise if one has another role."""
    columns = table.get_columns(names, "hierarchy")
    roles = {
        table.find_column(name): description
        for option, description in ROLE_DESCRIPTIONS.items()
        for name in getattr(options, option)
    }
    roles |= dict.fromkeys(times.columns if times else (), "the time column")
    if not options.target and any(column.is_numeric and column not in roles for column in columns):
        roles |= dict.fromkeys(
            _find_targets(table, times, options, columns), "an inferred target (if it is a code, set target)"
        )
    for column in columns:
        if column in roles:
            raise ValueError(
                f"hierarchy names {column.name!r}, which is {roles[column]}. Name only columns that group the "
                "series, such as a region. To total over time, set cumulative or aggregate."
            )
    return columns


def _find_targets(
    table: RawTable, times: RowTimes | None, options: TableOptions, columns: list[Column]
) -> list[Column]:
    """Return the inferred targets, or none if a numeric one of `columns` may be a code that separates series."""
    unassigned = find_unassigned_columns(table, options, times)
    id_columns = table.get_columns(options.id_column or (), "id_column")
    if options.id_column is None:
        id_columns = infer_id_columns(table, unassigned, times, options)
    id_columns += [column for column in columns if not column.is_numeric and column not in id_columns]
    ids = parse_ids(table, id_columns, times)
    times = times or RowTimes.from_row_order(ids.groups)
    targets = infer_targets(table, [column for column in unassigned if column not in id_columns], times, ids)
    targets = [column for column in targets if column not in columns or not _is_code(column, times, ids)] or targets
    has_unique_times = bool(times.columns) and not options.aggregate and not count_repeats(ids.groups, times)
    return targets if has_unique_times or set(targets) <= set(columns) else []


def _is_code(column: Column, times: RowTimes, ids: RowIds) -> bool:
    """Whether `column` rarely changes within a series, like the region of a store."""
    order = np.lexsort([times.ranks, ids.groups])
    is_change = (np.diff(column.codes[order]) != 0) & (np.diff(ids.groups[order]) == 0)
    return np.count_nonzero(is_change) <= MAX_CODE_CHANGE_FRACTION * len(order)
