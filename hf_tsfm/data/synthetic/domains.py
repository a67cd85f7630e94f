"""Generators that imitate real domains. Each maps a sampler and season lengths (rows, 1) to (rows, time)."""

import torch
from torch import Tensor

from .sampler import Sampler, select_rows, standardize_rows
from .seasons import draw_activity_profile, draw_profile, draw_season, draw_sine, is_daily_cycle, read_profile


def generate_readings(sampler: Sampler, period: Tensor) -> Tensor:
    """Sensors such as weather and air quality: an irregular season on slow and fast stochastic components."""
    season, shape = draw_season(sampler, period)
    has_season = sampler.draw_flag(0.88)
    level = sampler.draw_gaussian_process(period * sampler.draw_log_uniform(1, 60), sampler.draw_uniform(0.8, 1.7))
    noise_scale = (has_season * sampler.draw_sparse_weight(0.5, 0.15, 0.7) * shape.clamp(-2, 2.5)).exp()
    noise = sampler.draw_sarma(period.clamp(min=10) * sampler.draw_log_uniform(0.02, 2), period, noise_scale)
    # Physical quantities have inertia, and instruments average over their sampling interval.
    inertia = period.clamp(min=10) * sampler.draw_log_uniform(0.01, 0.15)
    noise = torch.where(sampler.draw_flag(0.3), standardize_rows(sampler.apply_lowpass(noise, inertia)), noise)
    episodes = sampler.draw_episodes(sampler.draw_log_uniform(1, 60), sampler.draw_log_uniform(0.005, 0.15))
    return (
        has_season * sampler.draw_log_uniform(0.1, 5) * season
        + sampler.draw_sparse_weight(0.8, 0.1, 2.5) * level
        + sampler.draw_log_uniform(0.15, 1.5) * noise
        + sampler.draw_sparse_weight(0.6, 0.015, 0.7) * sampler.draw_innovations() * noise_scale
        + sampler.draw_sparse_weight(0.15, 0.3, 3) * sampler.draw_steps(sampler.draw_log_uniform(0.0005, 0.02))
        + sampler.draw_sparse_weight(0.12, 0.5, 4) * sampler.draw_normal().sign() * episodes
    )


def generate_load(sampler: Sampler, period: Tensor) -> Tensor:
    """Electric load and traffic: a regular day, different on weekends and holidays, modulated by the weather."""
    day_length = torch.where(is_daily_cycle(period) & (period <= 288), period, 24.0)
    phase = sampler.time / day_length + sampler.draw_uniform(0, 7)
    day = phase.long()
    workday, day_off, weather_response = (read_profile(draw_activity_profile(sampler), phase) for _ in range(3))
    detail = read_profile(draw_profile(sampler), phase)
    day_off = sampler.draw_uniform(0.15, 1.1) * torch.lerp(workday, day_off, sampler.draw_uniform(0, 1))
    is_sunday = (day % 7 == 1) | (sampler.draw_by_cycle(day) > sampler.draw_uniform(1.9, 3.5))
    has_week = sampler.draw_flag(0.85)
    off_weight = has_week * torch.where(is_sunday, 1.0, (day % 7 == 0) * sampler.draw_uniform(0.4, 1.1))
    season = torch.lerp(workday, day_off, off_weight)
    weekday_shape = sampler.draw_by_cycle(day % 7) * torch.where(sampler.draw_flag(0.5), workday, weather_response)
    season = season + has_week * sampler.draw_log_uniform(0.01, 0.15) * weekday_shape
    season = season - has_week * sampler.draw_sparse_weight(0.5, 0.02, 0.3) * sampler.apply_lowpass(
        off_weight, day_length / 5
    )

    weather = sampler.draw_gaussian_process(day_length * sampler.draw_log_uniform(0.3, 4), sampler.draw_uniform(1, 2))
    weather = torch.where(sampler.draw_flag(0.35), standardize_rows((0.7 * weather).exp()), weather)
    gain, level = (sampler.draw_gaussian_process(day_length * sampler.draw_log_uniform(2, 90), 1.2) for _ in range(2))
    noise_scale = 1 + sampler.draw_sparse_weight(0.7, 0.5, 8) * season.abs()
    noise = sampler.draw_sarma(day_length * sampler.draw_log_uniform(0.02, 0.8), day_length, noise_scale)
    return (
        season * (sampler.draw_sparse_weight(0.8, 0.02, 0.3) * gain).exp()
        + sampler.draw_sparse_weight(0.6, 0.005, 0.1) * detail * (1 + sampler.draw_uniform(0, 0.6) * level)
        + sampler.draw_sparse_weight(0.85, 0.025, 0.4) * weather * (weather_response + sampler.draw_uniform(0, 0.7))
        + sampler.draw_sparse_weight(0.7, 0.02, 0.4) * level
        + sampler.draw_log_uniform(0.008, 0.15) * noise
        + sampler.draw_sparse_weight(0.6, 0.002, 0.04) * sampler.draw_innovations() * noise_scale
    )


