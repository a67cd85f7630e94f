"""Compute DLinear's minimum training error in closed form, with the sets in HF_TSFM_DATA.

Its two linear layers sum to one affine map of the window. No test row is read.
"""

import os

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hf_tsfm.evaluation.benchmarks.datasets import load_benchmark_dataset

EXPERIMENTS = [
    ("ETTh2", 336, (96, 336, 720)),
    ("ETTm2", 336, (192, 336, 720)),
    ("illness", 104, (36,)),
    ("stock", 336, (192, 720)),
    ("qps", 336, (192, 720)),
]


def compute_moments(rows: np.ndarray, length: int) -> np.ndarray:
    """Return the mean outer product of all windows, each prefixed by 1. Long sets use every third window."""
    total = np.zeros((length + 1, length + 1))
    for channel in rows.T.astype(np.float64):
        windows = sliding_window_view(channel, length)[:: 1 if len(rows) < 10_000 else 3]
        windows = np.hstack([np.ones((len(windows), 1)), windows])
        total += windows.T @ windows / len(windows)
    return total / rows.shape[1]


def compute_mse(moments: np.ndarray, weights: np.ndarray) -> float:
    to_errors = np.vstack([weights, -np.eye(weights.shape[1])])
    return np.trace(to_errors.T @ moments @ to_errors) / weights.shape[1]


def run() -> None:
    for name, context, horizons in EXPERIMENTS:
        data = load_benchmark_dataset(name, os.environ["HF_TSFM_DATA"])
        rows, inputs = data.standardize().values, context + 1
        for horizon in horizons:
            train = compute_moments(rows[: data.train.stop], context + horizon)
            validation = compute_moments(
                rows[data.validation.start - context : data.validation.stop], context + horizon
            )
            best = np.linalg.solve(train[:inputs, :inputs], train[:inputs, inputs:])
            level = np.r_[0, np.ones(context)]
            # The least-squares update that makes each step's weights sum to 1.
            direction = np.linalg.solve(train[:inputs, :inputs], level)
            constrained = best + np.outer(direction, 1 - level @ best) / (level @ direction)
            errors = compute_mse(train, best), compute_mse(validation, best), compute_mse(validation, constrained)
            print(
                f"{name} at {horizon}: training MSE {errors[0]:.4f}, validation {errors[1]:.4f}, "
                f"keeping {(level @ best).mean():.0%} of the level; with all of it, {errors[2]:.4f}"
            )
