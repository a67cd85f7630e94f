"""The error of each architecture on ETTh1, after `fit` with its defaults and a time limit of 90 seconds.

Each is fitted on the training rows only, with their timestamps, and forecasts 96 steps from every row of a split.
"""

import argparse
import logging
import os
from importlib import import_module
from time import perf_counter

import numpy as np
import pandas as pd

import hf_tsfm
from hf_tsfm.data.tables import TableOptions, read_panel
from hf_tsfm.evaluation.benchmarks.datasets import BenchmarkDataset, load_benchmark_dataset
from hf_tsfm.forecasting.forecaster import Forecaster
from hf_tsfm.models import ARCHITECTURES, TsfmPreTrainedModel

HORIZON = 96
TARGETS = {"dlinear": 0.39, "nhits": 0.45, "fedformer": 0.6, "autoformer": 0.65, "tft": 0.8}


def build_table(data: BenchmarkDataset, row_count: int) -> pd.DataFrame:
    times = pd.date_range("2016-07-01", periods=row_count, freq="h", name="date")
    return pd.DataFrame(data.values[:row_count], times, list(data.columns)).reset_index()


def compute_errors(model: TsfmPreTrainedModel, data: BenchmarkDataset, rows: range, stride: int) -> np.ndarray:
    """Return the point forecast's errors in standardized units, as (channels * windows, steps)."""
    origins, channels = np.arange(rows.start, rows.stop - HORIZON + 1, stride), len(data.columns)
    series, cutoffs = np.arange(channels).repeat(len(origins)), np.tile(origins, channels)
    options = TableOptions(non_negative="no")
    forecaster = Forecaster(model, read_panel(build_table(data, rows.stop), options), options)
    actual = data.values[cutoffs[:, None] + np.arange(HORIZON), series[:, None]]
    return forecaster.predict_at_cutoffs(series, cutoffs, HORIZON, levels=()).point - actual


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(ARCHITECTURES), default=list(TARGETS))
    parser.add_argument("--seconds", type=float, default=90)
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    parser.add_argument("--stride", type=int, default=1, help="the number of rows between windows")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    import_module("hf_tsfm.training.fit.run")
    logging.disable(logging.INFO)
    data = load_benchmark_dataset("ETTh1", os.environ.get("HF_TSFM_DATA")).standardize()
    table = build_table(data, data.train.stop)
    for name in arguments.models:
        start = perf_counter()
        model = hf_tsfm.fit(table, HORIZON, name, time_limit=arguments.seconds, seed=arguments.seed, device="cpu")
        seconds, errors = (
            perf_counter() - start,
            compute_errors(model, data, getattr(data, arguments.split), arguments.stride),
        )
        target = f" (target {TARGETS[name]})" if name in TARGETS and arguments.split == "test" else ""
        print(
            f"{name}: {arguments.split} MSE {np.square(errors).mean():.4f}{target}, MAE {np.abs(errors).mean():.4f}; "
            f"{model.num_parameters():,} parameters, step {model.config.provenance['fits'][-1]['steps']:,} kept, "
            f"{seconds:.1f} s",
            flush=True,
        )
