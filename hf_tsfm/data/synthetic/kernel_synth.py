"""KernelSynth (Ansari et al., "Chronos"): draws from random sums and products of simple kernels.

Factoring each composed covariance would take milliseconds a series. But the sum or product of independent zero-mean
draws has the sum or product of their covariances, so draws from the 33 base kernels are composed instead. A product
of Gaussians is not Gaussian; averaging a few such draws brings it closer, and leaves the covariance exact.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from .sampler import Sampler

PERIODS = (24, 48, 96, 168, 336, 672, 7, 14, 30, 60, 365, 730, 4, 26, 52, 4, 6, 12, 4, 40, 10)
WHITE_NOISE_VARIANCES = (0.1, 1.0)
MAX_KERNELS = 5
RANK = 32
AVERAGED_DRAWS = 3

Kernel = Callable[[np.ndarray, np.ndarray], np.ndarray]


def generate_kernel_synth(sampler: Sampler, period: Tensor) -> Tensor:
    """Return (rows, time). The kernels have their own periods, so `period` is unused."""
    factors = _compute_factors(sampler.length).to(sampler.device, non_blocking=True)
    noise_stds = sampler.copy_to_device([0.0] * len(factors) + [*WHITE_NOISE_VARIANCES]).sqrt()
    kernel_indices = torch.arange(len(factors), device=sampler.device)
    kernel_count = sampler.draw_uniform(0, MAX_KERNELS)
    draws = torch.zeros(AVERAGED_DRAWS, sampler.row_count, sampler.length, device=sampler.device)
    for index in range(MAX_KERNELS):
        choice = sampler.draw_choice(*[1] * len(noise_stds))
        is_product = sampler.draw_flag(0.5 if index else 0.0)
        for draw in draws:
            weights = (choice == kernel_indices)[..., None] * sampler.draw_normal(RANK)[:, None]
            term = weights.flatten(1) @ factors.flatten(0, 1) + noise_stds[choice] * sampler.draw_noise()
            draw.copy_(torch.where(index <= kernel_count, torch.where(is_product, draw * term, draw + term), draw))
    return draws.sum(0) * AVERAGED_DRAWS**-0.5


@lru_cache(maxsize=4)
def _compute_factors(length: int) -> Tensor:
    """For each smooth kernel, a (RANK, length) matrix F whose FᵀF is its covariance on [0, 1)."""
    kernels = [
        *(_make_periodic_kernel(period / length) for period in PERIODS),
        *map(_make_linear_kernel, (0, 1, 10)),
        *map(_make_rbf_kernel, (0.1, 1, 10)),
        *map(_make_rational_quadratic_kernel, (0.1, 1, 10)),
        _make_rbf_kernel(np.inf),
    ]
    times = np.arange(length) / length
    return torch.from_numpy(np.stack([_compute_pivoted_cholesky(kernel, times) for kernel in kernels])).float()


def _compute_pivoted_cholesky(kernel: Kernel, times: np.ndarray) -> np.ndarray:
    factor = np.zeros((RANK, len(times)))
    residual_variance = kernel(times, times)
    for row in factor:
        pivot = residual_variance.argmax()
        if residual_variance[pivot] < 1e-8:
            break
        row[:] = (kernel(times, times[pivot]) - factor[:, pivot] @ factor) / residual_variance[pivot] ** 0.5
        residual_variance -= row**2
    return factor


def _make_periodic_kernel(period: float) -> Kernel:
    return lambda s, t: np.exp(-2 * np.sin(np.pi * (s - t) / period) ** 2)


def _make_linear_kernel(offset: float) -> Kernel:
    return lambda s, t: offset**2 + s * t


def _make_rbf_kernel(scale: float) -> Kernel:
    return lambda s, t: np.exp(-0.5 * ((s - t) / scale) ** 2)


def _make_rational_quadratic_kernel(alpha: float) -> Kernel:
    return lambda s, t: (1 + (s - t) ** 2 / (2 * alpha)) ** -alpha
