"""TimesFM-X: a causal patch decoder that reads related series and covariates in context."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .configuration_timesfmx import TsfmTimesFmXConfig
from .context_windows import ContextWindows
from .forecast_mixin import get_batch_budget
from .layers import get_constant
from .modeling_group import GroupBatch, TsfmGroupModel
from .outputs import ForwardResult, Prediction
from .patching import pad_end, pad_front, round_up
from .quantiles import extend_quantile_offsets, fix_quantile_crossing
from .request import VariateRole
from .timesfmx_inference import decode_outputs, iter_predictions
from .timesfmx_network import TimesFmXNetwork
from .timesfmx_objective import TimesFmXLoss, compute_step_weights, draw_lookahead_length, draw_token_mask
from .timesfmx_tokens import Regression, TokenStatistics, build_tokens, extract_windows

# Up to this many variates, all are candidate regressors. Wider groups count theirs, at one host synchronization.
MAX_UNCOUNTED_REGRESSORS = 16


class TsfmTimesFmXForPrediction(TsfmGroupModel):
    """Every token predicts the next output patch. Longer horizons append masked tokens to the same pass."""

    config: TsfmTimesFmXConfig
    _no_split_modules = ["TimesFmXLayer", "TimesFmXVariateLayer", "TimesFmXLoss"]  # noqa: RUF012

    def __init__(self, config: TsfmTimesFmXConfig) -> None:
        super().__init__(config)
        self.network = TimesFmXNetwork(config)
        self.objective = TimesFmXLoss(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.network.embedding

    @torch.no_grad()
    def initialize_head(self) -> None:
        scores = torch.special.ndtri(torch.tensor([0.5, *(self.config.quantile_levels or ())])).asinh()
        self.network.head.bias.copy_(scores.repeat_interleave(self.config.output_patch_length))
        self.network.head.weight.zero_()

    def _get_activations_per_step(self) -> float:
        return 2 * self.config.hidden_size / self.config.patch_length

    def _predict(
        self, windows: ContextWindows, horizon: int, levels: Sequence[float] | None
    ) -> Iterator[tuple[np.ndarray, Prediction]]:
        if horizon > self.config.max_direct_horizon:
            return super()._predict(windows, horizon, levels)
        token_budget = get_batch_budget(self.device) // (4 * self.config.hidden_size)
        return iter_predictions(self.network, self.backend, windows, horizon, token_budget)

    def _forward_groups(self, batch: GroupBatch) -> ForwardResult:
        """Past `max_direct_horizon`, the network reads its own medians, and the intervals are extrapolated."""
        step_count, past, results = self.config.max_direct_horizon, batch.past, []
        for start in range(0, batch.known_future.shape[2], step_count):
            known_future = batch.known_future[..., start : start + step_count]
            targets = None if batch.targets is None or start else batch.targets[..., :step_count]
            results.append(self._forward_direct(batch._replace(past=past, known_future=known_future, targets=targets)))
            if start + step_count < batch.known_future.shape[2]:
                is_target = batch.roles[..., None] == int(VariateRole.TARGET)
                past = torch.cat([past, results[-1].prediction.point.mT.detach().where(is_target, known_future)], 2)
                past = past[..., -self.config.context_length :]
        point = torch.cat([result.prediction.point for result in results], 1)
        mean = torch.cat([result.prediction.mean for result in results], 1)
        spread = cast(Tensor, results[0].prediction.spread)
        if len(results) > 1:
            spread = fix_quantile_crossing(spread, self.config.quantile_levels or ())
            spread = extend_quantile_offsets(spread, point.shape[1])
        return results[0]._replace(prediction=Prediction(point, mean, spread))

    def _forward_direct(self, batch: GroupBatch) -> ForwardResult:
        config, stride, (batch_size, variate_count, horizon) = (
            self.config,
            self.config.patch_length,
            batch.known_future.shape,
        )
        device, is_known = batch.past.device, batch.roles == int(VariateRole.KNOWN_COVARIATE)
        group_ids = torch.zeros_like(batch.roles) if batch.group_ids is None else batch.group_ids
        same_group = group_ids[:, :, None] == group_ids[:, None]
        regression = _create_regression(is_known, same_group)

        past = pad_front(batch.past, round_up(batch.past.shape[2], stride))
        context_count, masked_count = past.shape[2] // stride, config.count_masked_tokens(horizon)
        token_count = context_count + masked_count
        future = (
            batch.known_future
            if batch.targets is None
            else batch.known_future.where(is_known[..., None], batch.targets)
        )
        values = pad_end(torch.cat([past, future], 2), token_count * stride + config.output_patch_length)
        # Each group moves left over its empty patches, so that plain causal attention never sees padding.
        is_started = (~past.isnan()).unflatten(2, (-1, stride)).any(3).cumsum(2) > 0
        empty_counts = (~is_started[..., :-1]).sum(2)[:, None].where(same_group, context_count).amin(2, keepdim=True)
        steps = torch.arange(values.shape[2], device=device) + empty_counts * stride
        values = F.pad(values, (0, 1), value=torch.nan).gather(2, steps.clamp(max=values.shape[2]))
        origin = context_count - 1 - empty_counts

        is_masked = torch.arange(token_count, device=device) > origin
        lookahead = torch.full((1, 1, 1, 1), horizon, device=device)
        is_horizon_only = self.trains_one_horizon and not masked_count
        if self.training and not is_horizon_only:
            is_masked = is_masked | draw_token_mask(batch_size, token_count, config.mask_probability, device)
            lookahead = draw_lookahead_length(batch_size, config, device).clamp(max=horizon)
        patches = (
            values[..., : token_count * stride].unflatten(2, (-1, stride)).masked_fill(is_masked[..., None], torch.nan)
        )
        statistics = TokenStatistics.estimate(patches, regression)
        visible_values = values.where(is_known[..., None], pad_end(patches.flatten(2), values.shape[2]))
        steps = torch.arange(-config.input_patch_length, config.output_patch_length, device=device)
        is_visible = (steps < 0) | (is_known[..., None, None] & (steps < lookahead))
        windows = extract_windows(visible_values, config).where(is_visible, torch.nan)
        tokens = build_tokens(windows, statistics, regression, config.input_patch_length)
        hidden = self.network(tokens, same_group).unflatten(0, (batch_size, variate_count))

        loss = None
        if batch.targets is not None:
            targets = statistics.standardize(extract_windows(values, config)[..., config.input_patch_length :]).float()
            is_visible = steps[config.input_patch_length :] < lookahead
            weights = compute_step_weights(statistics.count, is_masked, is_visible, regression.mask.any(2), config)
            is_target = (batch.roles == int(VariateRole.TARGET))[..., None, None]
            weights = weights * (~targets.isnan() & (statistics.std > 0) & is_target)
            weights = weights * is_visible if is_horizon_only else weights
            outputs = self.network.apply_head(hidden.flatten(0, 2))
            levels = get_constant(tuple(config.quantile_levels or ()), device)
            loss = self.objective(outputs, targets.flatten(0, 2).nan_to_num(), weights.flatten(0, 2).clone(), levels)
        readout = (origin + torch.arange(masked_count + 1, device=device))[..., None]
        outputs = self.network.apply_head(hidden.gather(2, readout.expand(-1, -1, -1, config.hidden_size)))
        mean, std = (part.gather(2, origin[..., None]) for part in (statistics.mean, statistics.std))
        prediction = decode_outputs(outputs, mean, std, horizon, config)
        return ForwardResult(prediction, hidden[:, :, :context_count], loss)


def _create_regression(is_known: Tensor, same_group: Tensor) -> Regression:
    """Regress each variate that is not known ahead on the known covariates of its group."""
    count = is_known.shape[1] if is_known.shape[1] > 1 else 0
    indices = torch.arange(count, device=is_known.device).expand(len(is_known), -1)
    if count > MAX_UNCOUNTED_REGRESSORS and not (is_known.is_meta or torch.compiler.is_compiling()):
        indices = is_known.byte().argsort(descending=True)[:, : int(is_known.sum(1).max())]
    mask = same_group & ~is_known[:, :, None] & is_known[:, None]
    return Regression(indices, mask.gather(2, indices[:, None].expand(-1, is_known.shape[1], -1)))
