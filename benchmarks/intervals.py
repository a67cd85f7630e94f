"""Coverage of the extrapolated 95% interval, and the point forecast's total over the actual total, on the corpus.

python scripts/benchmark.py intervals [--model M] [--series N] [SUBSET ...]

The last steps of an evenly spaced sample of each subset's series are held out. Data is read from HF_TSFM_DATA/corpus.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

import hf_tsfm

MAX_HISTORY_LENGTH = 512
HORIZONS = {
    "car_parts": 12,
    "cif_2016": 12,
    "hospital": 12,
    "m4_yearly": 6,
    "traffic_weekly": 8,
    "m4_weekly": 13,
    "nn5_daily": 28,
    "m4_hourly": 48,
    "los_loop": 48,
    "nyc_taxi_od": 48,
}


def read_series(name: str, count: int) -> list[np.ndarray]:
    shards = sorted(Path(os.environ["HF_TSFM_DATA"], "corpus", name).glob("*.arrow"))
    targets = pa.concat_tables(pa.ipc.open_stream(shard).read_all() for shard in shards)["target"]
    series = [
        targets[index].values.to_numpy(False)
        for index in np.linspace(0, len(targets) - 1, min(count, len(targets)), dtype=int)
    ]
    return [
        values[-MAX_HISTORY_LENGTH - HORIZONS[name] :]
        for values in series
        if np.isfinite(values[-HORIZONS[name] - 1 :]).all()
    ]


def forecast_histories(histories: list[np.ndarray], horizon: int, model: Any, **options: Any) -> pd.DataFrame:
    """Forecast the histories as one table, in which they end at the same step."""
    frames = [
        pd.DataFrame({"id": f"{index:05}", "y": values}, range(MAX_HISTORY_LENGTH - len(values), MAX_HISTORY_LENGTH))
        for index, values in enumerate(histories)
    ]
    table = pd.concat(frames).reset_index(names="step")
    return hf_tsfm.forecast(table, horizon, model, id_column="id", time_column="step", **options)


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("subsets", nargs="*", default=list(HORIZONS))
    parser.add_argument("--model", default="nano")
    parser.add_argument("--series", type=int, default=200)
    arguments = parser.parse_args()
    model = hf_tsfm.load(arguments.model)
    print(f"{'subset':16}{'series':>7}{'length':>8}{'80%':>7}{'95%':>7}{'total':>7}{'median total':>14}")
    for name in arguments.subsets:
        series, horizon = read_series(name, arguments.series), HORIZONS[name]
        histories = [values[:-horizon] for values in series]
        result = forecast_histories(histories, horizon, model, quantile_levels=[0.025, 0.1, 0.5, 0.9, 0.975])
        actual = np.concatenate([values[-horizon:] for values in series])
        inner, outer = (
            np.mean((result[low] <= actual) & (actual <= result[high]))
            for low, high in (("q0.1", "q0.9"), ("q0.025", "q0.975"))
        )
        total, median_total = (result[column].sum() / actual.sum() for column in ("forecast", "q0.5"))
        length = np.median([len(values) for values in histories])
        print(
            f"{name:16}{len(series):7}{length:8.0f}{inner:7.1%}{outer:7.1%}{total:7.2f}{median_total:14.2f}",
            flush=True,
        )
