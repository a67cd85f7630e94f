"""Confidence intervals for scores, and for paired differences between models.

Errors from one cutoff are correlated across series, so the sampling unit is the cutoff, not the series or the point.
Cutoffs whose windows overlap are resampled together, as a block.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from .metrics import METRICS, MetricSums, compute_scores, sum_all, sum_by_group

CONFIDENCE_LEVEL = 0.95
MIN_BLOCKS = 5
MIN_BOOTSTRAP_BLOCKS = 30
RESAMPLE_COUNT = 2_000
BETTER, WORSE, UNCLEAR, TOO_FEW, UNDEFINED = "better", "worse", "unclear", "too few", "undefined"


class Interval(NamedTuple):
    value: float
    low: float
    high: float


class ResampledScores(NamedTuple):
    """One model's scores, and the same in each resample. All models get the same resamples, which pairs them."""

    scores: dict[str, np.ndarray]
    replicates: dict[str, np.ndarray]
    block_counts: dict[str, int]
    """The number of blocks in which each score is defined."""


class Blocks:
    """Cutoffs at increasing `positions`, in steps, grouped by the overlap of their windows of `span` steps."""

    def __init__(self, positions: np.ndarray, span: int) -> None:
        self.positions, self.span = np.asarray(positions), span
        next_disjoint = np.searchsorted(self.positions, self.positions + span)
        starts = [0]
        while next_disjoint[starts[-1]] < len(next_disjoint):
            starts.append(int(next_disjoint[starts[-1]]))
        sizes = np.diff([*starts, len(next_disjoint)])
        if len(starts) > 1 and sizes[-1] < sizes[-2] and next_disjoint[starts[-1] - 1] > starts[-1]:
            sizes = np.append(sizes[:-2], sizes[-2:].sum())
        self.count = len(sizes)
        self.block_indices = np.repeat(np.arange(self.count), sizes)
        # Adjacent blocks still share steps. Treating them as independent underestimates the variance by this factor.
        self._variance_inflation = self._count_shared_steps(next_disjoint) / self._count_shared_steps(
            np.minimum(next_disjoint, sizes.cumsum()[self.block_indices])
        )

    @property
    def method(self) -> str:
        if self.count < MIN_BLOCKS:
            return TOO_FEW
        return "t" if self.count < MIN_BOOTSTRAP_BLOCKS else "bootstrap"

    def resample(self, by_cutoff: MetricSums) -> ResampledScores:
        """Return the scores and their jackknife or bootstrap replicates."""
        by_block = sum_by_group(by_cutoff, self.block_indices)
        table = np.column_stack(list(by_block.values()))
        sums = np.concatenate([part @ table for part in np.array_split(self._weights, 1 + self.count // 1_000)])
        defined = {metric: int(np.isfinite(values).sum()) for metric, values in compute_scores(by_block).items()}
        return ResampledScores(
            compute_scores(sum_all(by_block)), compute_scores(dict(zip(by_block, sums.T, strict=True))), defined
        )

    def compute_interval(self, model: ResampledScores, metric: str) -> Interval:
        value, *bounds = self._estimate_interval(
            model.scores[metric], model.replicates[metric], model.block_counts[metric]
        )
        return Interval(value, *np.clip(bounds, *METRICS[metric].bounds))

    def compute_difference(self, model: ResampledScores, other: ResampledScores, metric: str) -> Interval:
        """Return `model`'s score minus `other`'s."""
        return self._estimate_interval(
            model.scores[metric] - other.scores[metric],
            model.replicates[metric] - other.replicates[metric],
            min(model.block_counts[metric], other.block_counts[metric]),
        )

    def classify_difference(self, difference: Interval) -> str:
        """Return the verdict on the first model, given a difference in a loss."""
        if np.isnan(difference.value):
            return UNDEFINED
        if np.isnan(difference.low):
            return TOO_FEW
        return BETTER if difference.high < 0 else WORSE if difference.low > 0 else UNCLEAR

    def _estimate_interval(self, value: np.ndarray, replicates: np.ndarray, block_count: int) -> Interval:
        if block_count < MIN_BLOCKS or np.isnan(replicates).any():
            return Interval(float(value), np.nan, np.nan)
        if self.method == "t":
            # The jackknife's standard error: for a mean of equal blocks, it equals the standard formula.
            errors = np.sqrt((self.count - 1) * replicates.var()) * np.array([-1, 1])
        else:
            tails = np.quantile(replicates, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2]) - value
            errors = tails / ndtri((1 + CONFIDENCE_LEVEL) / 2) * np.sqrt(self.count / (self.count - 1))
        return Interval(
            float(value),
            *(
                value
                + errors * stdtrit(block_count - 1, (1 + CONFIDENCE_LEVEL) / 2) * np.sqrt(self._variance_inflation)
            ),
        )

    @cached_property
    def _weights(self) -> np.ndarray:
        """The multiplicity of each block in each resample, (resamples, blocks)."""
        if self.method != "bootstrap":
            return 1 - np.eye(self.count)
        generator, count = np.random.default_rng(0), self.count
        draws = (np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(RESAMPLE_COUNT))
        return np.fromiter(draws, (np.uint8, count), RESAMPLE_COUNT)

    def _count_shared_steps(self, stops: np.ndarray) -> float:
        """Count the steps shared by all ordered pairs of windows, pairing window i with those before `stops[i]`."""
        starts = np.arange(1, len(stops) + 1)
        cumulative = np.append(0, self.positions.cumsum())
        later = (stops - starts) * (self.span + self.positions) - (cumulative[stops] - cumulative[starts])
        return float(len(stops) * self.span + 2 * later.sum())
