"""Chronos-2's layers. Tokens are packed as (positions, variates, hidden size), so padding costs no matmul."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_chronos2 import TsfmChronos2Config
from .layers import FastDropout, LinearChain, ParallelLinear
from .rotary import RotaryTable


class TokenLayout(NamedTuple):
    """How packed positions form sequences, and which keys they attend to.

    Args:
        shapes: (sequence count, positions per sequence) for each run of sequences of equal length.
        rotary: (positions, 1, 1, head size).
        time_masks: For each run, (sequences, variates × heads, 1, positions): True for a visible key.
        group_mask: (positions, 1, variates, variates), or None for groups of one variate.
    """

    shapes: list[tuple[int, int]]
    rotary: RotaryTable
    time_masks: list[Tensor]
    group_mask: Tensor | None

    def split_sequences(self, tokens: Tensor) -> list[Tensor]:
        """Map (positions, variates, heads, head size) to (sequences, variates × heads, positions, head size) runs."""
        runs = tokens.flatten(1, 2).split([count * length for count, length in self.shapes])
        return [run.unflatten(0, shape).transpose(1, 2) for run, shape in zip(runs, self.shapes, strict=True)]


class PatchProjection(nn.Module):
    """An MLP with one ReLU layer and a linear skip connection, between patches and hidden states."""

    def __init__(self, config: TsfmChronos2Config, input_size: int, output_size: int) -> None:
        super().__init__()
        self.hidden_layer = nn.Linear(input_size, config.intermediate_size)
        self.output_layer = nn.Linear(config.intermediate_size, output_size)
        self.residual_layer = nn.Linear(input_size, output_size)
        self.dropout = FastDropout(config.dropout)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.dropout(self.output_layer(self.hidden_layer(inputs).relu()), self.residual_layer(inputs))


class Chronos2Attention(nn.Module):
    """The projections of multi-head attention. As in T5, the scores are not divided by the head size's root."""

    def __init__(self, config: TsfmChronos2Config) -> None:
        super().__init__()
        self.head_shape, self.dropout = (config.num_attention_heads, config.head_size), config.dropout
        inner_size = config.num_attention_heads * config.head_size
        self.q_proj = nn.Linear(config.hidden_size, inner_size, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, inner_size, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, inner_size, bias=False)
        self.o_proj = nn.Linear(inner_size, config.hidden_size, bias=False)
        self.projections = ParallelLinear()

    def _project(self, queries: Tensor, memory: Tensor) -> list[Tensor]:
        """Return the query, key and value, each (positions, variates, heads, head size)."""
        if queries is memory:
            projections = self.projections(memory, self.q_proj, self.k_proj, self.v_proj)
        else:
            projections = [self.q_proj(queries), *self.projections(memory, self.k_proj, self.v_proj)]
        return [projection.unflatten(-1, self.head_shape) for projection in projections]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        return functional.scaled_dot_product_attention(query, key, value, mask, dropout, scale=1.0).transpose(1, 2)


class TimeAttention(Chronos2Attention):
    """Bidirectional attention along each variate."""

    def forward(self, queries: Tensor, memory: Tensor, query_layout: TokenLayout, layout: TokenLayout) -> Tensor:
        query, key, value = self._project(queries, memory)
        runs = zip(
            query_layout.split_sequences(query_layout.rotary.rotate(query)),
            layout.split_sequences(layout.rotary.rotate(key)),
            layout.split_sequences(value),
            layout.time_masks,
            strict=True,
        )
        outputs = [self._attend(*run).reshape(-1, queries.shape[1], query.shape[2] * query.shape[3]) for run in runs]
        return self.o_proj(outputs[0] if len(outputs) == 1 else torch.cat(outputs))


class GroupAttention(Chronos2Attention):
    """Attention among the variates of a group at one position, with no positional encoding."""

    def __init__(self, config: TsfmChronos2Config) -> None:
        super().__init__(config)
        self.chain = LinearChain()

    def forward(self, hidden: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            return self._attend_to_self(hidden)
        query, key, value = (projection.transpose(1, 2) for projection in self._project(hidden, hidden))
        return self.o_proj(self._attend(query, key, value, mask).flatten(2))

    def _attend_to_self(self, hidden: Tensor) -> Tensor:
        """A softmax over one key is 1, so only two linear maps remain. A backend may multiply them in advance."""
        outputs = self.chain(hidden, self.v_proj, self.o_proj)
        if torch.is_grad_enabled():
            # Distributed training expects a gradient for every parameter.
            unused = [*self.q_proj.parameters(), *self.k_proj.parameters()]
            return outputs + 0 * sum(parameter.flatten()[:1].sum() for parameter in unused)
        return outputs


class Chronos2Layer(GradientCheckpointingLayer):
    def __init__(self, config: TsfmChronos2Config) -> None:
        super().__init__()
        self.time_norm = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        self.time_attention = TimeAttention(config)
        self.group_norm = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        self.group_attention = GroupAttention(config)
        self.feed_forward_norm = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)
        self.dropout = FastDropout(config.dropout)

    def forward(self, hidden: Tensor, layout: TokenLayout, readout: tuple[Tensor, TokenLayout] | None) -> Tensor:
        """Return (positions, variates, hidden size); with a `readout` of position indices, for those alone."""
        queries = memory = self.time_norm(hidden)
        query_layout = layout
        if readout is not None:
            indices, query_layout = readout
            queries, hidden = memory[indices], hidden[indices]
        hidden = self.dropout(self.time_attention(queries, memory, query_layout, layout), hidden)
        hidden = self.dropout(self.group_attention(self.group_norm(hidden), query_layout.group_mask), hidden)
        activations = functional.relu(
            self.up_proj(self.feed_forward_norm(hidden)), inplace=not torch.is_grad_enabled()
        )
        return self.dropout(self.down_proj(self.dropout(activations)), hidden)
