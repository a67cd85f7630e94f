"""Forecasting models native to Hugging Face transformers. Importing this registers them, and the pipeline task."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from transformers.pipelines import PIPELINE_REGISTRY

from .checkpoints.loading import DEFAULT_MODEL, PipelineModel, load
from .forecasting.forecast import forecast
from .forecasting.pipeline import ForecastingPipeline
from .models import (
    ARCHITECTURE_CLASSES,
    PIPELINE_TASK,
    Ensemble,
    ExternalModel,
    Forecast,
    ForecastModel,
    ForecastRequest,
    ModelCapabilities,
    SeriesError,
    TsfmConfig,
    TsfmPreTrainedModel,
    VariateRole,
)
from .utils.messages import TsfmWarning

if TYPE_CHECKING:
    from .evaluation.backtest import backtest
    from .evaluation.benchmarks.runner import evaluate
    from .forecasting.aggregation.paths import sample_paths
    from .forecasting.anomalies.detection import detect_anomalies
    from .forecasting.cluster import forecast_ray, forecast_spark
    from .forecasting.covariates.explanation import explain_forecast
    from .forecasting.covariates.variable_weights import variable_weights
    from .forecasting.forecast_directory import forecast_folder
    from .hub.publish import publish
    from .training.compare.api import compare
    from .training.fit.api import fit
    from .training.pretrain.api import pretrain

__version__ = "0.2.0"
__all__ = [
    "Ensemble",
    "ExternalModel",
    "Forecast",
    "ForecastModel",
    "ForecastRequest",
    "ModelCapabilities",
    "SeriesError",
    "TsfmConfig",
    "TsfmPreTrainedModel",
    "TsfmWarning",
    "VariateRole",
    "backtest",
    "compare",
    "detect_anomalies",
    "evaluate",
    "explain_forecast",
    "fit",
    "forecast",
    "forecast_folder",
    "forecast_ray",
    "forecast_spark",
    "load",
    "pretrain",
    "publish",
    "sample_paths",
    "variable_weights",
]
__all__ += list(ARCHITECTURE_CLASSES)

# Imported on first use, so that a plain forecast does not wait for them.
_LAZY_MODULES = {
    "backtest": ".evaluation.backtest",
    "detect_anomalies": ".forecasting.anomalies.detection",
    "compare": ".training.compare.api",
    "evaluate": ".evaluation.benchmarks.runner",
    "explain_forecast": ".forecasting.covariates.explanation",
    "fit": ".training.fit.api",
    "forecast_folder": ".forecasting.forecast_directory",
    "forecast_ray": ".forecasting.cluster",
    "forecast_spark": ".forecasting.cluster",
    "pretrain": ".training.pretrain.api",
    "publish": ".hub.publish",
    "sample_paths": ".forecasting.aggregation.paths",
    "variable_weights": ".forecasting.covariates.variable_weights",
}


def __getattr__(name: str) -> Any:
    if name in ARCHITECTURE_CLASSES:
        return ARCHITECTURE_CLASSES[name]
    if name in _LAZY_MODULES:
        return getattr(import_module(_LAZY_MODULES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


PIPELINE_REGISTRY.register_pipeline(
    PIPELINE_TASK,
    pipeline_class=ForecastingPipeline,
    pt_model=PipelineModel,
    default={"model": (DEFAULT_MODEL, "main")},
    type="time",
)
