"""A panel as the input of a fit: groups of channels, split at one time into training and validation rows."""

from bisect import bisect_left
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ...data.tables import Panel, TableOptions
from ...forecasting.covariates.adjustment import remove_covariate_effects
from ...forecasting.covariates.native import drop_native_covariates
from ...forecasting.covariates.public_holidays import add_holiday_covariates
from ...forecasting.groups import SeriesGroups
from ...models import ModelCapabilities, VariateRole
from ...utils.arrays import compute_offsets, concatenate_ranges
from ...utils.digests import compute_digest

MIN_HISTORY = 8
VALIDATION_FRACTION = 0.1
MAX_VALIDATION_HORIZONS, MAX_VALIDATION_STEPS = 20, 500
# The regression runs before training starts, so a larger table with covariates is sampled.
MAX_REGRESSION_VALUES = 2_000_000


class InsufficientDataError(ValueError):
    """No series is long enough for the horizon."""


class FitSeries:
    """The groups that a model trains on. A group is one series, unless the model takes several variates together.

    Args:
        native_covariates: The hashed names of the known covariates that the model takes as features.

    Attributes:
        targets: (total, targets), all groups concatenated. Group i starts at `offsets[i]`.
        values: (total, channels), the model's input: the targets, less the effect of `regression_covariates`, and then
            any covariates in context.
        roles, is_categorical: (channels,).
        lengths: (groups,), the steps up to each group's last value.
        training_lengths, validation_starts: (groups,), as `split_series` returns them.
    """

    def __init__(
        self,
        panel: Panel,
        options: TableOptions,
        horizon: int,
        capabilities: ModelCapabilities,
        native_covariates: Collection[str] = (),
    ) -> None:
        self.horizon, self.season_length = horizon, panel.season_length
        is_in_context, target_count = capabilities.covariates == "in_context", capabilities.variate_count
        if options.multivariate and capabilities.variates == "any":
            group_sizes = panel.keys["id"].value_counts().unique()
            target_count = int(group_sizes[0]) if len(group_sizes) == 1 else 1
        covariates = drop_native_covariates(panel, native_covariates).covariates
        self.regression_covariates = list(covariates.names) if covariates and not is_in_context else []
        self.regression_holidays = [options.holidays] if options.holidays and not is_in_context else []
        self.has_regression = bool(self.regression_covariates or self.regression_holidays)
        if self.has_regression and len(panel.values) > MAX_REGRESSION_VALUES:
            panel = _sample_groups(SeriesGroups(panel, target_count))
        self.channels = SeriesGroups(panel, target_count)
        panel = self.channels.panel
        self.offsets = panel.offsets[::target_count] // target_count
        self.values = self.targets = self._stack_targets(panel.values)
        self.lengths, value_counts = measure_observed_spans(self.targets, self.offsets)
        _validate_length(int(value_counts.max(initial=0)), horizon)
        self.training_lengths, self.validation_starts = split_series(
            panel.timeline.starts[::target_count], panel.timeline.frequency.stride, self.lengths, horizon
        )
        self.roles, self.is_categorical = np.full(target_count, VariateRole.TARGET), np.zeros(target_count, dtype=bool)
        if self.has_regression:
            panel, fit_ends = drop_native_covariates(panel, native_covariates), self.validation_starts
            self.values = self._stack_targets(remove_covariate_effects(panel, options, fit_ends.repeat(target_count)))
        elif is_in_context:
            self._append_covariates(add_holiday_covariates(panel, options.holidays, 0))

    @property
    def typical_length(self) -> int:
        """The median of `training_lengths`, weighted by length."""
        lengths = np.sort(self.training_lengths)
        return int(lengths[np.searchsorted(lengths.cumsum(), lengths.sum() / 2)])

    def _stack_targets(self, values: np.ndarray) -> np.ndarray:
        """Reshape the panel's flat values to (total, targets)."""
        count = self.channels.count
        return SeriesGroups(replace(self.channels.panel, values=values), count).arrays[0].reshape(-1, count)

    def _append_covariates(self, panel: Panel) -> None:
        lengths = np.diff(self.offsets)
        series = np.arange(0, len(panel), self.channels.count).repeat(lengths)
        steps = concatenate_ranges(np.zeros_like(lengths), lengths)
        by_role = {VariateRole.PAST_COVARIATE: panel.past_covariates, VariateRole.KNOWN_COVARIATE: panel.covariates}
        for role, covariates in by_role.items():
            if covariates is not None:
                self.values = np.hstack([self.values, covariates.get_values(series, steps)])
                self.roles = np.append(self.roles, [role] * len(covariates.names))
                self.is_categorical = np.append(self.is_categorical, [c is not None for c in covariates.categories])


