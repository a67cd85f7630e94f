"""Random parameters and stochastic processes, drawn for many series at once without host synchronization."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


def create_generator(seed: Sequence[int], device: torch.device | str) -> torch.Generator:
    return torch.Generator(device).manual_seed(int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]))


def standardize_rows(values: Tensor) -> Tensor:
    """Return the z-scores of each row of (rows, time)."""
    centered = values - values.mean(1, keepdim=True)
    return centered / (centered.square().mean(1, keepdim=True).sqrt() + 1e-6)


def select_rows(choice: Tensor, *options: Tensor) -> Tensor:
    """Take each row from the option whose index is in `choice`, (rows, 1)."""
    result = options[0]
    for index, option in enumerate(options[1:], 1):
        result = torch.where(choice == index, option, result)
    return result


class Sampler:
    """Draws parameters as (row_count, 1) and processes as (row_count, length), on the device of `generator`."""

    def __init__(self, generator: torch.Generator, row_count: int, length: int) -> None:
        self.generator, self.row_count, self.length, self.device = generator, row_count, length, generator.device
        self.time = torch.arange(length, device=self.device, dtype=torch.float32)
        # The margin keeps the circular FFT from wrapping the end of a series onto its start.
        sizes = (factor * 2**power for power in range(5, 31) for factor in (2, 3))
        self.fft_size = next(size for size in sizes if size >= 1.4 * length)

    @cached_property
    def angular_frequencies(self) -> Tensor:
        return 2 * math.pi * torch.fft.rfftfreq(self.fft_size, device=self.device)

    def copy_to_device(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).to(self.device, non_blocking=True)

    def draw_uniform(self, low: float = 0.0, high: float = 1.0, columns: int = 1) -> Tensor:
        values = torch.empty(self.row_count, columns, device=self.device)
        return values.uniform_(min(low, high), high, generator=self.generator)

    def draw_log_uniform(self, low: float, high: float) -> Tensor:
        return self.draw_uniform(math.log(low), math.log(max(low, high))).exp()

    def draw_normal(self, columns: int = 1) -> Tensor:
        return torch.randn(self.row_count, columns, device=self.device, generator=self.generator)

    def draw_noise(self) -> Tensor:
        return self.draw_normal(self.length)

    def draw_flag(self, probability: float | Tensor, columns: int = 1) -> Tensor:
        return self.draw_uniform(columns=columns) < probability

    def draw_sparse_weight(self, probability: float | Tensor, low: float, high: float) -> Tensor:
        """Log-uniform with the given probability, and otherwise 0."""
        return self.draw_log_uniform(low, high) * self.draw_flag(probability)

    def draw_choice(self, *weights: float) -> Tensor:
        """An index into `weights`, with probability proportional to its weight."""
        boundaries = self.copy_to_device(weights).cumsum(0)[:-1] / sum(weights)
        return torch.bucketize(self.draw_uniform(), boundaries)

    def draw_with_amplitudes(self, amplitudes: Tensor) -> Tensor:
        """The Gaussian signal whose Fourier coefficients have standard deviations `amplitudes`, (rows, bins)."""
        coefficients = self.draw_normal(2 * amplitudes.shape[1]).unflatten(1, (-1, 2))
        # The first and last bins are real, and the others split their variance between two parts.
        coefficients[:, 1:-1] *= 0.5**0.5
        return torch.fft.irfft(torch.view_as_complex(coefficients * amplitudes[..., None]), norm="ortho")

    def draw_from_spectrum(self, power: Tensor) -> Tensor:
        """A stationary Gaussian process of unit variance with the spectral density `power`."""
        variance = torch.trapezoid(power)[:, None] / (power.shape[1] - 1)
        return self.draw_with_amplitudes((power / variance).sqrt())[:, : self.length]

    def draw_gaussian_process(self, correlation_time: Tensor, smoothness: float | Tensor = 1.0) -> Tensor:
        """Unit variance. `smoothness` 1 is an AR(1) process; 2 or more is differentiable."""
        pole = (-1 / correlation_time).exp()
        decay = 4 * pole / torch.expm1(-1 / correlation_time).square()
        return self.draw_from_spectrum((1 + decay * (self.angular_frequencies / 2).sin().square()) ** -smoothness)

    def draw_innovations(self) -> Tensor:
        """White noise of unit variance. Some rows have skew, stochastic volatility or heavy tails."""
        skew = self.draw_sparse_weight(0.3, 0.1, 0.9) + 1e-3
        innovations = (torch.expm1(skew * self.draw_noise()) - torch.expm1(skew**2 / 2)) / skew
        volatility = self.draw_gaussian_process(self.draw_log_uniform(2, 200))
        log_scale = self.draw_sparse_weight(0.6, 0.15, 0.8) * volatility
        innovations = innovations * (log_scale + self.draw_sparse_weight(0.5, 0.15, 0.8) * self.draw_noise()).exp()
        return innovations / innovations.square().mean(1, keepdim=True).sqrt()

    def apply_lowpass(self, values: Tensor, correlation_time: Tensor, response: Tensor | float = 1.0) -> Tensor:
        """Apply a causal AR(1) filter of unit gain at frequency 0, times the frequency response `response`."""
        pole = (-1 / correlation_time).exp()
        response = response * (1 - pole) / (1 - pole * torch.exp(-1j * self.angular_frequencies))
        burn_in = values[:, : self.fft_size - self.length].flip(1).roll(1, 0)
        filtered = torch.fft.irfft(torch.fft.rfft(torch.cat([burn_in, values], 1), self.fft_size) * response)
        return filtered[:, burn_in.shape[1] :][:, : self.length]

    def draw_sarma(self, correlation_time: Tensor, period: Tensor, scale: Tensor | float = 1.0) -> Tensor:
        """A standardized seasonal ARMA process whose innovations are multiplied by `scale`."""
        lag = torch.exp(-1j * self.angular_frequencies)
        seasonal_lag = torch.exp(-1j * self.angular_frequencies * period.round())
        zero = self.draw_uniform(-0.7, 0.7) * self.draw_flag(0.3)
        pole = self.draw_uniform(-0.3, 0.9) * self.draw_flag(0.45)
        seasonal_pole = (1 - self.draw_log_uniform(0.08, 0.9)) * self.draw_flag(0.4)
        numerator = (1 + zero * lag) * (1 - seasonal_pole * self.draw_uniform(0, 0.9) * seasonal_lag)
        response = numerator / ((1 - pole * lag) * (1 - seasonal_pole * seasonal_lag))
        return standardize_rows(self.apply_lowpass(self.draw_innovations() * scale, correlation_time, response))

    def hold_values(self, values: Tensor, is_change: Tensor) -> Tensor:
        """Repeat each value until the next step at which `is_change` is true."""
        return values.gather(1, (self.time * is_change).cummax(1).values.long())

    def draw_steps(self, rate: Tensor) -> Tensor:
        """A piecewise constant process that takes a new normal value with probability `rate` at each step."""
        return self.hold_values(self.draw_noise(), self.draw_flag(rate, self.length))

    def draw_jumps(self, rate: Tensor) -> Tensor:
        return self.draw_flag(rate, self.length) * self.draw_noise()

    def draw_episodes(self, duration: Tensor, fraction: Tensor) -> Tensor:
        """An indicator of episodes of mean length `duration` that cover about `fraction` of the steps."""
        is_change = self.draw_flag(1 / duration, self.length)
        return (self.hold_values(self.draw_uniform(columns=self.length), is_change) < fraction).float()

    def draw_by_cycle(self, cycle: Tensor) -> Tensor:
        """One normal value for each index in `cycle`, (rows, time), whose cycles are at least two steps long."""
        column_count = self.length // 2 + 9
        return self.draw_normal(column_count).gather(1, cycle % column_count)
