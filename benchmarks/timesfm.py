"""TimesFM 2.5 beside the `timesfm` package and transformers' port: speed, memory and accuracy."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import hf_tsfm
from hf_tsfm.backends import has_cpu_bf16

from .harness import time_interleaved
from .timesfm_peers import DEVICE, OFFICIAL_ID, PORT_MAX_HORIZON, make_official_peer, make_port_peer, make_series


class Case(NamedTuple):
    label: str
    lengths: list[int]
    horizon: int = 96


PRECISIONS = ["fp32", *["bf16"] * (DEVICE == "cuda" or has_cpu_bf16()), *["int8"] * (DEVICE == "cpu")]
RAGGED = np.exp(np.random.default_rng(0).uniform(np.log(32), np.log(2048), 32)).astype(int).tolist()
CASES = [
    Case("1 x 512", [512]),
    Case("64 x 512", [512] * 64),
    Case("8 x 2,048", [2048] * 8),
    Case("32 of 32 to 2,048", RAGGED),
    Case("16 x 512, horizon 720", [512] * 16, horizon=720),
]


@cache
def load_model(precision: str) -> hf_tsfm.TsfmPreTrainedModel:
    return hf_tsfm.load(OFFICIAL_ID, precision, DEVICE)


def report_speed(cases: list[Case], rounds: int) -> None:
    print(f"{'Seconds':30}{'ours':>8}{'timesfm':>9}{'port':>8}{'times faster':>14}")
    for case in cases:
        series = make_series(case.lengths)
        context = -(-max(case.lengths) // 32) * 32
        peers = {"timesfm": partial(make_official_peer(context, case.horizon, len(series)), series)}
        if case.horizon <= PORT_MAX_HORIZON:
            peers["port"] = partial(make_port_peer(context, case.horizon), series)
        ours = {precision: partial(load_model(precision).forecast, series, case.horizon) for precision in PRECISIONS}
        seconds = time_interleaved({**ours, **peers}, rounds * (5 if len(series) == 1 else 1))
        for precision in PRECISIONS:
            print(
                f"{case.label + ', ' + precision:30}{seconds[precision]:8.3f}{seconds['timesfm']:9.3f}"
                f"{seconds.get('port', np.nan):8.3f}{min(seconds[peer] for peer in peers) / seconds[precision]:14.2f}",
                flush=True,
            )


def measure_peak_megabytes(implementation: str, count: int) -> float:
    """Return the peak anonymous memory of this process while it loads a model and forecasts. Linux only."""

    def forecast() -> None:
        series = make_series([512] * count)
        if implementation == "timesfm":
            make_official_peer(512, 96, count)(series)
        else:
            load_model(implementation).forecast(series, 96)

    peak = 0.0
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(forecast)
        while wait([future], timeout=0.002).not_done:
            peak = max(peak, int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024)
        future.result()
    return peak


def report_memory() -> None:
    print("Peak anonymous memory of a fresh process")
    runs = [("timesfm", 64), *((precision, 64) for precision in PRECISIONS), ("int8", 1024)]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        peaks = list(pool.map(measure_peak_megabytes, *zip(*runs, strict=True)))
    for (implementation, count), peak in zip(runs, peaks, strict=True):
        print(f"{f'{count} x 512, {implementation}':30}{peak:8.0f} MB{peak / peaks[0]:8.2f} of timesfm's")


def report_accuracy(data_directory: Path) -> None:
    print("MAE in standard deviations, on 10 windows of each column, and its change from fp32")
    for name in ("ETTh1", "ETTm2", "exchange_rate"):
        table = pd.read_csv(data_directory / "ltsf" / f"{name}.csv.gz").iloc[:, 1:]
        values = (table / table.std()).to_numpy().T
        windows = np.concatenate(
            [values[:, start : start + 608] for start in np.linspace(0, len(table) - 608, 10, dtype=int)]
        )
        errors = {
            precision: np.abs(load_model(precision).forecast(windows[:, :512], 96).point - windows[:, 512:]).mean()
            for precision in PRECISIONS
        }
        print(f"{name:30}", *(f"{key} {mae:.4f} ({mae / errors['fp32'] - 1:+.2%})" for key, mae in errors.items()))


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["speed", "memory", "accuracy"], help="by default, all three")
    parser.add_argument("--case", type=int, action="append", choices=range(len(CASES)), help="a row of the speed part")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.part in (None, "speed"):
        report_speed([CASES[index] for index in arguments.case or range(len(CASES))], arguments.rounds)
    if arguments.part in (None, "memory") and DEVICE == "cpu":
        report_memory()
    if arguments.part in (None, "accuracy"):
        if data_directory := os.environ.get("HF_TSFM_DATA"):
            report_accuracy(Path(data_directory))
        else:
            print("The accuracy part needs real data: set HF_TSFM_DATA.")
