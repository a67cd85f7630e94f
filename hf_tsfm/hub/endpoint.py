"""The request handler of Inference Endpoints and of `hf-tsfm serve`."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd

from ..checkpoints import resolve_model
from ..data.tables import read_panel
from ..forecasting.aggregation.hierarchy import list_hierarchy_columns
from ..forecasting.forecast import forecast_panel
from ..forecasting.output import format_timestamps
from ..models import TsfmPreTrainedModel
from ..models.series_arrays import flatten_series
from ..utils.arrays import compute_offsets
from .limits import (
    MAX_CELLS,
    LimitedOptions,
    capture_warnings,
    validate_forecast_size,
    validate_limit,
    validate_panel_size,
)
from .request import (
    TABLE_OPTION_FIELDS,
    ForecastParameters,
    SeriesParameters,
    SeriesRequest,
    TableRequest,
    parse_request,
)

Record = dict[str, Any]


@dataclass(frozen=True)
class SeriesJob:
    """A series request within the limits, as flat `values`, (total,) or (total, channels), and series `lengths`."""

    values: np.ndarray
    lengths: np.ndarray
    parameters: SeriesParameters
    step_count: int

    @classmethod
    def from_request(cls, request: SeriesRequest) -> Self:
        values, offsets = flatten_series(request.inputs)
        parameters = request.parameters
        step_count = validate_forecast_size(values, offsets, parameters.horizon, parameters.quantile_levels)
        return cls(values, np.diff(offsets), parameters, step_count)

    def is_batchable_with(self, other: Self) -> bool:
        return self.parameters == other.parameters and self.values.shape[1:] == other.values.shape[1:]


class EndpointHandler:
    """Forecast `{"inputs": ..., "parameters": {...}}`. No string in a request is used as a path or a model name."""

    def __init__(self, path: str | PathLike[str] | TsfmPreTrainedModel = ".") -> None:
        self.model = resolve_model(path)

    def __call__(self, body: object) -> Record | list[Record]:
        request = parse_request(body)
        if isinstance(request, TableRequest):
            return self.forecast_table(request)
        return self.forecast_series([SeriesJob.from_request(request)])[0]

    def forecast_series(self, jobs: Sequence[SeriesJob]) -> list[Record]:
        """Forecast mutually batchable jobs in one model call, and return a response for each."""
        values, lengths = np.concatenate([job.values for job in jobs]), np.concatenate([job.lengths for job in jobs])
        with capture_warnings() as messages:
            result = self.model.forecast_at(
                values, compute_offsets(lengths), np.arange(len(lengths)), lengths, **dict(jobs[0].parameters)
            )
        if messages and len(jobs) > 1:
            # A warning must reach only the request that caused it.
            return [self.forecast_series([job])[0] for job in jobs]
        offsets = compute_offsets(np.array([len(job.lengths) for job in jobs]))
        return [
            {
                "point": result.point[rows].tolist(),
                "mean": result.mean[rows].tolist(),
                "quantiles": None if result.quantiles is None else result.quantiles[rows].tolist(),
                "quantile_levels": result.quantile_levels,
                **({"warnings": messages} if messages else {}),
            }
            for rows in map(slice, offsets[:-1], offsets[1:])
        ]

    def forecast_table(self, request: TableRequest) -> list[Record]:
        """Return the rows of `hf_tsfm.forecast`. If there are warnings, the first row lists them."""
        parameters: ForecastParameters = request.parameters
        options = LimitedOptions.from_keywords(**{name: getattr(parameters, name) for name in TABLE_OPTION_FIELDS})
        future = parameters.future and _build_frame(parameters.future, "future")
        arguments = parameters.model_dump(include={"horizon", "calibrate", "cumulative", "hierarchy"})
        with capture_warnings() as messages:
            id_columns = list_hierarchy_columns(parameters.hierarchy)
            panel = read_panel(_build_frame(request.inputs, "inputs"), options, future, extra_id_columns=id_columns)
            validate_panel_size(panel, parameters.horizon, options.quantile_levels, len(parameters.hierarchy or ()))
            frame = forecast_panel(self.model, panel, options, **arguments)
        if pd.api.types.is_datetime64_any_dtype(frame["timestamp"]):
            frame["timestamp"] = format_timestamps(frame["timestamp"]).to_pylist()
        columns = [column.to_numpy(object, na_value=None) for _, column in frame.items()]  # type: ignore[call-overload]
        records = [dict(zip(frame.columns, row, strict=True)) for row in zip(*columns, strict=True)]
        if messages:
            records[0]["warnings"] = messages
        return records


def _build_frame(records: list[Record], field_name: str) -> pd.DataFrame:
    # Records with disjoint keys expand to a square table.
    validate_limit(len(records) * len(set().union(*records)), MAX_CELLS, f'cells in "{field_name}"')
    return pd.DataFrame(records, dtype=object)
