"""CRPS on seven real datasets with known covariates, relative to seasonal naive's MAE. Lower is better.

python scripts/benchmark.py covariate_suite [--model M] [--covariates known|none|noise] [validation | test | NAME ...]

Data is read from HF_TSFM_DATA/covariates. Tune on the validation datasets only.
"""

import argparse
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import gmean

from hf_tsfm.checkpoints import ModelSource, load
from hf_tsfm.data.tables import Panel, TableOptions, read_panel
from hf_tsfm.forecasting.forecaster import Forecaster
from hf_tsfm.forecasting.model_selection import resolve_table_model

DECILES = np.arange(1, 10) / 10


class Dataset(NamedTuple):
    target: str
    covariates: str
    frequency: str
    horizon: int
    season: int
    context: int
    origin_count: int
    series_count: int = 1
    id_columns: tuple[str, ...] = ()


VALIDATION = {
    "tuna": Dataset("units", "price display", "7D", 8, 1, 160, 8, 7, ("brand",)),
    "seoul_bike": Dataset("rentals", "holiday open temperature humidity rain snow", "h", 24, 24, 1008, 24),
    "epf_de": Dataset("price", "wind_forecast load_forecast", "h", 24, 24, 1008, 24),
    "us_change": Dataset("Consumption", "Income Production Savings Unemployment", "QS", 8, 1, 96, 12),
}
TEST = {
    "orange_juice": Dataset("units", "price deal feat", "7D", 8, 1, 80, 2, 60, ("store", "brand")),
    "vic_elec": Dataset("demand", "temperature holiday", "30min", 48, 48, 1008, 24),
    "epf_np": Dataset("price", "load_forecast wind_forecast", "h", 24, 24, 1008, 24),
}
DATASETS = VALIDATION | TEST


class Windows(NamedTuple):
    """The forecasts to score. `actual` and `baseline` are (windows, horizon), and `weights` is (windows, 1)."""

    panel: Panel
    options: TableOptions
    series: np.ndarray
    cutoffs: np.ndarray
    actual: np.ndarray
    baseline: np.ndarray
    weights: np.ndarray


def read_dataset(name: str) -> pd.DataFrame:
    """Return the selected series, each on its regular grid, with covariates filled forward."""
    dataset = DATASETS[name]
    table = pd.read_csv(Path(os.environ["HF_TSFM_DATA"], "covariates", f"{name}.csv.gz"), index_col=0, parse_dates=[0])
    groups = [rows for _, rows in table.groupby(list(dataset.id_columns))] if dataset.id_columns else [table]
    frames = []
    for index in np.linspace(0, len(groups) - 1, dataset.series_count).astype(int):
        rows = groups[index].sort_index().asfreq(dataset.frequency)
        frames.append(rows[dataset.covariates.split()].ffill().assign(y=rows[dataset.target], id=f"{index:04}"))
    return pd.concat(frames).reset_index(names="time")


def build_windows(name: str, covariates: str = "known") -> Windows:
    dataset, table = DATASETS[name], read_dataset(name)
    table["noise"] = np.random.default_rng(0).normal(size=len(table))
    columns = {"known": dataset.covariates.split(), "none": [], "noise": ["noise"]}
    columns["known+noise"] = [*columns["known"], "noise"]
    roles = {"time_column": "time", "id_column": "id", "target": "y", "context_length": dataset.context}
    options = TableOptions.from_keywords(**roles, covariates=columns[covariates], quantile_levels=DECILES)
    panel = read_panel(table, options)

    first = np.maximum(dataset.context, panel.lengths // 2)
    cutoffs = np.linspace(first, panel.lengths - dataset.horizon, dataset.origin_count).astype(int).T.ravel()
    series = np.arange(len(panel)).repeat(dataset.origin_count)
    steps = np.arange(-dataset.context, dataset.horizon)
    values = panel.values.take((panel.offsets[series] + cutoffs)[:, None] + steps, mode="clip")
    context, actual = np.split(values, [dataset.context], axis=1)
    valid = (cutoffs >= dataset.context) & (cutoffs + dataset.horizon <= panel.lengths[series])
    valid &= ~np.isnan(actual).all(axis=1)
    context, actual = context[valid], actual[valid]

    baseline = load("seasonal-naive").with_season(dataset.season).forecast(context, dataset.horizon).point
    weights = 1 / np.nanmean(np.abs(context), axis=1, keepdims=True) if dataset.id_columns else np.ones((1, 1))
    return Windows(panel, options, series[valid], cutoffs[valid], actual, baseline, weights)


def predict_deciles(windows: Windows, model: ModelSource) -> np.ndarray:
    """Return quantiles of shape (windows, horizon, 9)."""
    panel, options = windows.panel, windows.options
    forecaster = Forecaster(resolve_table_model(model, panel, options), panel, options)
    return forecaster.predict_at_cutoffs(windows.series, windows.cutoffs, windows.actual.shape[1]).quantiles


def compute_relative_crps(windows: Windows, deciles: np.ndarray) -> float:
    errors = windows.actual[..., None] - deciles
    crps = 2 * np.maximum(DECILES * errors, (DECILES - 1) * errors).mean(axis=-1)
    baseline_errors = np.abs(windows.actual - windows.baseline)
    return float(np.nansum(windows.weights * crps) / np.nansum(windows.weights * baseline_errors))


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="*", default=list(DATASETS))
    parser.add_argument("--model", help="Default: the default model for each table.")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--covariates", choices=["known", "none", "noise", "known+noise"], default="known")
    arguments = parser.parse_args()
    model = arguments.model and load(arguments.model, arguments.precision)
    splits, scores = {"validation": VALIDATION, "test": TEST}, []
    for name in (name for choice in arguments.datasets for name in splits.get(choice, [choice])):
        windows = build_windows(name, arguments.covariates)
        scores.append(compute_relative_crps(windows, predict_deciles(windows, model)))
        print(f"{name:16}{scores[-1]:.3f}  ({len(windows.series)} windows)", flush=True)
    print(f"{'geometric mean':16}{gmean(scores):.3f}")
