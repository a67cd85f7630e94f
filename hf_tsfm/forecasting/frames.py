"""The conversion of forecast arrays to result tables."""

import numpy as np
import pandas as pd

from ..data.tables import Panel
from ..models import Forecast


def build_forecast_frame(
    panel: Panel, series: np.ndarray, forecast: Forecast, first_steps: np.ndarray | None = None
) -> pd.DataFrame:
    """Return a row for each step of each forecast. Forecast i starts at `first_steps[i]`, or at its series' end."""
    first_steps = panel.lengths[series] if first_steps is None else first_steps
    steps = first_steps[:, None] + np.arange(forecast.point.shape[1])
    columns = {"forecast": forecast.point}
    if forecast.quantiles is not None:
        for index, level in enumerate(forecast.quantile_levels or ()):
            columns[f"q{float(level)}"] = forecast.quantiles[..., index]
    return build_step_frame(panel, series[:, None], steps, columns)


def build_step_frame(
    panel: Panel, series: np.ndarray, steps: np.ndarray, columns: dict[str, np.ndarray]
) -> pd.DataFrame:
    """Return the series' keys, `timestamp` and `columns`, with a row for each step. `series` and `steps` broadcast."""
    values = {"timestamp": panel.get_timestamps(series, steps)} | {
        name: array.ravel() for name, array in columns.items()
    }
    rows = np.broadcast_arrays(series, steps)[0].ravel()
    keys = {f"{name}_id" if name in values else name: key.array.take(rows) for name, key in panel.keys.items()}
    return pd.DataFrame(keys | values, copy=False)
