"""The size limits of the endpoint, the server and the demo, and the capture of warnings for their users."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

import numpy as np

from ..data.tables import Panel, TableOptions
from ..utils.messages import TsfmWarning

MAX_CELLS = 1_000_000
MAX_SERIES = 1_000
MAX_STEPS = 1_000
MAX_LEVELS = 21
MAX_FORECAST_STEPS = 100_000
MAX_NAME_CHARACTERS = 500

_warning_lock = threading.RLock()


class LimitedOptions(TableOptions):
    """Table options with a lower limit on the time grid, which two distant timestamps could make arbitrarily long."""

    max_values: ClassVar[int] = 5 * MAX_CELLS


def validate_limit(count: int, limit: int, description: str) -> None:
    if count > limit:
        raise ValueError(f"The number of {description} is {count:,}; the maximum is {limit:,}.")


def validate_panel_size(
    panel: Panel, horizon: object, levels: Sequence[float] | None, hierarchy_size: int = 0
) -> None:
    """Apply `validate_forecast_size`, and limit the length of the ids, which every output row repeats."""
    step_count = validate_forecast_size(panel.values, panel.offsets, horizon, levels)
    # A level of a hierarchy has at most one total for each series.
    validate_limit(step_count * (1 + hierarchy_size), MAX_FORECAST_STEPS, "steps to forecast over all levels")
    length = sum(len(str(name)) + max(len(str(key)) for key in keys) for name, keys in panel.keys.items())
    validate_limit(length, MAX_NAME_CHARACTERS, "characters in a series' ids and column names")


def validate_forecast_size(
    values: np.ndarray, offsets: np.ndarray, horizon: object, levels: Sequence[float] | None
) -> int:
    """Return the number of steps to forecast for `values`, (total,) or (total, channels), if it is within the limits.

    Trailing missing values count, since the model forecasts across them.
    """
    if type(horizon) is not int or not 1 <= horizon <= MAX_STEPS:
        raise ValueError(f"horizon must be an integer from 1 to {MAX_STEPS:,}, not {horizon!r:.40}.")
    validate_limit(len(levels or ()), MAX_LEVELS, "quantile_levels")
    values = values if values.ndim == 2 else values[:, None]
    validate_limit((len(offsets) - 1) * values.shape[1], MAX_SERIES, "series")
    observed_ends = np.where(np.isnan(values), 0, np.arange(1, len(values) + 1)[:, None])
    last_ends = np.vstack([np.zeros((1, values.shape[1]), int), np.maximum.accumulate(observed_ends)])[offsets[1:]]
    # The model rejects a series without any value, and names it.
    steps = horizon + np.where(last_ends > offsets[:-1, None], offsets[1:, None] - last_ends, 0)
    validate_limit(int(steps.max(initial=0)), MAX_STEPS, "steps from a series' last value to the end of the horizon")
    validate_limit(int(steps.sum()), MAX_FORECAST_STEPS, "steps to forecast over all series")
    return int(steps.sum())


@contextmanager
def capture_warnings() -> Iterator[list[str]]:
    """Yield a list that holds the distinct `TsfmWarning` messages of the block once it has completed.

    The warning filters are global, so blocks run one at a time, and no user receives another's messages.
    """
    messages: list[str] = []
    with _warning_lock, warnings.catch_warnings(record=True, action="always", category=TsfmWarning) as records:
        yield messages
    messages += dict.fromkeys(str(record.message) for record in records if issubclass(record.category, TsfmWarning))
