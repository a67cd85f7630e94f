"""TimesFM's decoder. Sequences are packed into one (tokens, hidden_size) matrix, so no matmul processes padding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_timesfm import TsfmTimesFmConfig
from .layers import FastDropout, ParallelLinear, ResidualBlock
from .patching import round_up
from .rotary import RotaryTable

NORM_EPSILON = 1e-6


class SequenceGroup(NamedTuple):
    """Consecutive sequences of equal length. `mask` is (sequence_count, 1, length, keys), or None for causal."""

    sequence_count: int
    length: int
    mask: Tensor | None = None


class Queries(NamedTuple):
    """The tokens whose output is required: their `indices` (queries,) among all tokens, and their groups."""

    indices: Tensor
    groups: list[SequenceGroup]


class PackedLayout(NamedTuple):
    """The groups of packed tokens, and their rotary embeddings (tokens, 1, head_size)."""

    groups: list[SequenceGroup]
    rotary: RotaryTable

    def split_groups(self, tokens: Tensor) -> list[Tensor]:
        """Split (tokens, heads, head_size) into a (sequence_count, heads, length, head_size) view for each group."""
        parts = tokens.split_with_sizes([group.sequence_count * group.length for group in self.groups])
        return [
            part.unflatten(0, (group.sequence_count, group.length)).transpose(1, 2)
            for part, group in zip(parts, self.groups, strict=True)
        ]


class KeyValueCache:
    """One layer's keys and values, in buffers that are allocated once and hold `capacities[i]` tokens for group i."""

    def __init__(self, capacities: Sequence[int]) -> None:
        self.capacities, self.lengths = capacities, [0] * len(capacities)
        self.buffers: dict[int, Tensor] = {}

    def append(self, group_index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store `key` and `value` (sequences, heads, tokens, head_size), and return all that the group has stored."""
        start = self.lengths[group_index]
        stop = self.lengths[group_index] = start + key.shape[2]
        if start == 0:
            self.buffers[group_index] = value.new_empty(2, *key.shape[:2], self.capacities[group_index], key.shape[3])
        keys, values = self.buffers[group_index][:, :, :, :stop]
        keys[:, :, start:], values[:, :, start:] = key, value
        return keys, values


class TimesFmAttention(nn.Module):
    def __init__(self, config: TsfmTimesFmConfig) -> None:
        super().__init__()
        hidden_size, self.head_size = config.hidden_size, config.hidden_size // config.num_attention_heads
        self.q_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.k_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.v_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.o_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.projections = ParallelLinear(allows_bf16=True)
        self.query_gain = nn.Parameter(torch.empty(self.head_size))
        self.key_gain = nn.Parameter(torch.empty(self.head_size))
        self.query_scale = nn.Parameter(torch.empty(self.head_size))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.query_gain)
        nn.init.ones_(self.key_gain)
        nn.init.zeros_(self.query_scale)

    def forward(
        self,
        hidden: Tensor,
        layout: PackedLayout,
        query_indices: Tensor | None,
        query_layout: PackedLayout,
        cache: KeyValueCache | None,
    ) -> Tensor:
        """Map (tokens, hidden_size) to (queries, hidden_size). `TimesFmLayer.forward` describes the arguments."""
        if query_indices is None:
            projections = self.projections(hidden, self.q_proj, self.k_proj, self.v_proj)
        else:
            projections = self.projections(hidden[query_indices], self.q_proj)
            projections += self.projections(hidden, self.k_proj, self.v_proj)
        # A backend returns bfloat16 only from layers that it can fuse, which excludes those with an adapter or a hook.
        query, key, value = (
            part.to(projections[-1].dtype).unflatten(-1, (-1, self.head_size)) for part in projections
        )
        query_gain = self.query_gain * functional.softplus(self.query_scale) / (math.log(2) * self.head_size**0.5)
        queries = query_layout.split_groups(self._rotate_and_normalize(query, query_layout.rotary.scale(query_gain)))
        keys = layout.split_groups(self._rotate_and_normalize(key, layout.rotary.scale(self.key_gain)))
        outputs = []
        for index, (query, *pair) in enumerate(zip(queries, keys, layout.split_groups(value), strict=True)):
            key, value = pair if cache is None else cache.append(index, *pair)
            attended = self._attend(query, key, value, query_layout.groups[index].mask)
            outputs.append(attended.transpose(1, 2).reshape(-1, hidden.shape[-1]))
        # A backend may have computed the projections, and so the attention, in bfloat16.
        return self.o_proj((outputs[0] if len(outputs) == 1 else torch.cat(outputs)).to(hidden.dtype))

    def _rotate_and_normalize(self, tokens: Tensor, rotary: RotaryTable) -> Tensor:
        """Apply the rotary embedding and an RMS norm to (tokens, heads, head_size). Rotation preserves the norm."""
        return rotary.rotate(functional.rms_norm(tokens, (self.head_size,), eps=NORM_EPSILON))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        return functional.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=1.0)


class TimesFmLayer(GradientCheckpointingLayer):
    def __init__(self, config: TsfmTimesFmConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.pre_attention_norm = nn.RMSNorm(hidden_size, NORM_EPSILON)
        self.attention = TimesFmAttention(config)
        self.post_attention_norm = nn.RMSNorm(hidden_size, NORM_EPSILON)
        self.pre_feed_forward_norm = nn.RMSNorm(hidden_size, NORM_EPSILON)
        self.up_proj = nn.Linear(hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, hidden_size, bias=False)
        self.post_feed_forward_norm = nn.RMSNorm(hidden_size, NORM_EPSILON)
        self.dropout = FastDropout(config.dropout)

    def forward(
        self,
        hidden: Tensor,
        layout: PackedLayout,
        query_indices: Tensor | None,
        query_layout: PackedLayout,
        cache: KeyValueCache | None,
    ) -> Tensor:
        """Return the hidden states (queries, hidden_size) for `query_indices`, or for all tokens if it is None.

        `hidden` is (tokens, hidden_size), arranged by `layout`. `query_layout` holds the queries' rotary embeddings
        and masks.
        """
        attended = self.attention(self.pre_attention_norm(hidden), layout, query_indices, query_layout, cache)
        hidden = hidden if query_indices is None else hidden[query_indices]
        hidden = hidden + self.post_attention_norm(self.dropout(attended).to(hidden.dtype))
        update = self.down_proj(functional.silu(self.up_proj(self.pre_feed_forward_norm(hidden)), inplace=True))
        return hidden + self.post_feed_forward_norm(self.dropout(update).to(hidden.dtype))


class TimesFmNetwork(nn.Module):
    """A patch embedding, causal layers, a head for the next `prediction_length` steps and an optional longer head."""

    def __init__(self, config: TsfmTimesFmConfig) -> None:
        super().__init__()
        self.config = config
        hidden_size, outputs_per_step = config.hidden_size, config.outputs_per_step
        self.tokenizer = ResidualBlock(2 * config.patch_length, hidden_size, hidden_size, bias=True)
        self.layers = nn.ModuleList(TimesFmLayer(config) for _ in range(config.num_hidden_layers))
        self.point_head = ResidualBlock(hidden_size, hidden_size, config.prediction_length * outputs_per_step, False)
        self.quantile_head = None
        if config.quantile_horizon is not None:
            output_size = config.quantile_horizon * outputs_per_step
            self.quantile_head = ResidualBlock(hidden_size, hidden_size, output_size, bias=False)

    def forward(
        self,
        patches: Tensor,
        positions: Tensor,
        groups: list[SequenceGroup],
        queries: Queries | None = None,
        caches: list[KeyValueCache] | None = None,
    ) -> Tensor:
        """Return the last hidden states (tokens, hidden_size), or (queries, hidden_size) if `queries` is given.

        `patches` is (tokens, patch_length), scaled, with NaN for missing values. `positions` is (tokens,).
        """
        dtype = next(self.tokenizer.parameters()).dtype
        head_size = self.config.hidden_size // self.config.num_attention_heads
        hidden = self.tokenizer(torch.cat([patches.nan_to_num().to(dtype), patches.isnan().to(dtype)], dim=-1))
        # Under autocast, the residual stream keeps the dtype of the weights.
        hidden, layout = (
            hidden.to(dtype),
            PackedLayout(groups, RotaryTable.from_positions(positions[:, None], head_size)),
        )
        for index, layer in enumerate(self.layers):
            query_indices, query_layout = None, layout
            if queries is not None and index == len(self.layers) - 1:
                query_indices = queries.indices
                query_layout = PackedLayout(queries.groups, layout.rotary.select(query_indices))
            hidden = layer(hidden, layout, query_indices, query_layout, None if caches is None else caches[index])
        return hidden

    def apply_point_head(self, hidden: Tensor) -> Tensor:
        """Map (..., hidden_size) to the scaled (..., prediction_length, mean and quantiles)."""
        return self.point_head(hidden).unflatten(-1, (self.config.prediction_length, -1))

    def apply_quantile_head(self, hidden: Tensor, step_count: int) -> Tensor | None:
        """Map (..., hidden_size) to the scaled (..., steps, mean and quantiles), or return None without that head.

        `step_count` is rounded up to a multiple of `prediction_length`, so that similar horizons share packed
        weights, and limited to `quantile_horizon`.
        """
        config = self.config
        if self.quantile_head is None or config.quantile_horizon is None:
            return None
        step_count = min(round_up(step_count, config.prediction_length), config.quantile_horizon)
        return self.quantile_head(hidden, step_count * config.outputs_per_step).unflatten(-1, (step_count, -1))


def interleave_negatives(rows: Tensor) -> Tensor:
    """Map (rows, ...) to (2 * rows, ...), in which each row is followed by its negative."""
    return torch.stack([rows, -rows], dim=1).flatten(0, 1)


def average_flipped(outputs: Tensor, flipped_outputs: Tensor) -> Tensor:
    """Average the outputs (..., mean and quantiles) for x with the mirror image of the outputs for -x."""
    return (outputs - torch.cat([flipped_outputs[..., :1], flipped_outputs[..., 1:].flip(-1)], dim=-1)) / 2
