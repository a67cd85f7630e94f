"""Time every interface: python scripts/benchmark.py interface_overhead [PART]...

overhead  each interface beside a direct call of TimesFM 2.5, on 64 series
features  each feature through each interface that has it, with nano, on a small and a large table
peers     `forecast` beside Chronos-2's `predict_df`
startup   a command's start-up, beside importing torch and transformers' modeling base
scaling   time and memory at ten times the series, and at ten times the origins
"""

import logging
import multiprocessing
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from transformers import pipeline

import hf_tsfm
from hf_tsfm.checkpoints import DEFAULT_MODEL
from hf_tsfm.hub.endpoint import EndpointHandler

from .harness import time_interleaved
from .tables import make_sales, measure_cost, run_command

HORIZON = 24


def time_overhead(directory: Path) -> None:
    table, handler, file = make_sales(64, 512), EndpointHandler(DEFAULT_MODEL), directory / "sales.csv"
    model, arrays = handler.model, table["units"].to_numpy().reshape(64, -1)
    table.to_csv(file, index=False)
    seconds = time_interleaved(
        {
            "model": partial(model.forecast, arrays, 96),
            "function": partial(hf_tsfm.forecast, table, 96, model),
            "pipeline": partial(pipeline("time-series-forecasting", model=model), table, 96),
            "handler": partial(handler, {"inputs": _convert_to_records(table), "parameters": {"horizon": 96}}),
            "load and forecast": lambda: hf_tsfm.load().forecast(arrays, 96),
            "command": partial(run_command, "forecast", file, "--horizon", 96, "--output", directory / "out.csv"),
        },
        rounds=5,
    )
    print(f"TimesFM 2.5 on 64 series: {seconds['model']:.2f} s, or {seconds['load and forecast']:.2f} s with loading")
    for name in ("function", "pipeline", "handler", "command"):
        print(f"  {name:10}{seconds[name] / seconds['load and forecast' if name == 'command' else 'model'] - 1:+.1%}")


def time_features(directory: Path) -> None:
    handler = EndpointHandler("nano")
    model, pipe = handler.model, pipeline("time-series-forecasting", model=handler.model)
    file = directory / "sales.csv"
    output = ["--horizon", HORIZON, "--model", "nano", "--output", directory / "out.csv"]
    for series_count, row_count in ((2, 300), (200, 300)):
        planned = make_sales(series_count, row_count)
        planned["price"] = np.random.default_rng(1).uniform(1, 2, len(planned)).round(2)
        is_history = planned["date"] <= planned["date"].max() - pd.Timedelta(days=HORIZON)
        planned["units"], history = planned["units"].where(is_history), planned[is_history]
        plain = history.drop(columns="price")
        cases: dict[str, tuple[pd.DataFrame, dict[str, Any], list[str]]] = {
            "forecast": (plain, {}, []),
            "covariates": (planned, {"covariates": "price"}, ["--covariates", "price"]),
            "multivariate": (history, {"multivariate": True}, ["--multivariate"]),
            "calibration": (plain, {"calibrate": True}, ["--calibrate"]),
            "cumulative": (plain, {"cumulative": True}, ["--cumulative"]),
        }
        print(f"Seconds with nano, on {series_count} series of {row_count} rows")
        for name, (frame, options, flags) in cases.items():
            frame.to_csv(file, index=False)
            interfaces = {
                "function": partial(hf_tsfm.forecast, frame, HORIZON, model, **options),
                "pipeline": partial(pipe, frame, HORIZON, **options),
                "command": partial(run_command, "forecast", file, *output, *flags),
                "handler": partial(handler, {"inputs": _convert_to_records(frame), "parameters": options}),
            }
            if name == "forecast":
                arrays = frame["units"].to_numpy().reshape(series_count, -1)
                interfaces["model"] = partial(model.forecast, arrays, HORIZON)
            _print_times(name, interfaces)
        commands: dict[str, tuple[Callable[..., Any], pd.DataFrame, list[Any]]] = {
            "explain": (
                partial(hf_tsfm.explain_forecast, covariates="price"),
                planned,
                [*output, "--covariates", "price"],
            ),
            "paths": (hf_tsfm.sample_paths, plain, output),
            "backtest": (hf_tsfm.backtest, plain, output),
            "anomalies": (hf_tsfm.detect_anomalies, plain, output[2:]),
        }
        for name, (function, frame, arguments) in commands.items():
            frame.to_csv(file, index=False)
            command = partial(run_command, name, file, *arguments)
            _print_times(name, {"function": partial(function, frame, model=model), "command": command})


