"""`Forecaster`: the one path from a panel to forecasts, for any model and any cutoffs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
from scipy.special import ndtri

from ..data.tables import NoValidSeriesError, Panel, TableOptions
from ..models import Ensemble, Forecast, ForecastModel, ForecastRequest, SeriesError
from ..models.histories import compute_fallback_std, compute_lower_bounds
from ..utils.arrays import compute_offsets, concatenate_ranges
from ..utils.messages import warn_user
from ..utils.progress import show_progress
from .covariates.adjustment import MAX_HISTORY_LENGTH, CovariateRegression
from .covariates.in_context import add_covariate_rows
from .covariates.native import (
    NativeCovariates,
    distribute_options,
    drop_native_covariates,
    get_fitted_columns,
    validate_covariate_support,
    validate_required_covariates,
)
from .covariates.public_holidays import add_holiday_covariates
from .covariates.shared_fits import choose_fit_ends, find_stale_fits, round_to_refit_points
from .groups import SeriesGroups
from .intermittent import correct_intermittent_forecasts, count_in_history
from .limits import validate_horizon, validate_result_size
from .pooling import estimate_pooled_std
from .tails import compute_quantiles, compute_tail_factors
from .validation import iter_validation_failures

DEFAULT_LEVELS = (0.1, 0.5, 0.9)

# Takes a request, the panel's group for each of its groups, and the panel's step at which each of them starts.
_Predict = Callable[[ForecastRequest, np.ndarray, np.ndarray], Forecast]


def clip_quantile_levels(levels: Iterable[float], models: Iterable[ForecastModel]) -> tuple[float, ...]:
    """Clip `levels` to the native range of every probabilistic model. Return none if all are point models."""
    if not (native := [own for model in models if (own := model.capabilities.quantile_levels)]):
        return ()
    return tuple(np.unique(np.clip([*levels], max(map(min, native)), min(map(max, native))).round(7)).tolist())


class Forecaster:
    """A model bound to a panel, with its season, groups, covariates and options.

    Its methods take pairs: `series[i]` is an index into the panel, and `cutoffs[i]` is the number of that series'
    steps that forecast i may read.
    """

    def __init__(self, model: ForecastModel, panel: Panel, options: TableOptions) -> None:
        self.model, self.panel, self.options = model.with_season(panel.season_length), panel, options
        self.capabilities = capabilities = self.model.capabilities
        self.context = min(options.context_length or capabilities.context_length, capabilities.context_length)
        self.groups = SeriesGroups(panel, capabilities.variate_count, options.multivariate)
        self._native = NativeCovariates(self.groups, model.config)
        # Each member of an ensemble takes covariates and groups in its own way.
        members = list(getattr(self.model, "members", ()))
        member_options = distribute_options(options, members)
        self._members = [Forecaster(member, panel, own) for member, own in zip(members, member_options, strict=True)]
        if not members:
            validate_covariate_support(model.config, panel, options)
            validate_required_covariates(model.config, panel, options)

    @property
    def levels(self) -> tuple[float, ...]:
        """The requested quantile levels; by default `DEFAULT_LEVELS`, clipped to the model's range."""
        if self.options.quantile_levels is not None:
            return self.options.quantile_levels
        return clip_quantile_levels(DEFAULT_LEVELS, [self.model])

    def validate_series(self, series: np.ndarray, cutoffs: np.ndarray, horizon: int) -> np.ndarray:
        """Return a mask of the valid pairs. An invalid one raises, or warns if `on_error` is "skip"."""
        is_valid = np.ones(len(series), dtype=bool)
        for is_invalid, reason in self._iter_failures(series, cutoffs, horizon):
            if self.options.on_error != "skip":
                raise ValueError(f"{reason} To leave out such series, set on_error to skip.")
            skipped, is_valid = np.unique(series[is_invalid & is_valid]), is_valid & ~is_invalid
            if not is_valid.any():
                raise NoValidSeriesError(f"No series can be forecast. {reason}")
            if len(skipped):
                warn_user(f"Skipped {len(skipped):,} series: {self.panel.format_names(skipped)}. {reason}")
        return is_valid

    def find_valid_pairs(self, series: np.ndarray, cutoffs: np.ndarray, horizon: int) -> np.ndarray:
        """Return the mask of `validate_series`, without an error or a warning."""
        is_valid = np.ones(len(series), dtype=bool)
        for is_invalid, _ in self._iter_failures(series, cutoffs, horizon):
            is_valid &= ~is_invalid
        return is_valid

    def find_intermittent(self, series: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
        """Return a mask of the pairs whose context has at least as many zeros as other values."""
        zeros, missing = (
            count_in_history(flags, self.panel, series, cutoffs, self.context)
            for flags in (self.panel.values == 0, np.isnan(self.panel.values))
        )
        return 2 * zeros >= np.minimum(cutoffs, self.context) - missing

    def predict_at_cutoffs(
        self,
        series: np.ndarray,
        cutoffs: np.ndarray,
        horizon: int,
        levels: Sequence[float] | None = None,
        share_fits: bool = False,
    ) -> Forecast:
        """Return a (pairs, horizon) forecast. Only known covariates are read after a pair's cutoff.

        Args:
            levels: By default `self.levels`; empty for no quantiles. Those outside the model's range are extrapolated.
            share_fits: For rolling forecasts from many origins. The covariate regression, and the encoding of
                categories in shared passes, are refitted only when the history has grown by a quarter or the fit is
                stale (`find_stale_fits`). No series borrows a scale from the others.
        """
        series, cutoffs = np.asarray(series), np.asarray(cutoffs)
        levels = sorted(self.levels if levels is None else levels)
        validate_horizon(horizon)
        validate_result_size(len(series), horizon, len(levels))
        native_levels, model_levels = self.capabilities.quantile_levels, levels
        if native_levels and not self.capabilities.supports_any_quantile_level:
            model_levels = list(clip_quantile_levels(levels, [self.model]))
        if needs_tails := not np.isin(np.round(levels, 7), np.round(model_levels, 7)).all():
            model_levels = list(clip_quantile_levels([0, 0.5, 1, *levels], [self.model]))

        forecast, needs_clamp = self._predict_pairs(series, cutoffs, horizon, model_levels, share_fits)
        if not levels or forecast.quantiles is None:
            forecast = replace(forecast, quantiles=None, quantile_levels=None)
        else:
            quantiles = forecast.quantiles
            if needs_tails:
                tail_factors = compute_tail_factors(cutoffs)[:, None, None]
                quantiles, needs_clamp = compute_quantiles(quantiles, model_levels, levels, tail_factors), True
            if not share_fits:
                short, std = self.estimate_short_history_std(series, cutoffs, horizon)
                quantiles[short] = forecast.point[short, :, None] + std[..., None] * ndtri(levels)
                needs_clamp |= len(short) > 0
            forecast = replace(forecast, quantiles=quantiles, quantile_levels=levels)
        if needs_clamp:
            forecast = self.clamp_forecast(forecast, series, cutoffs)
        if self.options.point == "mean":
            return replace(forecast, point=forecast.mean)
        if self.options.point == "auto" and (is_intermittent := self.find_intermittent(series, cutoffs)).any():
            return replace(forecast, point=np.where(is_intermittent[:, None], forecast.mean, forecast.point))
        return forecast

    def estimate_short_history_std(
        self, series: np.ndarray, cutoffs: np.ndarray, horizon: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the pairs whose context is short and constant, and a (those, horizon) error scale.

        The scale is borrowed from the table's other series, or else follows from the series' level.
        """
        fallback = compute_fallback_std(self.panel.values, self.panel.offsets, series, cutoffs, self.context)
        short = np.flatnonzero(fallback)
        std = fallback[short, None] * np.sqrt(np.arange(1, horizon + 1))
        if len(short):
            pooled = estimate_pooled_std(self.panel, series[short], cutoffs[short], horizon)
            std = np.where(np.isnan(pooled), std, pooled)
        return short, std

    def clamp_forecast(self, forecast: Forecast, series: np.ndarray, cutoffs: np.ndarray) -> Forecast:
        """Apply the `non_negative` option to a forecast that was changed after the model's own clamp."""
        histories = self.panel.values, self.panel.offsets, series, cutoffs
        bounds = compute_lower_bounds(*histories, self.context, self.options.non_negative)
        return map_forecasts(lambda array: np.maximum(array.T, bounds).T, forecast)

    def _iter_failures(
        self, series: np.ndarray, cutoffs: np.ndarray, horizon: int
    ) -> Iterator[tuple[np.ndarray, str]]:
        """A pair fails if any series of its group does."""
        groups, cutoffs = self.groups.locate_pairs(series, cutoffs)
        sizes = self.groups.sizes[groups]
        members = self.groups.panel, self.groups.get_members(groups), cutoffs.repeat(sizes)
        for is_invalid, reason in iter_validation_failures(*members, horizon, self.context):
            yield np.logical_or.reduceat(is_invalid, compute_offsets(sizes)[:-1]), reason

    def _predict_pairs(
        self, series: np.ndarray, cutoffs: np.ndarray, horizon: int, levels: list[float], share_fits: bool
    ) -> tuple[Forecast, bool]:
        """Return the forecast at the model's `levels`, and whether it still needs the clamp at zero."""
        options, config = self.options, self.model.config
        if self._members:
            forecasts = [
                member._predict_pairs(
                    series, cutoffs, horizon, levels if member.capabilities.quantile_levels else [], share_fits
                )[0]
                for member in self._members
            ]
            if not levels:
                forecasts = [replace(each, quantiles=None, quantile_levels=None) for each in forecasts]
            ensemble = cast(Ensemble, self.model)
            ensemble.validate_quantile_levels(levels or None)
            return ensemble.combine_forecasts(forecasts), True
        if self.panel.covariates or options.holidays:
            for _, reason in self._iter_failures(series, cutoffs, horizon):
                raise ValueError(reason)
        fitted_covariates = get_fitted_columns(config, "covariates")
        panel = drop_native_covariates(self.groups.panel, fitted_covariates)
        panel = add_holiday_covariates(panel, options.holidays, horizon)
        groups, group_cutoffs, result_rows = self.groups.merge_pairs(series, cutoffs)
        fit_ends = self._select_fit_ends(panel, groups, group_cutoffs, horizon, share_fits)
        # An earlier encoding gains nothing where no pass is shared, and a later context may not include its steps.
        can_share = (group_cutoffs <= self.context) & (
            self.capabilities.supports_prefix_sharing and horizon <= self.capabilities.max_direct_horizon
        )
        request = ForecastRequest(
            values=panel.values,
            offsets=panel.offsets,
            group_offsets=self.groups.offsets,
            groups=groups,
            cutoffs=group_cutoffs,
            encoding_ends=np.where(can_share, fit_ends, group_cutoffs),
            horizon=horizon,
            quantile_levels=levels or None,
            context_length=options.context_length,
            non_negative=options.non_negative,
            batch_size=options.batch_size,
            features=self._native.make_reader(groups, group_cutoffs),
        )
        is_in_context = self.capabilities.covariates == "in_context"
        is_adjusted = bool(panel.covariates and len(series)) and (
            not is_in_context or getattr(config, "average_with_regression", False)
        )
        is_direct, forecasts = is_in_context or not is_adjusted, []
        with show_progress(len(groups) * (is_direct + is_adjusted)) as progress:
            predict = partial(self._predict_request, panel, progress)
            if is_direct:
                all_groups = np.arange(len(self.groups.sizes))
                forecasts.append(predict(request, all_groups, np.zeros_like(all_groups)))
            if is_adjusted:
                regression = CovariateRegression(panel, options.context_length)
                forecasts.append(self._predict_adjusted(predict, request, regression, fit_ends))
        if len(forecasts) > 1:
            forecasts = [map_forecasts(lambda direct, adjusted: (direct + adjusted) / 2, *forecasts)]
        forecast = map_forecasts(lambda array: array[result_rows], *forecasts)
        has_trained_levels = self.capabilities.quantile_levels and not self.capabilities.supports_any_quantile_level
        if has_trained_levels and not fitted_covariates:
            rows = self.groups.get_members(groups)[result_rows]
            row_cutoffs = group_cutoffs.repeat(self.groups.sizes[groups])[result_rows]
            forecast = correct_intermittent_forecasts(forecast, panel, rows, row_cutoffs, self.context)
        return forecast, is_adjusted

    def _select_fit_ends(
        self, panel: Panel, groups: np.ndarray, cutoffs: np.ndarray, horizon: int, share_fits: bool
    ) -> np.ndarray:
        """Return the step before which each forecast's regression is fitted, and its categories are encoded."""
        if not (panel.covariates or panel.past_covariates):
            return cutoffs
        stride, history_length = self.capabilities.prefix_stride, self.options.context_length or MAX_HISTORY_LENGTH
        ends = round_to_refit_points(cutoffs) if share_fits else choose_fit_ends(groups, cutoffs, stride, self.context)
        if len(earlier := np.flatnonzero(ends < cutoffs)):
            series = self.groups.get_members(groups[earlier])
            indices = earlier.repeat(self.groups.sizes[groups[earlier]])
            stale = indices[find_stale_fits(panel, series, cutoffs[indices], ends[indices], horizon, history_length)]
            ends[stale] = cutoffs[stale]
        return ends

    def _predict_request(
        self,
        panel: Panel,
        progress: Callable[[int], object],
        request: ForecastRequest,
        groups: np.ndarray,
        first_steps: np.ndarray,
    ) -> Forecast:
        if self.capabilities.covariates == "in_context" and (panel.covariates or panel.past_covariates):
            request = add_covariate_rows(request, panel, self.groups.offsets[groups], first_steps)
        try:
            return self.model.predict(request, progress)
        except SeriesError as error:
            names = self.panel.format_names(self.groups.get_members(groups[[error.series]]))
            raise ValueError(f"Series {names} {error.problem}.") from None

    def _predict_adjusted(
        self, predict: _Predict, request: ForecastRequest, regression: CovariateRegression, fit_ends: np.ndarray
    ) -> Forecast:
        """Forecast each series with its covariates' effect removed, and restore the effect over the horizon."""
        (groups, fit_ends), fit_indices = np.unique([request.groups, fit_ends], axis=1, return_inverse=True)
        sizes, first_steps = self.groups.sizes[groups], regression.get_first_steps(fit_ends)
        end_steps, counts = np.zeros_like(fit_ends), np.bincount(fit_indices)
        np.maximum.at(end_steps, fit_indices, request.cutoffs + request.horizon)
        by_fit, fit_offsets = np.argsort(fit_indices, kind="stable"), compute_offsets(counts)
        result_offsets, parts, result_rows = compute_offsets(sizes[fit_indices]), [], []
        for fits in regression.iter_batches(fit_ends, end_steps, sizes.max()):
            width = (end_steps - first_steps)[fits].max()
            members, member_fit_ends = self.groups.get_members(groups[fits]), fit_ends[fits].repeat(sizes[fits])
            adjusted, effect = regression.adjust_series(members, member_fit_ends, width)
            indices = by_fit[concatenate_ranges(fit_offsets[fits], counts[fits])]
            batch = replace(
                request,
                values=adjusted.ravel(),
                offsets=np.arange(len(members) + 1) * width,
                group_offsets=compute_offsets(sizes[fits]),
                roles=None,  # type: ignore[arg-type]
                is_categorical=None,  # type: ignore[arg-type]
                groups=np.arange(len(fits)).repeat(counts[fits]),
                cutoffs=request.cutoffs[indices] - first_steps[fit_indices[indices]],
                encoding_ends=cast(np.ndarray, request.encoding_ends)[indices] - first_steps[fit_indices[indices]],
                non_negative="no",
                features=self._native.make_reader(request.groups[indices], request.cutoffs[indices]),
            )
            steps = batch.cutoffs[batch.target_forecasts, None] + np.arange(request.horizon)
            restore = effect.select(batch.target_rows[:, None], steps).restore
            parts.append(map_forecasts(restore, predict(batch, groups[fits], first_steps[fits])))
            result_rows.append(concatenate_ranges(result_offsets[indices], sizes[fit_indices[indices]]))
        order = np.argsort(np.concatenate(result_rows))
        return map_forecasts(lambda *arrays: np.concatenate(arrays)[order], *parts)


def map_forecasts(function: Callable[..., np.ndarray], first: Forecast, *others: Forecast) -> Forecast:
    """Apply `function` to the points, the means and the quantiles of these forecasts."""
    point, mean = (function(*(getattr(each, name) for each in (first, *others))) for name in ("point", "mean"))
    quantiles = None if first.quantiles is None else function(*(each.quantiles for each in (first, *others)))
    return Forecast(point, mean, quantiles, first.quantile_levels)
