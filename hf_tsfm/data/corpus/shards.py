"""Read an Arrow or Parquet shard as groups of variates, one record batch at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from ...utils.arrays import compute_offsets, concatenate_ranges
from ..tables.frequency.frequency import Frequency, parse_frequency
from ..variates import KNOWN_COVARIATE, PAST_COVARIATE, TARGET
from .shard_cache import Shard, open_shard

# What `save_to_disk` puts in a record batch, which is the least that Arrow reads at once.
ROWS_PER_BATCH = 1000
# GluonTS's names, which LOTSA and GIFT-Eval use.
COVARIATE_COLUMNS = {"past_feat_dynamic_real": PAST_COVARIATE, "feat_dynamic_real": KNOWN_COVARIATE}


class Variates(NamedTuple):
    """Variate v of group g is `values[column][starts[g, v]:][:lengths[g, v]]`, where `column` is `columns[g, v]`.

    A group's first variate is a target. `roles` is (groups, variates); a variate of length 0 is padding.
    """

    values: list[np.ndarray]
    columns: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    roles: np.ndarray


def iter_variates(shard: Shard, max_variates: int, rng: np.random.Generator) -> Iterator[Variates]:
    """Split each row's targets into groups of at most `max_variates`, which include a sample of its covariates."""
    for batch in _iter_record_batches(shard):
        roles = _get_column_roles(batch.schema, shard, with_covariates=max_variates > 1)
        values, rows, starts, lengths = zip(*(_flatten_column(batch[name]) for name in roles), strict=True)
        columns = np.repeat(np.arange(len(roles)), [len(part) for part in rows])
        fields = np.stack(
            [columns, np.concatenate(starts), np.concatenate(lengths), np.array([*roles.values()])[columns]]
        )
        members = _assign_groups(np.concatenate(rows), fields[3] == TARGET, batch.num_rows, max_variates, rng)
        # Index -1 selects the padding.
        yield Variates(list(values), *np.column_stack([fields, [0, 0, 0, PAST_COVARIATE]])[:, members])


def read_frequency(shard: Shard) -> Frequency | None:
    """The frequency of the first row, from `freq` or from its list of timestamps. Training does not need one."""
    batch = next(_iter_record_batches(shard), None)
    try:
        if batch and "freq" in batch.column_names:
            return parse_frequency(str(batch["freq"][0].as_py()))
        if batch and "timestamp" in batch.column_names:
            return parse_frequency(
                str(pd.infer_freq(pd.DatetimeIndex(batch["timestamp"][0].values[:100].to_pandas())))
            )
    except (ValueError, AttributeError):
        pass
    return None


def _iter_record_batches(shard: Shard) -> Iterator[pa.RecordBatch]:
    try:
        with open_shard(shard) as file:
            if shard.path.endswith(".parquet"):
                yield from pyarrow.parquet.ParquetFile(file).iter_batches(ROWS_PER_BATCH)
            elif file.read_at(6, 0) == b"ARROW1":
                reader = pa.ipc.open_file(file)
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                yield from pa.ipc.open_stream(file)
    except ConnectionError:
        raise
    except (ValueError, OSError) as error:
        reason = str(error).strip().rstrip(".")
        raise ValueError(
            f"Cannot read the shard {shard.path}: {reason}. Replace it, or exclude its subset."
        ) from error


def _get_column_roles(schema: pa.Schema, shard: Shard, with_covariates: bool) -> dict[str, int]:
    """The target is the column `target` or, without one, every other column of numeric lists."""
    numeric = [field.name for field in schema if _is_numeric_list(field.type)]
    targets = [name for name in numeric if name not in COVARIATE_COLUMNS and not name.startswith("feat_static")]
    if "target" in schema.names:
        targets = [name for name in targets if name == "target"]
    if not targets:
        raise ValueError(
            f"The shard {shard.path} needs a column 'target' with a list of numbers in each row, or one list for each "
            "variate. Run `hf-tsfm prepare` on a table, or exclude the subset."
        )
    covariates = {name: role for name, role in COVARIATE_COLUMNS.items() if with_covariates and name in numeric}
    return dict.fromkeys(targets, TARGET) | covariates


def _is_numeric_list(data_type: pa.DataType) -> bool:
    depth = 0
    while pa.types.is_nested(data_type) and hasattr(data_type, "value_type"):
        data_type, depth = data_type.value_type, depth + 1
    return depth in (1, 2) and (pa.types.is_floating(data_type) or pa.types.is_integer(data_type))


def _flatten_column(column: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the flat values, with NaN for null, and each variate's row, start and length."""
    rows = np.arange(len(column))
    if pa.types.is_nested(column.type.value_type):
        rows, column = rows.repeat(pc.list_value_length(column).fill_null(0).to_numpy()), column.flatten()
    lengths = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
    return column.flatten().to_numpy(zero_copy_only=False), rows, compute_offsets(lengths)[:-1], lengths


def _assign_groups(
    rows: np.ndarray, is_target: np.ndarray, row_count: int, max_variates: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (groups, variates) indices of variates, or -1. Each target is in exactly one group."""
    order = np.lexsort((rng.random(len(rows)), rows))
    targets, covariates = order[is_target[order]], order[~is_target[order]]
    target_counts, covariate_counts = (np.bincount(rows[part], minlength=row_count) for part in (targets, covariates))
    max_targets, max_covariates = max(target_counts.max(initial=0), 1), covariate_counts.max(initial=0)
    target_width = min(max_targets, max(max_variates - max_covariates, -(-max_variates // 2)))
    covariate_width = min(max_covariates, max_variates - target_width)
    group_counts = -(-target_counts // target_width)
    group_rows = np.arange(row_count).repeat(group_counts)
    first_targets = target_width * concatenate_ranges(np.zeros_like(group_counts), group_counts)

    def select(variates: np.ndarray, counts: np.ndarray, positions: np.ndarray) -> np.ndarray:
        indices = compute_offsets(counts)[group_rows, None] + positions
        return np.where(positions < counts[group_rows, None], np.append(variates, -1).take(indices, mode="clip"), -1)

    selected_targets = select(targets, target_counts, first_targets[:, None] + np.arange(target_width))
    return np.hstack([selected_targets, select(covariates, covariate_counts, np.arange(covariate_width))])
