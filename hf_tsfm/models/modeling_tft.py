"""TFT (Lim et al., "Temporal Fusion Transformers for Interpretable Multi-horizon Time Series Forecasting", 2021).

It weights its variables at each step, encodes them with LSTMs, and applies causal attention from each future step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .configuration_tft import TsfmTFTConfig
from .features import Features
from .forecast_mixin import evaluation_mode
from .layers import get_constant
from .modeling_window import TsfmWindowModel
from .scaling import Moments
from .tft_layers import FusionLayer, StaticEncoder, TraceableLSTM, VariableEmbedding, VariableSelection

MAX_STANDARD_SCORE = 5.0


class VariableWeights(NamedTuple):
    """The selection weights, which sum to 1 over the last axis.

    Attributes:
        past: (batch, channels, context, variables): the target, then the columns of `past_features`.
        future: (batch, channels, steps, known covariates). Without known covariates, the step's position is the one.
        static: (batch, channels, static covariates).
    """

    past: Tensor
    future: Tensor
    static: Tensor


class TsfmTFTForPrediction(TsfmWindowModel):
    config: TsfmTFTConfig
    _no_split_modules = ["VariableSelection", "FusionLayer"]  # noqa: RUF012

    def __init__(self, config: TsfmTFTConfig) -> None:
        super().__init__(config)
        hidden_size, (known_count, past_count, static_count) = config.hidden_size, config.feature_counts
        category_counts = list(config.num_categories or [0] * sum(config.feature_counts))
        known, past = category_counts[:known_count] or [0], category_counts[known_count : known_count + past_count]
        self.embedding = VariableEmbedding([0, *known, *past], hidden_size)
        self.static_encoder = StaticEncoder(config, category_counts[-static_count:]) if static_count else None
        self.past_selection = VariableSelection(config, 1 + len(known) + len(past), has_context=static_count > 0)
        self.future_selection = VariableSelection(config, len(known), has_context=static_count > 0)
        self.past_lstm = TraceableLSTM(hidden_size, config.num_hidden_layers)
        self.future_lstm = TraceableLSTM(hidden_size, config.num_hidden_layers)
        self.fusion = FusionLayer(config)
        self.head = nn.Linear(hidden_size, config.outputs_per_step)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embedding

    def variable_weights(
        self,
        past_values: Tensor,
        past_features: Tensor | None = None,
        future_features: Tensor | None = None,
        static_features: Tensor | None = None,
    ) -> VariableWeights:
        """Return the selection weights of a forward pass in evaluation mode. The arguments are as in `forward`."""
        past, features = self._prepare_past(past_values, past_features, future_features, static_features)
        with torch.no_grad(), evaluation_mode(self):
            _, weights = self._encode(self._scale_window(past)[0], *self._get_window_features(past, features))
        return VariableWeights(*(part.unflatten(0, past.shape[:2]) for part in weights))

    def _network(self, window: Tensor, features: Features | None = None) -> tuple[Tensor, Tensor]:
        hidden = self._encode(window, features)[0].unflatten(0, window.shape[:2])
        return self.head(hidden), hidden

    def _encode(self, window: Tensor, features: Features | None = None) -> tuple[Tensor, VariableWeights]:
        """Map (batch, channels, context) to hidden states (batch * channels, steps, hidden_size) and weights."""
        config, context_length = self.config, self.config.context_length
        features = None if features is None else features.repeat_rows(window.shape[1])
        embedded = self.embedding(self._stack_variables(window.flatten(0, 1), features))
        selection_context = enrichment_context = state = None
        static_weights = window.new_empty(len(embedded), 0)
        if self.static_encoder is not None and features is not None:
            encoder = self.static_encoder
            static = _standardize(
                features.static, encoder.centre, encoder.deviation, encoder.embedding.category_counts
            )
            (selection_context, enrichment_context, *initial_states), static_weights = encoder(static)
            state = tuple(part.repeat(config.num_hidden_layers, 1, 1) for part in initial_states)
        past, past_weights = self.past_selection(embedded[:, :context_length], selection_context)
        known = embedded[:, context_length:, 1 : 1 + max(config.num_features, 1)]
        future, future_weights = self.future_selection(known, selection_context)
        encoded, state = self.past_lstm(past, state)
        decoded, _ = self.future_lstm(future, state)
        recurrent, selected = torch.cat([encoded, decoded], dim=1), torch.cat([past, future], dim=1)
        weights = VariableWeights(past_weights, future_weights, static_weights)
        return self.fusion(recurrent, selected, enrichment_context), weights

    def _stack_variables(self, rows: Tensor, features: Features | None) -> Tensor:
        """Map (rows, context) to (rows, context + steps, variables): the target, known and past covariates."""
        config = self.config
        columns = [functional.pad(rows, (0, config.prediction_length))[..., None]]
        if not config.num_features:
            position = torch.linspace(-1, 1, columns[0].shape[1], device=rows.device)
            columns.append(position[:, None].expand_as(columns[0]))
        if features is not None and features.past.shape[-1]:
            dynamic = torch.cat([features.past, functional.pad(features.future, (0, config.num_past_features))], dim=1)
            if config.scaling != "none":
                moments = Moments(*(part.mT for part in Moments.from_values(features.past.mT)))
                calendar_count = len(config.calendar or ())
                category_counts = self.embedding.category_counts[-dynamic.shape[-1] :]
                is_exempt = (1,) * calendar_count + category_counts[calendar_count:]
                mean = moments.mean.masked_fill(moments.count == 0, torch.nan)
                dynamic = _standardize(dynamic, mean, moments.variance.sqrt(), is_exempt)
            columns.append(dynamic)
        return torch.cat(columns, dim=-1)

    def _get_activations_per_step(self) -> float:
        return self.config.hidden_size * len(self.embedding.category_counts)


def _standardize(values: Tensor, mean: Tensor, std: Tensor, is_exempt: Sequence[int]) -> Tensor:
    """Standardize the columns of (..., columns) where `is_exempt` is 0. A change from a constant gets the limit."""
    scores = (values - mean) / std.clamp(min=torch.finfo(std.dtype).tiny)
    scores = scores.clamp(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
    return torch.where(get_constant(tuple(is_exempt), values.device) > 0, values, scores)
