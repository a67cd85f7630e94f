"""Group rows by their id columns, into an `IndexedTable` whose rows have an id, a time and parsed targets."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ....utils.messages import format_list, warn_user
from ....utils.parallel import map_chunks, parallel_map, parallel_scatter, parallel_take
from ..io.raw_table import Column, RawTable
from .times import RowTimes


@dataclass(frozen=True)
class RowIds:
    """Row r belongs to `names[groups[r]]`, which are sorted. `labels` has each id's value in each of the `columns`."""

    columns: list[Column]
    groups: np.ndarray
    names: pd.Series
    labels: pd.DataFrame


def parse_ids(table: RawTable, columns: list[Column], times: RowTimes | None) -> RowIds:
    if not columns:
        return RowIds([], np.zeros(len(table), np.int32), pd.Series([""], dtype="str"), pd.DataFrame(index=[0]))
    encoded = [_encode_sorted(column, times) for column in columns]
    groups = combine_codes([(codes, len(texts)) for codes, texts in encoded])
    rows = np.empty(int(groups.max()) + 1, np.int64)
    map_chunks(lambda chunk: rows.__setitem__(groups[chunk], np.arange(chunk.start, chunk.stop)), len(groups))
    parts = [texts.iloc[codes[rows]].reset_index(drop=True) for codes, texts in encoded]
    if (is_blank := np.logical_and.reduce([part == "" for part in parts])).any():
        raise ValueError(
            f"There is no id in {table.describe_row(int(np.argmax(is_blank[groups])))}: {format_names(columns)} is "
            "empty there. Fill it in, or set id_column (--id-column) to other columns, or to [] for none."
        )
    names = parts[0].str.cat(parts[1:], sep="/") if len(parts) > 1 else parts[0]
    if (is_duplicate := names.duplicated()).any():
        raise ValueError(f"Two series have the id {names[is_duplicate].iloc[0]!r}. Rename one.")
    typed = (c.distinct.take(c.codes[rows]).to_pandas() for c in columns)
    labels = {c.name: text if c.is_text else cells for c, text, cells in zip(columns, parts, typed, strict=True)}
    return RowIds(columns, groups, names, pd.DataFrame(labels))


def format_names(columns: list[Column]) -> str:
    return format_list((repr(column.name) for column in columns), limit=8)


def normalize_ids(texts: pd.Series) -> pd.Series:
    """Return the ids in Unicode NFC."""
    return texts if texts.str.isascii().all() else texts.str.normalize("NFC")


def fold_ids(texts: pd.Series) -> pd.Series:
    """Return the ids without what a spreadsheet may change: letter case and leading zeros."""
    return normalize_ids(texts).str.lower().str.replace(r"^0+(\d+)$", r"\1", regex=True)


def _encode_sorted(column: Column, times: RowTimes | None) -> tuple[np.ndarray, pd.Series]:
    """Return each row's index into the column's sorted ids, and those ids."""
    texts = normalize_ids(column.texts)
    codes, distinct = pd.factorize(texts, sort=True)
    folded, folded_ids = pd.factorize(texts.str.lower())
    # North and NORTH are one series if they never share a time.
    has_variants = len(folded_ids) < len(distinct)
    if (
        times is not None
        and has_variants
        and count_repeats(folded[column.codes], times) == count_repeats(codes[column.codes], times)
    ):
        order = np.argsort(-np.bincount(column.codes), kind="stable")
        texts = texts.iloc[order].groupby(folded[order]).transform("first").sort_index()
        codes, distinct = pd.factorize(texts, sort=True)
        warn_user(f"Merged ids in column {column.name!r} that differ only in letter case.")
    if distinct.str.isdigit().all():
        order = np.argsort(distinct.str.len(), kind="stable")
        codes, distinct = np.argsort(order)[codes], distinct[order]
    return parallel_take(codes.astype(np.int32), column.codes), pd.Series(distinct)


def combine_codes(columns: list[tuple[np.ndarray, int]]) -> np.ndarray:
    """Number the distinct combinations of several columns in sorted order. Each is its codes and their count."""
    groups = columns[0][0]
    for codes, count in columns[1:]:
        keys, key_count = _compute_pair_keys(groups, codes, count)
        if key_count > 4 * len(keys):
            groups = pd.factorize(keys, sort=True)[0].astype(np.int32)
        else:
            groups = parallel_take(np.cumsum(_mark_keys(keys, key_count), dtype=np.int32) - 1, keys)
    return groups


def count_repeats(groups: np.ndarray, times: RowTimes) -> int:
    """Count the rows that repeat an earlier row's group and time."""
    keys, key_count = _compute_pair_keys(groups, times.ranks, len(times.distinct.utc))
    if (keys[1:] > keys[:-1]).all():
        return 0
    if key_count > 16 * len(keys):
        keys.sort()
        return int(np.count_nonzero(keys[1:] == keys[:-1]))
    return len(keys) - int(np.count_nonzero(_mark_keys(keys, key_count)))


def _compute_pair_keys(groups: np.ndarray, codes: np.ndarray, count: int) -> tuple[np.ndarray, int]:
    key_count = (int(groups.max()) + 1) * count
    dtype = np.int32 if key_count < 2**31 else np.int64
    keys = parallel_map(lambda chunk: groups[chunk].astype(dtype) * count + codes[chunk], len(groups), dtype)
    return keys, key_count


def _mark_keys(keys: np.ndarray, key_count: int) -> np.ndarray:
    is_used = np.zeros(key_count, bool)
    parallel_scatter(is_used, keys, True)
    return is_used


@dataclass(frozen=True)
class IndexedTable:
    """`targets` holds one float64 array per target column, with a value for each row."""

    raw: RawTable
    times: RowTimes
    ids: RowIds
    targets: list[np.ndarray]

    def describe_row(self, row: int) -> str:
        """Return `2024-01-05 for 'north' in row 7`."""
        name, time = self.ids.names[self.ids.groups[row]], self.times.format_time(self.times.ranks[row])
        return time + (f" for {name!r}" if name else "") + f" in {self.raw.describe_row(row)}"

    def find_valued_rows(self) -> np.ndarray:
        """Return a mask of the rows in which any target has a value."""
        return ~np.logical_and.reduce([np.isnan(values) for values in self.targets])
