"""Season lengths and seasonal components of synthetic series."""

import math

import torch
from torch import Tensor

from .sampler import Sampler, select_rows, standardize_rows

# A power of two, so that a bit mask wraps an index.
PROFILE_SIZE = 256
# A season length, and its weight in short, medium and long series. Length 0 stands for a log-uniform one.
PERIOD_WEIGHTS = {
    4: (5, 0.3, 0.1),
    5: (0.3, 0.4, 0.2),
    6: (0.1, 0.1, 0.1),
    7: (3, 4, 3),
    8: (0.1, 0.2, 0.2),
    12: (9, 2.5, 0.5),
    24: (1.5, 8, 9),
    48: (0.2, 2.5, 3.5),
    52.18: (2, 2.5, 0.7),
    60: (0, 0.3, 0.4),
    96: (0.1, 2.5, 3),
    144: (0, 1.2, 1.5),
    288: (0, 1, 2),
    365.25: (0, 0.4, 1),
    1440: (0, 0.3, 0.6),
    0: (1.5, 2.5, 2.5),
}
MEDIUM_LENGTH, LONG_LENGTH = 400, 1400


def draw_periods(sampler: Sampler) -> Tensor:
    """Season lengths (rows, 1), mostly those of calendars."""
    length_class = (sampler.length >= MEDIUM_LENGTH) + (sampler.length >= LONG_LENGTH)
    choice = sampler.draw_choice(*(weights[length_class] for weights in PERIOD_WEIGHTS.values()))
    period = sampler.copy_to_device(list(PERIOD_WEIGHTS))[choice]
    arbitrary = sampler.draw_log_uniform(2.5, sampler.length / 3)
    return torch.where(period > 0, period, torch.where(sampler.draw_flag(0.5), arbitrary.round(), arbitrary))


def is_daily_cycle(period: Tensor) -> Tensor:
    return (period >= 24) & (period % 12 == 0)


def read_profile(table: Tensor, phase: Tensor) -> Tensor:
    """Interpolate one cycle, (rows, PROFILE_SIZE), at `phase`, (rows, time), which counts cycles."""
    # On a CPU, `%` is several times slower than these operations.
    position = (phase - phase.floor()) * PROFILE_SIZE
    index = position.long() & (PROFILE_SIZE - 1)
    return torch.lerp(table.gather(1, index), table.roll(-1, 1).gather(1, index), position.frac())


