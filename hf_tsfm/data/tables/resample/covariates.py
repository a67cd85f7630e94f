"""Put known, past and static covariates on the grid."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ....utils.arrays import compute_offsets, concatenate_ranges
from ....utils.messages import format_list, warn_user
from ...panel import Covariates
from ..io.raw_table import RawTable
from ..options import Names
from ..parsing.values import find_sources, parse_covariate
from .aggregation import aggregate_cells
from .future_table import join_future_rows, parse_future_times
from .grid import Grid

# With fill="zero", a known covariate may be estimated at this fraction of a series' steps, which bounds the bias.
MAX_UNKNOWN_FRACTION = 0.02


def resample_covariates(names: Names, grid: Grid, ends: np.ndarray, future: RawTable | None = None) -> Covariates:
    """Return the covariates of each id from the start of its grid. Its history has `ends` steps."""
    table, schema, options, lengths = grid.table, grid.schema, grid.options, grid.lengths.copy()
    if future is not None:
        future, times = parse_future_times(future, schema.columns, options)
        rows, groups, steps = join_future_rows(future, times, grid, ends)
        np.maximum.at(lengths, groups, steps + 1)
    offsets = compute_offsets(lengths)
    if (value_count := offsets[-1] * len(names)) > options.max_values:
        raise ValueError(f"The covariates would have {value_count:,} values; the limit is {options.max_values:,}.")
    values = np.full((offsets[-1], len(names)), np.nan)
    row_cells = concatenate_ranges(offsets[:-1], grid.lengths)[grid.cells]
    history_cells = concatenate_ranges(offsets[:-1], ends)
    column_names, all_categories = [], []
    for output, name in zip(values.T, names, strict=True):
        sources = find_sources(name, table.raw, future)
        is_in_table = sources[0][1] is table.raw
        row_groups = table.ids.groups if is_in_table else np.zeros(len(sources[0][1]), int)
        numbers, categories = parse_covariate(sources, schema.columns.formats[name], options, row_groups)
        method = "mean" if categories is None else "last"
        if is_in_table:
            output[:] = aggregate_cells(row_cells, numbers[0], table.times.ranks, len(output), method)
        if sources[-1][1] is future:
            cells, is_history = offsets[groups] + steps, steps < ends[groups]
            ranks = times.ranks[rows] if times else rows
            planned = aggregate_cells(cells, numbers[-1][rows], ranks, len(output), method)[cells]
            is_used = ~np.isnan(planned) & (~is_history | np.isnan(output[cells]))
            output[cells[is_used]] = planned[is_used]
            if not is_in_table and not (is_used & is_history).any():
                raise ValueError(
                    f"The covariate {name!r} is in the future table only, so its effect cannot be estimated. "
                    "Add its past values to either table, or name the others in covariates (--covariates)."
                )
        if categories and len(unseen := np.setdiff1d(output[output >= 0], output[history_cells])):
            labels = format_list(repr(categories[int(code)]) for code in unseen)
            warn_user(f"The covariate {name!r} has categories with no history, and so no effect: {labels}.")
        column_names.append(sources[0][0].name)
        all_categories.append(categories)
    return Covariates(tuple(column_names), tuple(all_categories), values, offsets[:-1], lengths)


def impute_filled_steps(covariates: Covariates, grid: Grid, ends: np.ndarray, target: np.ndarray) -> None:
    """Set, in place, the known covariates of the steps that `fill="zero"` added and the future table does not cover.

    They are not missing at random: these are exactly the steps with no sale.
    """
    ids = grid.table.ids
    cells, grid_cells = (concatenate_ranges(starts, ends) for starts in (covariates.starts, grid.offsets[:-1]))
    groups, steps = np.repeat(np.arange(len(ends)), ends), grid.get_cell_steps()[grid_cells]
    # A covariate may depend on the time alone, on the time and one id column, or on the id alone.
    label_codes = [pd.factorize(labels)[0][groups] for _, labels in ids.labels.items() if len(ids.columns) > 1]
    groupings = [[steps], *([steps, codes] for codes in label_codes), [groups]]
    for output, name in zip(covariates.values.T, covariates.names, strict=True):
        values, is_filled = pd.Series(output[cells]), ~grid.has_row[grid_cells]
        for keys in groupings:
            if not (is_unknown := is_filled & values.isna()).any():
                break
            low, high, count = (values.groupby(keys).transform(name) for name in ("min", "max", "count"))
            if not (low < high).any() and (keys is groupings[-1] or low[count > 1].nunique() > 1):
                values = values.mask(is_unknown, low)
        counts = np.bincount(groups[is_filled & values.isna()], minlength=len(ends))

        def describe(group: int, name: str = name) -> str:
            return (
                f"With fill='zero', the covariate {name!r} is unknown at too many steps with no row, in series "
                f"{ids.names[group]!r}. Add its past values for those steps to the future table (--future)."
            )

        grid.reject(np.flatnonzero(counts > np.maximum(MAX_UNKNOWN_FRACTION * ends, 1)), describe)
        if unknown_count := counts[~grid.is_skipped].sum():
            # The steps with the lowest sales resemble those with none.
            sales = pd.Series(target[grid_cells]).mask(is_filled)
            donors = values.where(sales <= sales.groupby(groups).transform("quantile", 0.1)).groupby(groups)
            values = values.mask(is_filled & values.isna(), donors.transform("quantile", 0.5, "lower"))
            warn_user(f"Estimated the covariate {name!r} at {unknown_count:,} zero-filled step(s).")
        output[cells] = values


def extract_static_covariates(grid: Grid) -> Covariates:
    """Return one step for each id. A column that changes within an id would leak later values, and is refused."""
    table, options, ids, values, all_categories = grid.table, grid.options, grid.table.ids, [], []
    columns = table.raw.get_columns(options.static_covariates, "static_covariates")
    for name, column in zip(options.static_covariates, columns, strict=True):
        value_format = grid.schema.columns.formats[name]
        value_format = replace(value_format, kind="categories") if value_format.kind == "events" else value_format
        (numbers,), categories = parse_covariate([(column, table.raw)], value_format, options, ids.groups)
        by_id = pd.Series(numbers).groupby(ids.groups)
        if (is_varying := by_id.nunique() > 1).any():
            scope = f"id {ids.names[is_varying.index[is_varying][0]]!r}" if ids.columns else "the table"
            raise ValueError(f"static_covariates names {column.name!r}, which changes within {scope}.")
        values.append(by_id.first().to_numpy())
        all_categories.append(categories)
    names, starts = tuple(column.name for column in columns), np.arange(len(ids.names))
    return Covariates(names, tuple(all_categories), np.stack(values, axis=1), starts, np.ones_like(starts))
