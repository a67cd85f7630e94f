"""The encoder and decoder of Autoformer and FEDformer, which subtract a trend after every sublayer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_decomposition import TsfmDecompositionConfig
from .features import Features
from .layers import FastDropout, compute_moving_average
from .modeling_window import TsfmWindowModel


def compute_spectrum(steps: Tensor) -> Tensor:
    """Map (batch, time, hidden_size) to complex (batch, hidden_size, frequencies), in at least single precision."""
    return torch.fft.rfft(steps.mT.to(torch.promote_types(steps.dtype, torch.float32)))


class Decomposition(nn.Module):
    """Separates a moving average. With several window lengths, each value selects its own mixture of them."""

    def __init__(self, window_lengths: Sequence[int]) -> None:
        super().__init__()
        self.window_lengths = tuple(window_lengths)
        self.mixture = nn.Linear(1, len(window_lengths)) if len(window_lengths) > 1 else None

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the remainder and the trend of (batch, time, features)."""
        averages = [compute_moving_average(values, length) for length in self.window_lengths]
        trend = averages[0]
        if self.mixture is not None:
            trend = (torch.stack(averages, dim=-1) * self.mixture(values[..., None]).softmax(-1)).sum(-1)
        return values - trend, trend


class CircularConvolution(nn.Linear):
    """A circular convolution of (batch, time, features) with kernel size 3 and no bias, computed as one matmul."""

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__(3 * input_size, output_size, bias=False)

    def forward(self, steps: Tensor) -> Tensor:
        return super().forward(torch.cat([steps.roll(1, 1), steps, steps.roll(-1, 1)], dim=-1))


class ValueProjection(CircularConvolution):
    def reset_parameters(self) -> None:
        nn.init.kaiming_normal_(self.weight)


class StepEmbedding(nn.Module):
    def __init__(self, config: TsfmDecompositionConfig) -> None:
        super().__init__()
        self.values = ValueProjection(config.num_input_channels, config.hidden_size)
        self.features = nn.Linear(config.num_features, config.hidden_size, bias=False) if config.num_features else None
        self.dropout = FastDropout(config.dropout)

    def forward(self, values: Tensor, covariates: Tensor | None) -> Tensor:
        """Map (batch, time, channels) and (batch, time, covariates) to (batch, time, hidden_size)."""
        embedded = self.values(values)
        return self.dropout(embedded if self.features is None else embedded + self.features(covariates))


class SeasonalNorm(nn.LayerNorm):
    """A layer norm of (batch, time, hidden_size) minus its mean over time, which would cancel a bias."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__(hidden_size, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        normalized = super().forward(hidden)
        return normalized - normalized.mean(1, keepdim=True)


class DecompositionLayer(GradientCheckpointingLayer):
    """An encoder layer, or with a second attention block for the encoder's output, a decoder layer."""

    def __init__(self, config: TsfmDecompositionConfig, *blocks: nn.Module) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)
        self.splits = nn.ModuleList(Decomposition(config.moving_averages) for _ in range(len(blocks) + 1))
        self.dropout = FastDropout(config.dropout)

    def forward(self, hidden: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the seasonal part and, for a decoder, the sum of the trends, each (batch, time, hidden_size)."""
        hidden, trend = self.splits[0](self.dropout(self.blocks[0](hidden, hidden), hidden))
        if memory is not None:
            hidden, cross_trend = self.splits[1](self.dropout(self.blocks[1](hidden, memory), hidden))
            trend = trend + cross_trend
        update = self.down_proj(self.dropout(functional.gelu(self.up_proj(hidden))))
        hidden, last_trend = self.splits[-1](self.dropout(update, hidden))
        return hidden, trend if memory is None else trend + last_trend


class DecompositionHead(nn.Module):
    def __init__(self, config: TsfmDecompositionConfig) -> None:
        super().__init__()
        sizes = config.hidden_size, config.num_input_channels * config.outputs_per_step
        self.seasonal = nn.Linear(*sizes)
        self.trends = nn.ModuleList(CircularConvolution(*sizes) for _ in range(config.num_decoder_layers))

    def forward(self, seasonal: Tensor, *trends: Tensor) -> Tensor:
        """Map components (batch, time, hidden_size) to (batch, time, channels * outputs_per_step)."""
        return sum((layer(trend) for layer, trend in zip(self.trends, trends, strict=True)), self.seasonal(seasonal))


class TsfmDecompositionModel(TsfmWindowModel):
    """A subclass defines `_build_attention`, the block that replaces a transformer's attention."""

    config: TsfmDecompositionConfig
    _no_split_modules = ["DecompositionLayer"]  # noqa: RUF012

    def __init__(self, config: TsfmDecompositionConfig) -> None:
        super().__init__(config)
        encoder_length, decoder_length, build = config.context_length, config.decoder_length, self._build_attention
        self.split = Decomposition(config.moving_averages)
        self.encoder_embedding, self.decoder_embedding = StepEmbedding(config), StepEmbedding(config)
        self.encoder = nn.ModuleList(
            DecompositionLayer(config, build(encoder_length, None)) for _ in range(config.num_hidden_layers)
        )
        self.decoder = nn.ModuleList(
            DecompositionLayer(config, build(decoder_length, None), build(decoder_length, encoder_length))
            for _ in range(config.num_decoder_layers)
        )
        self.encoder_norm, self.decoder_norm = SeasonalNorm(config.hidden_size), SeasonalNorm(config.hidden_size)
        self.head = DecompositionHead(config)
        self.post_init()

    def _build_attention(self, length: int, memory_length: int | None) -> nn.Module:
        """Return a module from queries and a memory to the queries' shape. Self-attention has no `memory_length`."""
        raise NotImplementedError

    def get_input_embeddings(self) -> nn.Module:
        return self.encoder_embedding

    @property
    def joins_channels(self) -> bool:
        return self.config.num_input_channels > 1

    def _network(self, window: Tensor, features: Features | None = None) -> tuple[Tensor, Tensor]:
        config, step_count = self.config, self.config.prediction_length
        values = window.reshape(-1, config.num_input_channels, config.context_length).mT
        encoder_covariates = decoder_covariates = None
        if features is not None:
            features = features.repeat_rows(len(values) // len(window))
            covariates = torch.cat([features.past, features.future], dim=1).nan_to_num().to(values.dtype)
            encoder_covariates = covariates[:, :-step_count]
            decoder_covariates = covariates[:, -config.decoder_length :]

        memory = self.encoder_embedding(values, encoder_covariates)
        for layer in self.encoder:
            memory, _ = layer(memory)
        memory = self.encoder_norm(memory)

        seasonal = functional.pad(self.split(values)[0], (0, 0, 0, step_count))[:, -config.decoder_length :]
        hidden, trends = self.decoder_embedding(seasonal, decoder_covariates), []
        for layer in self.decoder:
            hidden, trend = layer(hidden, memory)
            trends.append(trend)
        hidden = self.decoder_norm(hidden)
        outputs = self.head(hidden, *trends)[:, -step_count:].unflatten(-1, (config.num_input_channels, -1))
        outputs = outputs.transpose(1, 2).reshape(*window.shape[:2], step_count, -1)
        # The trend over the horizon is initialized with the context's mean.
        return outputs + window.mean(-1)[..., None, None], hidden.unflatten(0, (len(window), -1))

    def _get_activations_per_step(self) -> float:
        return self.config.intermediate_size / self.config.num_input_channels
