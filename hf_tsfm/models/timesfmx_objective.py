"""TimesFM-X's training objective: contiguous patch masking, and a weighted pinball loss at every token."""

import torch
from torch import Tensor, nn

from .configuration_timesfmx import TsfmTimesFmXConfig

MAX_SPAN_TOKENS = 12
MAX_SPAN_FRACTION, MAX_TAIL_FRACTION = 0.35, 0.6
MAX_MEAN_Z_SCORE = 20


def draw_token_mask(batch_size: int, token_count: int, probability: float, device: torch.device) -> Tensor:
    """Mask random spans, and a tail as in a long forecast, each in `probability` of the rows; (batch, 1, tokens)."""
    has_spans, has_tail, span, span_fraction, tail_fraction = torch.rand(5, batch_size, 1, 1, device=device)
    position = torch.arange(token_count, device=device)
    span_length = (MAX_SPAN_TOKENS**span).round().clamp(max=max(token_count // 4, 1))
    start_probability = (has_spans < probability) * span_fraction * MAX_SPAN_FRACTION / span_length
    is_start = torch.rand(batch_size, 1, token_count, device=device) < start_probability
    in_span = position - torch.where(is_start, position, -MAX_SPAN_TOKENS).cummax(-1).values < span_length
    in_tail = position >= token_count * (1 - (has_tail < probability) * tail_fraction * MAX_TAIL_FRACTION)
    return (in_span | in_tail) & (position > 0)


def draw_lookahead_length(batch_size: int, config: TsfmTimesFmXConfig, device: torch.device) -> Tensor:
    """How far known covariates are visible, (batch, 1, 1, 1): the whole output patch in about 40% of the rows."""
    exponent = (torch.rand(batch_size, 1, 1, 1, device=device) / 0.6).sqrt().clamp(max=1)
    return (config.output_patch_length**exponent).round()


def compute_step_weights(
    count: Tensor, is_masked: Tensor, is_visible: Tensor, has_known_covariate: Tensor, config: TsfmTimesFmXConfig
) -> Tensor:
    """Weigh the near steps up, and down those that lie beyond the history's length or the covariates' look-ahead.

    `count` is (batch, variates, tokens, 1), and `is_masked` lacks the last axis. The result has a last axis of steps.
    """
    position = torch.arange(is_masked.shape[-1], device=count.device)
    masked_tokens = position - torch.where(is_masked, 0, position).cummax(-1).values
    step = torch.arange(1, config.output_patch_length + 1, device=count.device)
    lead_time = (step + config.patch_length * masked_tokens[..., None]).float()
    weights = (1 + (-lead_time / 8).exp()) / (1 + (lead_time / (0.8 * count.float() + 2)).square())
    return weights * torch.where(has_known_covariate[..., None, None], torch.where(is_visible, 3.0, 0.3), 1.0)


class TimesFmXLoss(nn.Module):
    """Pinball loss on asinh z-scores plus the mean's squared error, weighted up where the interval is narrow."""

    def __init__(self, config: TsfmTimesFmXConfig) -> None:
        super().__init__()
        levels = list(config.quantile_levels or ())
        lower, upper = (min(levels, key=lambda level: abs(level - target)) for target in (0.1, 0.9))
        self.lower_index, self.upper_index = levels.index(lower), levels.index(upper)
        self.mean_loss_weight = config.mean_loss_weight

    def forward(self, outputs: Tensor, targets: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
        """`outputs` is (tokens, 1 + levels, steps); z-scored `targets` and their `weights` are (tokens, steps)."""
        mean, quantiles = outputs[:, 0], outputs[:, 1:]
        error = targets.asinh()[:, None] - quantiles
        pinball = 2 * (error * (levels[:, None] - (error < 0).float())).mean(1)
        # The weights depend only on the prediction, so the optimal quantiles and mean are unchanged.
        fixed = quantiles.detach()
        width = (fixed[:, self.upper_index] - fixed[:, self.lower_index]).clamp(min=0)
        outer_width = (fixed[:, -1].clamp(-4, 4).sinh() - fixed[:, 0].clamp(-4, 4).sinh()).clamp(min=0)
        squared_error = (mean - targets.clamp(-MAX_MEAN_Z_SCORE, MAX_MEAN_Z_SCORE)).square() / (outer_width + 1)
        loss = pinball * (width + 0.1).rsqrt() + self.mean_loss_weight * squared_error
        return (loss * weights).sum() / weights.sum().clamp(min=1e-6)
