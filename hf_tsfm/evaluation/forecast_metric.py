"""The metrics as a module of the `evaluate` library. Imports are absolute, because `evaluate` copies this file."""

from typing import Any

import datasets
import evaluate

from hf_tsfm.evaluation.metrics import score, validate_metric

REQUIRED_ARGUMENTS = {"mase": "history", "rmsse": "history", "coverage": "quantiles"}


class ForecastMetric(evaluate.Metric):
    """The metric named by `config_name`, or by default all of them."""

    def _info(self) -> evaluate.MetricInfo:
        if self.config_name != "default":
            validate_metric(self.config_name)
        value_type = datasets.Value("float64")
        return evaluate.MetricInfo(
            description="Errors of point and quantile forecasts.",
            citation="",
            inputs_description=(
                "predictions and references are the steps of one forecast, or a row for each of several. compute "
                "also takes quantiles, quantile_levels, history and season_length, as hf_tsfm.evaluation.score does."
            ),
            features=[
                datasets.Features({"predictions": feature, "references": feature})
                for feature in (value_type, datasets.Sequence(value_type))
            ],
        )

    def _compute(self, predictions: Any, references: Any, **arguments: Any) -> dict[str, float]:
        if (required := REQUIRED_ARGUMENTS.get(self.config_name)) and arguments.get(required) is None:
            raise ValueError(f"{self.config_name} requires the argument {required}.")
        result = score(references, predictions, **arguments)
        if self.config_name == "default":
            return result
        undefined = "undefined_" + self.config_name.replace("rmsse", "mase")
        return {
            name: value for name, value in result.items() if name in (self.config_name, "points", "missing", undefined)
        }
