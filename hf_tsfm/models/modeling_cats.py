"""CATS (Kim et al., "Are Self-Attentions Effective for Time Series Forecasting?", NeurIPS 2024).

Each patch of the horizon is a learned query that attends only to the patches of the context.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_cats import TsfmCATSConfig
from .layers import FastDropout, ResidualAttention
from .modeling_window import TsfmWindowModel
from .patching import PatchEmbedding


class CATSLayer(GradientCheckpointingLayer):
    def __init__(self, config: TsfmCATSConfig) -> None:
        super().__init__()
        self.mask_probability_range = config.query_mask_start, config.query_mask_end
        self.attention = ResidualAttention(config.hidden_size, config.num_attention_heads)
        self.attention_norm = nn.LayerNorm(config.hidden_size)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size)
        self.dropout = FastDropout(config.dropout)
        self.down_proj = nn.Linear(config.intermediate_size // 2, config.hidden_size)
        self.feed_forward_norm = nn.LayerNorm(config.hidden_size)

    def forward(self, queries: Tensor, memory: Tensor, previous_scores: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the updated `queries` (batch, channels, queries, hidden_size) and the attention scores."""
        attended, scores = self.attention(queries, memory, previous_scores)
        queries = self.attention_norm(queries + self._mask_queries(self.dropout(attended)))
        value, gate = self.up_proj(queries).chunk(2, dim=-1)
        update = self.down_proj(self.dropout(value * functional.gelu(gate)))
        return self.feed_forward_norm(queries + self._mask_queries(update)), scores

    def _mask_queries(self, update: Tensor) -> Tensor:
        """Zero random queries as the authors do: with one mask for the whole batch, and without rescaling."""
        if not self.training:
            return update
        probability = torch.linspace(*self.mask_probability_range, update.shape[-2], device=update.device)
        return update * (torch.rand_like(probability) >= probability)[:, None]


class TsfmCATSForPrediction(TsfmWindowModel):
    config: TsfmCATSConfig
    _no_split_modules = ["CATSLayer"]  # noqa: RUF012

    def __init__(self, config: TsfmCATSConfig) -> None:
        super().__init__(config)
        patch_length, hidden_size = config.patch_length, config.hidden_size
        sizes = config.context_length, patch_length, config.patch_stride or patch_length, hidden_size
        self.embedding = PatchEmbedding(*sizes, config.dropout, repeat_end=True)
        query_set_count = config.num_input_channels if self.joins_channels else 1
        query_count = math.ceil(config.prediction_length / patch_length)
        self.queries = nn.Parameter(torch.empty(query_set_count, query_count, patch_length))
        self.layers = nn.ModuleList(CATSLayer(config) for _ in range(config.num_hidden_layers))
        self.head = nn.Linear(hidden_size, patch_length * config.outputs_per_step)
        self.post_init()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.queries, std=0.5)

    def get_input_embeddings(self) -> nn.Module:
        return self.embedding.projection

    @property
    def joins_channels(self) -> bool:
        return self.config.num_input_channels > 1 and not self.config.shared_queries

    def _network(self, window: Tensor) -> tuple[Tensor, Tensor]:
        memory = self.embedding(self.embedding.extract_patches(window))
        hidden, scores = self.embedding.projection(self.queries), None
        for layer in self.layers:
            hidden, scores = layer(hidden, memory, scores)
        outputs = self.head(hidden).reshape(*window.shape[:2], -1, self.config.outputs_per_step)
        return outputs[:, :, : self.config.prediction_length], hidden

    def _get_activations_per_step(self) -> float:
        return self.config.intermediate_size / self.embedding.stride
