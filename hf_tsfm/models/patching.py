"""Padding along the time axis, and the patch embedding of PatchTST and CATS."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .layers import FastDropout


def pad_front(values: Tensor, length: int) -> Tensor:
    """Pad (..., time) with NaN at the start, or crop it there, to (..., length)."""
    return functional.pad(values, (length - values.shape[-1], 0), value=torch.nan)


def pad_end(values: Tensor, length: int) -> Tensor:
    """Pad (..., time) with NaN at the end, or crop it there, to (..., length)."""
    return functional.pad(values, (0, length - values.shape[-1]), value=torch.nan)


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


class PatchEmbedding(nn.Module):
    """A linear projection of each patch, plus a learned position embedding."""

    def __init__(
        self, context_length: int, patch_length: int, stride: int, hidden_size: int, dropout: float, repeat_end: bool
    ) -> None:
        super().__init__()
        self.patch_length, self.stride, self.repeat_end = patch_length, stride, repeat_end
        self.patch_count = (context_length - patch_length) // stride + 1 + repeat_end
        self.projection = nn.Linear(patch_length, hidden_size)
        self.positions = nn.Parameter(torch.empty(self.patch_count, hidden_size))
        self.dropout = FastDropout(dropout)

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.positions, -0.02, 0.02)

    def extract_patches(self, values: Tensor) -> Tensor:
        """Map (..., time) to (..., patch_count, patch_length). The last value is always in a patch."""
        if self.repeat_end:
            values = torch.cat([values, values[..., -1:].expand(*values.shape[:-1], self.stride)], dim=-1)
        else:
            values = values[..., (values.shape[-1] - self.patch_length) % self.stride :]
        return values.unfold(-1, self.patch_length, self.stride)

    def forward(self, patches: Tensor) -> Tensor:
        """Map (..., patch_count, patch_length) to (..., patch_count, hidden_size)."""
        return self.dropout(self.projection(patches) + self.positions)
