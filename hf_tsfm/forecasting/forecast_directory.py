"""`forecast_folder`: forecast a directory of Parquet files by partition, across the processes of a launch."""

import json
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

import pandas as pd
import torch

from ..checkpoints import compute_sampled_digest
from ..checkpoints.loading import ModelSource, resolve_model
from ..data.tables import NoValidSeriesError, RuntimeOptions, TableKeywords, TableOptions
from ..data.tables.io.parquet_directory import ParquetDirectory, RowSelection
from ..data.tables.io.raw_table import RawTable, cast_to_text
from ..data.tables.io.sources import TableSource
from ..data.tables.partitioned import PartitionedTable
from ..data.tables.reader import build_panel
from ..data.tables.resample.future_table import read_future_table
from ..utils.arguments import validate_booleans
from ..utils.digests import compute_digest
from ..utils.files import atomic_write
from ..utils.messages import TsfmWarning, format_list, warn_user
from .calibration.conformal import POOL_SERIES
from .forecast import forecast_from_ends
from .forecaster import Forecaster
from .frames import build_forecast_frame
from .limits import validate_horizon
from .model_selection import resolve_table_model
from .output import write_table

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST_FILE, SUCCESS_FILE = "_forecast.json", "_SUCCESS"


def forecast_folder(
    folder: str | PathLike[str],
    output: str | PathLike[str],
    horizon: int = 24,
    model: ModelSource = None,
    future: TableSource | None = None,
    calibrate: bool = False,
    **options: Unpack[TableKeywords],
) -> None:
    """Forecast a directory of Parquet files by partition, into a directory that `pandas.read_parquet` opens.

    The processes of `accelerate launch` or `torchrun` divide the partitions. Repeating the call computes only the
    missing ones. The other arguments are those of `forecast`.
    """
    input_directory, output = Path(folder).expanduser().resolve(), Path(output).expanduser()
    validate_horizon(horizon)
    validate_booleans(calibrate=calibrate)
    if output.resolve().is_relative_to(input_directory):
        raise ValueError(f"output={str(output)!r} lies in the input directory, and would be read as data.")
    settings = TableOptions.from_keywords(**options)
    saved_manifest = _read_manifest(output)
    if "point" in saved_manifest and "multivariate" not in saved_manifest:  # written by a release with other defaults
        if settings.fill == "zero" or settings.aggregate:
            raise ValueError(f"{output} was begun under other rules for fill and aggregate. Remove it.")
        settings = replace(settings, point=saved_manifest["point"]) if settings.point == "auto" else settings
    future_table = read_future_table(future, settings)
    table = PartitionedTable(ParquetDirectory(input_directory, settings), settings, future_table)
    partitions = list(table.split_ids(horizon, POOL_SERIES if calibrate else 0))
    settings = replace(table.resolved_options, device=settings.device or _select_local_device(settings))
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if rank == 0 and calibrate and len(partitions) > 1:
        warn_user(
            f"The directory has {len(partitions):,} partitions. A series too short to calibrate alone is pooled in "
            "its partition, so its prediction intervals differ from those of the joined table."
        )

    rows = table.read_rows(partitions[0])
    try:
        with _name_files_in_errors(rows), warnings.catch_warnings(action="ignore", category=TsfmWarning):
            panel = build_panel(table.index_rows(rows), table.schema, settings, future_table)
        for note in panel.notes if rank == 0 else ():
            logger.info("In the first partition: %s", note)
        loaded_model = resolve_table_model(model, panel, settings)
    except NoValidSeriesError:
        loaded_model = resolve_model(model, settings.precision, settings.device)
    manifest = {
        "format_version": FORMAT_VERSION,
        "files": table.directory.compute_digest(),
        "future": None if future_table is None else _compute_table_digest(future_table),
        "model": [
            compute_sampled_digest(loaded_model),
            loaded_model.precision,
            getattr(loaded_model.config, "season_length", None),
        ],
        "horizon": int(horizon),
        "calibrate": bool(calibrate),
        "parts": len(partitions),
    }
    runtime_names = [option.name for option in fields(RuntimeOptions)]
    _claim_output(
        output, manifest | {name: value for name, value in asdict(settings).items() if name not in runtime_names}
    )

    for index in range(rank, len(partitions), world_size):
        if _is_complete(output, index):
            continue
        rows, frame = table.read_rows(partitions[index]), None
        try:
            with _name_files_in_errors(rows):
                indexed = table.index_rows(rows)
                skipped = pd.MultiIndex.from_product([indexed.ids.names, settings.target], names=["id", "target"])
                panel = build_panel(indexed, table.schema, settings, future_table)
                series, result = forecast_from_ends(Forecaster(loaded_model, panel, settings), horizon, calibrate)
            frame = build_forecast_frame(panel, series, result)
            skipped = skipped[~skipped.isin(pd.MultiIndex.from_frame(panel.keys.iloc[series][["id", "target"]]))]
        except NoValidSeriesError as error:
            warn_user(f"Skipped all {len(skipped):,} series of partition {index}. {error}")
        # Written first, so that a complete partition always has its list.
        if len(skipped):
            write_table(skipped.to_frame(index=False), output / f"_skipped-{index:06d}.csv")
        if frame is None:
            (output / f"_empty-{index:06d}").touch()
        else:
            write_table(frame, output / f"part-{index:06d}.parquet")
    if all(_is_complete(output, index) for index in range(len(partitions))):
        (output / SUCCESS_FILE).touch()
        logger.info(f"All {len(partitions):,} partition(s) are in {output}.")
        if names := sorted(path.name for path in output.glob("_skipped-*.csv")):
            warn_user(f"Some series were skipped. They are listed in {format_list(names)}.")


