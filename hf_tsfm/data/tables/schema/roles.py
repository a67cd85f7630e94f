"""Infer which columns are ids and which are targets."""

import re

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from ....utils.messages import format_list
from ....utils.parallel import compute_group_min_max
from ..frequency.calendars import DAY, YEAR
from ..frequency.detection import find_consecutive_times
from ..io.raw_table import Column, RawTable
from ..options import ROLE_OPTIONS, TableOptions
from ..parsing.cells import get_weekday_names, is_number
from ..parsing.dates import TIME_COLUMN_PATTERN
from . import time_columns
from .indexed_table import RowIds, combine_codes, count_repeats, format_names
from .time_columns import get_named_component, is_calendar_column, parse_distinct_numbers
from .times import RowTimes

Columns = list[Column]
MAX_ID_CANDIDATES = 20
TARGET_NAMES = ("y", "target")
_ID_NAMES = ("unique_id", "item_id", "series_id", "series", "id")
_INDEX_NAMES = ("index", "idx", "level_0", "row", "row_id", "rowid", "row_number", "rownames", "id", "no", "nr", "obs")
_UNITS = "sku|store|shop|outlet|item|product|dept|site|station|sensor|meter|device"
_ID_CODE_NAME = re.compile(f"(^|_)(id|code|key|nbr|zip|{_UNITS})$")
_ENTITIES = f"{_UNITS}|market|region|country|city|location|branch|ticker|symbol|account|machine|patient|name"
_ENTITY_NAME = re.compile(f"({_ENTITIES})(_id|_name|_code|_nbr|_no|_number)?")
_ATTRIBUTE_NAME = re.compile("(^|_)(status|currency|method|payment|unit|flag|quality|description)(_|$)")
_COUNTER_NAME = re.compile(r"(^|_)(t|n|i|step|trend|seq|sequence|counter|record|line|sample|tick|idx|num|number|no)$")
_RECORDS = "order|invoice|receipt|transaction|customer|account"
_CODE_NAME = re.compile(f"(.*_)?(code|key|zip|postcode|fips|flag|qc|status)|({_RECORDS})_(number|num|no|nr)")


def find_unassigned_columns(table: RawTable, options: TableOptions, times: RowTimes | None) -> Columns:
    """Return the columns that no option names, and that are neither times nor a saved row index."""
    assigned = {*(times.columns if times else ()), *map(table.find_column, options.covariates)}
    for role in ROLE_OPTIONS:
        if role != "covariates":  # A known covariate may be in the future table alone.
            assigned.update(table.get_columns(getattr(options, role) or (), role))
    return [column for column in table.columns if column not in assigned and not _is_row_index(column, table)]


def infer_id_columns(table: RawTable, columns: Columns, times: RowTimes | None, options: TableOptions) -> Columns:
    """Return the fewest `columns` that make times unique, or those that come nearest."""
    labels = [column for column in columns if _is_label(column)][:MAX_ID_CANDIDATES]
    ids = _infer_ids_by_time(table, columns, times, options) if times else _infer_ids_by_row_order(labels)
    named = [c for name in _ID_NAMES for c in labels if c.key == name and len(c.distinct) <= max(1, len(table) / 2)]
    return [column for column in columns if column in ids] or named[:1]


def infer_targets(table: RawTable, columns: Columns, times: RowTimes, ids: RowIds) -> Columns:
    """Return the column named y or target, or else those of `columns` that hold measurements."""
    if table.is_pivoted:
        return table.columns[-1:]
    numeric = [column for column in columns if column.is_numeric]
    conventional = [column for column in columns if column.key in TARGET_NAMES]
    # The y among x, y and z is one of three coordinates.
    if conventional and not (conventional[0].key == "y" and {"x", "z"} <= {column.key for column in numeric}):
        return conventional[:1]
    if not numeric:
        examples = format_list(f"{column.name!r} ({column.get_text(0)[:30]!r})" for column in table.columns)
        raise ValueError(f"No numeric column is left to forecast among {examples}. Name one in target (--target).")
    if len(numeric) == 1:
        return numeric
    measures = [column for column in numeric if not _is_code(column) and not _encodes_time(column, times, ids)]
    return [column for column in measures if not _is_static(column, ids)] or measures or numeric[-1:]


