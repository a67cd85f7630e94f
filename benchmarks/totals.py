"""Measure running totals and hierarchies: python scripts/benchmark.py totals [PART]...

cumulative  coverage and pinball loss of the 95% quantile of the horizon's total, beside three simpler methods
hierarchy   RMSSE and 80% coverage by level, beside unreconciled and bottom-up forecasts
scale       time and memory of a hierarchy, beside a plain forecast
interfaces  time of each kind of total through the function, the pipeline and the command

The first two read HF_TSFM_DATA and score the last windows.
"""

import argparse
import multiprocessing
import os
import resource
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit
from typing import Any

import datasets
import numpy as np
import pandas as pd
from transformers import pipeline

import hf_tsfm
from hf_tsfm.data.tables import TableOptions
from hf_tsfm.evaluation.results import Backtest
from hf_tsfm.forecasting.aggregation.marginals import predict_marginals
from hf_tsfm.forecasting.forecaster import Forecaster
from hf_tsfm.forecasting.tails import compute_quantiles

from .tables import make_sales, run_command

LEVELS = np.array([0.05, 0.5, 0.95])


def read_corpus_subset(root: Path, name: str, freq: str, series_count: int) -> pd.DataFrame:
    """Return a seeded sample of a subset's series as a long table."""
    subset = datasets.load_from_disk(root / "corpus" / name)
    targets = subset[np.random.default_rng(0).permutation(len(subset))[:series_count]]["target"]
    frame = pd.DataFrame(list(targets), dtype=float).T.add_prefix("s")
    frame.index = pd.date_range("2000-01-01", periods=len(frame), freq=freq, name="date")
    return frame.rename_axis(columns="id").stack().dropna().rename("y").reset_index()


def measure_cumulative(model: Any, root: Path) -> None:
    juice = pd.read_csv(root / "covariates/orange_juice.csv.gz")[["date", "store", "brand", "units"]]
    cases = {
        "car_parts": (read_corpus_subset(root, "car_parts", "MS", 600), 6, 2),
        "hospital": (read_corpus_subset(root, "hospital", "MS", 200), 6, 3),
        "nn5_daily": (read_corpus_subset(root, "nn5_daily", "D", 40), 14, 8),
        "orange_juice": (juice[juice["store"].isin(juice["store"].unique()[::6])], 4, 6),
        "ETTh1": (pd.read_csv(root / "ltsf/ETTh1.csv.gz"), 24, 40),
    }
    columns = ["set", "method", "totals", "95% quantile met", "pinball at 0.95", "mean pinball at 0.05, 0.5, 0.95"]
    for name, (table, horizon, windows) in cases.items():
        options: Any = {"cumulative": True, "quantile_levels": LEVELS, "on_error": "skip"}
        run = hf_tsfm.backtest(table, horizon, {"model": model}, windows, **options)
        methods, actual = compute_reference_totals(model, run), run.windows.actual[:, -1]
        is_scored = np.isfinite(actual) & np.isfinite(methods["history"]).all(axis=1)
        rows = []
        for method, quantiles in methods.items():
            errors = (actual[:, None] - quantiles)[is_scored]
            is_tie = ((actual == 0) & (quantiles[:, -1] == 0))[is_scored]
            losses = np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean(axis=0)
            rows.append((name, method, is_scored.sum(), (errors[~is_tie, -1] <= 0).mean(), losses[-1], losses.mean()))
        print(pd.DataFrame(rows, columns=columns).to_markdown(index=False, floatfmt=".3f"), flush=True)


def compute_reference_totals(model: Any, run: Backtest) -> dict[str, np.ndarray]:
    """Return each method's quantiles of the horizon's total, (windows, levels)."""
    plan, generator = run.windows, np.random.default_rng(0)
    forecaster = Forecaster(model, plan.panel, TableOptions())
    marginals = predict_marginals(forecaster, plan.series, plan.cutoffs, plan.horizon)
    independent, history = np.full((2, len(plan), len(LEVELS)), np.nan)
    for index, (start, cutoff) in enumerate(zip(plan.panel.offsets[plan.series], plan.cutoffs, strict=True)):
        steps = compute_quantiles(marginals.quantiles[index], marginals.levels, generator.random((plan.horizon, 500)))
        independent[index] = np.quantile(steps.clip(min=marginals.lower_bounds[index]).sum(axis=0), LEVELS)
        if cutoff >= plan.horizon:
            totals = np.convolve(plan.panel.values[start : start + cutoff], np.ones(plan.horizon), "valid")
            history[index] = np.nanquantile(totals, LEVELS)
    steps = compute_quantiles(marginals.quantiles, marginals.levels, LEVELS)
    return {
        "cumulative": run.entries["model"].forecast.quantiles[:, -1],
        "summed quantiles": np.maximum(steps, marginals.lower_bounds[:, None, None]).sum(axis=1),
        "independent steps": independent,
        "history": history,
    }


