"""A fit's validation windows, and a model's scores on them."""

from typing import NamedTuple

import numpy as np

from ...checkpoints import load
from ...data.scales import compute_history_scales
from ...data.tables import TableOptions
from ...evaluation.metrics import score
from ...forecasting.covariates.native import NativeCovariates
from ...models import Forecast, ForecastRequest, TsfmConfig, TsfmPreTrainedModel
from ...utils.arrays import compute_offsets, concatenate_ranges
from .series import FitSeries

MIN_BASELINE_ERROR = 1e-6


class ValidationSize(NamedTuple):
    """The maximum numbers of groups and windows, the context of the first cutoff, and the steps between cutoffs."""

    group_count: int
    window_count: int
    history_length: int
    stride: int = 1


class ValidationSet:
    """Both scores are divided by MASE's scale, so that all series count equally and no value of the table shows."""

    def __init__(self, data: FitSeries, options: TableOptions, config: TsfmConfig, size: ValidationSize) -> None:
        horizon, self.uses_mean = data.horizon, options.point == "mean"
        context_length = min(options.context_length or size.history_length, size.history_length)
        sampled_groups, scales = _sample_scaled_groups(data, size.group_count)
        groups, cutoffs = _sample_cutoffs(data, sampled_groups, size)

        # Each group is truncated at one step for all its cutoffs, which a causal model serves in one forward pass.
        first_steps = np.maximum(
            data.validation_starts[sampled_groups] - max(context_length, 4 * data.season_length), 0
        )
        starts, lengths = data.offsets[sampled_groups] + first_steps, data.lengths[sampled_groups] - first_steps
        indices, offsets = concatenate_ranges(starts, lengths), compute_offsets(lengths)
        targets, target_count = data.targets[indices], data.channels.count
        values, steps = data.values[indices], cutoffs - first_steps[groups]
        origins = offsets[groups] + steps
        counts = np.vstack([np.zeros(target_count), (~np.isnan(values[:, :target_count])).cumsum(axis=0)])
        has_context = (counts[origins] > counts[origins - np.minimum(steps, context_length)]).all(axis=1)
        is_valid = has_context & (counts[origins + horizon] > counts[origins]).any(axis=1)
        if not is_valid.any():
            raise ValueError(
                f"Too little data: no validation window has a value among its horizon={horizon:,} steps and one in "
                f"the {context_length:,} before them. Fill the gaps in the latest rows, or add rows."
            )
        groups, cutoffs, steps, origins = (array[is_valid] for array in (groups, cutoffs, steps, origins))
        self.scales = scales[groups].reshape(-1, 1)

        def build_request(values: np.ndarray, **fields: object) -> tuple[ForecastRequest, np.ndarray]:
            """Return a request for (total, channels) `values`, and its actual values (windows * targets, horizon)."""
            channel_count = values.shape[1]
            row_lengths = lengths.repeat(channel_count)
            channel_indices = np.tile(np.arange(channel_count), len(lengths)).repeat(row_lengths)
            request = ForecastRequest(
                values=values[concatenate_ranges(offsets[:-1].repeat(channel_count), row_lengths), channel_indices],
                offsets=compute_offsets(row_lengths),
                group_offsets=np.arange(len(lengths) + 1) * channel_count,
                roles=np.tile(data.roles[:channel_count], len(lengths)),
                is_categorical=np.tile(data.is_categorical[:channel_count], len(lengths)),
                groups=groups,
                cutoffs=steps,
                horizon=horizon,
                **fields,  # type: ignore[arg-type]
            )
            actual = values[origins[:, None] + np.arange(horizon), :target_count]
            return request, actual.swapaxes(1, 2).reshape(-1, horizon)

        self.request, self.actual = build_request(
            values,
            context_length=options.context_length,
            non_negative="no" if data.has_regression else options.non_negative,
            features=NativeCovariates(data.channels, config).make_reader(sampled_groups[groups], cutoffs),
        )
        request, actual = build_request(targets, quantile_levels=config.quantile_levels or [0.5])
        seasonal_naive = load("seasonal-naive", device="cpu").with_season(data.season_length)
        self.baseline_scores = self._score_forecast(actual, seasonal_naive.predict(request))

    def __len__(self) -> int:
        return len(self.request.groups)

    def score_model(self, model: TsfmPreTrainedModel) -> dict[str, float]:
        scores = self._score_forecast(self.actual, model.predict(self.request))
        ratios = {name: value / max(self.baseline_scores[name], MIN_BASELINE_ERROR) for name, value in scores.items()}
        return scores | {"relative_mae": ratios["mase"], "relative_crps": ratios["crps"]}

    def _score_forecast(self, actual: np.ndarray, forecast: Forecast) -> dict[str, float]:
        point = forecast.mean if self.uses_mean else forecast.point
        quantiles = None if forecast.quantiles is None else forecast.quantiles / self.scales[..., None]
        scores = score(actual / self.scales, point / self.scales, quantiles, forecast.quantile_levels)
        return {"mase": scores["mae"], "crps": scores["crps"]}


def _sample_scaled_groups(data: FitSeries, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a sample of the groups that have validation rows and a scale, and their (groups, targets) scales."""
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(data.validation_starts < data.lengths))
    for start in range(0, len(shuffled), 4 * max_count):
        groups = shuffled[start : start + 4 * max_count]
        sample = data.channels.panel.select(data.channels.get_members(groups))
        ends = data.validation_starts[groups].repeat(data.channels.count)
        seasonal, stepwise = (
            compute_history_scales(sample.values, sample.offsets, np.arange(len(sample)), ends, lag).absolute
            for lag in (data.season_length, 1)
        )
        # A history that repeats exactly has no seasonal error.
        scales = np.where(seasonal > 0, seasonal, stepwise).reshape(len(groups), -1)
        if len(indices := np.flatnonzero((scales > 0).any(axis=1))[:max_count]):
            return groups[indices], np.where(scales > 0, scales, np.inf)[indices]
    raise ValueError(
        "Every series that is long enough to validate on is constant before its validation rows, so there is nothing "
        "to learn. Forecast this table with model='naive', or check its freq."
    )


def _sample_cutoffs(data: FitSeries, groups: np.ndarray, size: ValidationSize) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of an index into `groups` and a cutoff, jittered so that they cover all phases of a season."""
    last_cutoffs, count = data.lengths[groups, None] - data.horizon, max(size.window_count // len(groups), 1)
    capacities = (last_cutoffs - data.validation_starts[groups, None]) // size.stride + 1
    fractions = (np.arange(count) + np.random.default_rng(0).random((len(groups), count))) / count
    cutoffs = last_cutoffs - size.stride * (fractions * capacities).astype(np.int64)
    indices, cutoffs = np.unique([np.arange(len(groups)).repeat(count), cutoffs.ravel()], axis=1)
    return indices, cutoffs
