"""Pretraining validation: a model's errors on fixed windows, relative to those of seasonal naive."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from ...checkpoints.loading import load
from ...data.corpus.validation_windows import ValidationSource
from ...data.variates import TARGET, VariateWindows
from ...models import TsfmPreTrainedModel
from ..distributed import map_across_processes

MIN_ERROR = 1e-6


class Validation:
    """Each target counts in units of its own standard deviation, and each source equally in a geometric mean."""

    def __init__(self, sources: Sequence[ValidationSource], context_length: int, batch_size: int) -> None:
        self.context_length = context_length
        self.batches: list[tuple[int, VariateWindows[np.ndarray]]] = []
        self.is_multivariate = np.array([source.windows.roles.shape[1] > 1 for source in sources])
        self.baseline = np.zeros(len(sources))
        naive = load("seasonal-naive", device="cpu")
        for index, (windows, season_length) in enumerate(sources):
            size = max(batch_size // windows.roles.shape[1], 1)
            for start in range(0, len(windows.roles), size):
                self.batches.append((index, VariateWindows(*(part[start : start + size] for part in windows))))
            targets = windows.values[self._find_scored(windows)]
            past, future = np.hsplit(targets, [context_length])
            errors = future - naive.with_season(season_length).forecast(past, horizon=future.shape[1]).point
            self.baseline[index] = self._sum_errors(np.abs(errors), targets)

    def __call__(self, model: TsfmPreTrainedModel) -> dict[str, float]:
        """Return `loss`, `relative_mae` and `relative_crps`; and for groups, CRPS with and without covariates."""
        results = np.array(map_across_processes(partial(self._evaluate_batch, model.eval()), self.batches))
        sums = (np.bincount([index for index, _ in self.batches], column) for column in results.T[1:])
        mae, crps, univariate_crps = (
            np.log(np.maximum(s, MIN_ERROR) / np.maximum(self.baseline, MIN_ERROR)) for s in sums
        )
        scores = {"relative_mae": mae, "relative_crps": crps}
        if self.is_multivariate.any():
            scores["relative_crps_with_covariates"] = crps[self.is_multivariate]
            scores["relative_crps_without_covariates"] = univariate_crps[self.is_multivariate]
        loss = np.average(results[:, 0], weights=[windows.roles.size for _, windows in self.batches])
        return {"loss": float(loss)} | {name: float(np.exp(logs.mean())) for name, logs in scores.items()}

    @torch.no_grad()
    def _evaluate_batch(
        self, model: TsfmPreTrainedModel, batch: tuple[int, VariateWindows[np.ndarray]]
    ) -> list[float]:
        """Return the loss, and the sums of absolute error, of CRPS, and of CRPS with each variate in its own group."""
        _, windows = batch
        values, roles, group_ids = (torch.tensor(part, device=model.device) for part in windows)
        past, future = values.mT[:, : self.context_length], values.mT[:, self.context_length :]
        inputs = {"past_values": past, "future_values": future}
        if roles.shape[1] == 1:
            outputs = [model(**inputs)] * 2
        else:
            separate_ids = torch.arange(roles.shape[1], device=model.device).expand_as(roles)
            outputs = [model(**inputs, variate_roles=roles, group_ids=ids) for ids in (group_ids, separate_ids)]
        errors = [(future - outputs[0].point).abs()] * 3
        # The CRPS of a point forecast is its absolute error.
        if model.config.quantile_levels:
            levels = torch.tensor(model.config.quantile_levels, device=model.device)
            residuals = (future[..., None] - output.quantiles for output in outputs)
            errors[1:] = (2 * torch.maximum(levels * part, (levels - 1) * part).mean(-1) for part in residuals)
        is_scored = self._find_scored(windows)
        sums = [self._sum_errors(part.mT.cpu().numpy()[is_scored], windows.values[is_scored]) for part in errors]
        return [outputs[0].loss.item(), *sums]

    def _find_scored(self, windows: VariateWindows[np.ndarray]) -> np.ndarray:
        """(windows, variates): the targets that have both a history and a future."""
        past, future = np.split(~np.isnan(windows.values), [self.context_length], 2)
        return (windows.roles == TARGET) & past.any(2) & future.any(2)

    def _sum_errors(self, errors: np.ndarray, targets: np.ndarray) -> float:
        """Sum the mean errors of (series, steps), each divided by the standard deviation of its row of `targets`."""
        means = np.mean(errors, axis=1, dtype=np.float64, where=~np.isnan(targets[:, self.context_length :]))
        std = np.nanstd(targets, axis=1, dtype=np.float64)
        return float(means @ np.divide(1, std, out=np.zeros_like(std), where=std > 0))
