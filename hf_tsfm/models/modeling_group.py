"""The base class of networks that read a group of targets and covariates in context."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .context_windows import ContextWindows
from .forecast_mixin import get_batch_budget
from .modeling_base import TsfmPreTrainedModel, validate_observed
from .outputs import ForwardResult, Prediction, TsfmOutput
from .request import VariateRole
from .scaling import can_read_values, get_widest_float_dtype


class GroupBatch(NamedTuple):
    """The input of a forward pass, in the input's units. NaN is missing.

    Args:
        past: (batch, variates, time).
        known_future: (batch, variates, steps), NaN except for known covariates. `steps` is the horizon.
        targets: (batch, variates, steps), NaN except for targets; or None if there is no loss to compute.
        roles: (batch, variates), a `VariateRole` for each.
        group_ids: (batch, variates). Variates of a batch row attend to each other if their ids are equal. With None,
            each batch row is one group.
    """

    past: Tensor
    known_future: Tensor
    targets: Tensor | None
    roles: Tensor
    group_ids: Tensor | None = None

    @classmethod
    def from_windows(cls, windows: ContextWindows, horizon: int, device: torch.device) -> tuple["GroupBatch", Tensor]:
        """Return the centered batch, and the (batch, variates, 1) centers in float64 on the CPU.

        Centering keeps the detail of a high level on devices without float64.
        """
        past = windows.to_padded_tensor()
        center = past.gather(-1, (~past.isnan()).byte().argmax(-1, keepdim=True)).nan_to_num()
        past, future = (
            (values - center).to(device, get_widest_float_dtype(device))
            for values in (past, windows.get_known_future(horizon))
        )
        return cls(past, future, None, torch.from_numpy(windows.roles).to(device).expand(len(past), -1)), center


class TsfmGroupModel(TsfmPreTrainedModel):
    """A subclass defines `_forward_groups`, and its config declares `variates="any"` and in-context covariates."""

    def _forward_groups(self, batch: GroupBatch) -> ForwardResult:
        """Predict every variate for at least the steps of `batch.known_future`, with a loss if there are targets."""
        raise NotImplementedError

    def forward(  # type: ignore[override]
        self,
        past_values: Tensor,
        future_values: Tensor | None = None,
        return_loss: bool = True,
        variate_roles: Tensor | None = None,
        group_ids: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
    ) -> TsfmOutput | tuple[Tensor, ...]:
        """Predict as many steps as `future_values` has, or else `prediction_length`.

        Args:
            past_values: (batch, time, channels). NaN is missing.
            future_values: (batch, steps, channels). Known covariates are inputs, targets enter only the loss, and
                past covariates are not read.
            return_loss: Whether to compute the loss. `Trainer` reads this default, and so reports an evaluation loss.
            variate_roles: (batch, channels), a `VariateRole` for each. By default all are targets.
            group_ids: (batch, channels). Channels of a batch row with equal ids form a group; by default, all do.
        """
        past = self._prepare_past(past_values)[0]
        for name, tensor in (("variate_roles", variate_roles), ("group_ids", group_ids)):
            if tensor is not None and tensor.shape != past.shape[:2]:
                raise ValueError(f"{name} must have the shape {tuple(past.shape[:2])}, not {tuple(tensor.shape)}.")
        roles = past.new_zeros(past.shape[:2], dtype=torch.long) if variate_roles is None else variate_roles
        if can_read_values(roles) and not 0 <= roles.min() <= roles.max() < len(VariateRole):
            raise ValueError(f"variate_roles must hold 0, 1 or 2, not {roles.unique().tolist()}.")
        is_target, is_known = (
            roles[..., None] == int(role) for role in (VariateRole.TARGET, VariateRole.KNOWN_COVARIATE)
        )
        targets = None
        if future_values is None:
            validate_observed(past.where(is_target, 0))
            future = past.new_full((*past.shape[:2], self.config.prediction_length), torch.nan)
        else:
            future = self._prepare_future(future_values, past)
            if return_loss:
                targets = future.where(is_target & ~past.isnan().all(-1, keepdim=True), torch.nan)
        batch = GroupBatch(past, future.where(is_known, torch.nan), targets, roles, group_ids)
        with self._capture_hidden_states(output_hidden_states, output_attentions) as hidden_states:
            result = self._forward_groups(batch)
        return self._build_output(result, future.shape[-1], past_values.dtype, hidden_states, return_dict)

    def _predict(
        self, windows: ContextWindows, horizon: int, levels: Sequence[float] | None
    ) -> Iterator[tuple[np.ndarray, Prediction]]:
        budget, targets = int(get_batch_budget(self.device) / self._get_activations_per_step()), windows.target_count

        def predict_batch(indices: np.ndarray) -> Prediction:
            batch, center = GroupBatch.from_windows(windows[indices], horizon, self.device)
            point, mean, spread = self.backend.run(self._forward_groups, batch).prediction.shift(center.mT)
            spread = None if spread is None else spread[:, :, :targets]
            return Prediction(point[:, :, :targets], mean[:, :, :targets], spread)

        batches = windows.iter_batches((windows.lengths + horizon) * len(windows.roles), budget)
        return self.backend.map_batches(predict_batch, batches)
