"""What a model supports, declared by its config so that callers need not test its class."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class ModelCapabilities:
    """The inputs that a model takes and the outputs that it gives.

    Args:
        context_length: The maximum number of past steps that it reads.
        max_direct_horizon: The longest horizon with predicted quantiles. Later steps are decoded or extrapolated.
        quantile_levels: Its native levels, or None for a point model.
        supports_any_quantile_level: Whether it computes any requested level, also outside the native range.
        variates: `independent` forecasts each target alone, `fixed` needs `variate_count` targets in each group, and
            `any` forecasts a group of any size jointly.
        covariates: `fitted` takes those that it was trained with, as `features`. `in_context` takes any, as rows of
            a group.
        fittable_covariates: The kinds that `fit` may configure, out of `calendar`, `known`, `past` and `static`.
        prefix_stride: Cutoffs that are a multiple of this apart share a forward pass. None if each needs its own.
        has_mean: Whether `Forecast.mean` estimates the mean, and does not just repeat a median or a past value.
        has_fixed_window: Whether the weights' shapes depend on the context length and the horizon that `fit` sets.
        has_variable_weights: Whether `variable_weights` reports the weight of each input variable.
        is_precision_sensitive: Whether rounding can change a discrete choice in the network, and so the forecast by
            much more than the rounding error. `precision="auto"` then stays fp32.
        is_naive: Whether it repeats the last `season_length` values.
    """

    context_length: int
    max_direct_horizon: int
    quantile_levels: tuple[float, ...] | None
    supports_any_quantile_level: bool = False
    variates: Literal["independent", "fixed", "any"] = "independent"
    variate_count: int = 1
    covariates: Literal["none", "fitted", "in_context"] = "none"
    fittable_covariates: tuple[str, ...] = ()
    prefix_stride: int | None = None
    has_mean: bool = True
    has_fixed_window: bool = True
    has_variable_weights: bool = False
    is_precision_sensitive: bool = False
    is_trainable: bool = True
    is_naive: bool = False
    season_length: int | None = None

    @property
    def supports_prefix_sharing(self) -> bool:
        return self.prefix_stride is not None