@contextmanager
def _name_files_in_errors(rows: RowSelection) -> Iterator[None]:
    try:
        yield
    except NoValidSeriesError:
        raise
    except ValueError as error:
        raise ValueError(f"In the series of {format_list(rows.file_names)}: {error}") from error


def _select_local_device(options: TableOptions) -> str | None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if "LOCAL_RANK" not in os.environ or accelerator is None or options.precision == "int8":
        return None
    return f"{accelerator.type}:{int(os.environ['LOCAL_RANK']) % torch.accelerator.device_count()}"


def _compute_table_digest(table: RawTable) -> str:
    columns = (pd.Series(cast_to_text(column.cells), dtype="str") for column in table.columns)
    return compute_digest(*(pd.util.hash_pandas_object(column).to_numpy().tobytes() for column in columns))


def _read_manifest(output: Path) -> dict[str, Any]:
    path = output / MANIFEST_FILE
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError):
        raise ValueError(f"{path} is damaged. Remove {output}, or choose another output.") from None


def _claim_output(output: Path, manifest: Mapping[str, object]) -> None:
    """Write the manifest. Refuse a directory that holds anything but earlier partitions of the same job."""
    if output.is_file():
        raise ValueError(f"output={str(output)!r} is a file, but the forecasts of a directory need a directory.")
    output.mkdir(parents=True, exist_ok=True)
    # Listed first, since another process may write the manifest and then a partition at any moment.
    is_empty, path = not any(output.glob("[!_.]*")), output / MANIFEST_FILE
    if path.exists():
        # An option that the manifest lacks was added later, and had its default.
        saved = asdict(TableOptions()) | _read_manifest(output)
        if changed := [name for name, value in json.loads(json.dumps(manifest)).items() if saved.get(name) != value]:
            details = format_list(f"{name} ({saved.get(name)!r:.40})" for name in changed)
            raise ValueError(f"{output} holds forecasts with other {details}. Remove it, or choose another output.")
    elif is_empty:
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(json.dumps(manifest, indent=2))
    else:
        raise ValueError(f"{output} already holds other files. Choose a new or empty output directory.")


def _is_complete(output: Path, index: int) -> bool:
    return (output / f"part-{index:06d}.parquet").exists() or (output / f"_empty-{index:06d}").exists()
