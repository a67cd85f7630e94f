"""The bundled model: its speed beside Chronos-2's package, and its scores."""

import argparse
import os
import warnings
from pathlib import Path

import numpy as np
import torch

import hf_tsfm
from hf_tsfm.evaluation import evaluate

from .harness import time_interleaved

SERIES_COUNT, CONTEXT_LENGTH, HORIZON, PEER_BATCH_SIZE = 1000, 512, 64, 32


def measure_speed(round_count: int) -> None:
    from chronos import Chronos2Pipeline

    series = np.random.default_rng(0).normal(size=(SERIES_COUNT, CONTEXT_LENGTH)).cumsum(axis=1).astype(np.float32)
    nano, peer = hf_tsfm.load("nano", device="cpu"), Chronos2Pipeline.from_pretrained("amazon/chronos-2")
    inputs = torch.from_numpy(series)[:, None]
    implementations = {
        "nano": lambda: nano.forecast(series, HORIZON),
        "Chronos-2": lambda: peer.predict(inputs, HORIZON, batch_size=PEER_BATCH_SIZE),
    }
    warm_up = {"Chronos-2": lambda: peer.predict(inputs[:PEER_BATCH_SIZE], HORIZON)}
    seconds = time_interleaved(implementations, round_count, warm_up=warm_up)
    for name, duration in seconds.items():
        print(f"{name}: {duration:.3f} s, {duration / seconds['nano']:.1f} times nano's")


def measure_scores(model: str) -> None:
    root = Path(os.environ["HF_TSFM_DATA"])
    for protocol in ("zero-shot", "ett", "ett-test", "exchange"):
        print(protocol, evaluate(model, protocol, root).summary.to_string(), sep="\n")
    scores = hf_tsfm.backtest(root / "wild" / "tourism.csv", 8, model, windows=1).scores
    print("tourism", scores[["model", "mase", "coverage"]].to_string(), sep="\n")


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["speed", "scores"], help="by default, both")
    parser.add_argument("--model", default="nano", help="the model to score")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", hf_tsfm.TsfmWarning)
    if arguments.part != "scores":
        measure_speed(arguments.rounds)
    if arguments.part != "speed":
        measure_scores(arguments.model)
