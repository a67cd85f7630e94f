"""Layers that several architectures share: dropout, residual attention, MLP blocks and a moving average."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

UINT16_COUNT = 2**16


class FastDropout(nn.Dropout):
    """Dropout that draws its CPU masks from random 16-bit integers, several times faster than `torch.bernoulli`.

    On the CPU, `p` is rounded to a multiple of 1 / 65,536. The masks follow torch's seed.
    """

    def forward(self, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return `inputs` after dropout, plus `residual` if it is given."""
        is_tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if self.training and 0 < self.p < 1 and inputs.is_cpu and not is_tracing:
            mask = self._sample_mask(inputs)
            return inputs * mask if residual is None else torch.addcmul(residual, inputs, mask)
        outputs = super().forward(inputs) if self.training else inputs
        return outputs if residual is None else residual + outputs

    def _sample_mask(self, inputs: Tensor) -> Tensor:
        count, threshold = inputs.numel(), min(round(self.p * UINT16_COUNT), UINT16_COUNT - 1)
        random_bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-count // 4))
        # torch converts int8 to float ten times faster than bool.
        is_kept = torch.from_numpy((random_bits.view(np.uint16)[:count] >= threshold).view(np.int8))
        mask = is_kept.view(inputs.shape).to(torch.promote_types(inputs.dtype, torch.float32))
        return mask.mul_(UINT16_COUNT / (UINT16_COUNT - threshold)).to(inputs.dtype)


class ResidualAttention(nn.Module):
    """Multi-head attention. With `residual_scores`, each layer adds the previous layer's scores to its own."""

    def __init__(self, hidden_size: int, head_count: int, residual_scores: bool = True) -> None:
        super().__init__()
        self.head_count, self.residual_scores = head_count, residual_scores
        self.q_proj = nn.Linear(hidden_size, hidden_size)
        self.k_proj = nn.Linear(hidden_size, hidden_size)
        self.v_proj = nn.Linear(hidden_size, hidden_size)
        self.o_proj = nn.Linear(hidden_size, hidden_size)

    def forward(self, queries: Tensor, memory: Tensor, previous_scores: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Attend from `queries` to `memory`, each (batch, channels, tokens, hidden_size).

        Returns the output, and the scores (batch, channels, heads, queries, keys) or None without `residual_scores`.
        """
        projections = self.q_proj(queries), self.k_proj(memory), self.v_proj(memory)
        query, key, value = (part.unflatten(-1, (self.head_count, -1)).transpose(-2, -3) for part in projections)
        if self.residual_scores:
            attended, scores = self._attend(query * query.shape[-1] ** -0.5, key, value, previous_scores)
        else:
            # The fused kernels take four dimensions.
            attended = functional.scaled_dot_product_attention(*(part.flatten(0, 1) for part in (query, key, value)))
            attended, scores = attended.unflatten(0, query.shape[:2]), None
        return self.o_proj(attended.transpose(-2, -3).flatten(-2)), scores

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, previous: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the attended values and the scores, for inputs of shape (..., heads, tokens, head size)."""
        scores = query @ key.mT if previous is None else query @ key.mT + previous
        return scores.softmax(-1) @ value, scores


class ResidualBlock(nn.Module):
    """An MLP with one SiLU layer and a linear skip connection."""

    def __init__(self, input_size: int, hidden_size: int, output_size: int, bias: bool) -> None:
        super().__init__()
        self.hidden_layer = nn.Linear(input_size, hidden_size, bias=bias)
        self.output_layer = nn.Linear(hidden_size, output_size, bias=bias)
        self.residual_layer = nn.Linear(input_size, output_size, bias=bias)

    def forward(self, inputs: Tensor, output_count: int | None = None) -> Tensor:
        """Map (..., input_size) to (..., output_size), or to only the first `output_count` outputs."""
        hidden = functional.silu(self.hidden_layer(inputs))
        outputs = self._project(self.output_layer, hidden, output_count)
        return outputs + self._project(self.residual_layer, inputs, output_count)

    def _project(self, layer: nn.Module, inputs: Tensor, output_count: int | None) -> Tensor:
        return layer(inputs)[..., :output_count]


class LinearChain(nn.Module):
    """Applies two linear layers in a row. It has no parameters, and lets a backend multiply their weights once."""

    def forward(self, inputs: Tensor, first: nn.Module, second: nn.Module) -> Tensor:
        return second(first(inputs))


class ParallelLinear(nn.Module):
    """Applies linear layers of one shape to the same input. It has no parameters, and lets a backend fuse them.

    With `allows_bf16`, a backend may return bfloat16 on an accelerator.
    """

    def __init__(self, allows_bf16: bool = False) -> None:
        super().__init__()
        self.allows_bf16 = allows_bf16

    def forward(self, inputs: Tensor, *layers: nn.Module) -> list[Tensor]:
        return [layer(inputs) for layer in layers]


def compute_moving_average(values: Tensor, window_length: int) -> Tensor:
    """Return the centered average along the time axis of (batch, time, features), padded with the end values."""
    first = values[:, :1].expand(-1, window_length // 2, -1)
    last = values[:, -1:].expand(-1, (window_length - 1) // 2, -1)
    # Pooling is fastest in the channels-last image layout.
    image = torch.cat([first, values, last], dim=1).unsqueeze(1).permute(0, 3, 1, 2)
    return functional.avg_pool2d(image, (1, window_length), stride=1).permute(0, 2, 3, 1).squeeze(1)


def get_constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Return `values` as a read-only tensor. It is copied to an accelerator only once, since the copy synchronizes."""
    if torch.compiler.is_compiling() or device.type == "cpu":
        return torch.tensor(values, device=device)
    return _copy_constant(device, *values)


@lru_cache(maxsize=None, typed=True)
def _copy_constant(device: torch.device, *values: float) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, device=device)
