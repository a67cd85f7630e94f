"""FEDformer (Zhou et al., ICML 2022): Autoformer with blocks that act on a fixed random sample of frequencies.

Where the authors' code departs from the paper, this follows the paper: each mode returns to its own frequency, the
output keeps its time axis, each layer has its own weights, and cross-attention has values distinct from its keys.
"""

import numpy as np
import torch
from torch import Tensor, nn

from .configuration_fedformer import TsfmFEDformerConfig
from .layers import get_constant
from .modeling_decomposition import TsfmDecompositionModel, compute_spectrum


def sample_modes(config: TsfmFEDformerConfig, length: int) -> tuple[int, ...]:
    """Return sorted frequency indices. NumPy never changes `RandomState`'s stream, so the config determines them."""
    order = np.random.RandomState([config.mode_seed, length]).permutation(max(length // 2, 1))
    return tuple(sorted(order[: config.num_modes].tolist()))


class FourierBlock(nn.Module):
    """Multiplies each sampled mode by a complex matrix for each head."""

    def __init__(self, config: TsfmFEDformerConfig, length: int) -> None:
        super().__init__()
        self.hidden_size, self.head_count = config.hidden_size, config.num_attention_heads
        self.modes = sample_modes(config, length)
        self.q_proj = nn.Linear(self.hidden_size, self.hidden_size)
        self.o_proj = nn.Linear(self.hidden_size, self.hidden_size)
        head_size = self.hidden_size // self.head_count
        # The last axis holds the real and imaginary parts.
        self.mode_weights = nn.Parameter(torch.empty(self.head_count, head_size, head_size, len(self.modes), 2))

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.mode_weights, 0, self.hidden_size**-2)

    def forward(self, queries: Tensor, memory: Tensor) -> Tensor:
        """Map `queries` (batch, time, hidden_size) to that shape."""
        length = queries.shape[1]
        modes = self._attend(self._select_modes(self.q_proj(queries), self.modes), memory)
        weights = torch.complex(*self.mode_weights.to(modes.real.dtype).unbind(-1))
        modes = torch.einsum("bhim,hiom->bhom", modes, weights).flatten(1, 2)
        if self.modes[0] == 0:
            # A CPU ignores the imaginary part at frequency 0, but cuFFT may not.
            modes = torch.cat([modes[..., :1].real.to(modes.dtype), modes[..., 1:]], dim=-1)
        spectrum = modes.new_zeros(*modes.shape[:2], length // 2 + 1)
        spectrum = spectrum.index_copy(2, get_constant(self.modes, modes.device), modes)
        return self.o_proj(torch.fft.irfft(spectrum, length).mT.to(queries.dtype).contiguous())

    def _select_modes(self, steps: Tensor, modes: tuple[int, ...]) -> Tensor:
        """Map (batch, time, hidden_size) to complex (batch, heads, head_size, modes)."""
        selected = compute_spectrum(steps).index_select(-1, get_constant(modes, steps.device))
        return selected.unflatten(1, (self.head_count, -1))

    def _attend(self, query: Tensor, memory: Tensor) -> Tensor:
        return query


class FourierCrossAttention(FourierBlock):
    def __init__(self, config: TsfmFEDformerConfig, length: int, memory_length: int) -> None:
        super().__init__(config, length)
        self.memory_modes = sample_modes(config, memory_length)
        self.k_proj = nn.Linear(self.hidden_size, self.hidden_size)
        self.v_proj = nn.Linear(self.hidden_size, self.hidden_size)

    def _attend(self, query: Tensor, memory: Tensor) -> Tensor:
        key, value = (self._select_modes(layer(memory), self.memory_modes) for layer in (self.k_proj, self.v_proj))
        return value @ (key.mT @ query).tanh() / self.hidden_size**2


class TsfmFEDformerForPrediction(TsfmDecompositionModel):
    config: TsfmFEDformerConfig

    def _build_attention(self, length: int, memory_length: int | None) -> nn.Module:
        if memory_length is None:
            return FourierBlock(self.config, length)
        return FourierCrossAttention(self.config, length, memory_length)
