"""Arithmetic on quantiles. A spread holds each level's offset from the median, on its last axis."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor


def validate_levels(levels: Iterable[float]) -> list[float]:
    """Return plain floats, rounded so that 0.1 + 0.2 is the level 0.3."""
    try:
        result = [round(float(level), 7) for level in levels]
    except (TypeError, ValueError):
        result = []
    if not result or len(set(result)) < len(result) or not all(0 < level < 1 for level in result):
        raise ValueError(f"quantile_levels must be a list of different numbers between 0 and 1, not {levels!r}.")
    return result


def fix_quantile_crossing(spread: Tensor, levels: Sequence[float]) -> Tensor:
    """Repair crossings outward from the median, which stays where it is."""
    columns = list(spread.unbind(-1))
    median = levels.index(0.5)
    for upper in range(median + 1, len(levels)):
        columns[upper] = torch.maximum(columns[upper], columns[upper - 1])
    for lower in reversed(range(median)):
        columns[lower] = torch.minimum(columns[lower], columns[lower + 1])
    return torch.stack(columns, dim=-1)


def interpolate_quantiles(spread: Tensor, levels: Sequence[float], requested_levels: Sequence[float]) -> Tensor:
    if list(levels) == list(requested_levels):
        return spread
    position = torch.from_numpy(np.interp(requested_levels, levels, np.arange(len(levels)))).to(spread)
    return torch.lerp(spread[..., position.floor().long()], spread[..., position.ceil().long()], position.frac())


def extend_quantile_offsets(spread: Tensor, horizon: int) -> Tensor:
    """Extrapolate a (batch, steps, channels, levels) spread to the horizon.

    Decoding reads its own medians as if they were observed, so its prediction intervals would collapse. Instead, each
    level's squared offset keeps growing at its earlier rate: exact for a random walk, and flat for white noise.
    """
    step_count = spread.shape[1]
    if step_count >= horizon:
        return spread[:, :horizon]
    variance = spread.square()
    half = max(step_count // 2, 1)
    late_variance = variance[:, -half:].mean(1, keepdim=True)
    rate = (late_variance - variance[:, :half].mean(1, keepdim=True)).clamp(min=0) / max(step_count - half, 1)
    steps = torch.arange(1, horizon - step_count + 1, device=spread.device).view(1, -1, 1, 1)
    magnitude = (torch.maximum(late_variance, variance[:, -1:]) + rate * steps).sqrt()
    return torch.cat([spread, magnitude * spread.sum(1, keepdim=True).sign()], dim=1)


def estimate_mean(quantiles: Tensor, levels: Sequence[float]) -> Tensor:
    """Return the mean for ordered (..., levels) quantiles: linear between the levels, with exponential tails."""
    bounds = [0, *((lower + upper) / 2 for lower, upper in pairwise(levels)), 1]
    weights = [upper - lower for lower, upper in pairwise(bounds)]
    for outer, inner in ((0, 1), (-1, -2)) if len(levels) > 1 else ():
        outer_mass, inner_mass = (levels[index] if outer == 0 else 1 - levels[index] for index in (outer, inner))
        tail_weight = outer_mass / math.log(inner_mass / outer_mass)
        weights[outer] += tail_weight
        weights[inner] -= tail_weight
    terms = [weight * column for weight, column in zip(weights, quantiles.unbind(-1), strict=True)]
    return torch.stack(terms).sum(0)


def compute_mixture_quantiles(quantiles: Tensor, path_levels: Sequence[float], levels: Sequence[float]) -> Tensor:
    """Return (..., levels) for the mixture of (..., paths, levels), where path i continued quantile `path_levels[i]`.

    Each value is a point mass, weighted by the probability around its path's level and around its own.
    """
    path_masses, level_masses = (np.convolve([0, *each, 1], [1, 0, -1], "valid") for each in (path_levels, levels))
    masses = np.outer(path_masses, level_masses).ravel()
    values, order = quantiles.flatten(-2).sort(-1)
    probabilities = values.new_tensor(masses / masses.sum())[order].cumsum(-1)
    queries = values.new_tensor(levels).expand(*values.shape[:-1], -1).contiguous()
    upper = torch.searchsorted(probabilities.contiguous(), queries).clamp(1, values.shape[-1] - 1)
    start, end = probabilities.gather(-1, upper - 1), probabilities.gather(-1, upper)
    weights = ((queries - start) / (end - start)).clamp(0, 1)
    return torch.lerp(values.gather(-1, upper - 1), values.gather(-1, upper), weights)