def measure_hierarchy(model: Any, root: Path) -> None:
    tourism_levels = [[], ["State"], ["Purpose"], ["State", "Purpose"], ["State", "Region"]]
    cases = {
        "tourism": (root / "wild/tourism.csv", tourism_levels, 8, 5, 2),
        "aus_retail": (root / "covariates/aus_retail.csv.gz", [[], ["state"]], 12, 9, 6),
    }
    for name, (path, levels, horizon, windows, step) in cases.items():
        run = hf_tsfm.backtest(path, horizon, {"model": model}, windows, step, hierarchy=levels, on_error="skip")
        plan, matrix = run.windows, run.windows.hierarchy.matrix
        assert len(plan) == windows * len(plan.panel)
        forecaster = Forecaster(model, plan.panel, TableOptions())
        base = forecaster.predict_at_cutoffs(plan.series, plan.cutoffs, horizon)
        mean = predict_marginals(forecaster, plan.series, plan.cutoffs, horizon).point
        points = {"reconciled": run.entries["model"].forecast.point}
        for kind, point in {"point": base.point, "mean": mean}.items():
            bottom = point.reshape(len(plan.panel), -1)[matrix.shape[0] :]
            points |= {f"unreconciled {kind}": point, f"bottom-up {kind}": np.vstack([matrix @ bottom, bottom])}
        errors = {
            method: np.sqrt(np.square(point.reshape(-1, horizon) - plan.actual).mean(axis=1) / plan.scales.squared)
            for method, point in points.items()
        }
        table = pd.DataFrame(errors).groupby(plan.panel.keys["level"].to_numpy()[plan.series], sort=False).mean()
        table["80% coverage"] = run.by_level.query("model == 'model'").set_index("level")["coverage"]
        table.loc["mean"] = table.mean()
        print(table.rename_axis(f"RMSSE on {name}").to_markdown(floatfmt=".4f"))


def measure_scale(model_name: str, series_count: int) -> None:
    for count in (series_count // 10, series_count):
        for options in ({}, {"hierarchy": [["store"]]}, {"hierarchy": [["store"]], "cumulative": True}):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, gigabytes = pool.submit(time_forecast, model_name, count, options).result()
            print(f"{count:,} series, {' and '.join(options) or 'plain'}: {seconds:.1f} CPU s, {gigabytes:.2f} GB")


def time_forecast(model_name: str, series_count: int, options: dict[str, Any]) -> tuple[float, float]:
    """Forecast 28 days from 128, for series in 100 stores. Return the CPU seconds and the process's peak memory."""
    generator, days = np.random.default_rng(0), pd.date_range("2024-01-01", periods=128)
    index = pd.MultiIndex.from_product([range(100), range(series_count // 100), days], names=["store", "item", "date"])
    rates = generator.lognormal(1, 1, series_count).repeat(len(days))
    table, model = index.to_frame(index=False).assign(y=generator.poisson(rates)), hf_tsfm.load(model_name)
    start = time.process_time()
    hf_tsfm.forecast(table, 28, model, id_column=["store", "item"], **options)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure_interfaces(model_name: str) -> None:
    pipe = pipeline("time-series-forecasting", model=(model := hf_tsfm.load(model_name)))
    cases: dict[str, tuple[dict[str, Any], list[str]]] = {
        "plain": ({}, []),
        "cumulative": ({"cumulative": True}, ["--cumulative"]),
        "hierarchy": ({"hierarchy": [[]]}, ["--hierarchy", ""]),
    }
    hf_tsfm.forecast(make_sales(2, 100), 28, model, cumulative=True, hierarchy=[[]])
    for shape in ((2, 3_000), (300, 200)):
        with TemporaryDirectory() as directory:
            (table := make_sales(*shape)).to_csv(file := Path(directory, "sales.csv"), index=False)
            arguments = [file, "--horizon", 28, "--model", model_name, "--output", Path(directory, "out.parquet")]
            calls: dict[str, Callable[[], object]] = {}
            for name, (options, flags) in cases.items():
                calls[f"{name}, function"] = partial(hf_tsfm.forecast, table, 28, model, **options)
                calls[f"{name}, pipeline"] = partial(pipe, table, 28, **options)
                calls[f"{name}, command"] = partial(run_command, "forecast", *arguments, *flags)
            calls["paths, function"] = partial(hf_tsfm.sample_paths, table, 28, model=model)
            calls["paths, command"] = partial(run_command, "paths", *arguments)
            for name, call in calls.items():
                print(f"{shape[0]} x {shape[1]:,}, {name}: {timeit(call, number=1):.2f} s", flush=True)


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["cumulative", "hierarchy", "scale"])
    parser.add_argument("--model", default="nano")
    parser.add_argument("--series", type=int, default=30_000, help="the size of the larger table in scale")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in arguments.parts:
        if part == "scale":
            measure_scale(arguments.model, arguments.series)
        elif part == "interfaces":
            measure_interfaces(arguments.model)
        else:
            measure = {"cumulative": measure_cumulative, "hierarchy": measure_hierarchy}[part]
            measure(hf_tsfm.load(arguments.model), Path(os.environ["HF_TSFM_DATA"]))