def draw_profile(sampler: Sampler) -> Tensor:
    """One standardized cycle (rows, PROFILE_SIZE): smooth, peaked, square or clipped."""
    order = torch.arange(PROFILE_SIZE // 2 + 1, device=sampler.device).clamp(min=1)
    amplitudes = order ** -sampler.draw_uniform(0.3, 2.4) * torch.exp(-order / sampler.draw_log_uniform(2, 80))
    table = standardize_rows(sampler.draw_with_amplitudes(amplitudes))
    gain, shifted = sampler.draw_log_uniform(0.5, 2.5), table + sampler.draw_uniform(-0.8, 0.8)
    shapes = table, (0.7 * gain * table).exp(), (2 * gain * shifted).tanh(), shifted.relu()
    return standardize_rows(select_rows(sampler.draw_choice(5, 2, 2, 1), *shapes))


def draw_activity_profile(sampler: Sampler) -> Tensor:
    """One day of human activity (rows, PROFILE_SIZE): near 0 at both ends, with a plateau and up to three peaks."""
    hour = torch.arange(PROFILE_SIZE, device=sampler.device) * (24 / PROFILE_SIZE)
    rise = torch.sigmoid((hour - sampler.draw_uniform(3, 7)) / sampler.draw_log_uniform(0.2, 1.5))
    fall = torch.sigmoid((sampler.draw_uniform(13, 21) - hour) / sampler.draw_log_uniform(0.3, 2))
    table = sampler.draw_uniform(0.1, 1) * rise * fall
    for earliest, latest in ((4, 8), (8, 13), (13, 19)):
        distance = (hour - sampler.draw_uniform(earliest, latest)) / sampler.draw_log_uniform(0.6, 3.5)
        table = table + sampler.draw_sparse_weight(0.7, 0.1, 1.2) * torch.exp(-0.5 * distance.square())
    # Aggregates over many households, and thermal loads, vary smoothly.
    table = table + sampler.draw_sparse_weight(0.5, 0.3, 5) * (hour * (math.pi / 24)).sin().square()
    return table / table.amax(1, keepdim=True)


def draw_season(sampler: Sampler, period: Tensor, variability: float = 1.0) -> tuple[Tensor, Tensor]:
    """Return a season whose shape, amplitude and timing drift by `variability`, and its fixed shape."""
    is_daily = is_daily_cycle(period)
    jitter = sampler.draw_sparse_weight(torch.where(is_daily | (period <= 12), 0.07, 0.5) * variability, 0.01, 0.2)
    phase = sampler.time / period + sampler.draw_uniform(0, 7)
    warped = phase + jitter * sampler.draw_gaussian_process(period * sampler.draw_log_uniform(0.3, 5), 2.0)
    shape, other_shape = (read_profile(draw_profile(sampler), warped) for _ in range(2))
    drift = sampler.draw_gaussian_process(period * sampler.draw_log_uniform(1, 60), 1.3)
    season = shape + variability * sampler.draw_sparse_weight(0.6, 0.05, 0.6) * drift * other_shape

    cycle, has_week = phase.long(), is_daily & sampler.draw_flag(0.5)
    is_holiday = sampler.draw_by_cycle(cycle) > sampler.draw_uniform(1.9, 4)
    is_day_off = has_week & ((cycle % 7 < 1 + sampler.draw_flag(0.85)) | is_holiday)
    day_off_change = sampler.draw_uniform(-0.9, 0.1) * shape + sampler.draw_sparse_weight(0.7, 0.1, 0.9) * other_shape
    season = season + is_day_off * (day_off_change + sampler.draw_uniform(-1.1, 0.3))

    slow_gain = sampler.draw_gaussian_process(period * sampler.draw_log_uniform(0.3, 20), 1.3)
    log_gain = sampler.draw_sparse_weight(0.75, 0.05, 0.6) * slow_gain
    log_gain = variability * (log_gain + sampler.draw_sparse_weight(0.4, 0.03, 0.5) * sampler.draw_by_cycle(cycle))
    log_gain = log_gain + has_week * sampler.draw_sparse_weight(0.6, 0.02, 0.25) * sampler.draw_by_cycle(cycle % 7)
    baseline = shape.amin(1, keepdim=True) * sampler.draw_flag(0.6)
    return _add_calendar(sampler, (season - baseline) * log_gain.exp() + baseline, period), shape


def _add_calendar(sampler: Sampler, season: Tensor, period: Tensor) -> Tensor:
    """Add weekends and holidays to daily series, and a longer cycle such as the month or the year."""
    is_weekly_cycle = period == 7
    is_holiday = sampler.draw_flag(sampler.draw_sparse_weight(0.7, 0.01, 0.04), sampler.length)
    is_day_off = ((sampler.time + sampler.draw_uniform(0, 7).floor()) % 7 < 2) | is_holiday
    season = torch.where(is_weekly_cycle & sampler.draw_flag(0.45), 0.3 * season + 0.66 - 2.2 * is_day_off, season)
    days = torch.where(sampler.draw_flag(0.8), 365.25, 30.44)
    long_period = torch.where(is_weekly_cycle, days, torch.where(period == 5, 261.0, 7 * period))
    probability = torch.where(is_weekly_cycle, 0.6, torch.where(is_daily_cycle(period) | (period == 5), 0.1, 0.02))
    long_cycle = read_profile(draw_profile(sampler), sampler.time / long_period + sampler.draw_uniform())
    return season + sampler.draw_sparse_weight(probability, 0.1, 2) * long_cycle


def draw_sine(sampler: Sampler, period: Tensor) -> Tensor:
    return (2 * math.pi * (sampler.time / period + sampler.draw_uniform())).sin()
