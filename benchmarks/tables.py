"""Time and memory of the table interface: python scripts/benchmark.py tables [ratio] [growth] [overhead]

ratio     a large CSV to Parquet with seasonal naive, beside `pandas.read_csv` alone
growth    the same command's time and memory, at that size and at ten times it
overhead  the function and the pipeline on a frame, beside TimesFM 2.5 on bare arrays
"""

import contextlib
import io
import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from transformers import pipeline

import hf_tsfm
from benchmarks.harness import time_interleaved
from hf_tsfm.forecasting.output import write_csv
from hf_tsfm_cli.app import main

SERIES, BLOCK_SERIES, ROWS, HORIZON = 100_000, 20_000, 100, 24


def make_sales(series: int, rows: int) -> pd.DataFrame:
    shops = pd.Index([f"shop{number:05}" for number in range(series)])
    days = np.tile(pd.date_range("2024-01-01", periods=rows), series)
    units = np.random.default_rng(0).gamma(4, 25, len(days)).round(2)
    return pd.DataFrame({"shop": shops.repeat(rows), "date": days, "units": units})


def write_sales(path: Path, series: int) -> None:
    """A long table. To save time and memory, one block is written repeatedly under new shop names."""
    text = io.BytesIO()
    write_csv(make_sales(BLOCK_SERIES, ROWS), text)
    header, _, body = text.getvalue().partition(b"\n")
    with path.open("wb") as file:
        file.write(header + b"\n")
        for block in range(series // BLOCK_SERIES):
            file.write(body.replace(b"shop", b"shop%02d" % block))


def run_command(*arguments: object) -> None:
    """`hf-tsfm`, in this process, with its output discarded."""
    output = io.TextIOWrapper(io.BytesIO())
    with contextlib.redirect_stderr(io.StringIO()) as messages, contextlib.redirect_stdout(output):
        try:
            main(list(map(str, arguments)))
        except SystemExit as exit_request:
            if exit_request.code:
                raise RuntimeError(messages.getvalue()) from None


def forecast_file(source: Path) -> None:
    """The whole command, with no flag to help the reader."""
    output = source.with_suffix(".parquet")
    run_command("forecast", source, "--horizon", HORIZON, "--model", "seasonal-naive", "--output", output)


def measure_cost(function: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and peak gigabytes above those held at the start. Linux only."""

    def read_gigabytes(field: str) -> float:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9

    before, start = read_gigabytes("VmRSS"), time.perf_counter()
    function()
    return time.perf_counter() - start, read_gigabytes("VmHWM") - before


def measure_in_new_process(source: Path) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_cost, partial(forecast_file, source)).result()


def read_on_one_thread(source: Path) -> None:
    with pd.option_context("mode.max_threads", 1):
        pd.read_csv(source)


def measure_ratio(source: Path) -> None:
    write_sales(source, SERIES)
    peers = {"pandas.read_csv": partial(pd.read_csv, source), "on one thread": partial(read_on_one_thread, source)}
    seconds = time_interleaved({"ours": partial(forecast_file, source)} | peers)
    print(f"{SERIES:,} series of {ROWS} rows, horizon {HORIZON}: CSV to Parquet in {seconds['ours']:.2f} s")
    for name in peers:
        print(f"  {name:24}{seconds[name]:.2f} s  ratio {seconds['ours'] / seconds[name]:.2f}", flush=True)


def measure_growth(source: Path) -> None:
    print("One run in a new process, start-up aside")
    for series in (SERIES, 10 * SERIES):
        write_sales(source, series)
        print("  {:>9,} series  {:6.2f} s  {:5.2f} GB".format(series, *measure_in_new_process(source)), flush=True)


def measure_overhead() -> None:
    model = hf_tsfm.load()
    pipe = pipeline("time-series-forecasting", model=model)
    print("TimesFM 2.5, 512 rows a series, horizon 96")
    for series, rounds in ((1, 21), (32, 3)):
        table = make_sales(series, 512)
        implementations = {
            "arrays": partial(model.forecast, table["units"].to_numpy().reshape(series, -1), 96),
            "function": partial(hf_tsfm.forecast, table, 96, model),
            "pipeline": partial(pipe, table, 96),
        }
        seconds = time_interleaved(implementations, rounds)
        bare = seconds.pop("arrays")
        added = "  ".join(f"{name} {time / bare - 1:+.1%}" for name, time in seconds.items())
        print(f"  {series:>2} series  arrays {bare:.3f} s  {added}")


def run() -> None:
    with TemporaryDirectory() as directory:
        source = Path(directory, "sales.csv")
        benchmarks = {
            "ratio": partial(measure_ratio, source),
            "growth": partial(measure_growth, source),
            "overhead": measure_overhead,
        }
        for name in sys.argv[1:] or benchmarks:
            benchmarks[name]()
