"""Generators of textbook processes. Each maps a sampler and season lengths (rows, 1) to (rows, time)."""

import torch
from torch import Tensor

from .sampler import Sampler, standardize_rows
from .seasons import draw_season, draw_sine


def generate_white_noise(sampler: Sampler, period: Tensor) -> Tensor:
    return sampler.draw_noise()


def generate_random_walk(sampler: Sampler, period: Tensor) -> Tensor:
    return sampler.draw_noise().cumsum(1)


def generate_arma(sampler: Sampler, period: Tensor) -> Tensor:
    return sampler.draw_sarma(sampler.draw_log_uniform(0.2, 10), torch.ones_like(period))


def generate_trend(sampler: Sampler, period: Tensor) -> Tensor:
    """A piecewise linear trend with up to about four knots."""
    return sampler.draw_steps(sampler.draw_uniform(0, 4) / sampler.length).cumsum(1)


def generate_sines(sampler: Sampler, period: Tensor) -> Tensor:
    other_period = sampler.draw_log_uniform(4, sampler.length / 2)
    return draw_sine(sampler, period) + sampler.draw_uniform() * draw_sine(sampler, other_period)


def generate_trend_arma_sines(sampler: Sampler, period: Tensor) -> Tensor:
    """A weighted sum of a trend, an ARMA process and two sinusoids, as in the TimesFM paper."""
    series = sampler.draw_log_uniform(0.02, 1) * generate_arma(sampler, period)
    series = series + sampler.draw_sparse_weight(0.6, 0.1, 1) * standardize_rows(generate_trend(sampler, period))
    return series + sampler.draw_sparse_weight(0.8, 0.1, 1) * generate_sines(sampler, period)


def generate_seasonal(sampler: Sampler, period: Tensor) -> Tensor:
    """A season on a random-walk level, with ARMA noise."""
    level = sampler.draw_sparse_weight(0.7, 0.1, 4) * sampler.draw_noise().cumsum(1) / sampler.length**0.5
    noise = sampler.draw_log_uniform(0.03, 1.5) * generate_arma(sampler, period)
    return draw_season(sampler, period, variability=0.5)[0] + level + noise


def generate_level_shifts(sampler: Sampler, period: Tensor) -> Tensor:
    level = sampler.draw_jumps(sampler.draw_uniform(1, 4) / sampler.length).cumsum(1)
    return level + sampler.draw_log_uniform(0.02, 0.7) * generate_seasonal(sampler, period)


def generate_spikes(sampler: Sampler, period: Tensor) -> Tensor:
    """Noise with spikes, which are periodic in half of the rows and random in the others."""
    is_periodic_spike = (sampler.time + sampler.draw_uniform() * period).floor() % period.round() == 0
    is_random_spike = sampler.draw_flag(sampler.draw_log_uniform(0.003, 0.05), sampler.length)
    is_spike = torch.where(sampler.draw_flag(0.5), is_periodic_spike, is_random_spike)
    heights = sampler.draw_log_uniform(1, 6) * (sampler.draw_uniform(0, 0.4) * sampler.draw_noise()).exp()
    return is_spike * heights + sampler.draw_log_uniform(0.03, 0.5) * generate_arma(sampler, period)


def generate_spectral(sampler: Sampler, period: Tensor) -> Tensor:
    """Gaussian processes with up to three spectral peaks and any smoothness, plus integrated seasonal ARMA."""
    power = torch.zeros((), device=sampler.device)
    for peak_period in (period, *(sampler.draw_log_uniform(2.2, sampler.length / 2) for _ in range(2))):
        frequency = 2 * torch.pi / peak_period
        width = frequency * sampler.draw_log_uniform(0.005, 0.5) + 0.5 / sampler.length
        peak = (1 + ((sampler.angular_frequencies - frequency) / width).square()) ** -sampler.draw_uniform(1, 3)
        power = power + (sampler.draw_sparse_weight(0.6, 0.03, 1) + 1e-6) * peak / peak.sum(1, keepdim=True)
    level = sampler.draw_gaussian_process(
        sampler.draw_log_uniform(1.5, sampler.length / 3), sampler.draw_uniform(0.5, 3)
    )
    sarma = sampler.draw_sarma(sampler.draw_log_uniform(0.2, 30), period)
    return (
        sampler.draw_sparse_weight(0.6, 0.3, 2) * sampler.draw_from_spectrum(power)
        + sampler.draw_log_uniform(0.1, 2) * level
        + sampler.draw_sparse_weight(0.8, 0.02, 1.2) * sarma
        + sampler.draw_sparse_weight(0.2, 0.3, 4) * standardize_rows(sarma.roll(1, 0).cumsum(1))
        + sampler.draw_sparse_weight(0.25, 0.5, 8) * sampler.draw_normal().sign() * sampler.time / sampler.length
    )
