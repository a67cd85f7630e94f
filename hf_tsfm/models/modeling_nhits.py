"""N-HiTS (Challu et al., "Neural Hierarchical Interpolation for Time Series Forecasting", AAAI 2023).

Each block reads the remaining residual at its own resolution, and adds a piecewise linear curve to the forecast.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_nhits import TsfmNHiTSConfig
from .layers import FastDropout
from .modeling_window import TsfmWindowModel


class NHiTSBlock(GradientCheckpointingLayer):
    def __init__(self, config: TsfmNHiTSConfig, pooling_size: int, is_last: bool) -> None:
        super().__init__()
        hidden_size, self.pooling_size = config.hidden_size, pooling_size
        self.up_proj = nn.Linear(math.ceil(config.context_length / pooling_size), hidden_size)
        self.hidden = nn.ModuleDict(
            {f"proj_{index}": nn.Linear(hidden_size, hidden_size) for index in range(1, config.num_hidden_layers)}
        )
        self.dropout = FastDropout(config.dropout)
        # The last block's backcast would be unused.
        self.backcast_proj = None if is_last else nn.Linear(hidden_size, config.context_length)

    def forward(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Map (batch, channels, context) to hidden states (batch, channels, hidden_size) and the next residual."""
        hidden = functional.max_pool1d(residual, self.pooling_size, ceil_mode=True)
        for layer in (self.up_proj, *self.hidden.values()):
            hidden = self.dropout(layer(hidden).relu())
        return hidden, residual if self.backcast_proj is None else residual - self.backcast_proj(hidden)


class InterpolationHead(nn.Module):
    def __init__(self, config: TsfmNHiTSConfig) -> None:
        super().__init__()
        self.step_count, self.output_size = config.prediction_length, config.outputs_per_step
        knot_counts = (max(self.step_count // rate, 1) for rate in config.downsampling)
        self.knots = nn.ModuleList(nn.Linear(config.hidden_size, count * self.output_size) for count in knot_counts)

    def forward(self, hidden: Tensor) -> Tensor:
        """Map (rows, blocks, hidden_size) to the sum of the blocks' curves, (rows, steps, outputs)."""
        curves = [
            functional.interpolate(layer(part).unflatten(1, (-1, self.output_size)).mT, self.step_count, mode="linear")
            for layer, part in zip(self.knots, hidden.unbind(1), strict=True)
        ]
        return torch.stack(curves).sum(0).mT.contiguous()


class TsfmNHiTSForPrediction(TsfmWindowModel):
    config: TsfmNHiTSConfig
    _no_split_modules = ["NHiTSBlock"]  # noqa: RUF012

    def __init__(self, config: TsfmNHiTSConfig) -> None:
        super().__init__(config)
        sizes = config.pooling_sizes
        self.embedding = nn.Identity()
        self.blocks = nn.ModuleList(NHiTSBlock(config, size, n == len(sizes)) for n, size in enumerate(sizes, 1))
        self.head = InterpolationHead(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        """Return an identity module, on which peft registers its hook."""
        return self.embedding

    def _network(self, window: Tensor) -> tuple[Tensor, Tensor]:
        residual, block_outputs = self.embedding(window.flip(-1)), []
        for block in self.blocks:
            hidden, residual = block(residual)
            block_outputs.append(hidden)
        hidden = torch.stack(block_outputs, dim=2)
        return window[..., -1:, None] + self.head(hidden.flatten(0, 1)).unflatten(0, window.shape[:2]), hidden
