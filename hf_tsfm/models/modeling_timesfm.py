"""TimesFM 2.5 (Das et al., "A decoder-only foundation model for time-series forecasting", ICML 2024)."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from .configuration_timesfm import TsfmTimesFmConfig
from .context_windows import ContextWindows
from .features import Features
from .losses import compute_forecast_loss
from .modeling_base import TsfmPreTrainedModel
from .outputs import ForwardResult, Prediction
from .patching import pad_end, pad_front, round_up
from .scaling import Moments, interpolate_gaps
from .timesfm_inference import predict_with_prefix_sharing
from .timesfm_layers import SequenceGroup, TimesFmNetwork, average_flipped, interleave_negatives


class TsfmTimesFmForPrediction(TsfmPreTrainedModel):
    """In training, every patch predicts the next `prediction_length` steps, scaled by the statistics up to it."""

    config: TsfmTimesFmConfig
    _no_split_modules = ["TimesFmLayer"]  # noqa: RUF012

    def __init__(self, config: TsfmTimesFmConfig) -> None:
        super().__init__(config)
        self.network = TimesFmNetwork(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.network.tokenizer

    @torch.no_grad()
    def initialize_head(self) -> None:
        """Make the heads predict the context's mean, with normal quantiles of the context's standard deviation."""
        network, levels = self.network, self.config.quantile_levels
        # The heads have no bias, so hidden feature 0 is made the constant 1 and its weights serve as one.
        for layer in (network.tokenizer.output_layer, network.tokenizer.residual_layer):
            layer.weight[0], layer.bias[0] = 0, 0.5
        for name, weight in network.layers.named_parameters():
            if name.endswith(("post_attention_norm.weight", "post_feed_forward_norm.weight")):
                weight[0] = 0
        for head in filter(None, (network.point_head, network.quantile_head)):
            head.output_layer.weight.zero_()
            bias = head.residual_layer.weight.zero_()[:, 0]
            if levels:
                bias.view(-1, self.config.outputs_per_step)[:, 1:] = torch.special.ndtri(torch.tensor(levels))

    def _predict(
        self, windows: ContextWindows, horizon: int, levels: Sequence[float] | None
    ) -> Iterator[tuple[np.ndarray, Prediction]]:
        if horizon > self.config.prediction_length and self.config.prediction_length % self.config.patch_length:
            # A decoding step that ends inside a patch moves every patch boundary, so no keys can be cached.
            return super()._predict(windows, horizon, levels)
        return predict_with_prefix_sharing(self.network, self.backend, windows, horizon)

    def _get_activations_per_step(self) -> float:
        return 2 * self.config.hidden_size / self.config.patch_length

    def _forward_window(self, past: Tensor, future: Tensor | None, features: Features | None) -> ForwardResult:
        config, patch_length = self.config, self.config.patch_length
        is_flipped = config.flip_invariance and not self.training
        past_length = round_up(past.shape[-1], patch_length)
        rows = pad_front(past, past_length)
        rows = (rows if future is None else torch.cat([rows, future], dim=-1)).flatten(0, 1)
        rows = interleave_negatives(rows) if is_flipped else rows
        # A future longer than prediction_length is also input, until the last position's prediction reaches its end.
        future_length = round_up(max(rows.shape[1] - past_length - config.prediction_length, 0), patch_length)
        inputs = pad_end(rows, past_length + future_length)
        if config.missing == "interpolate":
            inputs = torch.cat([interpolate_gaps(inputs[:, :past_length]), inputs[:, past_length:]], dim=1)
            inputs = interpolate_gaps(inputs)
        hidden, moments = self._encode(inputs.unflatten(1, (-1, patch_length)))

        origin = past_length // patch_length - 1
        scale = Moments(*(part[:, origin] for part in moments)).to_scale(config.scaling)

        def restore_outputs(outputs: Tensor) -> Tensor:
            outputs = scale.restore(outputs)
            outputs = average_flipped(outputs[::2], outputs[1::2]) if is_flipped else outputs
            return outputs.unflatten(0, past.shape[:2]).transpose(1, 2)

        outputs = restore_outputs(self.network.apply_point_head(hidden[:, origin]))
        quantile_outputs = self.network.apply_quantile_head(hidden[:, origin], config.quantile_horizon or 0)
        quantile_outputs = None if quantile_outputs is None else restore_outputs(quantile_outputs)
        return ForwardResult(
            Prediction.from_heads(outputs, config.quantile_levels, quantile_outputs),
            hidden[:: 1 + is_flipped, : origin + 1].unflatten(0, past.shape[:2]),
            None if future is None else self._compute_loss(rows, hidden, moments, origin),
        )

    def _encode(self, patches: Tensor) -> tuple[Tensor, Moments]:
        """Map (rows, patches, patch_length) to hidden states (rows, patches, hidden_size), 0 for leading padding."""
        moments = Moments.accumulate_patches(patches)
        row_count, length = patches.shape[:2]
        positions = torch.arange(length, device=patches.device).expand(row_count, -1)
        is_padding = moments.count == 0
        # Leading padding is rotated to the end of its row, where causal attention hides it without a mask.
        shift = is_padding.sum(1)
        scaled = moments.to_scale(self.config.scaling).apply(patches)
        scaled = scaled.gather(1, ((positions + shift) % length)[..., None].expand_as(scaled))
        hidden = self.network(scaled.flatten(0, 1), positions.flatten(), [SequenceGroup(row_count, length)])
        first_tokens = length * torch.arange(row_count, device=patches.device)[:, None]
        hidden = hidden.index_select(0, (first_tokens + (positions - shift) % length).flatten())
        return hidden.unflatten(0, (row_count, length)) * ~is_padding, moments

    def _compute_loss(self, rows: Tensor, hidden: Tensor, moments: Moments, origin: int) -> Tensor:
        """Return the loss of all positions in `hidden` (rows, patches, hidden_size) against `rows` (rows, time)."""
        patch_length, patch_count = self.config.patch_length, hidden.shape[1]
        is_excluded = moments.count == 0
        if self.config.missing == "interpolate":
            # Inside a gap, the input is interpolated towards the target. Only the gap at the origin is not.
            is_in_gap = pad_end(rows, patch_count * patch_length)[:, patch_length - 1 :: patch_length, None].isnan()
            is_in_gap[:, origin] = False
            is_excluded = is_excluded | is_in_gap
        scale = moments.to_scale(self.config.scaling)

        def compute_head_loss(outputs: Tensor) -> Tensor:
            step_count = outputs.shape[-2]
            targets = pad_end(rows, patch_count * patch_length + step_count)[:, patch_length:]
            targets = targets.unfold(1, step_count, patch_length).masked_fill(is_excluded, torch.nan)
            return compute_forecast_loss(outputs, targets, scale, self.config)

        loss = compute_head_loss(self.network.apply_point_head(hidden))
        quantile_outputs = self.network.apply_quantile_head(hidden, rows.shape[1] - patch_length)
        return loss if quantile_outputs is None else loss + compute_head_loss(quantile_outputs)
