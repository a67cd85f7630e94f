"""DLinear (Zeng et al., "Are Transformers Effective for Time Series Forecasting?", AAAI 2023).

The sum of a linear map of each channel's trend and a linear map of the remainder.
"""

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_dlinear import TsfmDLinearConfig
from .layers import compute_moving_average
from .modeling_window import TsfmWindowModel


class DLinearLayer(GradientCheckpointingLayer):
    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.remainder_proj = nn.Linear(input_size, output_size)
        self.trend_proj = nn.Linear(input_size, output_size)

    def forward(self, remainder: Tensor, trend: Tensor) -> Tensor:
        """Map two components (rows, context) to (rows, steps * outputs_per_step)."""
        return self.remainder_proj(remainder) + self.trend_proj(trend)


class TsfmDLinearForPrediction(TsfmWindowModel):
    config: TsfmDLinearConfig

    def __init__(self, config: TsfmDLinearConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Identity()
        self.head = DLinearLayer(config.context_length, config.prediction_length * config.outputs_per_step)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        """Return an identity module, on which peft registers its hook."""
        return self.embedding

    def _network(self, window: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.embedding(window).flatten(0, 1)
        trend = compute_moving_average(rows.T[None], self.config.moving_average)[0].T
        remainder = rows - trend
        outputs = self.head(remainder, trend).view(*window.shape[:2], self.config.prediction_length, -1)
        return outputs, torch.stack([remainder, trend], dim=1).unflatten(0, window.shape[:2])
