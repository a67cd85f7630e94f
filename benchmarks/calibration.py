"""Calibration and anomaly detection: interval coverage, pinball loss, cost, and the false alarm rate."""

import argparse
import os
from functools import partial

import numpy as np
import pandas as pd

import hf_tsfm
from hf_tsfm.data.tables import TableOptions, read_panel
from hf_tsfm.evaluation.benchmarks.datasets import DATASETS, BenchmarkDataset, load_benchmark_dataset
from hf_tsfm.forecasting.calibration.conformal import apply_conformal_offsets
from hf_tsfm.forecasting.forecaster import Forecaster

from .harness import time_interleaved
from .intervals import HORIZONS, forecast_histories, read_series

HORIZON, HISTORY, MIN_ORIGIN_COUNT, PATCH = 96, 2048, 200, 32
LEVELS = (0.025, 0.1, 0.5, 0.9, 0.975)
COLUMNS = ["origins", "channels", "own 80%", "calibrated 80%", "calibrated 95%"]


def measure_coverage(model: hf_tsfm.TsfmPreTrainedModel, data: BenchmarkDataset) -> list[float]:
    """Return a row of `COLUMNS`. Each series starts `HISTORY` rows before the test rows."""
    values = data.values[data.test.start - HISTORY : data.test.stop]
    options = TableOptions(season_length=data.season)
    panel = read_panel(pd.DataFrame(values).add_prefix("channel "), options)
    # Origins are a patch apart, in enough interleaved sequences. Each sequence shares one forward pass.
    one_run = np.arange(HISTORY, len(values) - HORIZON - PATCH + 1, PATCH)
    runs = -(-MIN_ORIGIN_COUNT // len(one_run))
    origins = (one_run[:, None] + np.arange(runs) * PATCH // runs).ravel()
    series, cutoffs = np.arange(len(panel)).repeat(len(origins)), np.tile(origins, len(panel))

    forecaster = Forecaster(model, panel, options)
    plain = forecaster.predict_at_cutoffs(series, cutoffs, HORIZON, LEVELS)
    conformal = apply_conformal_offsets(plain, forecaster, series, cutoffs, LEVELS).quantiles
    actual = values[cutoffs[:, None] + np.arange(HORIZON), series[:, None]]
    intervals = plain.quantiles[..., 1:-1], conformal[..., 1:-1], conformal
    return [
        len(origins),
        len(panel),
        *(100 * np.mean((q[..., 0] <= actual) & (actual <= q[..., -1])) for q in intervals),
    ]


def print_coverage(rows: dict[str, list[float]]) -> None:
    table = pd.DataFrame.from_dict(rows, orient="index", columns=COLUMNS)
    percentages = table[COLUMNS[2:]]
    table.loc["all points", COLUMNS[2:]] = np.average(
        percentages, axis=0, weights=table["origins"] * table["channels"]
    )
    table.loc["mean of sets", COLUMNS[2:]] = percentages.mean()
    print(table.round(1).to_string(na_rep=""))


def measure_loss(model: hf_tsfm.TsfmPreTrainedModel) -> None:
    """Print the 95% interval's coverage and pinball loss on the last steps of 40 series of each corpus subset.

    Each series' loss is divided by its mean absolute difference.
    """
    levels = np.array([0.025, 0.975])
    print(f"{'subset':16}{'own 95%':>9}{'calibrated':>12}{'loss ratio':>12}")
    for name in ("m4_weekly", "nn5_daily", "m4_hourly", "los_loop", "nyc_taxi_od", "hospital", "traffic_weekly"):
        series, horizon = read_series(name, 40), HORIZONS[name]
        histories, actual = (
            [values[:-horizon] for values in series],
            np.array([values[-horizon:] for values in series]),
        )
        scales = np.array([np.nanmean(np.abs(np.diff(values))) for values in histories])
        coverages, losses = [], []
        for calibrate in (False, True):
            result = forecast_histories(histories, horizon, model, calibrate=calibrate, quantile_levels=levels)
            errors = actual[..., None] - result[["q0.025", "q0.975"]].to_numpy().reshape(*actual.shape, 2)
            coverages.append(np.mean((errors[..., 0] >= 0) & (errors[..., 1] <= 0)))
            losses.append((np.maximum(levels * errors, (levels - 1) * errors).T / scales).mean())
        print(f"{name:16}{coverages[0]:9.1%}{coverages[1]:12.1%}{losses[1] / losses[0]:12.2f}", flush=True)


def make_hourly_table(values: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(values.T, index=pd.date_range("2024", periods=values.shape[1], freq="h")).add_prefix("s")


def make_seasonal_series(count: int, length: int) -> np.ndarray:
    return 50 + 10 * np.sin(np.arange(length) * 2 * np.pi / 24) + np.random.default_rng(0).normal(size=(count, length))


def measure_cost(model: hf_tsfm.TsfmPreTrainedModel) -> None:
    print(f"{'Seconds':28}{'plain':>8}{'calibrated':>12}{'ratio':>7}")
    for count, length, horizon in [(1, 2048, 96), (4, 2048, 96), (1, 2048, 24), (1, 2048, 192), (1, 512, 24)]:
        plain = partial(hf_tsfm.forecast, make_hourly_table(make_seasonal_series(count, length)), horizon, model)
        plain_seconds, seconds = time_interleaved(
            {"plain": plain, "calibrated": partial(plain, calibrate=True)}
        ).values()
        label = f"{count} x {length:,}, horizon {horizon}"
        print(f"{label:28}{plain_seconds:8.2f}{seconds:12.2f}{seconds / plain_seconds:7.1f}")
    table = make_hourly_table(make_seasonal_series(1, 2048))
    (seconds,) = time_interleaved({"anomalies": partial(hf_tsfm.detect_anomalies, table, model)}, rounds=1).values()
    print(f"Anomalies in 2,048 points: {seconds:.1f} s")
    hours = make_hourly_table(make_seasonal_series(1, 30_000))
    tables = {"hours": hours, "minutes": hours.set_axis(pd.date_range("2024", periods=len(hours), freq="min"))}
    calls = {name: partial(hf_tsfm.detect_anomalies, table, "seasonal-naive") for name, table in tables.items()}
    for name, seconds in time_interleaved(calls).items():
        print(f"Anomalies in 30,000 {name}, seasonal naive: {seconds:.1f} s")


def measure_false_alarms(model: hf_tsfm.TsfmPreTrainedModel) -> None:
    """Print the fraction flagged, at the default rate of 1%, in series with no anomaly."""
    random, shape = np.random.default_rng(1), (4, 1500)
    clean = {
        "season, normal noise": make_seasonal_series(*shape),
        "season, heavy tails": make_seasonal_series(*shape) + random.standard_t(3, shape),
        "random walk": random.normal(size=shape).cumsum(axis=1),
        "counts": random.poisson(3, shape).astype(float),
    }
    for name, values in clean.items():
        for label, each in {"model": model, "seasonal naive": "seasonal-naive"}.items():
            scores = hf_tsfm.detect_anomalies(make_hourly_table(values), each)
            print(f"{name:24}{label:16}{scores['is_anomaly'].sum() / scores['score'].count():7.2%}")


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["cost", "coverage", "loss", "alarms"], default="cost")
    parser.add_argument("--model", default=hf_tsfm.DEFAULT_MODEL)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--sets", nargs="+", default=[name for name in DATASETS if name != "illness"])
    parser.add_argument("--data-root", default=os.environ.get("HF_TSFM_DATA"))
    arguments = parser.parse_args()
    model = hf_tsfm.load(arguments.model, arguments.precision)
    if arguments.part == "coverage":
        sets = (load_benchmark_dataset(name, arguments.data_root).standardize() for name in arguments.sets)
        print_coverage({data.name: measure_coverage(model, data) for data in sets})
    else:
        {"cost": measure_cost, "loss": measure_loss, "alarms": measure_false_alarms}[arguments.part](model)
