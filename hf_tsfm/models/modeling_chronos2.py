"""Chronos-2 (Ansari et al., "Chronos-2: From Univariate to Universal Forecasting", 2025).

An encoder over the patches of the context and the horizon, which attends along time and across a group in turn.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from .chronos2_layers import Chronos2Layer, PatchProjection, TokenLayout
from .configuration_base import DECILES
from .configuration_chronos2 import TsfmChronos2Config
from .context_windows import ContextWindows
from .forecast_mixin import get_batch_budget
from .layers import FastDropout, get_constant
from .modeling_group import GroupBatch, TsfmGroupModel
from .outputs import ForwardResult, Prediction
from .patching import pad_end, pad_front, round_up
from .quantiles import compute_mixture_quantiles
from .rotary import RotaryTable
from .scaling import Moments, Scale

# The released weights were trained with this standard deviation for a constant context.
CONSTANT_CONTEXT_STD = 1e-5

# (sequence count, context patches) for each run of consecutive batch rows with equally many patches.
Runs = tuple[tuple[int, int], ...]


class TsfmChronos2ForPrediction(TsfmGroupModel):
    config: TsfmChronos2Config
    _no_split_modules = ["Chronos2Layer"]  # noqa: RUF012

    def __init__(self, config: TsfmChronos2Config) -> None:
        super().__init__(config)
        self.levels = list(config.quantile_levels or ())
        self.patch_embedding = PatchProjection(config, 3 * config.patch_length, config.hidden_size)
        self.separator = nn.Parameter(torch.empty(config.hidden_size))
        self.layers = nn.ModuleList(Chronos2Layer(config) for _ in range(config.num_hidden_layers))
        self.final_norm = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        self.dropout = FastDropout(config.dropout)
        self.head = PatchProjection(config, config.hidden_size, len(self.levels) * config.patch_length)
        self.post_init()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.separator, std=0.5)

    def get_input_embeddings(self) -> nn.Module:
        return self.patch_embedding

    @torch.no_grad()
    def initialize_head(self) -> None:
        for parameter in (*self.head.output_layer.parameters(), self.head.residual_layer.weight):
            parameter.zero_()
        scores = self._compress(torch.special.ndtri(torch.tensor(self.levels)))
        self.head.residual_layer.bias.copy_(scores.repeat_interleave(self.config.patch_length))

    def _forward_groups(self, batch: GroupBatch) -> ForwardResult:
        step_count = batch.known_future.shape[-1]
        scale = Moments.from_values(batch.past).to_scale(self.config.scaling)
        patches, future_count = self._build_patches(batch.past, batch.known_future, scale)
        context_count = patches.shape[1] - future_count - 1
        hidden = self._encode(patches, ((len(patches), context_count),), future_count, batch.group_ids, False)
        outputs = self._apply_head(hidden[:, :, -future_count:])[:, :, :step_count]
        prediction = Prediction.from_quantiles(self._restore(outputs, scale).transpose(1, 2), self.levels)
        loss = None if batch.targets is None else self._compute_loss(outputs, batch.targets, scale)
        return ForwardResult(prediction, hidden[:, :, :-future_count], loss)

    def _predict(
        self, windows: ContextWindows, horizon: int, levels: Sequence[float] | None
    ) -> Iterator[tuple[np.ndarray, Prediction]]:
        config = self.config
        patch_counts = -(-windows.lengths // config.patch_length)
        sizes = (patch_counts + 1 + -(-horizon // config.patch_length)) * len(windows.roles)
        sizes = sizes * (len(DECILES) if horizon > config.prediction_length else 1)

        def predict_batch(indices: np.ndarray) -> Prediction:
            batch, center = GroupBatch.from_windows(windows[indices], horizon, self.device)
            quantiles = self._decode(batch.past, batch.known_future, windows.lengths[indices])
            prediction = Prediction.from_quantiles(quantiles[:, : windows.target_count].transpose(1, 2), self.levels)
            return prediction.shift(center[:, : windows.target_count].mT)

        budget = max(get_batch_budget(self.device) // config.hidden_size, 1)
        return self.backend.map_batches(predict_batch, windows.iter_batches(sizes, budget))

    def _decode(self, past: Tensor, known_future: Tensor, lengths: np.ndarray) -> Tensor:
        """Return the quantiles (batch, variates, horizon, levels) for left-padded contexts of these `lengths`.

        After the first forward pass, each decile continues the context as a path. A later step's distribution is the
        mixture of the paths' forecasts.
        """
        path_indices = [index for index, level in enumerate(self.levels) if level in DECILES]
        path_levels, path_count = [self.levels[index] for index in path_indices], len(path_indices)
        first_future, *later_futures = known_future.split(self.config.prediction_length, dim=-1)
        blocks, previous_future = [self._predict_quantiles(past, first_future, lengths)], first_future
        paths = past[:, None].expand(-1, path_count, -1, -1)
        for future in later_futures:
            continuation = blocks[-1][..., path_indices].movedim(-1, 1)
            continuation = continuation.where(previous_future[:, None].isnan(), previous_future[:, None])
            paths = torch.cat([paths, continuation], dim=-1)[..., -self.config.context_length :]
            lengths, previous_future = np.minimum(lengths + continuation.shape[-1], paths.shape[-1]), future
            quantiles = self._predict_quantiles(
                paths.flatten(0, 1), future.repeat_interleave(path_count, dim=0), lengths.repeat(path_count)
            )
            components = quantiles.unflatten(0, paths.shape[:2]).movedim(1, -2)
            blocks.append(compute_mixture_quantiles(components, path_levels, self.levels))
        return torch.cat(blocks, dim=2)

    def _predict_quantiles(self, past: Tensor, known_future: Tensor, lengths: np.ndarray) -> Tensor:
        """Return (batch, variates, steps, levels) from one forward pass that skips the padding."""
        patch_counts = (-(-lengths // self.config.patch_length)).tolist()
        runs = tuple((len(list(rows)), count) for count, rows in groupby(patch_counts))
        return self.backend.run(self._predict_runs, past, known_future, runs)

    def _predict_runs(self, past: Tensor, known_future: Tensor, runs: Runs) -> Tensor:
        scale = Moments.from_values(past).to_scale(self.config.scaling)
        patches, future_count = self._build_patches(past, known_future, scale)
        outputs = self._apply_head(self._encode(patches, runs, future_count, None, True))
        return self._restore(outputs[:, :, : known_future.shape[-1]], scale)

    def _build_patches(self, past: Tensor, known_future: Tensor, scale: Scale) -> tuple[Tensor, int]:
        """Return the patches of the context, the separator and the horizon, and the number in the horizon.

        They are (batch, positions, variates, 3 × patch length): the time index, the value, and 1 where it is observed.
        """
        patch_length = self.config.patch_length
        past_length, future_length = (round_up(values.shape[-1], patch_length) for values in (past, known_future))
        future = scale.apply(known_future)
        # A change from a constant context is scaled by its own size, so that its units do not matter.
        largest_change = future.nan_to_num().abs().amax(-1, keepdim=True)
        is_changed = (scale.std == 0) & (largest_change > 0)
        future = future / torch.where(is_changed, largest_change * CONSTANT_CONTEXT_STD, 1)
        context = pad_front(scale.apply(past), past_length)
        values = torch.cat([context, pad_front(pad_end(future, future_length), patch_length + future_length)], -1)
        steps = torch.arange(-past_length, patch_length + future_length, device=past.device)
        times = torch.where(steps < 0, steps, steps - patch_length) / cast(int, self.config.time_encoding_scale)
        features = times.expand_as(values), self._compress(values.nan_to_num()), ~values.isnan()
        patches = torch.cat([part.to(self.dtype).unflatten(-1, (-1, patch_length)) for part in features], dim=-1)
        return patches.transpose(1, 2), future_length // patch_length

    def _encode(
        self, patches: Tensor, runs: Runs, future_count: int, group_ids: Tensor | None, is_future_only: bool
    ) -> Tensor:
        """Return hidden states (batch, variates, positions, hidden size), for the horizon alone if `is_future_only`.

        Without `is_future_only`, `runs` must be one run that spans all of `patches`.
        """
        config, (batch_size, position_count, variate_count, _) = self.config, patches.shape
        tail_count = future_count + 1
        shapes = [(count, context_count + tail_count) for count, context_count in runs]
        row_ends = list(accumulate(count for count, _ in shapes))

        def split_runs(padded: Tensor) -> list[Tensor]:
            return [padded[end - count : end, -length:] for end, (count, length) in zip(row_ends, shapes, strict=True)]

        def pack(padded: Tensor) -> Tensor:
            return torch.cat([run.flatten(0, 1) for run in split_runs(padded)])

        # The separator has position 0, so positions do not depend on the padding.
        positions = torch.arange(tail_count - position_count, tail_count, device=patches.device).expand(batch_size, -1)
        is_visible = (patches[..., -config.patch_length :] > 0).any(-1) | (positions >= 0)[..., None]
        group_mask = None
        if variate_count > 1:
            group_mask = is_visible[:, :, None] | torch.eye(variate_count, dtype=torch.bool, device=patches.device)
            if group_ids is not None:
                group_mask = group_mask & (group_ids[:, :, None] == group_ids[:, None])[:, None]
        time_masks = [
            run.mT.repeat_interleave(config.num_attention_heads, dim=1)[:, :, None] for run in split_runs(is_visible)
        ]
        packed_positions = pack(positions)
        rotary = RotaryTable.from_positions(packed_positions[:, None, None], config.head_size, config.rope_theta)
        layout = TokenLayout(shapes, rotary, time_masks, None if group_mask is None else pack(group_mask)[:, None])

        hidden = self.patch_embedding(pack(patches)).where(packed_positions[:, None, None] != 0, self.separator)
        readout = None
        if is_future_only:
            ends = torch.cat([positions.new_full((count, 1), length) for count, length in shapes]).cumsum(0)
            indices = (ends + torch.arange(-future_count, 0, device=patches.device)).flatten()
            query_mask = None if layout.group_mask is None else layout.group_mask[indices]
            query_shapes = [(count, future_count) for count, _ in shapes]
            readout = indices, TokenLayout(query_shapes, rotary.select(indices), time_masks, query_mask)
        hidden = self.dropout(hidden)
        for index, layer in enumerate(self.layers, 1):
            hidden = layer(hidden, layout, readout if index == len(self.layers) else None)
        return self.dropout(self.final_norm(hidden)).unflatten(0, (batch_size, -1)).transpose(1, 2)

    def _apply_head(self, hidden: Tensor) -> Tensor:
        """Map (batch, variates, patches, hidden size) to scaled quantiles (batch, variates, steps, levels)."""
        return self.head(hidden).unflatten(-1, (len(self.levels), -1)).mT.flatten(2, 3)

    def _compress(self, values: Tensor) -> Tensor:
        return values.asinh() if self.config.use_arcsinh else values

    def _restore(self, outputs: Tensor, scale: Scale) -> Tensor:
        outputs = outputs.to(scale.loc.dtype)
        return scale.restore(outputs.sinh() if self.config.use_arcsinh else outputs)

    def _compute_loss(self, outputs: Tensor, targets: Tensor, scale: Scale) -> Tensor:
        """Return the mean pinball loss of the scaled outputs. A constant context has no scale, and so no loss."""
        is_scored = ~targets.isnan() & (scale.std > 0)
        errors = self._compress(scale.apply(targets.detach())).nan_to_num().float()[..., None] - outputs.float()
        levels = get_constant(tuple(self.levels), errors.device)
        losses = torch.maximum(levels * errors, (levels - 1) * errors).mean(-1)
        return (losses * is_scored).sum() / is_scored.sum().clamp(min=1)
