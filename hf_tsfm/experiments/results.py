"""Read and extend the CSV file that has one row per finished experiment."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ..forecasting.output import validate_output_path
from ..utils.files import atomic_write
from .grid import Experiment

KEY = {"recipe": str, "model": str, "set": str, "horizon": int, "seed": int, "digest": str, "changes": str}
ERROR_COLUMNS = ["mse", "mae", "mse_dropped", "mae_dropped"]
COLUMNS: dict[str, Any] = {
    **KEY,
    "windows": int,
    **dict.fromkeys([*ERROR_COLUMNS, "training_loss", "validation_mse"], float),
    **dict.fromkeys(["best_epoch", "epochs"], "Int64"),
    "converged": "boolean",
    **dict.fromkeys(["parameters", "step_seconds"], "Int64"),
    "hardware": str,
}


class ResultsFile:
    """Rows are only ever added. Those of a recipe that has since changed stay, under their own digest."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        validate_output_path(self.path, [".csv"])

    def read_rows(self) -> pd.DataFrame:
        if not self.path.exists():
            return pd.DataFrame(columns=list(COLUMNS)).astype(COLUMNS)
        try:
            rows = pd.read_csv(self.path, dtype=COLUMNS, keep_default_na=False, na_values=[""])
            if list(rows) != list(COLUMNS):
                raise ValueError("its columns differ")
        except ValueError as error:
            raise ValueError(f"{self.path} is not a file of results ({error}). Set results to another path.") from None
        return rows.fillna({"changes": ""})

    def select_unfinished(self, experiments: Sequence[Experiment]) -> list[Experiment]:
        finished = set(self.read_rows()[list(KEY)].itertuples(index=False, name=None))
        return [
            experiment
            for experiment in experiments
            if tuple(getattr(experiment, name) for name in KEY) not in finished
        ]

    def add_row(self, experiment: Experiment, scores: Mapping[str, Any]) -> None:
        row = pd.DataFrame([{name: getattr(experiment, name) for name in KEY} | dict(scores)], columns=list(COLUMNS))
        rows = pd.concat([self.read_rows(), row.astype(COLUMNS)]).drop_duplicates(list(KEY)).sort_values(list(KEY))
        with atomic_write(self.path) as temporary_path:
            rows.to_csv(temporary_path, index=False, float_format="%.6g", lineterminator="\n")
