"""Time a backtest of TimesFM 2.5, beside the `timesfm` package given the same histories in batches."""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

import hf_tsfm

from .harness import time_interleaved
from .timesfm import make_series
from .timesfm_peers import OFFICIAL_ID, make_official_peer

LENGTH, ORIGINS, HORIZON, PATCH = 2_048, 50, 24, 32


def build_peer_backtest(values: np.ndarray, step: int, batch_size: int) -> Callable[[], np.ndarray]:
    """The package pads to its maximum context, so each batch gets the shortest one that holds it."""
    histories = [values[:cutoff] for cutoff in LENGTH - HORIZON - step * np.arange(ORIGINS)[::-1]]
    batches = [histories[start : start + batch_size] for start in range(0, ORIGINS, batch_size)]
    calls = [
        partial(make_official_peer(-(-len(batch[-1]) // PATCH) * PATCH, HORIZON, len(batch)), batch)
        for batch in batches
    ]
    return lambda: np.concatenate([call() for call in calls])[..., 5]


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[32, 24], help="steps between cutoffs")
    parser.add_argument("--batch-size", type=int, default=10, help="the package's histories at once")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model, (values,) = hf_tsfm.load(OFFICIAL_ID, device="cpu"), make_series([LENGTH])
    table = pd.DataFrame({"time": pd.date_range("2024-01-01", periods=LENGTH, freq="h"), "y": values})
    results: dict[str, np.ndarray] = {}

    def run_backtest(step: int) -> None:
        backtest = hf_tsfm.backtest(table, HORIZON, model, windows=ORIGINS, step=step)
        results["ours"] = backtest.forecasts["forecast"].to_numpy().reshape(ORIGINS, HORIZON)

    def run_peer(backtest: Callable[[], np.ndarray]) -> None:
        results["timesfm"] = backtest()

    print(f"{'Step':6}{'ours (s)':>10}{'timesfm (s)':>13}{'times faster':>14}{'largest difference':>20}")
    for step in arguments.steps:
        peer = build_peer_backtest(values, step, arguments.batch_size)
        seconds = time_interleaved(
            {"ours": partial(run_backtest, step), "timesfm": partial(run_peer, peer)}, arguments.rounds
        )
        difference = np.abs(results["ours"] - results["timesfm"]).max() / values.std()
        ratio = seconds["timesfm"] / seconds["ours"]
        print(f"{step:<6}{seconds['ours']:10.3f}{seconds['timesfm']:13.2f}{ratio:14.1f}{difference:20.1e}", flush=True)
