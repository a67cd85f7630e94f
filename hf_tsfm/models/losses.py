"""The shared training loss: squared error of the mean plus pinball loss of the quantiles."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .configuration_base import TsfmConfig
from .layers import get_constant
from .scaling import Scale

# The maximum root-mean-square distance of a target from its context's mean, in loss units.
MAX_STANDARDIZED_DISTANCE = 5.0


def compute_forecast_loss(outputs: Tensor, target: Tensor, scale: Scale, config: TsfmConfig) -> Tensor:
    """Return the squared error of the mean plus the mean pinball loss, averaged over the observed targets.

    Args:
        outputs: A head's scaled (..., steps, mean and quantiles).
        target: (..., steps) in the input's units, NaN where missing.
    """
    observed = ~target.isnan()
    distance = (target.detach() - scale.loc).nan_to_num()
    unit = _compute_loss_unit(distance, observed, scale, config)
    # A missing target gets no error and passes no gradient.
    factor = (scale.std / unit).float() * observed
    error = torch.addcmul((distance / unit).float()[..., None], outputs.float(), -factor[..., None])
    is_absolute = config.minimizes_absolute_error
    total = error.abs().sum() if is_absolute else _sum_losses(error, config.quantile_levels, config.mean_loss_weight)
    return total / observed.sum().clamp(min=1)


def _sum_losses(error: Tensor, levels: Sequence[float] | None, mean_weight: float) -> Tensor:
    """Pinball loss is the error times its slope. Treating the slope as a constant shortens the backward pass."""
    if levels is None or error.shape[-1] == 1:
        return error[..., 0].square().sum()
    with torch.no_grad():
        slope = torch.lt(error, 0, out=error.new_empty(error.shape))
        slope.sub_(get_constant((0.0, *levels), error.device)).mul_(-1 / len(levels))
        slope[..., 0] = 2 * mean_weight * error[..., 0]
        excess = mean_weight * error[..., 0].square().sum()
    return slope.flatten().dot(error.flatten()) - excess


def _compute_loss_unit(distance: Tensor, observed: Tensor, scale: Scale, config: TsfmConfig) -> Tensor:
    if config.loss_units == "input":
        return torch.ones_like(scale.std)
    if config.scaling != "standard":
        return scale.std
    # After a nearly constant context, any jump is many standard deviations, and would dominate the batch's loss.
    rms_distance = (distance.square().sum(-1, keepdim=True) / observed.sum(-1, keepdim=True).clamp(min=1)).sqrt()
    unit = torch.maximum(scale.std, rms_distance / MAX_STANDARDIZED_DISTANCE)
    return torch.where(unit > 0, unit, 1.0)
