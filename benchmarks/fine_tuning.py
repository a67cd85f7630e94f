"""nano's CRPS on later, unseen rows before and after `fit` with its defaults.

The subsets are the eight largest in HF_TSFM_DATA/corpus that nano was not trained on. The last part of each series is
the test split, and an equally long part before it the selection split, for choosing defaults.
"""

import argparse
import logging
import os
import warnings
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

import hf_tsfm
from hf_tsfm.models import TsfmPreTrainedModel

DECILES = np.arange(1, 10) / 10
MAX_WINDOW_COUNT = 512


class Subset(NamedTuple):
    frequency: str
    horizon: int
    split_length: int


SUBSETS = {
    "bitbrains": Subset("5min", 48, 864),
    "los_loop": Subset("5min", 48, 288),
    "m4_yearly": Subset("D", 6, 6),
    "nyc_taxi_od": Subset("h", 24, 168),
    "pjm_load": Subset("h", 24, 4000),
    "stocks": Subset("D", 20, 120),
    "usda_weather": Subset("h", 24, 4000),
    "valencia_air": Subset("h", 24, 4000),
}


def read_series(name: str, split: str) -> list[np.ndarray]:
    """Return each variate of the subset up to the end of `split`."""
    shards = sorted(Path(os.environ["HF_TSFM_DATA"], "corpus", name).glob("*.arrow"))
    targets = pa.concat_tables(pa.ipc.open_stream(shard).read_all() for shard in shards)["target"].to_pylist()
    split_length = SUBSETS[name].split_length
    rows = [row for target in targets for row in np.atleast_2d(np.array(target, dtype=float))]
    return [row if split == "test" else row[:-split_length] for row in rows if len(row) > 3 * split_length]


def compute_crps(model: TsfmPreTrainedModel, series: list[np.ndarray], subset: Subset) -> float:
    """Return twice the mean pinball loss in the last `split_length` steps, over each series' mean absolute change."""
    horizon, generator = subset.horizon, np.random.default_rng(0)
    scales = np.array([np.nanmean(np.abs(np.diff(values[: -subset.split_length]))) for values in series])
    indices = np.sort(np.resize(generator.permutation(np.flatnonzero(scales > 0)), MAX_WINDOW_COUNT))
    offsets, values = np.cumsum([0, *map(len, series)]), np.concatenate(series)
    cutoffs = np.diff(offsets)[indices] - generator.integers(horizon, subset.split_length + 1, len(indices))
    quantiles = model.forecast_at(values, offsets, indices, cutoffs, horizon, DECILES).quantiles
    errors = values[(offsets[indices] + cutoffs)[:, None] + np.arange(horizon), None] - quantiles
    return 2 * np.nanmean(np.maximum(DECILES * errors, (DECILES - 1) * errors) / scales[indices, None, None])


def build_training_table(series: list[np.ndarray], subset: Subset) -> pd.DataFrame:
    """Return the rows before the scored split. All series end at the same time."""
    frames = [
        pd.DataFrame({"id": f"series {index}", "y": history, "time": times})
        for index, history in enumerate(values[: -subset.split_length] for values in series)
        for times in [pd.date_range(end="2026-01-01", periods=len(history), freq=subset.frequency)]
    ]
    return pd.concat(frames, ignore_index=True)


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subsets", nargs="+", choices=list(SUBSETS), default=list(SUBSETS))
    parser.add_argument("--split", choices=["test", "selection"], default="test")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    import_module("hf_tsfm.training.fit.run")
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore", hf_tsfm.TsfmWarning)
    nano, ratios = hf_tsfm.load("nano", device=arguments.device, precision="fp32"), []
    for name in arguments.subsets:
        subset, series = SUBSETS[name], read_series(name, arguments.split)
        table = build_training_table(series, subset)
        options = {"time_limit": arguments.seconds, "device": arguments.device, "precision": "fp32"}
        model = hf_tsfm.fit(table, subset.horizon, "nano", **options)
        before, after = (compute_crps(each, series, subset) for each in (nano, model))
        ratios.append(after / before)
        step = model.config.provenance["fits"][-1]["steps"]
        print(f"{name}: CRPS {before:.4f} to {after:.4f}, ratio {ratios[-1]:.3f}, step {step} kept", flush=True)
    print(f"Geometric mean of the ratios: {np.exp(np.log(ratios).mean()):.3f}")
