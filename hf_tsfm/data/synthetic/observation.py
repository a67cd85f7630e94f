"""The observation model, which turns a latent signal into measurements: skew, censoring, counts and artifacts."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .sampler import Sampler, standardize_rows


class ObservationConfig(NamedTuple):
    """The probability that a series is log-normal, censored from below, a count, or exposed to artifacts."""

    exponential: float = 0.0
    floor: float = 0.0
    counts: float = 0.0
    artifacts: float = 0.0


def apply_observation_model(sampler: Sampler, latent: Tensor, config: Tensor | ObservationConfig) -> Tensor:
    """Measure `latent`, (rows, time). `config` is shared by all rows, or is (rows, 4) with one for each.

    A shared `config` skips the stages whose probability is zero.
    """
    stages = config if isinstance(config, ObservationConfig) else ObservationConfig(1, 1, 1, 1)
    latent = standardize_rows(latent)
    if not any(stages):
        return latent
    probabilities = config if isinstance(config, Tensor) else sampler.copy_to_device(config)
    is_exponential, has_floor, is_count, has_artifacts = sampler.draw_flag(probabilities, 4).split(1, 1)
    curvature = sampler.draw_log_uniform(0.12, 1.3)
    exponential = (4 * torch.tanh(curvature * latent / 4)).exp()
    values = torch.where(is_exponential, (exponential - 1) / curvature, latent)
    if stages.floor:
        sharpness = sampler.draw_log_uniform(3, 300)
        censored = F.softplus((values - sampler.draw_uniform(-1.3, 0.7)) * sharpness) / sharpness
        values = torch.where(has_floor, censored, values)
    if stages.counts:
        overdispersion = (sampler.draw_sparse_weight(0.6, 0.08, 1) * sampler.draw_noise()).exp()
        is_closed = sampler.draw_flag(0.2) & (latent < sampler.draw_uniform(-1.2, -0.2))
        rate = sampler.draw_log_uniform(0.03, 300) * exponential * overdispersion * (is_count & ~is_closed)
        order_size = (sampler.draw_sparse_weight(0.12, 0.2, 1) * sampler.draw_noise()).exp().ceil()
        values = torch.where(is_count, torch.poisson(rate.clamp(max=1e5), sampler.generator) * order_size, values)
    if stages.artifacts:
        values = torch.where(has_artifacts, _add_artifacts(sampler, values, is_count), values)
    return values


def _add_artifacts(sampler: Sampler, values: Tensor, is_count: Tensor) -> Tensor:
    """Add saturation, outliers, outages, rounding, repeated readings and running totals, each to a few rows."""
    std = values.std(1, keepdim=True) + 1e-6
    capacity = values.mean(1, keepdim=True) + sampler.draw_uniform(0.6, 2.2) * std
    values = torch.where(sampler.draw_flag(0.05), torch.minimum(values, capacity), values)
    outliers = sampler.draw_flag(sampler.draw_log_uniform(0.001, 0.02), sampler.length) * sampler.draw_noise().exp()
    sign = torch.where(sampler.draw_flag(0.75) | is_count, 1, -1)
    values = values + sampler.draw_sparse_weight(0.1, 0.7, 6) * sign * std * outliers

    is_outage = (
        sampler.draw_episodes(sampler.draw_log_uniform(1, 50), sampler.draw_sparse_weight(0.08, 0.003, 0.12)) > 0
    )
    outage_level = values.amin(1, keepdim=True) - ~is_count * sampler.draw_sparse_weight(0.5, 0.3, 6) * std
    is_stuck = is_outage | (sampler.draw_flag(0.015) & (sampler.time % sampler.draw_uniform(2, 7).floor() > 0))
    values = torch.where(is_outage & sampler.draw_flag(0.75), outage_level, sampler.hold_values(values, ~is_stuck))

    resolution = torch.where(is_count, 1.0, std * sampler.draw_log_uniform(0.02, 0.8))
    values = torch.where(sampler.draw_flag(0.1) | is_count, (values / resolution).round() * resolution, values)
    return torch.where(sampler.draw_flag(0.012), (values - values.amin(1, keepdim=True)).cumsum(1), values)
