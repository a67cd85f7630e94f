"""PatchTST (Nie et al., "A Time Series is Worth 64 Words", ICLR 2023): an encoder over each channel's patches.

The extensions to several patch lengths and to attention across channels follow mmichellezhou/patchtst. They change
only the embedding and the sequences that attention sees, so the batch norms pool all scales.
"""

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_patchtst import TsfmPatchTSTConfig
from .layers import FastDropout, ResidualAttention
from .losses import compute_forecast_loss
from .modeling_window import TsfmWindowModel
from .patching import PatchEmbedding, pad_front


class ScaleEmbedding(PatchEmbedding):
    """The embedding for one patch length, with further learned embeddings of the scale and of the channel."""

    def __init__(self, config: TsfmPatchTSTConfig, patch_length: int) -> None:
        hidden_size, channel_count = config.hidden_size, config.num_input_channels
        super().__init__(config.context_length, patch_length, config.patch_stride, hidden_size, 0.0, config.repeat_end)
        shapes: dict[str, tuple[int, ...]] = {"scale": (hidden_size,)} if config.patch_lengths else {}
        if config.cross_channel:
            shapes["channel"] = channel_count, 1, hidden_size
            shapes["joint"] = channel_count, self.patch_count, hidden_size
        self.marks = nn.ParameterDict({name: nn.Parameter(torch.empty(shape)) for name, shape in shapes.items()})

    def reset_parameters(self) -> None:
        for table in (self.positions, *self.marks.values()):
            nn.init.normal_(table)

    def forward(self, window: Tensor) -> Tensor:
        """Map (batch, channels, time) to (batch, channels, patch_count, hidden_size)."""
        return super().forward(self.extract_patches(window)) + sum(self.marks.values())


class MultiScaleEmbedding(nn.Module):
    """Replaces `PatchEmbedding` in the extensions. It concatenates the tokens of all scales."""

    def __init__(self, config: TsfmPatchTSTConfig) -> None:
        super().__init__()
        scales = [ScaleEmbedding(config, length) for length in config.patch_lengths or [config.patch_length]]
        self.scales, self.patch_counts = nn.ModuleList(scales), [scale.patch_count for scale in scales]
        self.patch_count = sum(self.patch_counts)
        self.dropout = FastDropout(0.0 if config.patch_lengths else config.dropout)

    def extract_patches(self, window: Tensor) -> Tensor:
        """Return `window` unchanged, since each scale extracts its own patches."""
        return window

    def forward(self, window: Tensor) -> Tensor:
        return self.dropout(torch.cat([scale(window) for scale in self.scales], dim=-2))