def has_index_name(column: Column) -> bool:
    return not column.has_name or column.key in _INDEX_NAMES


def _infer_ids_by_time(table: RawTable, columns: Columns, times: RowTimes, options: TableOptions) -> Columns:
    labels = [column for column in columns if _is_label(column)][:MAX_ID_CANDIDATES]
    ids, repeats = _add_id_columns([], labels, times, len(table) - len(times.distinct.utc))
    if repeats:
        numeric = [column for column in columns if column.is_numeric and column not in labels]
        if not (options.target or table.is_pivoted or table.find_column("y")) and all(c.is_integer for c in numeric):
            numeric = numeric[:-1]
        integers = [column for column in numeric[:MAX_ID_CANDIDATES] if column.is_integer]
        extended, remaining = _add_id_columns(ids, integers, times, repeats)
        if remaining <= 0.02 * repeats:
            ids, repeats = extended, remaining
    for column in reversed(ids[:-1]):
        others = [other for other in ids if other is not column]
        ids = others if count_repeats(_group_rows(others), times) == repeats else ids
    time_parts = [column for column in ids if _subdivides_time(column, times)]
    if time_parts and not options.aggregate:
        raise ValueError(
            f"Column {time_parts[0].name!r} seems to be a part of the time, but cannot be joined to "
            f"{format_names(times.columns)}. Write each row's full date or, for one series per value, name it in "
            "id_column (--id-column)."
        )
    ids = [column for column in ids if column not in time_parts]
    if any(column.key in _ID_NAMES and len(column.distinct) <= len(table) / 2 for column in labels) and not ids:
        return []
    if options.aggregate and options.freq:
        return _add_event_id_columns(ids, labels, times)
    if len(table) == len(times.distinct.utc):
        return [column for column in labels if table.is_pivoted or _has_disjoint_series(column, times)][:1]
    return ids


def _add_id_columns(ids: Columns, candidates: Columns, times: RowTimes, repeats: int) -> tuple[Columns, int]:
    """Add candidates to `ids`, the densest first, while they separate series. Also return the remaining repeats."""
    row_count = len(times.ranks)
    while repeats:
        candidates = [c for c in candidates if c not in ids and 1 < len(c.distinct) < row_count + (c.key in _ID_NAMES)]
        scores = {}
        for column in candidates:
            groups = _group_rows([*ids, column])
            remaining = count_repeats(groups, times)
            if _is_id_column(column, ids, groups, times, repeats - remaining, remaining):
                is_sparse = len(candidates) > 1 and _compute_density(groups, times, remaining) < 0.9
                scores[column] = (is_sparse, remaining, int(groups.max()))
        if not scores:
            break
        best = min(scores, key=scores.__getitem__)
        ids, repeats = [*ids, best], scores[best][1]
    return ids, repeats


def _is_id_column(
    column: Column, ids: Columns, groups: np.ndarray, times: RowTimes, resolved: int, remaining: int
) -> bool:
    """Return whether `column` is an id, given that adding it to `ids` yields `groups` and resolves some repeats."""
    row_count = len(groups)
    if _is_label(column):
        is_conventional = column.key in _ID_NAMES and remaining == 0 and row_count > 2 * len(times.distinct.utc)
        if row_count < 1.5 * (groups.max() + 1) and not is_conventional:
            return False
    elif _compute_density(groups, times, remaining) < 0.8 or np.mean(np.bincount(groups) > 2) <= 0.6:
        return False
    if resolved == 0 or resolved >= 0.1 * row_count:
        return resolved > 0
    # A remark beside a duplicated row resolves it too. Real ids share many of their times, or have no gaps.
    sizes = np.bincount(groups)
    parents = np.zeros(len(sizes), np.int64)
    parents[groups] = _group_rows(ids) if ids else 0
    separated_rows = row_count - pd.Series(sizes).groupby(parents).max().sum()
    return resolved >= 0.1 * separated_rows or (resolved > 1 and _compute_density(groups, times, remaining) > 0.9)


