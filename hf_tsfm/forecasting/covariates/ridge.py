"""Batched robust ridge regression, with a prior variance for each term estimated from the data."""

from typing import NamedTuple

import numpy as np

# The squared t statistic below which a term is shrunk to zero.
T_SQUARED_THRESHOLD = 4.0
# The additional squared t statistic required of an estimate whose variance far exceeds the residual variance.
MAX_EXTRA_T_SQUARED = 36.0
# The residual, in mean absolute residuals, at which a row's weight is 1/2.
OUTLIER_SCALE = 1.5
# That mean is taken with residuals capped at this multiple of their plain mean, so that spikes inflate it less.
MAX_RESIDUAL_RATIO = 10.0
# With a lower weight, the rows of a rare term in a noise-free series could not overcome its prior.
MIN_SAMPLE_WEIGHT = 5e-5
ITERATION_COUNT = 8
EPSILON = 1e-12


class RidgeEstimate(NamedTuple):
    """`weights` is (fits, terms), `covariance` is (fits, terms, terms), and `residual_variance` is (fits, 1)."""

    weights: np.ndarray
    covariance: np.ndarray
    residual_variance: np.ndarray


def fit_ridge(
    differences: np.ndarray, row_counts: np.ndarray, level_stds: np.ndarray, is_robust: np.ndarray
) -> RidgeEstimate:
    """Regress the last column of `differences` on the others.

    Each iteration solves the ridge problem, updates each term's prior variance by MacKay's evidence rule (with a
    stricter threshold, so that weak terms vanish), and reweights the rows with Cauchy weights.

    Args:
        differences: (fits, steps, terms + 1), centered, and zero in unused rows. It is scaled in place.
        row_counts: (fits, 1), the number of rows in use.
        level_stds: (fits, terms + 1), each column's standard deviation before differencing.
        is_robust: (fits,). Where it is false, all rows keep the same weight.
    """
    norms = np.sqrt(dot_columns(differences, differences))
    inverse_norms = invert_or_zero(norms)
    differences *= inverse_norms[:, None]
    terms, target = differences[..., :-1], differences[..., -1:]
    autocorrelation, sample_weights = _compute_autocorrelation(terms), np.ones_like(target)
    # Differencing removes most of a term that is nearly all trend or season, and a chance fit would give it a huge
    # weight. So its prior effect is at most twice the target's variation, and its threshold is higher.
    retained = norms * invert_or_zero(level_stds)
    max_weights = 2 * retained[:, :-1] * invert_or_zero(retained[:, -1:])
    thresholds = T_SQUARED_THRESHOLD + compute_extra_threshold(1 / (np.square(retained[:, :-1]) + EPSILON))
    prior_stds = np.minimum(max_weights, 1) * np.sqrt(row_counts)
    for _ in range(ITERATION_COUNT):
        products = (differences * sample_weights).mT @ differences
        gram, moments, total = products[:, :-1, :-1], products[:, :-1, -1], products[:, -1:, -1]
        prior = _outer(prior_stds)
        inverse = np.linalg.inv(np.eye(gram.shape[1]) + gram * prior)
        weights = prior_stds * (inverse @ (prior_stds * moments)[..., None])[..., 0]

        residuals = target - terms @ weights[..., None]
        sizes = np.abs(residuals)
        cap = MAX_RESIDUAL_RATIO * sizes.sum(axis=1, keepdims=True) / row_counts[..., None]
        mean_residual = np.minimum(sizes, cap).sum(axis=1, keepdims=True) / row_counts[..., None] + EPSILON
        sample_weights = 1 / (1 + is_robust[:, None, None] * np.square(sizes / (OUTLIER_SCALE * mean_residual)))
        sample_weights = sample_weights.clip(min=MIN_SAMPLE_WEIGHT)
        variance = np.maximum(total - (weights * moments).sum(axis=1, keepdims=True), EPSILON) / row_counts
        # Autocorrelation in both a term and the residuals reduces the effective sample size.
        overlap = np.clip(autocorrelation * _compute_autocorrelation(residuals * np.sqrt(sample_weights)), 0, 0.99)
        inflated_variance = (1 + overlap) / (1 - overlap) * variance
        effective_dof = np.maximum(1 - np.diagonal(inverse, axis1=1, axis2=2), EPSILON)
        prior_stds = np.abs(weights) / np.sqrt(thresholds * inflated_variance * effective_dof)
        prior_stds = np.minimum(prior_stds, max_weights / np.sqrt(variance)).clip(max=1e4)
    units = inverse_norms[:, :-1] * norms[:, -1:]
    covariance = inverse * prior * _outer(np.sqrt(inflated_variance) * units)
    return RidgeEstimate(weights * units, covariance, variance * norms[:, -1:] ** 2)


def compute_extra_threshold(uncertainty: np.ndarray) -> np.ndarray:
    """Return the extra squared t statistic that an estimate must exceed.

    It rises from 0 to `MAX_EXTRA_T_SQUARED` with `uncertainty`, the estimate's variance over the residual variance.
    """
    return MAX_EXTRA_T_SQUARED * (1 - 2 / (np.square(uncertainty) + 2))


def dot_columns(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Sum the product of two (fits, steps, columns) arrays over the steps."""
    return np.einsum("fsc,fsc->fc", left, right)


def invert_or_zero(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)


def _compute_autocorrelation(columns: np.ndarray) -> np.ndarray:
    return dot_columns(columns[:, 1:], columns[:, :-1]) / (dot_columns(columns, columns) + EPSILON)


def _outer(rows: np.ndarray) -> np.ndarray:
    return rows[:, :, None] * rows[:, None, :]
