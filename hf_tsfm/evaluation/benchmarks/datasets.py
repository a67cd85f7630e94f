"""Load the public benchmark datasets by row index, bypassing the table reader, with their standard splits."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ...checkpoints import limit_hub_timeout
from ...utils.messages import suggest_name

PUBLISHER = "thuml/Time-Series-Library"
"""The Hub dataset in which Autoformer's authors publish the long-horizon sets."""


class DatasetSource(NamedTuple):
    """A dataset's file stem, shape and season length, and its directory in `PUBLISHER` if it has one."""

    stem: str
    rows: int
    channels: int
    season: int
    hub_directory: str | None = None


DATASETS = {
    "ETTh1": DatasetSource("ETTh1", 17_420, 7, 24, "ETT-small"),
    "ETTh2": DatasetSource("ETTh2", 17_420, 7, 24, "ETT-small"),
    "ETTm1": DatasetSource("ETTm1", 69_680, 7, 96, "ETT-small"),
    "ETTm2": DatasetSource("ETTm2", 69_680, 7, 96, "ETT-small"),
    "weather": DatasetSource("weather", 52_696, 21, 144, "weather"),
    "illness": DatasetSource("national_illness", 966, 7, 52, "illness"),
    "exchange": DatasetSource("exchange_rate", 7_588, 8, 1, "exchange_rate"),
    "air": DatasetSource("air-pollution", 20_976, 8, 24),
    "household": DatasetSource("household_power_consumption_hourly_clean", 34_589, 7, 24),
    "stock": DatasetSource("microsoft-stock", 9_083, 6, 1),
    "sales": DatasetSource("sales_clean", 50_532, 8, 24),
    "qps": DatasetSource("QPS_clean", 30_240, 10, 1),
    "wind": DatasetSource("wind-power-generation", 43_800, 9, 24),
}


@dataclass(frozen=True)
class BenchmarkDataset:
    """Values as (rows, channels), and the rows of each split."""

    name: str
    values: np.ndarray
    columns: tuple[str, ...]
    season: int
    train: range
    validation: range
    test: range

    def standardize(self) -> Self:
        """Z-score each channel with the mean and population standard deviation of its training rows."""
        train = self.values[: self.train.stop]
        std = train.std(axis=0)
        return replace(self, values=(self.values - train.mean(axis=0)) / np.where(std > 0, std, 1))


def load_benchmark_dataset(name: str, data_root: str | PathLike[str] | None = None) -> BenchmarkDataset:
    """Load one of `DATASETS` in its original units, from `data_root` or by default from the Hub."""
    name = resolve_dataset_name(name)
    source = DATASETS[name]
    path = _download_dataset(name) if data_root is None else _find_dataset(name, data_root)
    try:
        # Weather's header is not UTF-8, and only the numbers matter.
        frame = pd.read_csv(path, index_col=0, encoding_errors="replace").astype(np.float64)
    except (ValueError, OSError, EOFError) as error:
        raise ValueError(f"{path} is not the published {name} file: {error}") from error
    if frame.shape != (source.rows, source.channels):
        raise ValueError(
            f"{path} has {len(frame):,} rows of {frame.shape[1]} values, but the published {name} file has "
            f"{source.rows:,} of {source.channels}. Its scores would not be comparable with published ones."
        )
    if not (finite := np.isfinite(frame).all(axis=1).to_numpy()).all():
        raise ValueError(
            f"{path} lacks a value on line {finite.argmin() + 2}, but the published {name} file has no missing values."
        )
    if name.startswith("ETT"):
        month = 30 * source.season
        boundaries = 12 * month, 16 * month, 20 * month
    else:
        # In floating point, as the papers' loaders have it: 0.7 of 43,800 rows is 30,659.
        boundaries = int(source.rows * 0.7), source.rows - int(source.rows * 0.2), source.rows
    splits = range(boundaries[0]), range(*boundaries[:2]), range(*boundaries[1:])
    return BenchmarkDataset(name, frame.to_numpy(), tuple(frame.columns), source.season, *splits)


def resolve_dataset_name(name: str) -> str:
    """Return the key in `DATASETS` that matches a key or a file stem, ignoring case."""
    for key, source in DATASETS.items():
        if name.lower() in (key.lower(), source.stem.lower()):
            return key
    raise ValueError(f"There is no benchmark set {name!r}. {suggest_name(name, list(DATASETS), 'sets')}")


def list_dataset_files(name: str, data_root: str | PathLike[str]) -> list[Path]:
    """List a dataset's files in `data_root`, and then in its immediate subdirectories."""
    root, stem = Path(data_root).expanduser(), DATASETS[name].stem
    return [
        file
        for parent in ("", "*/")
        for suffix in ("", ".gz")
        for file in sorted(root.glob(f"{parent}{stem}.csv{suffix}"))
    ]


def _find_dataset(name: str, data_root: str | PathLike[str]) -> Path:
    if not (files := list_dataset_files(name, data_root)):
        raise ValueError(
            f"There is no {DATASETS[name].stem}.csv, or .csv.gz, in data_root={data_root} or one level below."
        )
    return files[0]


def _download_dataset(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    source = DATASETS[name]
    advice = f"Put {source.stem}.csv in a directory and pass that as data_root, or choose other sets."
    if source.hub_directory is None:
        raise ValueError(f"The {name} set comes with the six-dataset study (github.com/pwgacek/LTSF-Linear). {advice}")
    try:
        with limit_hub_timeout():
            return Path(hf_hub_download(PUBLISHER, f"{source.hub_directory}/{source.stem}.csv", repo_type="dataset"))
    except OSError as error:
        raise ValueError(f"Could not download the {name} set from {PUBLISHER}. {advice} ({error})") from error