def generate_growth(sampler: Sampler, period: Tensor) -> Tensor:
    """Business figures: a local linear trend with drift, a business cycle, structural breaks and a stable season."""
    volatility = sampler.draw_log_uniform(0.25, 9)
    increments = (
        (sampler.draw_normal() + 0.9) * sampler.draw_flag(0.85)
        + sampler.draw_sparse_weight(0.8, 0.2, 1.6) * sampler.draw_gaussian_process(sampler.draw_log_uniform(1.5, 60))
        + sampler.draw_sparse_weight(0.3, 0.3, 2) * sampler.draw_steps(sampler.draw_log_uniform(0.005, 0.08))
        + volatility * sampler.draw_innovations()
        + volatility
        * sampler.draw_sparse_weight(0.3, 3, 12)
        * sampler.draw_jumps(sampler.draw_log_uniform(0.003, 0.04))
    )
    cycle = sampler.draw_sarma(sampler.draw_log_uniform(0.7, 15), period)
    noise_scale = sampler.draw_sparse_weight(0.65, 0.3, 10) * volatility
    return (
        increments.cumsum(1)
        + sampler.draw_sparse_weight(0.35, 0.7, 5) * volatility * cycle
        + noise_scale * sampler.draw_innovations()
        + sampler.draw_sparse_weight(0.62, 0.5, 14)
        * (volatility + noise_scale)
        * draw_season(sampler, period, 0.45)[0]
    )


def generate_demand(sampler: Sampler, period: Tensor) -> Tensor:
    """The log rate of sales: a slow level, a season, promotions and a product life cycle."""
    promotions = sampler.draw_episodes(sampler.draw_log_uniform(1, 10), sampler.draw_log_uniform(0.02, 0.3))
    age = sampler.time / sampler.length - sampler.draw_uniform()
    life_cycle = sampler.draw_normal().sign() * torch.sigmoid(age * sampler.draw_log_uniform(4, 60))
    return (
        sampler.draw_sparse_weight(0.7, 0.2, 2.5) * draw_season(sampler, period, 0.5)[0]
        + sampler.draw_log_uniform(0.1, 1.5) * sampler.draw_gaussian_process(sampler.draw_log_uniform(8, 800))
        + sampler.draw_sparse_weight(0.3, 0.7, 4) * promotions
        + sampler.draw_sparse_weight(0.2, 0.5, 4) * life_cycle
        + sampler.draw_sparse_weight(0.9, 0.08, 1.2) * sampler.draw_sarma(sampler.draw_log_uniform(0.2, 6), period)
    )


def generate_prices(sampler: Sampler, period: Tensor) -> Tensor:
    """Asset prices: a random walk with stochastic volatility and little drift."""
    drift = sampler.draw_sparse_weight(0.4, 0.005, 0.06) * (sampler.draw_normal() + 0.5)
    return (sampler.draw_innovations() + drift).cumsum(1)


