"""Statistics that scale a network's input, and the interpolation of gaps. Time is the last axis; NaN is missing."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

REVIN_EPSILON = 1e-5


class Scale(NamedTuple):
    """A mean and a standard deviation, each with a last axis of length 1."""

    loc: Tensor
    std: Tensor

    def apply(self, values: Tensor) -> Tensor:
        return (values - self.loc) / torch.where(self.std > 0, self.std, 1.0)

    def restore(self, outputs: Tensor) -> Tensor:
        """Return (..., steps, outputs) to the input's units. A constant context gives that constant."""
        return torch.addcmul(self.loc[..., None], outputs.to(self.loc.dtype), self.std[..., None])


class Moments(NamedTuple):
    """The count, mean and population variance of observed values, each with a last axis of length 1."""

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    variance: Tensor

    @classmethod
    def accumulate_patches(cls, patches: Tensor, before: Self | None = None) -> Self:
        """Return the cumulative moments through each of (..., patches, patch length), continuing from `before`.

        They pass no gradient, as in RevIN. That of a standard deviation would be NaN for padding or a constant.
        """
        patches = patches.detach()
        observed = ~patches.isnan()
        if before is None:
            # Summing distances from a value of the series itself avoids cancellation when the level is large.
            first = observed.flatten(-2).byte().argmax(-1, keepdim=True)
            origin = patches.flatten(-2).gather(-1, first).nan_to_num()[..., None]
            before = cls(torch.zeros_like(origin), origin, torch.zeros_like(origin))
        distance = (patches - before.mean).nan_to_num()
        count = before.count + observed.sum(-1, keepdim=True).cumsum(-2)
        divisor = count.clamp(min=1)
        shift = distance.sum(-1, keepdim=True).cumsum(-2) / divisor
        squares = before.count * before.variance + distance.square().sum(-1, keepdim=True).cumsum(-2)
        return cls(count, before.mean + shift, (squares / divisor - shift.square()).clamp(min=0))

    @classmethod
    def from_values(cls, values: Tensor) -> Self:
        return cls(*(part.squeeze(-2) for part in cls.accumulate_patches(values.unsqueeze(-2))))

    def select(self, *index: Tensor | slice) -> Self:
        return type(self)(*(part[index] for part in self))

    def to_scale(self, scaling: str) -> Scale:
        if scaling == "none":
            return Scale(torch.zeros_like(self.mean), torch.ones_like(self.mean))
        return Scale(self.mean, (self.variance + (REVIN_EPSILON if scaling == "revin" else 0)).sqrt())


def interpolate_gaps(values: Tensor) -> Tensor:
    """Interpolate gaps linearly, and repeat the last value. Steps before the first value stay missing."""
    missing = values.isnan()
    if can_read_values(values) and not (missing[..., 1:] & ~missing[..., :-1]).any():
        return values
    length = values.shape[-1]
    step = torch.arange(length, device=values.device)
    left = torch.where(missing, 0, step).cummax(-1).values
    right = torch.where(missing, length, step).flip(-1).cummin(-1).values.flip(-1)
    right = torch.where(right == length, left, right)
    weight = (step - left).to(values.dtype) / (right - left).clamp(min=1)
    return torch.lerp(values.gather(-1, left), values.gather(-1, right), weight)


def can_read_values(tensor: Tensor) -> bool:
    """Return whether a branch on the tensor's values is free: it breaks no graph and synchronizes no accelerator."""
    return not torch.compiler.is_compiling() and type(tensor) is Tensor and tensor.is_cpu


def get_widest_float_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
