"""Models on arrays. The package is flat and imports nothing else of hf_tsfm, because checkpoints carry its files."""

from typing import Any

from transformers import AutoConfig, AutoModel, AutoModelForTimeSeriesPrediction

from .architectures import ARCHITECTURES
from .capabilities import ModelCapabilities
from .configuration_base import PIPELINE_TASK, TsfmConfig
from .histories import (
    INVALID_VALUE_PROBLEM,
    MAX_ABSOLUTE_VALUE,
    compute_fallback_std,
    compute_lower_bounds,
    has_invalid_value,
    iter_history_errors,
)
from .modeling_base import TsfmPreTrainedModel
from .modeling_ensemble import Ensemble
from .modeling_external import ExternalModel
from .modeling_naive import TsfmNaiveForPrediction
from .outputs import Forecast, TsfmOutput
from .pipeline_series import SeriesPipeline
from .protocol import ForecastModel
from .request import MAX_HORIZON, ForecastRequest, SeriesError, VariateRole, count_in_ranges, validate_count

# The config class and the model class of each architecture, by class name.
ARCHITECTURE_CLASSES: dict[str, Any] = {}
_MODEL_CLASSES: list[Any] = [*ARCHITECTURES.values(), TsfmNaiveForPrediction, Ensemble]
for _model_class in _MODEL_CLASSES:
    _config_class = _model_class.config_class
    AutoConfig.register(_config_class.model_type, _config_class)
    AutoModel.register(_config_class, _model_class)
    AutoModelForTimeSeriesPrediction.register(_config_class, _model_class)
    ARCHITECTURE_CLASSES |= {_config_class.__name__: _config_class, _model_class.__name__: _model_class}

__all__ = [
    "ARCHITECTURES",
    "ARCHITECTURE_CLASSES",
    "INVALID_VALUE_PROBLEM",
    "MAX_ABSOLUTE_VALUE",
    "MAX_HORIZON",
    "PIPELINE_TASK",
    "Ensemble",
    "ExternalModel",
    "Forecast",
    "ForecastModel",
    "ForecastRequest",
    "ModelCapabilities",
    "SeriesError",
    "SeriesPipeline",
    "TsfmConfig",
    "TsfmOutput",
    "TsfmPreTrainedModel",
    "VariateRole",
    "compute_fallback_std",
    "compute_lower_bounds",
    "count_in_ranges",
    "has_invalid_value",
    "iter_history_errors",
    "validate_count",
]


def __getattr__(name: str) -> Any:
    if name not in ARCHITECTURE_CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return ARCHITECTURE_CLASSES[name]
