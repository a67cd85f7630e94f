"""Convert a user's table to one subset of a corpus."""

import json
import logging
import os
import re
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa

from ...utils.arguments import validate_booleans
from ...utils.arrays import compute_offsets, concatenate_ranges
from ...utils.messages import suggest_name
from .. import fingerprint
from ..panel import Covariates, Panel
from ..tables import ReadingOptions, TableOptions, read_panel
from ..tables.io.sources import TableSource
from .catalog import FINGERPRINTS_FILE, PRIVATE_MARKER

logger = logging.getLogger(__name__)

MAX_SHARD_SIZE = "64MB"
MAX_CATEGORIES = 32
OPTION_NAMES = (*(option.name for option in fields(ReadingOptions)), "covariates", "past_covariates", "multivariate")


def prepare(
    table: TableSource,
    output_dir: str | os.PathLike[str],
    name: str | None = None,
    overwrite: bool = False,
    **options: object,
) -> Path:
    """Atomically write a table as the subset `output_dir/name`, and return that directory.

    `name` defaults to the file's. `options` are those for reading a table, and `covariates`, `past_covariates` and
    `multivariate`, which make groups for a model that takes them.
    """
    for option in options.keys() - set(OPTION_NAMES):
        raise ValueError(f"prepare has no option {option!r}. {suggest_name(option, OPTION_NAMES, 'options')}")
    validate_booleans(overwrite=overwrite)
    directory = get_subset_directory(table, output_dir, name, overwrite)
    table_options = TableOptions.from_keywords(**options)
    panel = read_panel(table, table_options)
    panel = panel.align_targets() if table_options.multivariate else panel
    if not len(panel := panel.select(panel.lengths > 1)):
        raise ValueError("No series has two or more rows, so there is nothing to train on.")

    import datasets

    directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".hf-tsfm-", dir=directory.parent) as temporary_directory:
        staging = Path(temporary_directory, "new")
        # An explicit fingerprint avoids hashing the whole table.
        dataset = datasets.Dataset(_build_rows(panel, table_options.multivariate), fingerprint="prepared")
        dataset.save_to_disk(staging, max_shard_size=MAX_SHARD_SIZE)
        (staging / PRIVATE_MARKER).write_text("Models trained on this subset record its digest, and not its name.\n")
        (staging / FINGERPRINTS_FILE).write_text(json.dumps(fingerprint.add_fingerprint(None, panel)[fingerprint.KEY]))
        if directory.exists():
            directory.rename(Path(temporary_directory, "old"))
        staging.rename(directory)
    logger.info("Wrote %s series with %s values to %s.", f"{len(panel):,}", f"{len(panel.values):,}", directory)
    return directory


def get_subset_directory(
    table: TableSource, output_dir: str | os.PathLike[str], name: str | None, overwrite: bool
) -> Path:
    """Return the directory of a table's subset, or raise `ValueError` if it may not be written."""
    if name is None:
        if not isinstance(table, str | os.PathLike) or table == "-":
            raise ValueError("name is required for a table that is not a file.")
        name = re.sub(r"[^\w.-]+", "_", Path(Path(table).name.removesuffix(".gz")).stem).lstrip(".-")
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f"name={name!r} cannot name a subset. Use letters, digits, '_', '.' and '-'.")
    directory = Path(output_dir).expanduser() / name
    if directory.exists() and not (directory / PRIVATE_MARKER).exists():
        raise ValueError(f"{directory} exists, and was not written by prepare. Choose another --name.")
    if directory.exists() and not overwrite:
        raise ValueError(f"The subset {directory} exists. Pass --overwrite to replace it, or choose another --name.")
    return directory


def _build_rows(panel: Panel, is_multivariate: bool) -> pa.Table:
    """Return LOTSA's columns, with a row for each series or, if `is_multivariate`, for each id."""
    series, target = np.arange(len(panel)), _build_lists(panel.values, panel.lengths)
    item_ids = (panel.keys["id"] + "/" + panel.keys["target"]).str.removeprefix("/")
    if is_multivariate:
        series, item_ids = np.flatnonzero(~panel.keys["id"].duplicated()), panel.keys["id"].drop_duplicates()
        target = pa.ListArray.from_arrays(np.append(series, len(panel)), target)
    starts = panel.get_timestamps(series, 0)
    times = starts.tz_localize(None).as_unit("s") if isinstance(starts, pd.DatetimeIndex) else [None] * len(series)
    columns = {
        "item_id": pa.array(item_ids, pa.string()),
        "start": pa.array(times, pa.timestamp("s")),
        "freq": pa.repeat(pa.scalar(panel.freq, pa.string()), len(series)),
        "target": target,
    }
    for name, covariates in (
        ("feat_dynamic_real", panel.covariates),
        ("past_feat_dynamic_real", panel.past_covariates),
    ):
        if covariates:
            columns[name] = _build_covariate_lists(covariates, series, panel.lengths[series])
    return pa.table(columns)


def _build_covariate_lists(covariates: Covariates, series: np.ndarray, lengths: np.ndarray) -> pa.Array:
    """Return (variates, time) for each of `series`. Each category but the first becomes an indicator variate."""
    values = covariates.get_values(series.repeat(lengths), concatenate_ranges(0 * lengths, lengths))
    variates = []
    for name, categories, column in zip(covariates.names, covariates.categories, values.T, strict=True):
        if categories is None:
            variates.append(column)
        elif len(categories) > MAX_CATEGORIES:
            raise ValueError(
                f"Covariate {name!r} has {len(categories):,} categories; the maximum is {MAX_CATEGORIES}."
            )
        else:
            variates += [
                np.where(np.isnan(column), np.nan, column == code) for code in range(1, max(len(categories), 2))
            ]
    starts = compute_offsets(lengths)[:-1, None] + len(values) * np.arange(len(variates))
    lengths = lengths.repeat(len(variates))
    lists = _build_lists(np.concatenate(variates)[concatenate_ranges(starts.ravel(), lengths)], lengths)
    return pa.FixedSizeListArray.from_arrays(lists, len(variates))


def _build_lists(values: np.ndarray, lengths: np.ndarray) -> pa.Array:
    """Values stay float64 unless float32 holds them exactly."""
    with np.errstate(over="ignore"):
        narrowed = values.astype(np.float32)
    stored = narrowed if np.array_equal(narrowed, values, equal_nan=True) else values
    return pa.ListArray.from_arrays(pa.array(compute_offsets(lengths), pa.int32()), stored)
