"""Inference on arrays for every model: batching, decoding, quantile levels and the clamp at zero."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from .backend import BackendMixin
from .capabilities import ModelCapabilities
from .configuration_base import TsfmConfig
from .context_windows import ContextWindows, iter_context_windows
from .features import (
    FeatureArrays,
    FeatureReader,
    Features,
    make_feature_reader,
    parse_feature_arrays,
    validate_takes_features,
)
from .histories import compute_fallback_std, compute_lower_bounds
from .outputs import Forecast, ForwardResult, Prediction
from .quantiles import extend_quantile_offsets, fix_quantile_crossing, interpolate_quantiles, validate_levels
from .request import MAX_HORIZON, ForecastRequest, VariateRole, validate_count, validate_indices
from .scaling import get_widest_float_dtype
from .series_arrays import SeriesInput, append_covariate_rows, flatten_series, split_channels

# Activations of about this many values fit a CPU's cache. An accelerator needs larger batches.
CPU_BATCH_VALUES = 1280 * 512
ACCELERATOR_BATCH_VALUES = 64 * CPU_BATCH_VALUES

ProgressCallback = Callable[[int], object]


class ForecastMixin(BackendMixin):
    """`predict`, and its wrappers for arrays. A network supplies `_forward_window`, or overrides `_predict`."""

    config: TsfmConfig

    @property
    def capabilities(self) -> ModelCapabilities:
        return self.config.capabilities

    @property
    def joins_channels(self) -> bool:
        """Whether the network reads all variates of a group in one forward pass."""
        return self.capabilities.variates == "any"

    def with_season(self, season_length: int) -> Self:
        """Return the model to use on data with this season length. A network needs no such setting."""
        return self

    def forecast(
        self,
        series: SeriesInput,
        horizon: int | None = None,
        quantile_levels: Sequence[float] | None = None,
        context_length: int | None = None,
        non_negative: str = "auto",
        past_features: FeatureArrays = None,
        future_features: FeatureArrays = None,
        static_features: FeatureArrays = None,
        batch_size: int | None = None,
    ) -> Forecast:
        """Forecast each series from its end.

        Args:
            series: A list of (time,) or (time, channels) arrays or tensors of any lengths, or one batch array.
                NaN is missing.
            horizon: The number of steps to forecast; by default the model's `prediction_length`.
            quantile_levels: By default the model's native levels. Levels between those are interpolated.
            context_length: The maximum number of past steps to read; by default the model's.
            non_negative: `auto` clamps a forecast at zero if its context has no negative value; or `yes`, or `no`.
            past_features: For a model that takes covariates, a (time, covariates) array for each series: the known
                covariates, then the past ones.
            future_features: A (steps, known covariates) array for each series, for at least the horizon.
            static_features: A (static covariates,) array for each series.
            batch_size: The maximum number of series in a forward pass.
        """
        values, offsets = flatten_series(series)
        horizon = validate_count("horizon", self.config.prediction_length if horizon is None else horizon, MAX_HORIZON)
        lengths, covariates = np.diff(offsets), (past_features, future_features, static_features)
        if all(arrays is None for arrays in covariates):
            rows = split_channels(values, offsets)
        elif self.capabilities.covariates == "in_context":
            rows = append_covariate_rows(
                values, offsets, *parse_feature_arrays(covariates, lengths, horizon, None)[:2]
            )
        else:
            validate_takes_features(self.config)
            arrays = parse_feature_arrays(covariates, lengths, horizon, self.config.feature_counts)
            rows = split_channels(values, offsets) | {"features": make_feature_reader(*arrays)}
        request = ForecastRequest(
            **rows,
            groups=np.arange(len(lengths)),
            cutoffs=lengths,
            horizon=horizon,
            quantile_levels=quantile_levels,
            context_length=context_length,
            non_negative=non_negative,
            batch_size=batch_size,
        )
        return _stack_channels(self.predict(request), values.shape[1:])

    def forecast_at(
        self,
        values: np.ndarray,
        offsets: np.ndarray,
        series: np.ndarray,
        cutoffs: np.ndarray,
        horizon: int,
        quantile_levels: Sequence[float] | None = None,
        context_length: int | None = None,
        non_negative: str = "auto",
        progress: ProgressCallback | None = None,
        features: FeatureReader | None = None,
        batch_size: int | None = None,
    ) -> Forecast:
        """Forecast series `series[i]` from its first `cutoffs[i]` steps, for each i.

        `values` is all series concatenated, (total,) or (total, channels). See `ForecastRequest` for the rest.
        """
        values = np.asarray(values, dtype=np.float64)
        request = ForecastRequest(
            **split_channels(values, offsets),
            groups=validate_indices("series", series, len(offsets) - 1),
            cutoffs=cutoffs,
            horizon=horizon,
            quantile_levels=quantile_levels,
            context_length=context_length,
            non_negative=non_negative,
            batch_size=batch_size,
            features=features,
        )
        return _stack_channels(self.predict(request, progress), values.shape[1:])

    def predict(self, request: ForecastRequest, progress: ProgressCallback | None = None) -> Forecast:
        """Return a forecast with a row for each target of each requested group: (`request.target_rows`, horizon).

        `progress` is called with the number of requested forecasts that have been completed since its last call.
        """
        levels = self.validate_quantile_levels(request.quantile_levels)
        self._validate_request(request)
        context_length = min(self.config.context_length, request.context_length or self.config.context_length)
        layouts = list(iter_context_windows(request, context_length, self.joins_channels))
        histories = request.values, request.offsets, request.target_rows, request.cutoffs[request.target_forecasts]
        lower_bounds = torch.from_numpy(compute_lower_bounds(*histories, context_length, request.non_negative))
        fallback_std = torch.from_numpy(compute_fallback_std(*histories, context_length))
        # The point, the mean and each level are contiguous, so that they become a table's columns without a copy.
        results = np.empty((2 + len(levels or ()), len(lower_bounds), request.horizon))
        target_counts, completed = request.role_counts[:, VariateRole.TARGET], 1e-3
        with torch.inference_mode(), evaluation_mode(self):
            for indices, outputs in self._iter_outputs(layouts, request.horizon, levels):
                if not outputs.sum().isfinite():
                    raise ValueError("The model's forecast is not finite: its weights are damaged or have diverged.")
                rows = torch.from_numpy(indices)
                if levels and fallback_std[rows].any():
                    _widen_to_random_walk(outputs, fallback_std[rows], levels)
                torch.from_numpy(results).index_copy_(1, rows, outputs.clamp_(min=lower_bounds[rows, None]))
                if progress is not None:
                    previous = int(completed)
                    completed += (1 / target_counts[request.target_forecasts[indices]]).sum()
                    progress(int(completed) - previous)
        return Forecast(results[0], results[1], np.moveaxis(results[2:], 0, -1) if levels else None, levels)

    def validate_quantile_levels(self, quantile_levels: Sequence[float] | None) -> list[float] | None:
        """Return the requested levels in order, or by default the native ones."""
        if quantile_levels is None:
            return None if self.config.quantile_levels is None else list(self.config.quantile_levels)
        levels = sorted(validate_levels(quantile_levels))
        native_levels = self._get_native_levels(levels)
        if native_levels is None:
            raise ValueError("This is a point model: it has no quantiles, so leave quantile_levels out.")
        if outside := [level for level in levels if not native_levels[0] <= level <= native_levels[-1]]:
            raise ValueError(
                f"The quantile level {outside[0]} is outside the model's range, {native_levels[0]} to "
                f"{native_levels[-1]}. Choose levels inside it, or forecast a table with hf_tsfm.forecast."
            )
        return levels

    def _forward_window(self, past: Tensor, future: Tensor | None, features: Features | None) -> ForwardResult:
        """Run one forward pass over (batch, channels, time) in the input's units, with a loss if `future` is given."""
        raise NotImplementedError

    def _get_activations_per_step(self) -> float:
        """Return the approximate activation width for each step of context, which sizes the batches."""
        return 8

    def _predict(
        self, windows: ContextWindows, horizon: int, levels: Sequence[float] | None
    ) -> Iterator[tuple[np.ndarray, Prediction]]:
        """Yield the window indices of each batch, and its (batch, steps, targets) prediction at the native `levels`.

        After `prediction_length` steps, the network reads its own point forecasts.
        """
        config, device = self.config, next(self.parameters()).device
        read_features = windows.request.features
        sizes = np.full(len(windows), (config.context_length + horizon) * len(windows.roles))

        def predict_batch(indices: np.ndarray) -> Prediction:
            batch = windows[indices]
            past = batch.to_padded_tensor()
            # Centering first keeps the detail of a high level on devices without float64.
            center = past.nanmean(-1, keepdim=True) * (config.scaling != "none")
            past = (past - center).to(device, get_widest_float_dtype(device))
            predictions: list[Prediction] = []
            for step in range(0, horizon, config.prediction_length):
                if predictions:
                    past = torch.cat([past, predictions[-1].point.mT], dim=-1)[..., -config.context_length :]
                features = None
                if read_features is not None:
                    tensors = Features.from_reader(
                        read_features, batch.forecast_indices, step - batch.gap_lengths, config
                    )
                    features = Features(*(tensor.to(past.dtype) for tensor in tensors))
                predictions.append(self.backend.run(self._forward_window, past, None, features).prediction)
            points, means, (spread, *_) = zip(*predictions, strict=True)
            return Prediction(torch.cat(points, dim=1), torch.cat(means, dim=1), spread).shift(center.mT)

        budget = int(get_batch_budget(device) / self._get_activations_per_step())
        return self.backend.map_batches(predict_batch, windows.iter_batches(sizes, budget))

    def _get_native_levels(self, levels: Sequence[float] | None) -> Sequence[float] | None:
        """Return the levels that the model computes in order to give the requested `levels`."""
        if levels is not None and self.capabilities.supports_any_quantile_level:
            return sorted({0.5, *levels})
        return self.config.quantile_levels

    def _validate_request(self, request: ForecastRequest) -> None:
        if request.features is not None:
            validate_takes_features(self.config)
        if self.capabilities.covariates != "in_context" and request.role_counts[:, 1:].any():
            raise ValueError(
                f"roles marks covariates, but this model ({self.config.model_type}) takes none in context. "
                "Leave those rows out, or use a model that does, such as amazon/chronos-2."
            )
        if self.config.num_input_channels > 1:
            for count in np.unique(request.role_counts[:, VariateRole.TARGET]).tolist():
                self._validate_channel_count(count)

    def _validate_channel_count(self, count: int) -> None:
        if self.config.num_input_channels not in (1, count):
            raise ValueError(f"This model takes {self.config.num_input_channels} channels, not {count}.")

    def _iter_outputs(
        self, layouts: list[ContextWindows], horizon: int, levels: list[float] | None
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield result row indices with their (point, mean and levels, rows, horizon) in float64 on the CPU.

        A context that ends before its cutoff is forecast across the gap.
        """
        native_levels = self._get_native_levels(levels)
        for windows in layouts:
            for gap in np.unique(windows.gap_lengths).tolist():
                subset, steps = windows[np.flatnonzero(windows.gap_lengths == gap)], slice(gap, gap + horizon)
                for indices, (point, mean, spread) in self._predict(subset, steps.stop, native_levels):
                    outputs = [point[:, steps], mean[:, steps]]
                    if spread is not None and native_levels is not None and levels is not None:
                        spread = fix_quantile_crossing(spread[:, : steps.stop], native_levels)
                        if spread.shape[1] < steps.stop:
                            spread = fix_quantile_crossing(extend_quantile_offsets(spread, steps.stop), native_levels)
                        spread = interpolate_quantiles(spread[:, steps], native_levels, levels)
                        outputs.extend(outputs[0] + spread.movedim(-1, 0))
                    rows = subset.result_indices[indices, None] + np.arange(subset.target_count)
                    yield rows.ravel(), torch.stack(outputs).mT.flatten(1, 2).cpu().double()


def _widen_to_random_walk(outputs: Tensor, std: Tensor, levels: list[float]) -> None:
    """Widen the quantiles of (point, mean and levels, rows, steps) to at least those of a normal random walk."""
    scores = torch.special.ndtri(outputs.new_tensor(levels))[:, None, None]
    bounds = outputs[0] + scores * std[:, None] * torch.arange(1, outputs.shape[-1] + 1).sqrt()
    outputs[2:] = torch.where(scores > 0, outputs[2:].maximum(bounds), outputs[2:].minimum(bounds))


def _stack_channels(forecast: Forecast, channel_shape: tuple[int, ...]) -> Forecast:
    """Reshape (series × channels, horizon) to (series, horizon, channels), if the input had a channel axis."""
    if not channel_shape:
        return forecast
    arrays: list[Any] = [
        None if array is None else array.reshape(-1, *channel_shape, *array.shape[1:]).swapaxes(1, 2)
        for array in (forecast.point, forecast.mean, forecast.quantiles)
    ]
    return Forecast(arrays[0], arrays[1], arrays[2], forecast.quantile_levels)


def get_batch_budget(device: torch.device) -> int:
    return CPU_BATCH_VALUES if device.type == "cpu" else ACCELERATOR_BATCH_VALUES


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    training_modules = [module for module in model.modules() if module.training]
    for module in training_modules:
        module.training = False
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True
