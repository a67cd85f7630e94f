"""Join the marginal distributions of the steps into sample paths, with a Gaussian copula."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

from ..tails import compute_quantiles
from .dependence import EarlierErrors
from .marginals import Marginals

MAX_PATH_HORIZON = 2_000
MAX_PATH_VALUES = 100_000_000
"""The maximum of series × horizon × samples that one call returns."""
CHUNK_VALUES = 250_000
# Quantile functions are tabulated at these normal scores, which is several times faster than evaluating each sample.
SCORE_GRID = np.linspace(-4, 4, 65)


def validate_path_size(series_count: int | None, horizon: int, sample_count: int = 0) -> None:
    """`series_count` is None before the table is read, when only the size of each series' paths is known."""
    if horizon > MAX_PATH_HORIZON:
        raise ValueError(f"horizon={horizon} exceeds {MAX_PATH_HORIZON:,}, the limit for paths and running totals.")
    if (size := (series_count or 1) * int(horizon) * int(sample_count)) > MAX_PATH_VALUES:
        scope = "each series" if series_count is None else f"{series_count:,} series"
        raise ValueError(
            f"horizon={horizon} × num_samples={sample_count} is {size:,} values for {scope}, and the "
            f"limit is {MAX_PATH_VALUES:,} in all. Reduce num_samples, or use cumulative or hierarchy for totals."
        )


def draw_paths(marginals: Marginals, errors: EarlierErrors, sample_count: int, seed: Sequence[int]) -> np.ndarray:
    """Return paths for `errors.pairs`, (series, horizon, samples), correlated across steps and series."""
    generator, horizon = np.random.default_rng(seed), marginals.point.shape[1]
    loadings = errors.compute_series_loadings()
    if len(loadings) < loadings.shape[1]:
        # The same inner products, with no more factors than series.
        loadings = np.linalg.qr(loadings.T, mode="r").T
    residual_std = np.sqrt(np.maximum(1 - np.square(loadings).sum(axis=1), 0))
    paths = generator.standard_normal((len(loadings), horizon, sample_count))
    paths *= residual_std[:, None, None]
    for step in range(horizon):
        paths[:, step] += loadings @ generator.standard_normal((loadings.shape[1], sample_count))
    for rows in split_rows(len(paths), horizon, sample_count):
        scores = errors.compute_step_factors(rows) @ paths[rows]
        dither = generator.random(scores.shape)
        paths[rows] = transform_scores(marginals.select(errors.pairs[rows]), scores, dither)
    return paths


def split_rows(row_count: int, horizon: int, sample_count: int) -> list[np.ndarray]:
    size = max(CHUNK_VALUES // (horizon * max(horizon, sample_count, len(SCORE_GRID))), 1)
    return np.array_split(np.arange(row_count), -(-row_count // size))


def transform_scores(marginals: Marginals, scores: np.ndarray, dither: np.ndarray) -> np.ndarray:
    """Map standard normal scores, (pairs, horizon, samples), to values through each step's quantile function.

    Counts are rounded at random, by `dither` in [0, 1), which preserves a mean of less than one.
    """
    table = compute_quantiles(marginals.quantiles, marginals.levels, ndtr(SCORE_GRID))
    positions = (scores - SCORE_GRID[0]) / (SCORE_GRID[1] - SCORE_GRID[0])
    cells = positions.astype(np.intp).clip(0, len(SCORE_GRID) - 2)
    positions -= cells
    cells += np.arange(0, table.size, len(SCORE_GRID)).reshape(*table.shape[:2], 1)
    values = table.take(cells) + positions * np.diff(table.ravel()).take(cells)
    np.maximum(values, marginals.lower_bounds[:, None, None], out=values)
    return np.floor(values + dither, out=values, where=marginals.is_integer[:, None, None])
