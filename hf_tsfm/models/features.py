"""The covariates of models that are fitted with them: known, past and static. NaN is missing."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .configuration_base import TsfmConfig
from .scaling import can_read_values, get_widest_float_dtype

FeatureReader = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps forecast indices and (forecasts, steps) relative to their cutoffs to two new arrays: the dynamic covariates
(forecasts, steps, known then past), and the static ones (forecasts, static)."""

FeatureArrays = Iterable[Any] | None
FEATURE_ARGUMENT_NAMES = ("past_features", "future_features", "static_features")


class Features(NamedTuple):
    """The covariates of a forward pass: (batch, time, known then past), (batch, steps, known) and (batch, static)."""

    past: Tensor
    future: Tensor
    static: Tensor

    @classmethod
    def create_missing(cls, config: TsfmConfig, batch_size: int, length: int, device: torch.device) -> Self:
        known_count, past_count, static_count = config.feature_counts
        shapes = (length, known_count + past_count), (config.prediction_length, known_count), (static_count,)
        dtype = get_widest_float_dtype(device)
        return cls(*(torch.full((batch_size, *shape), torch.nan, dtype=dtype, device=device) for shape in shapes))

    @classmethod
    def from_arguments(cls, config: TsfmConfig, values: Tensor, arguments: tuple[Tensor | None, ...]) -> Self | None:
        """Validate the covariates of (batch, time, channels) values. Omitted ones are missing."""
        if all(argument is None for argument in arguments):
            return None
        validate_takes_features(config)
        tensors = list(cls.create_missing(config, values.shape[0], values.shape[1], values.device))
        for index, (name, argument) in enumerate(zip(FEATURE_ARGUMENT_NAMES, arguments, strict=True)):
            if argument is None:
                continue
            if not isinstance(argument, Tensor):
                raise ValueError(f"{name} must be a tensor, not {type(argument).__name__}.")
            if name == "future_features" and argument.ndim == 3:
                padding = (0, 0, 0, config.prediction_length - argument.shape[1])
                argument = torch.nn.functional.pad(argument.to(tensors[index]), padding, value=torch.nan)
            _validate_tensor(name, argument, tuple(tensors[index].shape))
            tensors[index] = argument.to(tensors[index])
        return cls(*tensors)

    @classmethod
    def from_reader(
        cls, read: FeatureReader, forecast_indices: np.ndarray, first_steps: np.ndarray, config: TsfmConfig
    ) -> Self:
        """Read the covariates of forward passes whose first outputs are `first_steps` after their cutoffs."""
        context_length, known_count = config.context_length, config.feature_counts[0]
        steps = np.arange(-context_length, config.prediction_length) + first_steps[:, None]
        dynamic, static = read(forecast_indices, steps)
        # From the second decoding step on, the context extends past the cutoff.
        dynamic[steps >= 0, known_count:] = np.nan
        arrays = dynamic[:, :context_length], dynamic[:, context_length:, :known_count], static
        return cls(*map(torch.from_numpy, arrays))

    def align_to_context(self, has_started: Tensor) -> Self:
        """Left-pad `past` to the (batch, context) mask, and hide the steps before a history's first value."""
        padding = (0, 0, has_started.shape[1] - self.past.shape[1], 0)
        past = torch.nn.functional.pad(self.past, padding, value=torch.nan)
        return self._replace(past=past.masked_fill(~has_started[..., None], torch.nan))

    def repeat_rows(self, count: int) -> Self:
        return type(self)(*(tensor.repeat_interleave(count, dim=0) for tensor in self))


def parse_feature_arrays(
    arguments: tuple[FeatureArrays, ...], lengths: np.ndarray, horizon: int, counts: tuple[int, int, int] | None
) -> list[list[np.ndarray]]:
    """Return an array for each series, for each covariate argument. An omitted argument gives NaN arrays.

    `counts` holds the model's numbers of known, past and static covariates. With None, the arrays decide them.
    """
    past, future, static = (
        _to_tensors(*pair, len(lengths)) for pair in zip(FEATURE_ARGUMENT_NAMES, arguments, strict=True)
    )
    if counts is None:
        known_count, total = (tensors[0].shape[-1] if tensors and tensors[0].ndim else 0 for tensors in (future, past))
        counts = known_count, max(total - known_count, 0), 0
    step_count = max([horizon, *(len(tensor) for tensor in future if tensor.ndim)])
    shapes: tuple[list[tuple[int, ...]], ...] = (
        [(length, counts[0] + counts[1]) for length in lengths.tolist()],
        [(step_count, counts[0])] * len(lengths),
        [(counts[2],)] * len(lengths),
    )
    arrays = []
    for name, tensors, expected_shapes in zip(FEATURE_ARGUMENT_NAMES, (past, future, static), shapes, strict=True):
        for index, tensor in enumerate(tensors):
            _validate_tensor(f"{name}[{index}]", tensor, expected_shapes[index])
        arrays.append([tensor.numpy() for tensor in tensors] or [np.full(shape, np.nan) for shape in expected_shapes])
    return arrays


def make_feature_reader(past: list[np.ndarray], future: list[np.ndarray], static: list[np.ndarray]) -> FeatureReader:
    """Return a reader of the result of `parse_feature_arrays`, for forecasts from the end of each series."""
    lengths, step_count = np.array([len(array) for array in past]), len(future[0])
    padding = [(0, 0), (0, 0), (0, past[0].shape[1] - future[0].shape[1])]
    pairs = zip(past, np.pad(future, padding, constant_values=np.nan), strict=True)
    dynamic, static_values = np.concatenate([array for pair in pairs for array in pair]), np.stack(static)
    cutoff_indices = (lengths + step_count).cumsum() - step_count

    def read(series: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = dynamic.take(cutoff_indices[series, None] + steps, axis=0, mode="clip")
        values[(steps < -lengths[series, None]) | (steps >= step_count)] = np.nan
        return values, static_values[series]

    return read


def validate_takes_features(config: TsfmConfig) -> None:
    if not any(config.feature_counts):
        raise ValueError(
            f"This model ({config.model_type}) takes no features. Leave them out, or build an Autoformer, FEDformer "
            "or TFT with num_features."
        )


def _to_tensors(name: str, arrays: FeatureArrays, series_count: int) -> list[Tensor]:
    if arrays is None:
        return []
    try:
        tensors = [
            item.detach().cpu() if isinstance(item, Tensor) else torch.tensor(np.array(item)) for item in arrays
        ]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold an array of numbers for each series ({error}).") from None
    if len(tensors) != series_count:
        raise ValueError(f"{name} must hold an array for each of the {series_count:,} series, not {len(tensors):,}.")
    return [tensor.double() for tensor in tensors]


def _validate_tensor(name: str, values: Tensor, shape: tuple[int, ...]) -> None:
    if values.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {tuple(values.shape)}.")
    if can_read_values(values) and values.isinf().any():
        raise ValueError(f"{name} has an infinite value; use NaN for missing.")