def _add_event_id_columns(ids: Columns, labels: Columns, times: RowTimes) -> Columns:
    """Add the ids of events to aggregate. Their times are unique by chance, so repeats do not reveal them."""

    def splits_series(column: Column) -> bool:
        groups = _group_rows([*ids, column])
        group_count, previous_count = groups.max() + 1, _group_rows(ids).max() + 1 if ids else 1
        return bool(previous_count < group_count <= (len(groups) - count_repeats(groups, times)) / 3)

    for column in labels:
        if column not in ids and _ENTITY_NAME.fullmatch(column.key) and splits_series(column):
            ids = [*ids, column]
    gaps = np.diff(times.distinct.utc)
    # Beside regular times, such as hourly readings, a label describes each row and not a series.
    if ids or len(gaps) == 0 or np.isclose(gaps, np.median(gaps), 0.11).mean() >= 0.75:
        return ids
    labels = [c for c in labels if not (_ATTRIBUTE_NAME.search(c.key) or is_calendar_column(c) or _is_code(c))]
    if len(candidates := list(filter(splits_series, labels))) > 1:
        raise ValueError(
            f"Any of the columns {format_names(candidates)} may identify a series. Name those that do in id_column "
            '(--id-column), or set id_column=[] (--id-column "") for the total.'
        )
    return candidates


def _infer_ids_by_row_order(labels: Columns) -> Columns:
    """Without times, a column is an id if its rows are contiguous or strictly interleaved."""
    ids: Columns = []
    previous_count = 1
    for column in (column for column in labels if column.sample and not is_calendar_column(column)):
        groups = _group_rows([*ids, column])
        count = int(groups.max()) + 1
        is_ordered = np.count_nonzero(np.diff(groups)) == count - 1 or (groups[count:] == groups[:-count]).all()
        if previous_count < count <= len(groups) / 2 and is_ordered:
            ids, previous_count = [*ids, column], count
    return ids


def _has_disjoint_series(column: Column, times: RowTimes) -> bool:
    """Return whether a column named like an entity yields regular series, although no two share a time."""
    if not _ENTITY_NAME.fullmatch(column.key) or not 1 < len(column.distinct) <= len(column.cells) / 3:
        return False
    before, after, _ = find_consecutive_times(column.codes, times.ranks)
    gaps = times.distinct.utc[after] - times.distinct.utc[before]
    return bool(np.isclose(gaps, np.median(gaps), 0.11).mean() >= 0.75)


def _subdivides_time(column: Column, times: RowTimes) -> bool:
    """Return whether the column counts time within a step: the periods of a year, or the hours of a day."""
    if not times.is_dated or column.key in _ID_NAMES or _ID_CODE_NAME.search(column.key):
        return False
    if column.is_numeric:
        has_time_name = TIME_COLUMN_PATTERN.search(column.key) or re.search("(^|_)(quarter|hour)$", column.key)
        is_year = column.is_mostly(time_columns.YEAR_PATTERN.fullmatch)
        return bool(has_time_name or get_named_component(column)) and not is_year
    step = np.diff(times.distinct.local).min(initial=YEAR)
    return (
        (step >= DAY and column.is_mostly(time_columns.CLOCK_PATTERN.match))
        or (step >= 7 * DAY and column.is_mostly(lambda text: text.lower() in get_weekday_names()))
        or (step >= YEAR and time_columns.has_month_labels(column))
    )