class PatchTSTLayer(GradientCheckpointingLayer):
    def __init__(self, config: TsfmPatchTSTConfig, patch_counts: list[int]) -> None:
        super().__init__()
        self.patch_counts = patch_counts
        self.channels_per_sequence = config.num_input_channels if config.cross_channel else 1
        self.attention = ResidualAttention(config.hidden_size, config.num_attention_heads, config.residual_scores)
        # The authors apply dropout twice in a row to this branch, which equals one dropout at this rate.
        self.attention_dropout = FastDropout(1 - (1 - config.dropout) ** 2)
        self.attention_norm = nn.BatchNorm1d(config.hidden_size)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size)
        self.activation = nn.GELU() if config.activation == "gelu" else nn.ReLU()
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size)
        self.feed_forward_norm = nn.BatchNorm1d(config.hidden_size)
        self.dropout = FastDropout(config.dropout)

    def forward(self, hidden: Tensor, *previous_scores: Tensor | None) -> tuple[Tensor | None, ...]:
        """Return the hidden states (batch, channels, patches, hidden_size), then each scale's attention scores."""
        attended, scores = self._attend(hidden, previous_scores)
        tokens = self.attention_norm(self.attention_dropout(attended, hidden).flatten(0, -2)).view_as(hidden)
        update = self.down_proj(self.dropout(self.activation(self.up_proj(tokens))))
        return self.feed_forward_norm(self.dropout(update, tokens).flatten(0, -2)).view_as(hidden), *scores

    def _attend(
        self, hidden: Tensor, previous_scores: tuple[Tensor | None, ...]
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Apply self-attention within each scale, over the tokens of `channels_per_sequence` channels."""
        outputs, scores = [], []
        scales = hidden.split(self.patch_counts, dim=-2) if len(self.patch_counts) > 1 else [hidden]
        for index, tokens in enumerate(scales):
            sequences = tokens.reshape(
                len(tokens), -1, self.channels_per_sequence * tokens.shape[-2], tokens.shape[-1]
            )
            output, score = self.attention(sequences, sequences, previous_scores[index] if previous_scores else None)
            outputs.append(output.reshape(tokens.shape))
            scores.append(score)
        return torch.cat(outputs, dim=-2) if len(outputs) > 1 else outputs[0], scores


class TsfmPatchTSTForPrediction(TsfmWindowModel):
    config: TsfmPatchTSTConfig
    _no_split_modules = ["PatchTSTLayer"]  # noqa: RUF012

    def __init__(self, config: TsfmPatchTSTConfig) -> None:
        super().__init__(config)
        hidden_size = config.hidden_size
        self.embedding: PatchEmbedding | MultiScaleEmbedding
        if config.is_extended:
            self.embedding = MultiScaleEmbedding(config)
            patch_counts = self.embedding.patch_counts
        else:
            sizes = config.context_length, config.patch_length, config.patch_stride, hidden_size
            self.embedding = PatchEmbedding(*sizes, config.dropout, config.repeat_end)
            patch_counts = [self.embedding.patch_count]
        self.layers = nn.ModuleList(PatchTSTLayer(config, patch_counts) for _ in range(config.num_hidden_layers))
        self.head_dropout = FastDropout(config.head_dropout)
        self.head = nn.Linear(hidden_size * sum(patch_counts), config.prediction_length * config.outputs_per_step)
        if config.mask_ratio is not None:
            self.reconstruction_head = nn.Linear(hidden_size, config.patch_length)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embedding

    @property
    def joins_channels(self) -> bool:
        return self.config.cross_channel

    def _network(self, window: Tensor) -> tuple[Tensor, Tensor]:
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.config.mask_ratio is None):
            hidden = self._encode(self.embedding.extract_patches(window))
        outputs = self.head(self.head_dropout(hidden.transpose(-1, -2).flatten(-2)))
        return outputs.unflatten(-1, (self.config.prediction_length, -1)), hidden

    def _encode(self, patches: Tensor) -> Tensor:
        """Map (batch, channels, patches, patch_length) to (batch, channels, patches, hidden_size)."""
        hidden = self.embedding(patches)
        scores: list[Tensor | None] = []
        for layer in self.layers:
            hidden, *scores = layer(hidden, *scores)
        return hidden

    def _compute_auxiliary_loss(self, past: Tensor) -> Tensor | None:
        """Return the loss of reconstructing masked patches of `past` (batch, channels, time), given `mask_ratio`."""
        if self.config.mask_ratio is None:
            return None
        window, scale = self._scale_window(past)
        patches = self.embedding.extract_patches(window)
        if self.training:
            noise = torch.rand(patches.shape[:-1], device=past.device)
        else:
            # Evaluation masks the same patches each time, so that its losses are comparable.
            noise = (torch.arange(patches[..., 0].numel(), device=past.device) ** 2 % 65_521 * 40_503 % 65_521).view(
                patches.shape[:-1]
            )
        is_visible = noise.argsort(-1)[..., None] < int(self.embedding.patch_count * (1 - self.config.mask_ratio))
        outputs = self.reconstruction_head(self.head_dropout(self._encode(patches * is_visible)))
        targets = self.embedding.extract_patches(pad_front(past, self.config.context_length))
        targets = targets.masked_fill(is_visible, torch.nan).flatten(-2)
        return compute_forecast_loss(outputs.flatten(-2)[..., None], targets, scale, self.config)

    def _get_activations_per_step(self) -> float:
        score_count = self.config.num_attention_heads * self.embedding.patch_count
        score_count *= self.config.num_input_channels if self.joins_channels else 1
        values_per_token = max(self.config.hidden_size, self.config.intermediate_size, score_count)
        # With so many small operations, batches twice as large gain more than they lose in cache misses.
        return values_per_token / self.config.patch_stride / 2
