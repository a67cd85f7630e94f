"""Score `fit`'s defaults against seasonal naive, or against the initial checkpoint, on rows after those that it saw.

Each fit takes `--time-limit` seconds of CPU time, so the scores do not depend on the machine's load.
"""

import argparse
import logging
import os
import time
import warnings
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.stats import gmean

import hf_tsfm
from hf_tsfm.models import ARCHITECTURES

# The horizon, the season length, and the number of windows at the end of each series that the fit does not see.
SUBSETS = {
    "elecdemand": (48, 48, 20),
    "pjm_load": (24, 24, 60),
    "rte_load": (24, 24, 60),
    "m4_hourly": (48, 24, 1),
    "los_loop": (24, 288, 5),
    "nyc_taxi_od": (24, 24, 3),
    "usda_weather": (24, 24, 60),
    "valencia_air": (24, 24, 30),
    "m4_yearly": (6, 1, 1),
    "cif_2016": (12, 12, 1),
    "hospital": (12, 12, 1),
    "car_parts": (12, 12, 1),
    "stocks": (20, 1, 3),
    "covid_deaths": (30, 7, 1),
    "nn5_daily": (56, 7, 1),
}
DEFAULT_SUBSETS = ["pjm_load", "rte_load", "m4_hourly"]


def read_subset(name: str) -> pd.DataFrame:
    """Return a long table in which every series ends at step -1, since the subsets share no calendar."""
    files = sorted(Path(os.environ["HF_TSFM_DATA"], "corpus", name).glob("*.arrow"))
    rows = [row for file in files for row in pa.ipc.open_stream(file).read_all()["target"].to_pylist()]
    series = [
        pd.Series(values, range(-len(values), 0)) for row in rows for values in np.atleast_2d(np.array(row, float))
    ]
    return pd.concat(series, keys=range(len(series)), names=["series", "step"]).rename("y").reset_index()


def score_fit(name: str, model: str, time_limit: float) -> tuple[float, float]:
    """Print and return the fitted model's MASE and CRPS, each divided by the reference model's."""
    horizon, season_length, window_count = SUBSETS[name]
    options = {"id_column": "series", "time_column": "step", "season_length": season_length, "on_error": "skip"}
    table, start = read_subset(name), time.process_time()
    with patch("time.monotonic", time.process_time):
        history = table[table["step"] < -horizon * window_count]
        fitted = hf_tsfm.fit(history, horizon, model, time_limit=time_limit, device="cpu", **options)
    seconds, reference = time.process_time() - start, "seasonal-naive" if model in ARCHITECTURES else model
    backtest = hf_tsfm.backtest(table, horizon, {"fitted": fitted, reference: reference}, window_count, **options)
    scores = backtest.scores.set_index("model")[["mase", "crps"]]
    mase, crps = scores.loc["fitted"] / scores.loc[reference]
    step = fitted.config.provenance["fits"][-1]["steps"]
    print(f"{name}: MASE {mase:.3f} and CRPS {crps:.3f} of {reference}'s; step {step:,}, {seconds:.0f} s", flush=True)
    return mase, crps


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subsets", nargs="+", choices=list(SUBSETS), default=DEFAULT_SUBSETS)
    parser.add_argument("--model", default="patchtst", help="an architecture, or a checkpoint to fine-tune")
    parser.add_argument("--time-limit", type=float, default=15)
    arguments = parser.parse_args()
    import_module("hf_tsfm.training.fit.run")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", UserWarning)
    mase, crps = gmean([score_fit(name, arguments.model, arguments.time_limit) for name in arguments.subsets])
    print(f"Geometric mean: MASE {mase:.3f}, CRPS {crps:.3f}")
