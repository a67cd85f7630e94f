"""Quantiles of running totals: simulated with the copula, then corrected by the errors of earlier totals."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from .copula import split_rows, transform_scores
from .dependence import EarlierErrors
from .marginals import Marginals

MIN_SAMPLES, MAX_SAMPLES, MIN_TAIL_SAMPLES = 256, 16_384, 10
MAX_EARLIER_TOTALS = 1_024
# A few sales say little about a series' rate, so forecasts of sparse counts tend to differ too much between series.
# Their quantiles are multiplied by one of these slopes before the offset is added.
SPARSE_SLOPES = (1.0, 0.8, 0.6, 0.45, 0.3)
# The squared t statistic of a correction's gain in pinball loss at which half of the correction is applied.
HALF_WEIGHT_T_SQUARED = 2
# With fewer disjoint earlier totals than this, or than 1 / tail probability, a quantile can only move outward.
MIN_DISJOINT_TOTALS = 20


def compute_total_quantiles(
    marginals: Marginals, errors: EarlierErrors, levels: Sequence[float], correct: bool = True
) -> np.ndarray:
    """Return quantiles of the running totals of `errors.pairs`, (series, horizon, levels).

    With `correct`, each quantile moves toward the one that would have had the lowest pinball loss on earlier totals.
    The first step, which is the model's forecast, does not move.
    """
    marginals = marginals.select(errors.pairs)
    quantiles, scales = _simulate_totals(marginals, errors, np.arange(len(errors.pairs)), levels)
    rows, origins = np.nonzero(errors.indices >= 0)
    if correct and len(rows) and len(errors.forecasts.marginals.levels) > 1:
        sample = np.random.default_rng(0).permutation(len(rows))[:MAX_EARLIER_TOTALS]
        indices = errors.indices[rows[sample], origins[sample]]
        earlier, actual = errors.forecasts.marginals.select(indices), errors.forecasts.actual[indices].cumsum(axis=1)
        earlier_quantiles, earlier_scales = _simulate_totals(earlier, errors, rows[sample], levels)
        for is_sparse, slopes in ((False, (1.0,)), (True, SPARSE_SLOPES)):
            is_current, is_earlier = marginals.is_sparse == is_sparse, earlier.is_sparse == is_sparse
            history = actual[is_earlier], earlier_scales[is_earlier], origins[sample][is_earlier], errors.stride
            for index, level in enumerate(levels if is_current.any() and is_earlier.any() else ()):
                slope, offset = _fit_correction(earlier_quantiles[is_earlier, :, index], level, slopes, *history)
                quantiles[is_current, 1:, index] = (
                    slope * quantiles[is_current, :, index] + offset * scales[is_current]
                )[:, 1:]
    quantiles = np.maximum(np.sort(quantiles), marginals.lower_bounds[:, None, None])
    # A total of non-negative steps cannot decrease.
    is_non_negative = marginals.lower_bounds == 0
    quantiles[is_non_negative] = np.maximum.accumulate(quantiles[is_non_negative], axis=1)
    return np.rint(quantiles, out=quantiles, where=marginals.is_integer[:, None, None])


def _simulate_totals(
    marginals: Marginals, errors: EarlierErrors, rows: np.ndarray, levels: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the running totals' quantiles and the scales of their errors. `rows` index `errors.pairs`.

    The scale is the width of the 80% interval. For sparse counts it is 1, since that width is often zero.
    All series use one Sobol sequence, which has less sampling error than random draws and needs no seed.
    """
    from scipy.stats.qmc import Sobol

    horizon, tail = marginals.point.shape[1], min(levels[0], 1 - levels[-1])
    exponent = int(np.ceil(np.log2(np.clip(MIN_TAIL_SAMPLES / tail, MIN_SAMPLES, MAX_SAMPLES))))
    uniform, dither = np.split(Sobol(2 * horizon, rng=0).random_base2(exponent).T, 2)
    noise, ranks = ndtri(uniform.clip(min=1e-9)), (np.array([*levels, 0.1, 0.9]) * 2**exponent).astype(int)
    quantiles = np.empty((len(rows), horizon, len(ranks)))
    for chunk in split_rows(len(rows), horizon, 2**exponent):
        paths = transform_scores(marginals.select(chunk), errors.compute_step_factors(rows[chunk]) @ noise, dither)
        quantiles[chunk] = np.sort(paths.cumsum(axis=1))[..., ranks]
    return quantiles[..., :-2], np.where(marginals.is_sparse[:, None], 1, quantiles[..., -1] - quantiles[..., -2])


def _fit_correction(
    quantiles: np.ndarray,
    level: float,
    slopes: Sequence[float],
    actual: np.ndarray,
    scales: np.ndarray,
    origins: np.ndarray,
    stride: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Regress the `level` quantile of `actual` on `quantiles`; both are (totals, horizon), as is `scales`.

    Return each step's slope, and its offset in `scales`, shrunk toward 1 and 0 by the significance of their gain.
    `origins` numbers each total's origin, and consecutive origins are `stride` steps apart.
    """
    is_scored, steps = np.isfinite(actual) & (scales > 0), np.arange(actual.shape[1])
    residuals = np.where(is_scored, actual - np.multiply.outer(slopes, quantiles), 0)
    scales = np.where(is_scored, scales, 1e-300)
    weights = np.broadcast_to(scales, residuals.shape)
    offsets = np.quantile(residuals / scales, level, axis=1, weights=weights, method="inverted_cdf")
    remainders = np.concatenate([residuals[:1], residuals - offsets[:, None] * scales])
    losses = np.maximum(level * remainders, (level - 1) * remainders)
    best = losses[1:].sum(axis=1).argmin(axis=0)
    gains = losses[0] - losses[1 + best, :, steps].T

    # Series share shocks, so the variance is clustered by origin. Overlapping totals repeat the same errors.
    deviations = gains - gains.mean(axis=0)
    by_origin = (origins == np.unique(origins)[:, None]) @ deviations
    variance = np.maximum(np.square(by_origin).sum(axis=0), np.square(deviations).sum(axis=0))
    overlap = np.maximum((steps + 1) / stride, 1)
    variance *= overlap
    squared_gain = np.square(gains.sum(axis=0))
    weight = squared_gain / np.maximum(squared_gain + HALF_WEIGHT_T_SQUARED * variance, 1e-300)
    is_supported = is_scored.sum(axis=0) / overlap >= max(MIN_DISJOINT_TOTALS, 1 / min(level, 1 - level))
    is_outward = (best == 0) & (offsets[best, steps] * (level - 0.5) > 0)
    weight *= is_supported | is_outward
    return 1 + weight * (np.take(slopes, best) - 1), weight * offsets[best, steps]