def time_peers(_: Path) -> None:
    from chronos import Chronos2Pipeline

    model, chronos = hf_tsfm.load(device="cpu"), Chronos2Pipeline.from_pretrained("amazon/chronos-2", device_map="cpu")
    table, columns = make_sales(64, 512), {"id_column": "shop", "timestamp_column": "date", "target": "units"}
    implementations = {
        "ours": partial(hf_tsfm.forecast, table, 96, model),
        "Chronos-2": partial(chronos.predict_df, table, prediction_length=96, **columns),
    }
    _print_ratios("forecast on 64 series of 512 rows", time_interleaved(implementations))


def time_startup(directory: Path) -> None:
    make_sales(1, 50).to_csv(file := directory / "sales.csv", index=False)
    program = Path(sys.executable).with_name("hf-tsfm")
    commands = {
        "import": [sys.executable, "-c", "import torch, transformers.modeling_utils"],
        "forecast": [program, "forecast", file, "--model", "nano"],
        "help": [program, "--help"],
    }
    seconds = time_interleaved(
        {name: partial(subprocess.check_output, arguments) for name, arguments in commands.items()}, rounds=5
    )
    for name, elapsed in seconds.items():
        print(f"{name:10}{elapsed:.2f} s, {elapsed / seconds['import']:.2f} times the import")


def time_scaling(_: Path) -> None:
    for series, origins in ((2_000, 0), (20_000, 0), (20, 100), (20, 1_000)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, gigabytes = pool.submit(_measure_nano, series, origins).result()
        print(f"nano, {series:,} series, {origins or 1:,} origin(s): {seconds:.2f} s, {1000 * gigabytes:.0f} MB")


def _measure_nano(series: int, origins: int) -> tuple[float, float]:
    model, table = hf_tsfm.load("nano"), make_sales(series, 512 + 3 * origins)
    hf_tsfm.backtest(make_sales(1, 512), HORIZON, model)
    # Reset the peak memory counter.
    Path("/proc/self/clear_refs").write_text("5")
    if origins:
        return measure_cost(partial(hf_tsfm.backtest, table, HORIZON, model, windows=origins, step=3))
    return measure_cost(partial(hf_tsfm.forecast, table, HORIZON, model))


def _convert_to_records(table: pd.DataFrame) -> list[Any]:
    return table.astype({"date": str}).astype(object).replace(np.nan, None).to_dict("records")


def _print_times(feature: str, interfaces: dict[str, Any]) -> None:
    print(
        f"  {feature:12}",
        *(f"{interface} {elapsed:.3f}" for interface, elapsed in time_interleaved(interfaces, rounds=1).items()),
        flush=True,
    )


def _print_ratios(label: str, seconds: dict[str, float]) -> None:
    ours = seconds.pop("ours")
    print(
        f"{label}: {ours:.3f} s",
        *(f"{name}: {elapsed / ours:.2f} times" for name, elapsed in seconds.items()),
        sep="; ",
    )


def run() -> None:
    logging.disable(logging.WARNING)
    functions = (time_overhead, time_features, time_peers, time_startup, time_scaling)
    parts = {function.__name__.removeprefix("time_"): function for function in functions}
    with TemporaryDirectory() as directory:
        for name in sys.argv[1:] or parts:
            parts[name](Path(directory))
