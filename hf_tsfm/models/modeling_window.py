"""The base class of networks that map a context of fixed length to `prediction_length` steps."""

from typing import Any

import torch
from torch import Tensor

from .features import Features
from .losses import compute_forecast_loss
from .modeling_base import TsfmPreTrainedModel
from .outputs import ForwardResult, Prediction
from .patching import pad_end, pad_front
from .scaling import Moments, Scale, interpolate_gaps


class TsfmWindowModel(TsfmPreTrainedModel):
    """A subclass defines `_network`. Its input is scaled, has no gaps, and is left-padded with the context's mean."""

    def _network(self, window: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Map (batch, channels, context) to (batch, channels, steps, mean and quantiles) and the last hidden state.

        A model with covariates receives their `Features` as a second argument.
        """
        raise NotImplementedError

    def _scale_window(self, past: Tensor) -> tuple[Tensor, Scale]:
        """Map (batch, channels, time) to the network's input (batch, channels, context), and return its scale."""
        moments = Moments.from_values(past)
        scale = moments.to_scale(self.config.scaling)
        window = pad_front(interpolate_gaps(past), self.config.context_length)
        return scale.apply(torch.where(window.isnan(), moments.mean, window)).to(self.dtype), scale

    def _get_window_features(self, past: Tensor, features: Features | None) -> tuple[Features, ...]:
        """Return the covariates aligned with the context, or an empty tuple for a model that takes none."""
        if not any(self.config.feature_counts):
            return ()
        if features is None:
            features = Features.create_missing(self.config, len(past), 0, past.device)
        has_started = (~pad_front(past, self.config.context_length).isnan()).any(1).cumsum(1) > 0
        return (features.align_to_context(has_started),)

    def _forward_window(self, past: Tensor, future: Tensor | None, features: Features | None) -> ForwardResult:
        window, scale = self._scale_window(past)
        outputs, hidden = self._network(window, *self._get_window_features(past, features))
        prediction = Prediction.from_heads(scale.restore(outputs).transpose(1, 2), self.config.quantile_levels)
        if future is None:
            return ForwardResult(prediction, hidden)
        if future.shape[-1] > self.config.prediction_length:
            raise ValueError(
                f"future_values has {future.shape[-1]} steps, but the model's prediction_length is "
                f"{self.config.prediction_length}."
            )
        targets = pad_end(future, self.config.prediction_length).masked_fill(past.isnan().all(-1, True), torch.nan)
        return ForwardResult(prediction, hidden, compute_forecast_loss(outputs, targets, scale, self.config))