def _is_label(column: Column) -> bool:
    """Return whether the column is text, or integer codes: named so, zero-padded, or beside codes such as b7."""
    if not column.is_numeric:
        return not re.fullmatch("(note|comment|remark|annotation|footnote)s?", column.key)
    if _ID_CODE_NAME.search(column.key) and (column.is_integer or column.is_text):
        return True
    if not column.is_text or any(not text.isdigit() and is_number(text) for text in column.sample):
        return False
    is_padded = any(re.fullmatch(r"0\d+", text) for text in column.sample)
    if is_padded or all(map(str.isdigit, column.sample)):
        return is_padded
    # A code recurs in all rows of its series, whereas stray text in a column of counts is rare.
    counts = np.bincount(column.codes)
    return bool(counts[~column.texts.str.isdigit()].mean() >= max(3, 0.5 * counts.mean()))


def _is_code(column: Column) -> bool:
    return column.key.endswith("_id") or bool(_CODE_NAME.fullmatch(column.key) and column.is_integer)


def _is_static(column: Column, ids: RowIds) -> bool:
    """Return whether the column differs between ids and is constant within each, as a latitude or a table number."""
    if not 1 < len(ids.names) <= len(ids.groups) / 2:
        return False
    if pc.count_distinct(column.cells.filter(ids.groups == 0), "all").as_py() > 1 or len(column.distinct) == 1:
        return False
    return np.array_equal(*compute_group_min_max(ids.groups, column.codes, len(ids.names)))


def _encodes_time(column: Column, times: RowTimes, ids: RowIds) -> bool:
    """Return whether the column is a date component, a decimal year, or a counter such as week 1 to week 150."""
    if time_columns.detect_date_component(column):
        return True
    is_counter = bool(_COUNTER_NAME.search(column.key)) and column.is_integer
    is_component = bool(get_named_component(column)) and column.is_integer
    is_year = times.is_dated and column.is_mostly(lambda text: time_columns.YEAR_PATTERN.fullmatch(text.split(".")[0]))
    if not (is_counter or is_component or is_year):
        return False
    order = np.lexsort([times.ranks, ids.groups])
    numbers = parse_distinct_numbers(column)[column.codes[order]]
    steps = np.diff(numbers)[np.diff(ids.groups[order]) == 0]
    years = 1970 + times.distinct.local[times.ranks[order]] / (365.2425 * DAY)
    if is_year and (np.abs(numbers - years) < 1.01).all():
        return True
    return (is_component or (is_counter and (steps == 1).sum() >= 0.9 * len(steps))) and not (steps < 0).any()


def _is_row_index(column: Column, table: RawTable) -> bool:
    """Return whether the column is a saved index: named so and leftmost or ordered, or first and counting the rows."""
    is_first = column is table.columns[0]
    is_named = column.key in _INDEX_NAMES or (is_first and not column.key and table.columns[-1].has_name)
    if not (is_first or is_named) or not column.is_integer or table.is_pivoted:
        return False
    if not any(other.is_numeric for other in table.columns if other is not column):
        return False
    if column.key in TARGET_NAMES or not (is_named or column.get_text(0) in ("0", "1")):
        return False
    # Further right, ID may be Idaho, NO a gas, and index a stock index.
    is_leftmost = all(map(has_index_name, table.columns[: table.columns.index(column)]))
    if is_named and is_leftmost and column.key != "id":
        return True
    numbers, is_unique = parse_distinct_numbers(column)[column.codes], len(column.distinct) == len(table)
    if not is_named:
        return bool((np.diff(numbers) == 1).all())
    counts_rows = 2 * np.sum(np.diff(np.sort(numbers) if is_unique else numbers) == 1) >= len(numbers) - 1
    return bool(is_leftmost or column.name in ("id", "Id") or counts_rows) and (column.key != "id" or is_unique)


def _group_rows(columns: Columns) -> np.ndarray:
    return combine_codes([(column.codes, len(column.distinct)) for column in columns])


def _compute_density(groups: np.ndarray, times: RowTimes, repeats: int) -> float:
    """Return the fraction of the table's times, between each group's first and last, at which the group has a row."""
    first, last = compute_group_min_max(groups, times.ranks, int(groups.max()) + 1)
    return (len(groups) - repeats) / float(np.maximum(last - first + 1, 0).sum())
