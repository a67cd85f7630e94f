"""`hf-tsfm export`: write a model's forecast, from raw values to quantiles, as an ONNX graph."""

import json
import operator
from collections.abc import Callable
from functools import partial
from os import PathLike
from typing import Literal

import torch
from onnxscript import INT64, opset18
from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from torch.export import Dim

from ..checkpoints import ModelSource, resolve_model
from ..forecasting.output import validate_output_path
from ..models import TsfmPreTrainedModel
from ..models.forecast_mixin import evaluation_mode
from ..models.histories import FALLBACK_COEFFICIENT_OF_VARIATION, MAX_UNINFORMATIVE_COUNT
from ..models.request import validate_count
from ..utils.files import atomic_write
from ..utils.messages import format_list

# An ONNX file is one protobuf message, which is limited to 2 GiB.
MAX_PARAMETER_COUNT = 500_000_000
DTYPES = ("float32", "float64")


class ForecastGraph(nn.Module):
    """`model.forecast` for a NaN-padded batch, without data-dependent control flow."""

    def __init__(self, model: TsfmPreTrainedModel, horizon: int, context_length: int, non_negative: str) -> None:
        super().__init__()
        self.model, self.horizon, self.context_length, self.non_negative = model, horizon, context_length, non_negative
        self.has_fixed_window, levels = model.capabilities.has_fixed_window, model.capabilities.quantile_levels
        normal_scores = torch.special.ndtri(torch.tensor(levels or (), dtype=torch.float64))
        # (horizon, levels): the quantiles of a normal random walk with unit steps.
        self.random_walk = nn.Buffer(torch.arange(1, horizon + 1).sqrt()[:, None] * normal_scores)

    def forward(self, past_values: Tensor) -> tuple[Tensor, ...]:
        """Map (batch, time) to `point` (batch, horizon) and, if any, `quantiles` (batch, horizon, levels)."""
        length = (
            self.context_length if self.has_fixed_window else torch.sym_min(past_values.shape[1], self.context_length)
        )
        padding = past_values.new_full((past_values.shape[0], self.context_length), torch.nan)
        padded = torch.cat([padding, past_values], 1)
        context = padded.index_select(1, torch.arange(length) + (padded.shape[1] - length)).double()
        future = context.new_full((context.shape[0], self.horizon, 1), torch.nan)
        output = self.model(context[..., None], future, return_loss=False, return_dict=True)

        is_observed = ~context.isnan()
        minimum = context.where(is_observed, torch.inf).amin(1, keepdim=True)
        maximum = context.where(is_observed, -torch.inf).amax(1, keepdim=True)
        outputs = [output.point]
        if output.quantiles is not None:
            # As in `compute_fallback_std`, a short constant context gets at least a random walk's intervals.
            count = is_observed.sum(1, keepdim=True).double()
            std = FALLBACK_COEFFICIENT_OF_VARIATION * minimum.abs().where(minimum != 0, 1) / count.sqrt()
            std = std.where((count <= MAX_UNINFORMATIVE_COUNT) & (minimum == maximum), 0)
            quantiles, bounds = output.quantiles[:, :, 0], output.point + std[..., None] * self.random_walk
            outputs.append(torch.where(self.random_walk > 0, quantiles.maximum(bounds), quantiles.minimum(bounds)))

        is_clamped = (
            (minimum >= 0) if self.non_negative == "auto" else torch.full_like(minimum, self.non_negative == "yes") > 0
        )
        # `forecast` rejects invalid values, and moves a context whose latter half is missing. A graph returns NaN.
        is_valid = (~padded[:, -(self.context_length // 2 + 1) :].isnan()).any(1, keepdim=True)
        is_valid = is_valid & (maximum - minimum < torch.inf)
        point, *quantiles = (
            values.where(~is_clamped[..., None] | (values > 0), 0).where(is_valid[..., None], torch.nan)
            for values in outputs
        )
        return tuple(values.to(past_values.dtype) for values in (point[..., 0], *quantiles))


def export_onnx(
    model: ModelSource,
    output: str | PathLike[str],
    horizon: int | None = None,
    context_length: int | None = None,
    non_negative: Literal["auto", "yes", "no"] = "auto",
    dtype: Literal["float32", "float64"] = "float32",
) -> None:
    """Write an ONNX graph from `past_values` (batch, time) to `point` and `quantiles`. NaN is missing.

    Args:
        horizon: The number of steps to forecast. Default: the model's `prediction_length`.
        context_length: The maximum number of past steps to read. Default: the model's.
        non_negative: As in `model.forecast`.
        dtype: The type of the input and the outputs. Scaling is in float64 and the network in float32 either way.
    """
    validate_output_path(output, (".onnx",))
    for name, value, choices in (("non_negative", non_negative, ("auto", "yes", "no")), ("dtype", dtype, DTYPES)):
        if value not in choices:
            raise ValueError(f"{name} must be one of {format_list(choices)}, not {value!r}.")
    model = resolve_model(model, "fp32", "cpu")
    config, capabilities = model.config, model.capabilities
    if not capabilities.is_trainable or capabilities.variate_count > 1 or config.has_fitted_covariates:
        raise ValueError(
            f"This model ({config.model_type}) cannot be exported: the graph is one network that reads one series, "
            "so baselines, ensembles and models fitted with covariates or joint channels are not supported."
        )
    if model.num_parameters() > MAX_PARAMETER_COUNT:
        raise ValueError(
            f"The model has {model.num_parameters():,} parameters; the maximum is {MAX_PARAMETER_COUNT:,}."
        )
    horizon = config.prediction_length if horizon is None else horizon
    horizon = validate_count("horizon", horizon, capabilities.max_direct_horizon)
    context_length = config.context_length if context_length is None else context_length
    graph = ForecastGraph(
        model, horizon, min(validate_count("context_length", context_length), config.context_length), non_negative
    )
    example = torch.zeros(3, max(graph.context_length - 1, 2), dtype=getattr(torch, dtype))
    # Strict mode traces `len(tensor)` symbolically, where the default mode would fix the batch size.
    with evaluation_mode(graph):
        program = torch.export.export(
            graph, (example,), dynamic_shapes=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}], strict=True
        )
    decompositions = {
        torch.ops.aten.cummax.default: partial(_scan, torch.maximum, config.context_length),
        torch.ops.aten.cummin.default: partial(_scan, torch.minimum, config.context_length),
        # The stock translation takes only a constant divisor.
        torch.ops.aten.remainder.Scalar: lambda values, divisor: values % (torch.zeros_like(values) + divisor),
    }
    onnx_program = torch.onnx.export(
        program.run_decompositions(decompositions),
        input_names=["past_values"],
        output_names=["point", "quantiles"] if capabilities.quantile_levels else ["point"],
        dynamic_shapes=[{0: "batch", 1: "time"}],
        custom_translation_table={operator.floordiv: _translate_floor_division},
        verbose=False,
    )
    assert onnx_program is not None
    onnx_program.model.metadata_props["quantile_levels"] = json.dumps(capabilities.quantile_levels)
    # The exporter records stack traces, which contain local paths.
    ClearMetadataAndDocStringPass()(onnx_program.model)
    with atomic_write(output) as temporary_path:
        onnx_program.save(temporary_path, external_data=False)


def _scan(
    combine: Callable[[Tensor, Tensor], Tensor], max_length: int, values: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    """Replace `cummax` or `cummin`, which ONNX lacks, by a parallel scan. Their indices are not computed."""
    positions = torch.arange(values.shape[dim])
    for exponent in range(max_length.bit_length()):
        values = combine(values, values.index_select(dim, (positions - 2**exponent).clamp(min=0)))
    return values, torch.zeros_like(values, dtype=torch.long)


def _translate_floor_division(dividend: INT64, divisor: INT64) -> INT64:
    """The stock translation truncates towards zero, which is wrong for the negative sizes in ceiling divisions."""
    return opset18.Div(opset18.Sub(dividend, opset18.Mod(dividend, divisor)), divisor)