def generate_telemetry(sampler: Sampler, period: Tensor) -> Tensor:
    """Machine metrics: regimes, duty cycles, scheduled jobs, decaying bursts and counter resets."""
    interval = torch.where(sampler.draw_flag(0.6), period, sampler.draw_log_uniform(3, 200).round())
    phase = (sampler.time + (sampler.draw_uniform() * interval).round()) % interval / interval
    regime = sampler.draw_steps(sampler.draw_log_uniform(0.001, 0.1))
    is_job = phase < torch.maximum(sampler.draw_log_uniform(0.01, 0.7), 0.5 / interval)
    jobs = is_job * (sampler.draw_sparse_weight(0.6, 0.03, 0.6) * sampler.draw_noise()).exp()
    impulses = sampler.draw_flag(sampler.draw_log_uniform(0.002, 0.15), sampler.length)
    impulses = impulses * (sampler.draw_uniform(0, 1.2) * sampler.draw_noise()).exp()
    bursts = standardize_rows(sampler.apply_lowpass(impulses, sampler.draw_log_uniform(0.1, 30)))
    is_reset = sampler.draw_flag(sampler.draw_log_uniform(0.002, 0.05), sampler.length)
    uptime = sampler.time - sampler.hold_values(sampler.time.expand_as(phase), is_reset)
    is_active = sampler.draw_episodes(sampler.draw_log_uniform(1.5, 100), sampler.draw_uniform(0.03, 0.6))
    season = read_profile(draw_profile(sampler), sampler.time / period + sampler.draw_uniform())
    noise_scale = (sampler.draw_sparse_weight(0.5, 0.2, 1) * (regime + 2 * is_active)).exp()
    noise = sampler.draw_sarma(sampler.draw_log_uniform(0.1, 40), interval, noise_scale)
    return (
        sampler.draw_sparse_weight(0.45, 0.2, 2) * regime
        + sampler.draw_sparse_weight(0.35, 1, 6) * jobs
        + sampler.draw_sparse_weight(0.5, 0.2, 2) * bursts
        + sampler.draw_sparse_weight(0.12, 0.5, 3) * standardize_rows(phase.where(sampler.draw_flag(0.5), uptime))
        + sampler.draw_sparse_weight(0.3, 1, 6) * is_active
        + sampler.draw_sparse_weight(0.25, 0.1, 1.5) * season
        + sampler.draw_log_uniform(0.01, 0.8) * noise
    )


def generate_waveform(sampler: Sampler, period: Tensor) -> Tensor:
    """Exact periodic shapes and power-law trends, with little or no noise."""
    period = torch.where(sampler.draw_flag(0.4), period, sampler.draw_log_uniform(3, sampler.length / 4))
    phase, elapsed = (sampler.time / period + sampler.draw_uniform()) % 1, sampler.time / sampler.length
    sine, profile = 1.4 * draw_sine(sampler, period), read_profile(draw_profile(sampler), phase)
    sawtooth, square, triangle = 3.4 * phase, 2.0 * (phase < 0.5), 7 * (phase - 0.5).abs()
    wave = select_rows(sampler.draw_choice(5, 3, 1, 1, 1), sine, profile, sawtooth, square, triangle)
    wave = wave * (1 + sampler.draw_sparse_weight(0.2, 0.5, 5) * elapsed)
    other_wave = draw_sine(sampler, sampler.draw_log_uniform(3, sampler.length / 2))
    trend = elapsed ** torch.where(sampler.draw_flag(0.75), 1.0, sampler.draw_uniform(0.4, 2.5))
    has_wave = sampler.draw_flag(0.75)
    return (
        has_wave * (wave + sampler.draw_sparse_weight(0.35, 0.15, 1.5) * other_wave)
        + (sampler.draw_flag(0.5) | ~has_wave)
        * sampler.draw_log_uniform(1, 40)
        * (sampler.draw_normal() + 0.5)
        * trend
        + sampler.draw_sparse_weight(0.7, 0.01, 0.6) * sampler.draw_noise()
    )
