"""The `time-series-forecasting` pipeline, for tables as well as plain series."""

from os import PathLike
from typing import Any

from ..checkpoints import resolve_model
from ..models import SeriesPipeline
from ..models.pipeline_series import forecast_series
from .forecast import forecast


class ForecastingPipeline(SeriesPipeline):
    """For a table, takes the arguments of `hf_tsfm.forecast` and returns its result."""

    def __call__(self, inputs: Any, *arguments: Any, **parameters: Any) -> Any:
        if not _is_table(inputs):
            return super().__call__(inputs, *arguments, **parameters)
        keywords: dict[str, Any] = {"model": self.model, **self._forward_params, **parameters}
        return forecast(inputs, *arguments, **keywords)

    def _forward(self, input_tensors: Any, **options: Any) -> Any:
        model = resolve_model(self.model, options.pop("precision", None), options.pop("device", None))  # type: ignore[arg-type]
        return forecast_series(model, input_tensors, options)


def _is_table(inputs: Any) -> bool:
    # Frames have `columns`; Arrow tables and datasets have `column_names`.
    return isinstance(inputs, str | PathLike) or hasattr(inputs, "columns") or hasattr(inputs, "column_names")
