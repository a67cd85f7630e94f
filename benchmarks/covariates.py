"""The cost of the covariate regression: with many categories, and in a backtest with prefix sharing."""

import argparse
from functools import partial

import numpy as np
import pandas as pd

import hf_tsfm

from .harness import time_interleaved


def make_table(series_count: int, length: int, category_count: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([range(series_count), pd.date_range("2024", periods=length, freq="h")])
    table = index.to_frame(index=False, name=["id", "time"])
    codes = random.integers(category_count, size=len(table))
    effects = random.normal(0, 5, category_count)[codes]
    return table.assign(event=np.char.add("event ", codes.astype(str)), y=random.normal(100 + effects))


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=hf_tsfm.DEFAULT_MODEL, help="The model of the backtest.")
    model = hf_tsfm.load(parser.parse_args().model)

    backtest = partial(hf_tsfm.backtest, id_column="id", target="y")
    calls = {
        f"{count} categories": partial(backtest, make_table(8, 3000, count), 24, "naive", 1, covariates="event")
        for count in (50, 500)
    }
    without = partial(backtest, make_table(1, 2048, 4), 32, model, 10)
    for pair in (calls, {"backtest": without, "with a covariate": partial(without, covariates="event")}):
        (first, baseline), (second, seconds) = time_interleaved(pair).items()
        print(f"{first}: {baseline:.2f} s; {second}: {seconds:.2f} s; ratio {seconds / baseline:.1f}", flush=True)
