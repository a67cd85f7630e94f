"""Covariate adjustment of a panel: remove the regression's effect from each series, in batches of bounded size."""

from collections.abc import Iterator

import numpy as np

from ...data.tables import Panel, TableOptions
from ...utils.arrays import concatenate_ranges
from .public_holidays import add_holiday_covariates
from .regression import MAX_INDICATOR_COUNT, CovariateEffect, estimate_covariate_effect
from .terms import SPLINE_TERM_COUNT

MAX_TERM_COUNT = 1_000
MAX_HISTORY_LENGTH = 32_768
BATCH_VALUE_COUNT = 2_000_000


class CovariateRegression:
    """The regression of a panel's series on its known covariates. A fit reads the steps before its `fit_end`."""

    def __init__(self, panel: Panel, context_length: int | None = None) -> None:
        assert panel.covariates is not None
        self.panel, self.covariates = panel, panel.covariates
        self.history_length = context_length or MAX_HISTORY_LENGTH
        self.term_count = sum(
            SPLINE_TERM_COUNT if categories is None else min(len(categories) or 1, MAX_INDICATOR_COUNT)
            for categories in self.covariates.categories
        )
        if self.term_count > MAX_TERM_COUNT:
            raise ValueError(
                f"The {len(self.covariates.names):,} covariates make {self.term_count:,} regression terms, and the "
                f"limit is {MAX_TERM_COUNT:,}. A numeric covariate makes {SPLINE_TERM_COUNT}, and a categorical one "
                f"up to {MAX_INDICATOR_COUNT}. Name fewer covariates."
            )

    def get_first_steps(self, fit_ends: np.ndarray) -> np.ndarray:
        return np.maximum(fit_ends - self.history_length, 0)

    def iter_batches(self, fit_ends: np.ndarray, stops: np.ndarray, group_size: int = 1) -> Iterator[np.ndarray]:
        """Yield indices of fits to solve together. Fit i needs its effect up to step `stops[i]`."""
        widths = stops - self.get_first_steps(fit_ends)
        order = np.argsort(-widths, kind="stable")
        while len(order):
            size = max(BATCH_VALUE_COUNT // (group_size * self.term_count * (widths[order[0]] + self.term_count)), 1)
            yield order[:size]
            order = order[size:]

    def adjust_series(
        self, series: np.ndarray, fit_ends: np.ndarray, width: int
    ) -> tuple[np.ndarray, CovariateEffect]:
        """Return the adjusted series and the effect, each (fits, width), starting at `get_first_steps`."""
        panel, first_steps = self.panel, self.get_first_steps(fit_ends)
        series, steps = series[:, None], first_steps[:, None] + np.arange(width)
        targets = panel.values.take(panel.offsets[series] + steps, mode="clip")
        targets[steps >= panel.lengths[series]] = np.nan
        is_categorical = [categories is not None for categories in self.covariates.categories]
        lags = np.where(fit_ends - first_steps >= 2 * panel.season_length, panel.season_length, 1)
        columns = self.covariates.get_values(series, steps)
        effect = estimate_covariate_effect(targets, columns, is_categorical, steps < fit_ends[:, None], lags)
        return (targets - effect.shift) / effect.scale, effect


def remove_covariate_effects(panel: Panel, options: TableOptions, fit_ends: np.ndarray) -> np.ndarray:
    """Return `panel.values` adjusted by a regression on the first `fit_ends[i]` steps of each series.

    Steps more than `MAX_HISTORY_LENGTH` before a fit's end are NaN.
    """
    regression = CovariateRegression(add_holiday_covariates(panel, options.holidays, 0))
    values = np.full(len(panel.values), np.nan)
    for series in regression.iter_batches(fit_ends, panel.lengths):
        first_steps = regression.get_first_steps(fit_ends[series])
        widths = panel.lengths[series] - first_steps
        adjusted, _ = regression.adjust_series(series, fit_ends[series], widths.max())
        indices = concatenate_ranges(panel.offsets[series] + first_steps, widths)
        values[indices] = adjusted[np.arange(widths.max()) < widths[:, None]]
    return values