def split_series(starts: np.ndarray, stride: int, lengths: np.ndarray, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each series' training length and the first step to validate on, which is its length if there is none.

    Step k of series i has the time `starts[i] + k * stride`. All series stop training at the same time, so that none
    trains on a period in which another is validated. That time holds out as many rows as separate splits would.
    """
    max_steps = max(MAX_VALIDATION_HORIZONS * horizon, MAX_VALIDATION_STEPS)
    separate_lengths = lengths - np.clip((VALIDATION_FRACTION * lengths).astype(np.int64), horizon, max_steps)
    if not (is_long := separate_lengths >= MIN_HISTORY).any():
        return lengths, lengths

    def count_steps_before(time: int) -> np.ndarray:
        return np.clip(-((starts - time) // stride), 0, lengths)

    times = range(int(starts.min()), int((starts + separate_lengths * stride)[is_long].max()))
    training_total = separate_lengths[is_long].sum()
    index = bisect_left(times, training_total, key=lambda time: count_steps_before(time)[is_long].sum())
    training_lengths = count_steps_before(times.start + index)
    # A series that starts near or after the split is validated on its own last rows.
    validation_starts = np.where(training_lengths < MIN_HISTORY, separate_lengths, training_lengths)
    is_validated = (validation_starts >= MIN_HISTORY) & (validation_starts + horizon <= lengths)
    return training_lengths, np.where(is_validated, validation_starts, lengths)


def measure_observed_spans(values: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each series' steps up to its last value, and its number of values. `values` is (total, channels)."""
    observed_indices = np.flatnonzero(~np.isnan(values).all(axis=1))
    cumulative_counts = np.searchsorted(observed_indices, offsets)
    counts = np.diff(cumulative_counts)
    return np.where(counts > 0, np.append(0, observed_indices + 1)[cumulative_counts[1:]] - offsets[:-1], 0), counts


def truncate_panel(panel: Panel, lengths: np.ndarray) -> Panel:
    """Return the panel with only the first `lengths[i]` steps of each series."""
    values = panel.values[concatenate_ranges(panel.offsets[:-1], lengths)]
    return replace(panel, values=values, offsets=compute_offsets(lengths))


def compute_panel_digest(panel: Panel) -> str:
    """Hash everything that a fit learns from, regardless of file and column names."""
    arrays = [panel.values, panel.offsets, panel.timeline.starts]
    for covariates in filter(None, (panel.covariates, panel.past_covariates, panel.static_covariates)):
        arrays += [covariates.values, covariates.starts]
    return compute_digest(f"{panel.freq} {panel.season_length}", *(array.tobytes() for array in arrays))


def _validate_length(max_value_count: int, horizon: int) -> None:
    if max_value_count < (required_count := 2 * horizon + MIN_HISTORY):
        max_horizon = (max_value_count - MIN_HISTORY) // 2
        advice = f"Choose a horizon of at most {max_horizon:,}" if max_horizon > 0 else "Add rows"
        raise InsufficientDataError(
            f"Too little data: a fit at horizon={horizon:,} needs a series of at least {required_count:,} values "
            f"({MIN_HISTORY} of context, {horizon:,} to train on and {horizon:,} to validate on), and the longest has "
            f"{max_value_count:,}. {advice}, or forecast with a pretrained model, which needs no fit."
        )


def _sample_groups(channels: SeriesGroups) -> Panel:
    sizes = channels.panel.lengths[:: channels.count] * channels.count
    order = np.random.default_rng(0).permutation(len(sizes))
    group_count = np.searchsorted(sizes[order].cumsum(), MAX_REGRESSION_VALUES) + 1
    return channels.panel.select(channels.get_members(np.sort(order[:group_count])))
