"""Dependence among synthetic series: common factors, covariates and their effects on targets."""

import torch
from torch import Tensor

from .observation import apply_observation_model
from .sampler import Sampler, select_rows, standardize_rows
from .seasons import is_daily_cycle


def draw_group_starts(sampler: Sampler, variate_count: int) -> Tensor:
    """Split each `variate_count` consecutive rows into groups of two or more; return each row's first row, (rows,)."""
    row = torch.arange(sampler.row_count, device=sampler.device)
    variate = row % variate_count
    is_start = sampler.draw_flag(sampler.draw_uniform(0, 0.6)[row - variate])[:, 0]
    is_start = (variate == 0) | (is_start & ~is_start.roll(1) & (variate > 1) & (variate < variate_count - 1))
    return (row * is_start).cummax(0).values


def couple_groups(
    sampler: Sampler, latent: Tensor, period: Tensor, observation: Tensor, group_start: Tensor, variate_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Turn independent signals (rows, time) into dependent groups. The first row of a group is always a target.

    Returns:
        The values (rows, time), whether each row is a covariate (rows, 1), and whether it is known ahead (rows, 1).
    """
    is_first = (torch.arange(sampler.row_count, device=sampler.device) == group_start)[:, None]

    def draw_for_all_or_half(probability_of_all: float) -> Tensor:
        return sampler.draw_flag(probability_of_all)[group_start] | sampler.draw_flag(0.5)

    has_covariates = sampler.draw_flag(0.8)[group_start]
    is_covariate = has_covariates & ~is_first & draw_for_all_or_half(0.7)
    is_known = is_covariate & draw_for_all_or_half(0.7)

    # Common factors give related targets, collinear covariates, leading indicators and published forecasts.
    is_coupled = sampler.draw_flag(torch.where(has_covariates, 0.35, 0.85))[group_start] & sampler.draw_flag(0.8)
    factor = torch.where(sampler.draw_flag(0.75), latent[group_start], latent[group_start + 1])
    factor = _delay_rows(factor, sampler.draw_sparse_weight(0.2, 1, 32) * ~is_known)
    noise = sampler.draw_sparse_weight(0.8, 0.1, 1) * sampler.draw_sarma(sampler.draw_log_uniform(0.1, 30), period)
    residual = latent.roll(variate_count, 0) * sampler.draw_flag(0.5) + noise
    residual = residual * sampler.draw_log_uniform(0.08, 2)[group_start] * sampler.draw_log_uniform(0.5, 2)
    latent = torch.where(
        is_coupled, standardize_rows(factor.where(sampler.draw_flag(0.8), -factor) + residual), latent
    )
    # Growth rates, returns and detrended sales have little autocorrelation.
    is_differenced = sampler.draw_flag(0.06)[group_start]
    latent = torch.where(is_differenced, standardize_rows(latent.diff(prepend=latent[:, :1])), latent)

    measured = apply_observation_model(sampler, latent, observation)
    covariate = torch.where(is_coupled | is_differenced, measured, _draw_covariate(sampler, measured, period))
    response = _draw_response(sampler, covariate, is_known) * is_covariate
    response = response * sampler.draw_flag(sampler.draw_uniform(0.2, 1.4)[group_start])
    starts = group_start.view(-1, variate_count)
    weights = sampler.draw_normal(variate_count).view(-1, variate_count, variate_count)
    weights = (weights + 0.5 * weights.sign()) * (starts[:, :, None] == starts[:, None])
    effect = (weights @ response.unflatten(0, starts.shape)).flatten(0, 1)
    # An effect may scale with the target's own cycle, as rain does with the rush hour.
    effect = effect * (sampler.draw_sparse_weight(0.25, 0.2, 0.8) * latent.clamp(-2.5, 2.5)).exp()
    strength = sampler.draw_sparse_weight(0.9, 0.15, 5) / effect.std(1, keepdim=True).clamp(min=0.3)
    target = apply_observation_model(sampler, latent + strength * effect, observation)

    # A closure flag in a group's second row sets its first target to the minimum.
    is_binary = ((covariate == 0) | (covariate == 1)).all(1, keepdim=True)
    is_closure = is_known & is_binary & (covariate.mean(1, keepdim=True) < 0.3) & sampler.draw_flag(0.25)
    is_closed = is_first & (is_closure & (covariate > 0)).roll(-1, 0)
    target = torch.where(is_closed, target.amin(1, keepdim=True), target)
    error = covariate.std(1, keepdim=True) * sampler.draw_gaussian_process(sampler.draw_log_uniform(0.2, 20))
    covariate = covariate + ~is_binary * sampler.draw_sparse_weight(0.15, 0.05, 0.5) * error
    return (
        torch.where(is_covariate, covariate.where(sampler.draw_flag(0.7), -covariate), target),
        is_covariate,
        is_known,
    )


def _draw_covariate(sampler: Sampler, measured: Tensor, period: Tensor) -> Tensor:
    """A measurement, a promotion flag, a holiday flag, a price, a schedule or white noise."""
    promotion = sampler.draw_episodes(sampler.draw_log_uniform(0.7, 14), sampler.draw_uniform(0.04, 0.5))
    day_length = torch.where(is_daily_cycle(period), period, 1.0)
    day = ((sampler.time + (sampler.draw_uniform() * day_length).floor()) / day_length).long()
    holiday = sampler.draw_flag(sampler.draw_log_uniform(0.015, 0.15), sampler.length + 1).gather(1, day).float()
    is_discounted = sampler.draw_episodes(sampler.draw_log_uniform(0.7, 8), sampler.draw_uniform(0.1, 0.5))
    discount = sampler.draw_flag(0.8) * is_discounted * sampler.draw_steps(sampler.draw_log_uniform(0.1, 1)).abs()
    price = sampler.draw_log_uniform(0.1, 1) * sampler.draw_steps(sampler.draw_log_uniform(0.005, 0.2)) - discount
    phase = (sampler.time / period + sampler.draw_uniform()) % 1
    schedules = phase, (phase < sampler.draw_uniform(0.1, 0.7)).float(), (2 * torch.pi * phase).sin()
    schedule = select_rows(sampler.draw_choice(1, 1, 1), *schedules)
    choice = sampler.draw_choice(52, 13, 11, 15, 5, 4)
    return select_rows(choice, measured, promotion, holiday, price, schedule, sampler.draw_noise())


def _draw_response(sampler: Sampler, covariate: Tensor, is_known: Tensor) -> Tensor:
    """What a covariate adds to a target: linear or not, perhaps smoothed, delayed or drifting in strength."""
    cause = standardize_rows(covariate).clamp(-8, 8)
    distance = cause - sampler.draw_uniform(-0.8, 0.8)
    curves = cause, distance.relu(), distance.abs(), distance.clamp(-3, 3).square(), (2 * distance).tanh()
    response = standardize_rows(select_rows(sampler.draw_choice(64, 10, 7, 7, 12), *curves)).clamp(-10, 10)
    smoothed = standardize_rows(sampler.apply_lowpass(response, sampler.draw_log_uniform(0.5, 12)))
    delay = torch.where(is_known, sampler.draw_sparse_weight(0.1, 1, 8), sampler.draw_sparse_weight(0.6, 1, 40))
    response = _delay_rows(torch.where(sampler.draw_flag(0.15), smoothed, response), delay)
    drift = sampler.draw_sparse_weight(0.35, 0.1, 0.5) * sampler.draw_gaussian_process(
        sampler.draw_log_uniform(1, 300)
    )
    return response * drift.exp() * sampler.draw_log_uniform(0.2, 1)


def _delay_rows(values: Tensor, delay: Tensor) -> Tensor:
    return values.gather(1, (torch.arange(values.shape[1], device=values.device) - delay.long()).clamp(min=0))
