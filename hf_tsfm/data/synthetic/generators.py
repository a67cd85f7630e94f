"""The named generators, and seeded mixtures of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..variates import KNOWN_COVARIATE, PAST_COVARIATE, TARGET, VariateWindows
from . import domains, elementary
from .groups import couple_groups, draw_group_starts
from .kernel_synth import generate_kernel_synth
from .observation import ObservationConfig, apply_observation_model
from .sampler import Sampler, create_generator, standardize_rows
from .seasons import draw_periods

# The fraction of a group's variates that come from another generator than the group's own.
FOREIGN_VARIATE_FRACTION = 0.4


class SeriesGenerator(NamedTuple):
    generate_latent: Callable[[Sampler, Tensor], Tensor]
    observation: ObservationConfig = ObservationConfig()


GENERATORS = {
    "white_noise": SeriesGenerator(elementary.generate_white_noise),
    "random_walk": SeriesGenerator(elementary.generate_random_walk),
    "arma": SeriesGenerator(elementary.generate_arma),
    "trend": SeriesGenerator(elementary.generate_trend),
    "sines": SeriesGenerator(elementary.generate_sines),
    "trend_arma_sines": SeriesGenerator(elementary.generate_trend_arma_sines),
    "seasonal": SeriesGenerator(elementary.generate_seasonal, ObservationConfig(floor=0.1)),
    "level_shifts": SeriesGenerator(elementary.generate_level_shifts),
    "spikes": SeriesGenerator(elementary.generate_spikes),
    "kernel_synth": SeriesGenerator(generate_kernel_synth),
    "spectral": SeriesGenerator(elementary.generate_spectral, ObservationConfig(0.35, 0.08, 0.04, 1)),
    "readings": SeriesGenerator(domains.generate_readings, ObservationConfig(0.45, 0.14, 0.08, 1)),
    "load": SeriesGenerator(domains.generate_load, ObservationConfig(0.25, 0.06, 0.08, 0.6)),
    "growth": SeriesGenerator(domains.generate_growth, ObservationConfig(0.7, 0, 0.03, 1)),
    "sales": SeriesGenerator(domains.generate_demand, ObservationConfig(1, 0, 0.65, 1)),
    "counts": SeriesGenerator(domains.generate_demand, ObservationConfig(counts=1)),
    "prices": SeriesGenerator(domains.generate_prices, ObservationConfig(0.7, 0, 0, 0.5)),
    "telemetry": SeriesGenerator(domains.generate_telemetry, ObservationConfig(0.2, 0.15, 0.05, 1)),
    "waveform": SeriesGenerator(domains.generate_waveform, ObservationConfig(0.05, 0.03)),
}


def generate_windows(
    weights: Mapping[str, float],
    shape: tuple[int, int, int],
    seed: Sequence[int],
    device: torch.device | str = "cpu",
) -> tuple[VariateWindows[Tensor], np.ndarray]:
    """Return windows of `shape` (windows, variates, time) in random order, and the generator name of each.

    The result depends only on the arguments. Generators contribute in proportion to `weights`.
    """
    window_count, variate_count, length = shape
    rng = np.random.default_rng(seed)
    generator = create_generator(seed, device)
    sampler = Sampler(generator, window_count * variate_count, length)
    names = sorted(weights)
    # Systematic sampling keeps the counts nearly constant, so that cuFFT can reuse its plan for each batch size.
    cumulative = np.cumsum([weights[name] for name in names])
    counts = np.diff((cumulative / cumulative[-1] * window_count + rng.random()).astype(int), prepend=0)
    window_sources = rng.permutation(np.repeat(np.arange(len(names)), counts))
    row_sources = window_sources.repeat(variate_count)
    period = draw_periods(sampler)
    if variate_count > 1:
        group_start = draw_group_starts(sampler, variate_count)
        period = period[group_start]
        is_foreign = rng.random(len(row_sources)) < FOREIGN_VARIATE_FRACTION
        row_sources[is_foreign] = rng.permutation(row_sources[is_foreign])

    values = torch.empty(sampler.row_count, length, device=device)
    observation = torch.empty(sampler.row_count, len(ObservationConfig._fields), device=device)
    order = torch.from_numpy(np.argsort(row_sources, kind="stable")).to(device, non_blocking=True)
    for name, rows in zip(names, order.split((counts * variate_count).tolist()), strict=True):
        if len(rows):
            (generate_latent, config), row_sampler = GENERATORS[name], Sampler(generator, len(rows), length)
            latent = generate_latent(row_sampler, period[rows])
            if variate_count > 1:
                # The variates of a group are coupled before they are measured.
                values[rows], observation[rows] = standardize_rows(latent), sampler.copy_to_device(config)
            else:
                values[rows] = apply_observation_model(row_sampler, latent, config)

    if variate_count > 1:
        values, is_covariate, is_known = couple_groups(
            sampler, values, period, observation, group_start, variate_count
        )
        roles = torch.where(is_known, KNOWN_COVARIATE, torch.where(is_covariate, PAST_COVARIATE, TARGET))
        group_ids = group_start % variate_count
    else:
        roles, group_ids = torch.full_like(order, TARGET), torch.zeros_like(order)
    values = values.nan_to_num(torch.nan, torch.nan, torch.nan).view(shape)
    return VariateWindows(values, roles.view(shape[:2]), group_ids.view(shape[:2])), np.array(names)[window_sources]
