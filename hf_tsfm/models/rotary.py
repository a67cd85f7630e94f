"""Rotary position embeddings (Su et al., "RoFormer", 2021), which pair the two halves of each attention head."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from .scaling import can_read_values


class RotaryTable(NamedTuple):
    """`cos` and `sin` of each position's angles, (..., head_size). The first half of `sin` is negated."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def from_positions(cls, positions: Tensor, head_size: int, base: float = 10_000.0) -> Self:
        """`positions` broadcasts against the tokens, less their last axis."""
        angles = positions[..., None] / base ** (torch.arange(0, head_size, 2, device=positions.device) / head_size)
        cos, sin = angles.cos(), angles.sin()
        return cls(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))

    def select(self, indices: Tensor) -> Self:
        return type(self)(self.cos[indices], self.sin[indices])

    def scale(self, gain: Tensor) -> Self:
        """Return a table that also multiplies the rotated tokens by `gain`, (head_size,)."""
        return type(self)(self.cos * gain, self.sin * gain)

    def rotate(self, tokens: Tensor) -> Tensor:
        """Rotate (..., head_size), in its own dtype."""
        half, cos, sin = tokens.shape[-1] // 2, self.cos.to(tokens.dtype), self.sin.to(tokens.dtype)
        rotated = tokens * cos
        if torch.is_grad_enabled() or not can_read_values(tokens):
            return torch.addcmul(rotated, tokens.roll(half, -1), sin)
        # In inference on a CPU, this saves two allocations and a pass over the tokens.
        rotated[..., :half].addcmul_(tokens[..., half:], sin[..., :half])
        rotated[..., half:].addcmul_(tokens[..., :half], sin[..., half:])
        return rotated
