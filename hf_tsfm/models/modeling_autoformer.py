"""Autoformer (Wu et al., NeurIPS 2021): attention replaced by a sum over the most autocorrelated lags."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .configuration_autoformer import TsfmAutoformerConfig
from .modeling_decomposition import TsfmDecompositionModel, compute_spectrum


class AutoCorrelation(nn.Module):
    def __init__(self, hidden_size: int, lag_count: int) -> None:
        super().__init__()
        self.lag_count = lag_count
        self.q_proj = nn.Linear(hidden_size, hidden_size)
        self.k_proj = nn.Linear(hidden_size, hidden_size)
        self.v_proj = nn.Linear(hidden_size, hidden_size)
        self.o_proj = nn.Linear(hidden_size, hidden_size)

    def forward(self, queries: Tensor, memory: Tensor) -> Tensor:
        """Map `queries` (batch, time, hidden_size) to that shape. `memory` is padded or cropped to the same length."""
        length = queries.shape[1]
        key, value = (
            compute_spectrum(functional.pad(layer(memory), (0, 0, 0, length - memory.shape[1])))
            for layer in (self.k_proj, self.v_proj)
        )
        correlation = torch.fft.irfft((compute_spectrum(self.q_proj(queries)) * key.conj()).mean(1), length)
        # As in the authors' code, a training batch shares its lags.
        lag_scores = correlation.mean(0).expand_as(correlation) if self.training else correlation
        lags = lag_scores.topk(self.lag_count).indices
        weights = torch.zeros_like(correlation).scatter(1, lags, correlation.gather(1, lags).softmax(1))
        # A weighted sum of rolled copies is one circular correlation.
        attended = torch.fft.irfft(value * torch.fft.rfft(weights).conj()[:, None], length)
        return self.o_proj(attended.mT.to(queries.dtype).contiguous())


class TsfmAutoformerForPrediction(TsfmDecompositionModel):
    config: TsfmAutoformerConfig

    def _build_attention(self, length: int, memory_length: int | None) -> nn.Module:
        lag_count = int(self.config.lag_factor * math.log(length))
        return AutoCorrelation(self.config.hidden_size, min(max(lag_count, 1), length))
