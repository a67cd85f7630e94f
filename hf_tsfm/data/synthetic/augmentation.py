"""Random transformations of training windows: mixup, sign flips and missing values."""

import torch
from torch import Tensor

from .sampler import Sampler


def apply_mixup(sampler: Sampler, values: Tensor, fraction: float) -> Tensor:
    """TSMixup (Ansari et al., "Chronos"): blend `fraction` of the rows of (rows, time) with one or two others.

    Each series is divided by its mean magnitude. A blend is missing where its first series is; the others count as
    their mean where they are missing.
    """
    magnitude = values.abs().nanmean(1, keepdim=True).nan_to_num()
    scaled = values / magnitude.where(magnitude > 0, 1.0)
    partners = scaled.where(~scaled.isnan(), scaled.nanmean(1, keepdim=True).nan_to_num())
    # Sums of three squared normal values, normalized, follow the paper's Dirichlet distribution of concentration 1.5.
    first, second, third = (sampler.draw_normal(3).square().sum(1, keepdim=True) for _ in range(3))
    third = third * sampler.draw_flag(0.5)
    blend = (first * scaled + second * partners.roll(1, 0) + third * partners.roll(2, 0)) / (first + second + third)
    return torch.where(sampler.draw_flag(fraction), blend, values)


def draw_gaps(sampler: Sampler, fraction: float) -> Tensor:
    """Return a mask (rows, time) of scattered points, contiguous gaps or a late start, in `fraction` of the rows."""
    is_scattered = sampler.draw_flag(sampler.draw_log_uniform(0.01, 0.5), sampler.length)
    is_gap = sampler.draw_episodes(sampler.draw_log_uniform(2, 80), sampler.draw_log_uniform(0.01, 0.25)) > 0
    is_before_start = sampler.time < sampler.draw_uniform(0, 0.6 * sampler.length)
    kind = sampler.draw_choice(2, 2, 1)
    return sampler.draw_flag(fraction) & torch.where(
        kind == 0, is_scattered, torch.where(kind == 1, is_gap, is_before_start)
    )
