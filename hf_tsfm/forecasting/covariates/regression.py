"""The effect of known covariates on a batch of series, estimated by a regression on seasonal differences.

Arrays are (fits, steps[, columns]). A fit learns only from the steps that `in_fit` marks, and from no other fit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from .ridge import (
    T_SQUARED_THRESHOLD,
    RidgeEstimate,
    compute_extra_threshold,
    dot_columns,
    fit_ridge,
    invert_or_zero,
)
from .terms import build_spline, compute_masked_mean, rank_categories

# A column with more observed categories is fitted by sparse least squares, whose cost does not grow with them.
MAX_INDICATOR_COUNT = 64
# The logarithm is taken after the smallest shift that lifts all values to this fraction of their mean.
MIN_LOG_FRACTION = 0.1
# The paired t statistic by which the additive form must win. The two forms tie on counts with a constant level, and
# only the multiplicative one then extrapolates without crossing zero.
ADDITIVE_T_THRESHOLD = 3.0
MAX_LOG_EFFECT = 20.0


class CovariateEffect(NamedTuple):
    """A series equals `scale * adjusted + shift`, where `adjusted` has the covariates' effect removed."""

    scale: np.ndarray
    shift: np.ndarray

    def select(self, fits: np.ndarray, steps: np.ndarray) -> "CovariateEffect":
        return CovariateEffect(self.scale[fits, steps], self.shift[fits, steps])

    def restore(self, adjusted: np.ndarray) -> np.ndarray:
        """Add the effect to a (fits, steps) or (fits, steps, levels) array."""
        return (adjusted.T * self.scale.T + self.shift.T).T


def estimate_covariate_effect(
    targets: np.ndarray, columns: np.ndarray, is_categorical: Sequence[bool], in_fit: np.ndarray, lags: np.ndarray
) -> CovariateEffect:
    """Estimate the effect at every step, inside and beyond `in_fit`.

    A non-negative series is also fitted in logarithms, and keeps the form that better predicts each value from the
    one `lags` steps earlier. An intermittent series gets an additive least-squares fit, which preserves its mean.
    """
    observed = in_fit & ~np.isnan(targets)
    is_intermittent = compute_masked_mean(targets == 0, observed)[:, 0] >= 0.5
    design = _Design(columns, is_categorical, in_fit, observed, lags)
    additive = design.fit_effect(targets, ~is_intermittent)

    minimum = targets.min(axis=1, keepdims=True, where=observed, initial=np.inf)
    is_positive = (minimum >= 0) & ~is_intermittent[:, None] & observed.any(axis=1, keepdims=True)
    if not is_positive.any():
        return CovariateEffect(np.ones_like(additive), additive)
    offset = np.maximum(MIN_LOG_FRACTION * compute_masked_mean(targets, observed) - minimum, 0)
    positive = np.where(observed & is_positive, targets + offset, 1)
    log_effect = design.fit_effect(np.log(positive), ~is_intermittent).clip(-MAX_LOG_EFFECT, MAX_LOG_EFFECT)

    # Both values of a pair move half-way, so that the two errors are in the same units and equal for no effect.
    half_factor = np.exp(design.difference(log_effect) / 2)
    log_errors = np.abs(positive / half_factor - (positive - design.difference(positive)) * half_factor)
    additive_errors = np.abs(design.difference(targets - additive))
    advantage = (log_errors - additive_errors) * invert_or_zero(log_errors + additive_errors)
    total, squares = (part.sum(axis=1, keepdims=True, where=design.paired) for part in (advantage, advantage**2))
    is_multiplicative = is_positive & (total < ADDITIVE_T_THRESHOLD * np.sqrt(squares))
    scale = np.where(is_multiplicative, np.exp(log_effect), 1)
    return CovariateEffect(scale, np.where(is_multiplicative, offset * (scale - 1), additive))


