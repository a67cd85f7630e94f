"""TimesFM-X's network: causal attention over time in every layer, and attention across variates before some."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_timesfmx import TsfmTimesFmXConfig
from .rotary import RotaryTable
from .timesfmx_tokens import get_token_size

NORM_EPSILON = 1e-6

# One layer's keys and values, each (sequences, heads, tokens, head_dim).
KeysAndValues = tuple[Tensor, Tensor]


class TimesFmXAttention(nn.Module):
    """The projections of an attention block, with normalized queries and keys."""

    def __init__(self, config: TsfmTimesFmXConfig) -> None:
        super().__init__()
        self.head_dim = config.hidden_size // config.num_attention_heads
        self.norm = nn.RMSNorm(config.hidden_size, NORM_EPSILON)
        self.qkv_proj = nn.Linear(config.hidden_size, 3 * config.hidden_size, bias=False)
        self.o_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.q_norm, self.k_norm = nn.RMSNorm(self.head_dim, NORM_EPSILON), nn.RMSNorm(self.head_dim, NORM_EPSILON)

    def project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From (..., hidden_size) to queries, keys and values of shape (..., heads, head_dim)."""
        query, key, value = self.qkv_proj(self.norm(hidden)).unflatten(-1, (3, -1, self.head_dim)).unbind(-3)
        return self.q_norm(query.to(hidden.dtype)), self.k_norm(key.to(hidden.dtype)), value


class TimesFmXVariateLayer(GradientCheckpointingLayer):
    """Attention among the variates of a group at each token. It has no positional encoding."""

    def __init__(self, config: TsfmTimesFmXConfig) -> None:
        super().__init__()
        self.attention = TimesFmXAttention(config)

    def forward(self, hidden: Tensor, same_group: Tensor) -> Tensor:
        """`hidden` is (batch * variates, tokens, hidden_size), and `same_group` (batch, variates, variates)."""
        projections = self.attention.project(hidden.unflatten(0, same_group.shape[:2]))
        query, key, value = (part.permute(0, 2, 3, 1, 4) for part in projections)
        # Fused kernels pad sequences to 64 or more, which is slower for a few variates.
        logits = (query @ key.mT * self.attention.head_dim**-0.5).masked_fill(~same_group[:, None, None], -torch.inf)
        attended = (logits.softmax(-1).to(value.dtype) @ value).permute(0, 3, 1, 2, 4).reshape(hidden.shape)
        # A group of one skips this layer, whichever batch it is in.
        return hidden + self.attention.o_proj(attended) * (same_group.sum(-1) > 1).view(-1, 1, 1)


class TimesFmXLayer(GradientCheckpointingLayer):
    """Causal attention with rotary positions, then a SwiGLU block."""

    def __init__(self, config: TsfmTimesFmXConfig) -> None:
        super().__init__()
        self.attention = TimesFmXAttention(config)
        self.mlp_norm = nn.RMSNorm(config.hidden_size, NORM_EPSILON)
        self.gate_up_proj = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self,
        hidden: Tensor,
        rotary: RotaryTable,
        cache: list[KeysAndValues] | None = None,
        prefix: tuple[KeysAndValues, Tensor] | None = None,
        readout: Tensor | None = None,
    ) -> Tensor:
        """Transform `hidden`, (sequences, tokens, hidden_size).

        Args:
            cache: If given, this layer's keys and values are appended to it.
            prefix: Earlier keys and values, and the attention mask over those followed by this call's.
            readout: Indices into the flattened tokens. If given, only these are returned, as (indices, hidden_size).
        """
        query, key, value = self.attention.project(hidden)
        query, key = (rotary.rotate(part).to(value.dtype).transpose(1, 2) for part in (query, key))
        value, mask = value.transpose(1, 2), None
        if cache is not None:
            cache.append((key, value))
        if prefix is not None:
            (prefix_key, prefix_value), mask = prefix
            key, value = torch.cat([prefix_key, key], 2), torch.cat([prefix_value, value], 2)
        attended = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        attended = attended.transpose(1, 2).flatten(-2)
        if readout is not None:
            hidden, attended = hidden.flatten(0, 1)[readout], attended.flatten(0, 1)[readout]
        hidden = hidden + self.dropout(self.attention.o_proj(attended))
        gate, up = self.gate_up_proj(self.mlp_norm(hidden)).chunk(2, -1)
        activations = F.silu(gate) * up if torch.is_grad_enabled() else F.silu(gate, inplace=True).mul_(up)
        return hidden + self.dropout(self.down_proj(activations))


