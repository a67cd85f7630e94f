"""Panels in a form that is easy to compare."""

import numpy as np
import pandas as pd

from hf_tsfm.data.tables import TableOptions, read_panel


def read(table, future=None, **options):
    return read_panel(table, TableOptions(**options), future)


def values(panel, series=0):
    """A series' values, with None for missing."""
    return [None if np.isnan(value) else value for value in np.split(panel.values, panel.offsets[1:-1])[series]]


def following(panel, count=1, series=0):
    """The times after a series' end."""
    return list(panel.get_timestamps(series, panel.lengths[series] + np.arange(count)))


def next_time(panel, series=0):
    return str(following(panel, 1, series)[0]).removesuffix(" 00:00:00")


def contents(panel):
    """Each series' id, first time and values."""
    return [
        (name, panel.get_timestamps(index, 0)[0], values(panel, index)) for index, name in enumerate(panel.keys["id"])
    ]


def counting(times, **columns):
    """A table whose y counts its rows from 1."""
    return pd.DataFrame({"date": times, "y": np.arange(1.0, len(times) + 1), **columns})


def days(count, start="2024-01-01"):
    return pd.date_range(start, periods=count)
