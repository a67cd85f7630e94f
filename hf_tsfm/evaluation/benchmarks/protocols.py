"""The benchmark protocols: which windows of which sets each one scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .datasets import DATASETS, BenchmarkDataset

ETT = ("ETTh1", "ETTh2", "ETTm1", "ETTm2")


@dataclass(frozen=True)
class Protocol:
    """The datasets, horizons and forecast origins of a benchmark.

    Args:
        origins: The first forecast row of each window, given the rows that may be scored and the horizon.
        context: `None` leaves it to the model.
        column: The one column to score, if not all.
        from_training_end: Score all rows from one context after the training rows, validation rows included.
    """

    sets: Sequence[str]
    horizons: Sequence[int]
    origins: Callable[[range, int], np.ndarray]
    context: int | None = 512
    metrics: Sequence[str] = ("mse", "mae", "crps", "coverage")
    illness_horizons: Sequence[int] = ()
    column: str | None = None
    from_training_end: bool = False

    def get_horizons(self, name: str) -> Sequence[int]:
        return self.illness_horizons if name == "illness" and self.illness_horizons else self.horizons

    def select_columns(self, data: BenchmarkDataset) -> BenchmarkDataset:
        if self.column is None:
            return data
        if self.column not in data.columns:
            raise ValueError(f"This protocol scores the column {self.column}, which the {data.name} set lacks.")
        return replace(data, values=data.values[:, [data.columns.index(self.column)]], columns=(self.column,))

    def get_scored_rows(self, data: BenchmarkDataset, split: str) -> tuple[str, range]:
        """Return the split's name and rows."""
        if split not in ("test", "validation"):
            raise ValueError(f"split must be test or validation, not {split!r}.")
        if not self.from_training_end:
            return split, getattr(data, split)
        if split == "validation":
            raise ValueError("This protocol scores validation and test rows together, so it has no split to choose.")
        return "validation and test", range(data.train.stop + (self.context or 0), data.test.stop)


def _list_all_origins(rows: range, horizon: int) -> np.ndarray:
    return np.arange(rows.start, rows.stop - horizon + 1)


def _space_evenly(count: int) -> Callable[[range, int], np.ndarray]:
    """Space `count` origins from the first possible one to the last, rounding down."""
    return lambda rows, horizon: np.unique(rows.start + np.arange(count) * (len(rows) - horizon) // (count - 1))


def _space_by_integer_stride(count: int) -> Callable[[range, int], np.ndarray]:
    return lambda rows, horizon: _list_all_origins(rows, horizon)[:: max((len(rows) - horizon) // (count - 1), 1)][
        :count
    ]


PROTOCOLS = {
    "zero-shot": Protocol(tuple(DATASETS), (96,), _space_evenly(20), illness_horizons=(24,)),
    "long-horizon": Protocol(
        (*ETT, "weather", "illness", "exchange"),
        (96, 192, 336, 720),
        _list_all_origins,
        context=None,
        metrics=("mse", "mae"),
        illness_horizons=(24, 36, 48, 60),
    ),
    "ett": Protocol(ETT, (96, 192), _space_evenly(50), column="OT", from_training_end=True),
    "ett-test": Protocol(ETT, (96, 192), _space_by_integer_stride(50), column="OT"),
    "exchange": Protocol(("exchange",), (96, 192), _space_evenly(50)),
}
