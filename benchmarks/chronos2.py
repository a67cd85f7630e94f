"""Time `hf_tsfm.forecast` with Chronos-2 beside chronos-forecasting's `predict_df`, on the same frames.

The peer runs at each of several batch sizes, and its best time counts. `accuracy` compares the CRPS of int8 and fp32
on synthetic series.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
from chronos import Chronos2Pipeline

import hf_tsfm
from hf_tsfm.models.configuration_base import DECILES

from .harness import time_interleaved

MODEL_ID, HORIZON = "amazon/chronos-2", 24
PEER_BATCH_SIZES = (16, 64)
LENGTHS = {"equal": [512] * 64, "ragged": np.geomspace(16, 1024, 48).astype(int).tolist(), "covariates": [512] * 16}
TARGET_SPEEDUPS = {"equal": {"fp32": 1.3, "int8": 2.2}, "ragged": {"fp32": 2.0}, "covariates": {"fp32": 1.0}}


def build_frames(lengths: list[int]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the history and the future of hourly series that depend on two covariates, in a random order."""
    generator, frames = np.random.default_rng(0), []
    for index, length in enumerate(generator.permutation(lengths)):
        steps = np.arange(-length, HORIZON)
        price, temperature, noise = generator.normal(size=(3, len(steps)))
        season = generator.uniform(2, 20) * np.sin(2 * np.pi * steps / 24 + index)
        columns = {
            "item_id": index,
            "timestamp": pd.Timestamp("2025-01-01") + pd.to_timedelta(steps, unit="h"),
            "target": 100 + season - price + temperature + 0.3 * noise.cumsum(),
            "price": price,
            "temperature": temperature,
        }
        frames.append(pd.DataFrame(columns))
    frame = pd.concat(frames, ignore_index=True)
    is_future = frame["timestamp"] >= "2025-01-01"
    return frame[~is_future], frame[is_future]


def compare_speed(case: str, rounds: int) -> None:
    history, future = build_frames(LENGTHS[case])
    options, peer_options = {"id_column": "item_id", "time_column": "timestamp", "target": "target"}, {}
    if case == "covariates":
        future = future.drop(columns="target")
        options |= {"covariates": ["price", "temperature"], "future": future}
        peer_options = {"future_df": future}
    else:
        history = history.drop(columns=["price", "temperature"])
    peer = partial(Chronos2Pipeline.from_pretrained(MODEL_ID).predict_df, prediction_length=HORIZON, **peer_options)
    implementations = {f"peer, batch {size}": partial(peer, history, batch_size=size) for size in PEER_BATCH_SIZES}
    for precision in TARGET_SPEEDUPS[case]:
        model = hf_tsfm.load(MODEL_ID, precision, "cpu")
        implementations[precision] = partial(hf_tsfm.forecast, history, HORIZON, model, **options)
    seconds = time_interleaved(implementations, rounds)
    peer_seconds = min(value for name, value in seconds.items() if name.startswith("peer"))
    for name, value in seconds.items():
        target = f" (target {TARGET_SPEEDUPS[case][name]})" if name in TARGET_SPEEDUPS[case] else ""
        print(
            f"{case}, {name}: {value:.2f} s, {peer_seconds / value:.2f} times the peer's best speed{target}",
            flush=True,
        )


def compare_accuracy() -> None:
    history, future = (frame["target"].to_numpy().reshape(64, -1) for frame in build_frames(LENGTHS["equal"]))
    scores, levels = {}, np.array(DECILES)
    for precision in ("fp32", "int8"):
        model = hf_tsfm.load(MODEL_ID, precision, "cpu")
        errors = future[..., None] - model.forecast(history, HORIZON, DECILES).quantiles
        scores[precision] = 2 * np.maximum(levels * errors, (levels - 1) * errors).mean()
    print(f"CRPS: {scores}; int8 changes it by {scores['int8'] / scores['fp32'] - 1:+.2%} (target within 1%)")


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=[*LENGTHS, "accuracy"])
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    for case in arguments.cases:
        if case == "accuracy":
            compare_accuracy()
        else:
            compare_speed(case, arguments.rounds)