class _Design:
    """The terms of a batch of fits. Differencing over `lags` steps cancels a season and a linear trend."""

    def __init__(
        self,
        columns: np.ndarray,
        is_categorical: Sequence[bool],
        in_fit: np.ndarray,
        observed: np.ndarray,
        lags: np.ndarray,
    ) -> None:
        self.observed, self.lags = observed, lags[:, None]
        self.fit_ends, self.fits = in_fit.sum(axis=1, keepdims=True), np.arange(len(columns))[:, None]
        earlier_steps = np.arange(columns.shape[1]) - self.lags
        self.earlier_steps = earlier_steps.clip(min=0)
        self.paired = observed & (earlier_steps >= 0) & observed[self.fits, self.earlier_steps]

        by_column = list(zip(np.moveaxis(columns, -1, 0), is_categorical, strict=True))
        self.splines = [build_spline(column, observed) for column, categorical in by_column if not categorical]
        blocks = [spline.terms for spline in self.splines]
        self.sparse_ranks = []
        for ranks in (rank_categories(column, observed) for column, categorical in by_column if categorical):
            is_sparse = ranks.max(axis=1, keepdims=True) >= MAX_INDICATOR_COUNT
            dense_ranks = np.where(is_sparse, -1, ranks)
            blocks.append(dense_ranks[..., None] == np.arange(dense_ranks.max() + 1))
            if is_sparse.any():
                self.sparse_ranks.append(np.where(is_sparse, ranks, -1))
        self.terms = np.concatenate(blocks, axis=-1, dtype=np.float64)
        self.term_differences = self._detrend(self.difference(self.terms))
        self.term_stds = _compute_stds(self.terms, observed)

    def difference(self, values: np.ndarray) -> np.ndarray:
        return values - values[self.fits, self.earlier_steps]

    def fit_effect(self, targets: np.ndarray, is_robust: np.ndarray) -> np.ndarray:
        """Return the additive effect on `targets`, with zero mean over the observed steps."""
        effect = self._fit_dense_effect(targets, is_robust)
        if self.sparse_ranks:
            category_effect = np.zeros_like(effect)
            for ranks in self.sparse_ranks:
                category_effect += self._fit_sparse_effect(targets - effect - category_effect, ranks)
            effect = category_effect + self._fit_dense_effect(targets - category_effect, is_robust)
        return effect - compute_masked_mean(effect, self.observed)

    def _detrend(self, differences: np.ndarray) -> np.ndarray:
        """Remove each column's mean and linear trend, so that a smoothly curved trend in the series cancels too."""
        time = _center(np.arange(differences.shape[1], dtype=np.float64)[:, None], self.paired)
        centered = _center(differences, self.paired)
        centered -= time * (time.mT @ centered * invert_or_zero(time.mT @ time))
        return centered

    def _fit_dense_effect(self, targets: np.ndarray, is_robust: np.ndarray) -> np.ndarray:
        target = targets[..., None]
        differences = np.concatenate([self.term_differences, self._detrend(self.difference(target))], axis=-1)
        stds = np.hstack([self.term_stds, _compute_stds(target, self.observed)])
        estimate = fit_ridge(differences, _count_steps(self.paired), stds, is_robust)
        return self._interpolate_effect(estimate) + self._extrapolate_effect(estimate)

    def _interpolate_effect(self, estimate: RidgeEstimate) -> np.ndarray:
        """Evaluate the terms. After the fit, the change from its last season is shrunk by its uncertainty.

        A covariate that has nearly repeated itself each season gets a weight by chance, and may now depart from it.
        """
        effect = (self.terms @ estimate.weights[..., None])[..., 0]
        ends, steps = self.fit_ends, np.arange(self.fit_ends.min(), effect.shape[1])
        reference_steps = np.where(steps < ends, steps, ends - self.lags + (steps - ends) % self.lags)
        change, variance = _evaluate_contrasts(self.terms[:, steps] - self.terms[self.fits, reference_steps], estimate)
        threshold = compute_extra_threshold(variance * invert_or_zero(estimate.residual_variance))
        effect[:, steps] -= change - _shrink(change, threshold * variance)
        return effect

    def _extrapolate_effect(self, estimate: RidgeEstimate) -> np.ndarray:
        """Continue each numeric covariate's effect beyond its observed range, with the slope at that end."""
        effect, start = np.zeros(self.observed.shape), 0
        for spline in self.splines:
            contrasts = np.zeros((len(effect), 2, self.terms.shape[-1]))
            contrasts[..., start : (start := start + spline.slopes.shape[-1])] = spline.slopes
            slopes, variance = _evaluate_contrasts(contrasts, estimate)
            effect += (spline.distances @ _shrink(slopes, T_SQUARED_THRESHOLD * variance)[..., None])[..., 0]
        return effect

    def _fit_sparse_effect(self, targets: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Estimate one effect for each category by least squares, with empirical Bayes shrinkage."""
        effect, differences = np.zeros(ranks.shape), self._detrend(self.difference(targets)[..., None])[..., 0]
        for fit in np.flatnonzero(ranks.max(axis=1) >= 0):
            rows, count = np.flatnonzero(self.paired[fit]), ranks[fit].max() + 1
            if len(rows) <= count:
                continue
            # Rank -1 selects the last row, which is zero.
            indicators = sparse.eye_array(count + 1, count, format="csr")
            matrix = indicators[ranks[fit, rows]] - indicators[ranks[fit, self.earlier_steps[fit, rows]]]
            weights, _, _, residual_norm, *_ = lsqr(matrix, differences[fit, rows], atol=1e-8, btol=1e-8)  # type: ignore[arg-type]
            occurrences = abs(matrix).sum(axis=0) / 2
            variance = residual_norm**2 / (len(rows) - count) / np.maximum(occurrences, 0.5)
            squares = np.square(weights)
            prior = np.maximum(max(np.mean(squares - variance), 0), squares - 2 * np.log(count) * variance)
            effect[fit] = np.append(weights * prior * invert_or_zero(prior + variance), 0)[ranks[fit]]
        return effect


def _evaluate_contrasts(contrasts: np.ndarray, estimate: RidgeEstimate) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the variance of (fits, count, terms) linear combinations of the weights."""
    variance = np.einsum("fsc,fsc->fs", contrasts @ estimate.covariance, contrasts)
    return (contrasts @ estimate.weights[..., None])[..., 0], variance


def _shrink(values: np.ndarray, squared_thresholds: np.ndarray) -> np.ndarray:
    """Apply the non-negative garrote, which keeps each value's sign or returns zero."""
    return values * np.clip(1 - squared_thresholds * invert_or_zero(np.square(values)), 0, 1)


def _count_steps(mask: np.ndarray) -> np.ndarray:
    return np.maximum(mask.sum(axis=1, keepdims=True), 1)


def _center(table: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Subtract each column's mean over the masked steps, and set the other steps to zero."""
    table = np.where(mask[..., None], table, 0)
    table -= (np.einsum("fsc->fc", table) / _count_steps(mask))[:, None]
    table[~mask] = 0
    return table


def _compute_stds(table: np.ndarray, mask: np.ndarray) -> np.ndarray:
    centered = _center(table, mask)
    return np.sqrt(dot_columns(centered, centered) / _count_steps(mask))
