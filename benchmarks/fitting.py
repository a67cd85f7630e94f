"""Compare the training time and validation MSE of `fit`'s defaults with those of neuralforecast's PatchTST.

Both learn from a set's training rows alone, and are scored on the same windows of its validation rows.
"""

import argparse
import logging
import os
from collections.abc import Callable
from importlib import import_module
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pandas as pd
import torch

import hf_tsfm
from hf_tsfm.evaluation.benchmarks.datasets import BenchmarkDataset, load_benchmark_dataset

LOOKBACK, HORIZON, WINDOWS, STEPS = 336, 96, 128, 500
# Each is coprime to its dataset's season length, so the windows start at every time of day.
STRIDES = {"ETTh1": 7, "ETTm2": 29}
HISTORY = 1024

Predict = Callable[[np.ndarray], np.ndarray]


def build_training_table(data: BenchmarkDataset) -> pd.DataFrame:
    times = pd.date_range("2016-07-01", periods=data.train.stop, freq=pd.Timedelta(days=1) / data.season, name="ds")
    wide = pd.DataFrame(data.values[: data.train.stop], times, list(data.columns))
    return wide.melt(var_name="unique_id", value_name="y", ignore_index=False).reset_index()


def compute_validation_mse(data: BenchmarkDataset, predict: Predict) -> float:
    origins = np.arange(data.validation.start, data.validation.stop - HORIZON + 1, STRIDES[data.name])
    rows = np.concatenate(data.values.T[:, origins[:, None] + np.arange(-HISTORY, HORIZON)])
    forecasts = np.concatenate([predict(part) for part in np.array_split(rows[:, :HISTORY], 32)])
    return float(np.square(forecasts - rows[:, HISTORY:]).mean())


def train_peer(table: pd.DataFrame, seed: int) -> Predict:
    from neuralforecast import NeuralForecast
    from neuralforecast.losses.pytorch import MSE
    from neuralforecast.models import PatchTST

    quiet_options = dict.fromkeys(
        ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
    )
    settings = {"max_steps": STEPS, "windows_batch_size": WINDOWS, "random_seed": seed, "accelerator": "cpu"}
    peer = NeuralForecast(
        [PatchTST(HORIZON, LOOKBACK, loss=MSE(), **settings, **quiet_options)], table["ds"].diff()[1]
    )
    # Its default lr_decay_steps is a float, which torch refuses.
    peer.models[0].lr_decay_steps = int(peer.models[0].lr_decay_steps)
    peer.fit(table)
    network = peer.models[0].eval()

    @torch.no_grad()
    def predict(past: np.ndarray) -> np.ndarray:
        return network({"insample_y": torch.tensor(past[:, -LOOKBACK:, None], dtype=torch.float32)})[..., 0].numpy()

    return predict


def train_with_fit(table: pd.DataFrame, seed: int, seconds: float) -> Predict:
    with TemporaryDirectory() as directory:
        model = hf_tsfm.fit(table, HORIZON, output_dir=directory, time_limit=seconds, seed=seed, device="cpu")
    return lambda past: model.forecast(past, HORIZON, non_negative="no").mean


def measure_training(data: BenchmarkDataset, train: Callable[..., Predict], *arguments: float) -> tuple[float, float]:
    table, start = build_training_table(data), perf_counter()
    predict = train(table, *arguments)
    return perf_counter() - start, compute_validation_mse(data, predict)


def print_result(label: str, peer_seconds: float, peer_mse: float, seconds: float, mse: float) -> None:
    print(
        f"{label}: neuralforecast MSE {peer_mse:.4f} in {peer_seconds:.1f} s; fit MSE {mse:.4f} in {seconds:.1f} s, "
        f"{seconds / peer_seconds:.2f} of that time",
        flush=True,
    )


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=list(STRIDES), default=list(STRIDES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--time-fraction", type=float, default=0.3, help="of the peer's time, as fit's time limit")
    arguments = parser.parse_args()
    # Imports are excluded from both timings.
    import_module("neuralforecast"), import_module("hf_tsfm.training.fit.run")
    logging.disable(logging.INFO)
    for name in arguments.sets:
        data, results = load_benchmark_dataset(name, os.environ.get("HF_TSFM_DATA")).standardize(), []
        for seed in arguments.seeds:
            peer = measure_training(data, train_peer, seed)
            results.append((*peer, *measure_training(data, train_with_fit, seed, arguments.time_fraction * peer[0])))
            print_result(f"{name}, seed {seed}", *results[-1])
        print_result(f"{name}, medians", *map(median, zip(*results, strict=True)))
