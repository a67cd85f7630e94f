"""The naive and seasonal naive forecasts, with the normal quantiles of a seasonal random walk."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .configuration_naive import TsfmNaiveConfig
from .context_windows import ContextWindows
from .features import Features
from .forecast_mixin import CPU_BATCH_VALUES
from .modeling_base import TsfmPreTrainedModel
from .outputs import ForwardResult, Prediction
from .patching import pad_front, round_up
from .scaling import Moments


class TsfmNaiveForPrediction(TsfmPreTrainedModel):
    config: TsfmNaiveConfig

    def __init__(self, config: TsfmNaiveConfig) -> None:
        super().__init__(config)
        # transformers reads a model's device and dtype from its parameters.
        self.anchor = torch.nn.Parameter(torch.zeros(0), requires_grad=False)
        self.post_init()

    def with_season(self, season_length: int) -> Self:
        if self.config.season_length is not None:
            return self
        context_length = max(self.config.context_length, 3 * int(season_length))
        settings = {**self.config.to_dict(), "season_length": int(season_length), "context_length": context_length}
        return type(self)(TsfmNaiveConfig(**settings)).eval()

    def _forward_window(self, past: Tensor, future: Tensor | None, features: Features | None) -> ForwardResult:
        if future is not None:
            raise ValueError("A naive model has nothing to train, so it takes no future_values.")
        return ForwardResult(self._repeat_past(past, self.config.prediction_length, self.config.quantile_levels))

    def _predict(
        self, windows: ContextWindows, horizon: int, levels: Sequence[float] | None
    ) -> Iterator[tuple[np.ndarray, Prediction]]:
        sizes = np.maximum(windows.lengths, self.config.season_length or 1) + horizon
        for indices in windows.iter_batches(sizes, CPU_BATCH_VALUES // 4):
            yield indices, self._repeat_past(windows[indices].to_padded_tensor(), horizon, levels)

    def _repeat_past(self, past: Tensor, horizon: int, levels: Sequence[float] | None) -> Prediction:
        rows = past.flatten(0, 1)
        if self.config.season_length is None:
            seasons = _detect_seasons(rows)
            point, std = rows.new_empty(2, len(rows), horizon)
            for season_length in seasons.unique().tolist():
                is_selected = seasons == season_length
                point[is_selected], std[is_selected] = _repeat_season(rows[is_selected], season_length, horizon)
        else:
            point, std = _repeat_season(rows, self.config.season_length, horizon)
        point, std = (tensor.unflatten(0, past.shape[:2]).mT for tensor in (point, std))
        spread = None if levels is None else std[..., None] * torch.special.ndtri(rows.new_tensor(levels))
        return Prediction(point, point, spread)


def _repeat_season(rows: Tensor, season_length: int, horizon: int) -> tuple[Tensor, Tensor]:
    """Return the latest value of (rows, time) at each step's phase, and the standard deviation of its error.

    Both are (rows, horizon). A phase that was never observed gets the naive forecast.
    """
    cycles = pad_front(rows, round_up(rows.shape[1], season_length)).unflatten(1, (-1, season_length))
    latest, age = cycles[:, -1], torch.zeros_like(cycles[:, -1])
    if latest.isnan().any():
        lag = (~cycles.isnan()).flip(1).byte().argmax(1)
        latest, age = cycles.gather(1, cycles.shape[1] - 1 - lag[:, None])[:, 0], lag.to(rows.dtype)
    variance = (rows[:, season_length:] - rows[:, :-season_length]).square().nanmean(1, keepdim=True)
    if variance.isnan().any():
        # With no two values a season apart, treat them as independent.
        variance = torch.where(variance.isnan(), 2 * Moments.from_values(rows).variance, variance)
    steps = torch.arange(horizon, device=rows.device)
    phases = steps % season_length
    point, std = latest[:, phases], (variance * (age[:, phases] + 1 + steps // season_length)).sqrt()
    if season_length > 1 and (is_unseen := point.isnan()).any():
        naive_point, naive_std = _repeat_season(rows, 1, horizon)
        return naive_point.where(is_unseen, point), naive_std.where(is_unseen, std)
    return point, std


def _detect_seasons(rows: Tensor) -> Tensor:
    """Return, for each of (rows, time), the lag at which its variogram is far lower than at shorter lags, or 1."""
    lengths = rows.shape[1] - (~rows.isnan()).byte().argmax(1)
    size = 2 * rows.shape[1] + 8
    scaled = Moments.from_values(rows).to_scale("standard").apply(rows).nan_to_num()
    observed, values, squares = (torch.fft.rfft(part, size) for part in ((~rows.isnan()).to(rows), scaled, scaled**2))
    pair_counts = torch.fft.irfft(observed.abs() ** 2, size).round()
    sums = torch.fft.irfft(2 * (squares * observed.conj()).real - 2 * values.abs() ** 2, size)
    variogram = torch.where(pair_counts > 0, sums / pair_counts, torch.inf)[:, 1 : size // 4 + 3]
    ratio = (variogram / variogram.nan_to_num(posinf=0).cummax(1).values)[:, 1:-1]
    lags = torch.arange(2, variogram.shape[1], device=rows.device)
    is_minimum = (variogram[:, 1:-1] < variogram[:, :-2]) & (variogram[:, 1:-1] <= variogram[:, 2:])
    is_candidate = is_minimum & (ratio < 0.5) & (2 * lags <= lengths[:, None])
    # A season's multiples fit about as well as it does, so longer lags are penalized.
    scores, indices = torch.where(is_candidate, ratio + 0.05 * lags.log(), torch.inf).min(1)
    return torch.where(scores.isfinite(), lags[indices], 1)
