"""The result types of `forward`, of `forecast` and of the hooks that networks implement."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor
from transformers.utils import ModelOutput

from .quantiles import estimate_mean, fix_quantile_crossing


@dataclass
class TsfmOutput(ModelOutput):
    """The result of a forward pass, in the input's units.

    `point` and `mean` are (batch, steps, channels), and `quantiles` adds a last axis of the model's levels.
    `last_hidden_state` is (batch, channels, tokens, hidden size). `hidden_states` has each layer's output, in the
    network's own layout.
    """

    loss: Tensor | None = None
    point: Tensor | None = None
    mean: Tensor | None = None
    quantiles: Tensor | None = None
    last_hidden_state: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None


@dataclass(frozen=True)
class Forecast:
    """Forecasts in the input's units, as float64.

    `point` (the median, where there are quantiles) and `mean` are (batch, horizon), or (batch, horizon, channels).
    `quantiles` adds a last axis, labelled by `quantile_levels`. Both are None for a point model.
    """

    point: np.ndarray
    mean: np.ndarray
    quantiles: np.ndarray | None
    quantile_levels: list[float] | None


class Prediction(NamedTuple):
    """A network's forecast, (batch, steps, channels), before crossed quantiles are repaired.

    `spread` holds each level's offset from `point`, and may cover another number of steps.
    """

    point: Tensor
    mean: Tensor
    spread: Tensor | None

    @classmethod
    def from_heads(cls, outputs: Tensor, levels: Sequence[float] | None, long_outputs: Tensor | None = None) -> Self:
        """Read a last axis of mean and quantiles. A second head's `long_outputs`, if any, give the spread."""
        if levels is None:
            return cls(outputs[..., 0], outputs[..., 0], None)
        median = 1 + levels.index(0.5)
        quantiles = outputs if long_outputs is None else long_outputs
        return cls(outputs[..., median], outputs[..., 0], quantiles[..., 1:] - quantiles[..., median, None])

    @classmethod
    def from_quantiles(cls, quantiles: Tensor, levels: Sequence[float]) -> Self:
        """Read a last axis of quantiles alone. The mean is estimated from them."""
        point = quantiles[..., levels.index(0.5)]
        spread = fix_quantile_crossing(quantiles - point[..., None], levels)
        return cls(point, point + estimate_mean(spread, levels), spread)

    def shift(self, center: Tensor) -> Self:
        """Add a float64 `center` (batch, 1, channels). The result is on the CPU if its device has no float64."""
        device = "cpu" if self.point.is_mps else self.point.device
        center, spread = center.to(device), None if self.spread is None else self.spread.to(device).double()
        return type(self)(self.point.to(device) + center, self.mean.to(device) + center, spread)


class ForwardResult(NamedTuple):
    """The result of one forward pass of a network."""

    prediction: Prediction
    hidden: Tensor | None = None
    loss: Tensor | None = None
