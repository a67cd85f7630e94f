"""Metrics, backtests, significance, benchmark protocols and the HTML report."""

from pathlib import Path
from typing import TYPE_CHECKING

from .benchmarks.runner import evaluate
from .metrics import score

if TYPE_CHECKING:
    from .forecast_metric import ForecastMetric

METRIC_PATH = str(Path(__file__).with_name("forecast_metric.py"))
"""For `evaluate.load(METRIC_PATH, "mase")`, which needs no network."""

__all__ = ["METRIC_PATH", "evaluate", "load_metric", "score"]


def load_metric(name: str | None = None) -> "ForecastMetric":
    """Return one metric, or all of them, as an `evaluate.Metric`."""
    from .forecast_metric import ForecastMetric

    return ForecastMetric(config_name=name)
