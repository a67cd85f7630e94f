"""A small table of store sales with its expected series, shared by the file format tests."""

import numpy as np
import pandas as pd

STORES = ["007", "NA", "Zürich"]


def make_store_sales(seed=0):
    """Return a long table, and each series' id, first time and values."""
    sales = np.random.default_rng(seed).normal(900, 1500, (3, 20)).round(2)
    dates = pd.date_range("2024-01-01", periods=20)
    table = pd.DataFrame({"store": np.repeat(STORES, 20), "date": np.tile(dates, 3), "sales": sales.ravel()})
    return table, [(store, dates[0], row.tolist()) for store, row in zip(STORES, sales, strict=True)]


def make_daily_csv(cells, delimiter=","):
    """Return a CSV with the columns date and y, with one row for each of `cells` from 2024-01-01."""
    dates = pd.date_range("2024-01-01", periods=len(cells))
    return pd.DataFrame({"date": dates, "y": cells}).to_csv(index=False, sep=delimiter)