class TimesFmXEmbedding(nn.Module):
    def __init__(self, config: TsfmTimesFmXConfig) -> None:
        super().__init__()
        self.input_layer = nn.Linear(get_token_size(config), 2 * config.hidden_size)
        self.output_layer = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        # bf16 would round the series to three digits.
        with disable_autocast(tokens):
            hidden, residual = self.input_layer(tokens.to(self.input_layer.weight.dtype)).chunk(2, -1)
            return self.output_layer(F.silu(hidden)) + residual


class TimesFmXNetwork(nn.Module):
    def __init__(self, config: TsfmTimesFmXConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = TimesFmXEmbedding(config)
        self.layers = nn.ModuleList(TimesFmXLayer(config) for _ in range(config.num_hidden_layers))
        interval = config.variate_attention_interval
        indices = range(min(1, interval - 1, config.num_hidden_layers - 1), config.num_hidden_layers, interval)
        self.variate_layers = nn.ModuleDict({str(index): TimesFmXVariateLayer(config) for index in indices})
        self.final_norm = nn.RMSNorm(config.hidden_size, NORM_EPSILON)
        self.head = nn.Linear(config.hidden_size, config.outputs_per_step * config.output_patch_length)

    def forward(
        self,
        tokens: Tensor,
        same_group: Tensor,
        cache: list[KeysAndValues] | None = None,
        branch: tuple[list[KeysAndValues], Tensor, Tensor] | None = None,
        readout: Tensor | None = None,
    ) -> Tensor:
        """From tokens (batch, variates, tokens, token size) to hidden states (batch * variates, tokens, hidden_size).

        Args:
            same_group: (batch, variates, variates).
            cache: If given, receives the keys and values of each layer.
            branch: To continue an earlier call: its cache, and for each (batch * variates) sequence of this call,
                the index of the cached sequence and of the token after which it branches off.
            readout: As in `TimesFmXLayer`, for the last layer.
        """
        hidden = self.embedding(tokens.flatten(0, 1))
        positions = steps = torch.arange(tokens.shape[2], device=tokens.device)
        if branch is not None:
            cached, sequences, origins = branch
            positions = origins[:, None] + 1 + steps
            is_prefix = torch.arange(cached[0][0].shape[2], device=tokens.device) <= origins[:, None, None, None]
            causal = (steps <= steps[:, None]).expand(len(origins), 1, -1, -1)
            mask = torch.cat([is_prefix.expand(-1, -1, len(steps), -1), causal], -1)
        head_dim = self.config.hidden_size // self.config.num_attention_heads
        rotary = RotaryTable.from_positions(positions[..., None], head_dim)
        for index, layer in enumerate(self.layers):
            if tokens.shape[1] > 1 and str(index) in self.variate_layers:
                hidden = self.variate_layers[str(index)](hidden, same_group)
            prefix = None if branch is None else (tuple(part[sequences] for part in cached[index]), mask)
            hidden = layer(hidden, rotary, cache, prefix, readout if index == len(self.layers) - 1 else None)
        return hidden

    def apply_head(self, hidden: Tensor) -> Tensor:
        """Return (..., 1 + levels, output_patch_length): the mean as a z-score, then each quantile as its asinh."""
        with disable_autocast(hidden):
            return self.head(self.final_norm(hidden)).unflatten(-1, (-1, self.config.output_patch_length)).float()


def disable_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)
