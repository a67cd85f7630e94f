"""`ForecastModel`: all that the layers above `models/` may assume of a model."""

from collections.abc import Sequence
from typing import Protocol, Self, runtime_checkable

import numpy as np
import torch

from .capabilities import ModelCapabilities
from .configuration_base import TsfmConfig
from .features import FeatureReader
from .forecast_mixin import ProgressCallback
from .outputs import Forecast
from .request import ForecastRequest
from .series_arrays import SeriesInput


@runtime_checkable
class ForecastModel(Protocol):
    """Networks, naive models, external models and ensembles all implement this. `ForecastMixin` documents it."""

    @property
    def config(self) -> TsfmConfig: ...

    @property
    def capabilities(self) -> ModelCapabilities: ...

    @property
    def precision(self) -> str: ...

    @property
    def device(self) -> torch.device: ...

    def with_season(self, season_length: int) -> Self: ...

    def predict(self, request: ForecastRequest, progress: ProgressCallback | None = None) -> Forecast: ...

    def forecast(
        self,
        series: SeriesInput,
        horizon: int | None = None,
        quantile_levels: Sequence[float] | None = None,
        context_length: int | None = None,
        non_negative: str = "auto",
    ) -> Forecast: ...

    def forecast_at(
        self,
        values: np.ndarray,
        offsets: np.ndarray,
        series: np.ndarray,
        cutoffs: np.ndarray,
        horizon: int,
        quantile_levels: Sequence[float] | None = None,
        context_length: int | None = None,
        non_negative: str = "auto",
        progress: ProgressCallback | None = None,
        features: FeatureReader | None = None,
        batch_size: int | None = None,
    ) -> Forecast: ...
