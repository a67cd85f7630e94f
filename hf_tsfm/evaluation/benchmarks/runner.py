"""`evaluate`: run a benchmark protocol, beside both naive forecasts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from ...checkpoints import load
from ...data.fingerprint import count_fitted_rows
from ...forecasting.limits import validate_horizon
from ...models import TsfmPreTrainedModel, validate_count
from ...models.configuration_base import DECILES
from ...utils.messages import suggest_name
from ...utils.progress import show_progress
from ..metrics import MetricSums, compute_metric_sums, sum_by_group
from ..model_resolution import NAIVE, SEASONAL_NAIVE, Models, load_models
from ..significance import Blocks
from .datasets import BenchmarkDataset, load_benchmark_dataset, resolve_dataset_name
from .protocols import PROTOCOLS, Protocol

BATCH_POINTS = 1_000_000


@dataclass(frozen=True)
class Evaluation:
    """`scores` has a row for each set, horizon and model."""

    scores: pd.DataFrame

    @property
    def summary(self) -> pd.DataFrame:
        """One row per model: geometric means of the relative scores, and arithmetic means of the others."""
        relative = self.scores.filter(regex="^relative_")
        models = self.scores["model"]
        plain = self.scores.filter(["mse", "mae", "coverage"]).groupby(models, sort=False).mean(skipna=False)
        return plain.join(np.exp(np.log(relative).groupby(models).mean(skipna=False))).reset_index()


@dataclass(frozen=True)
class Task:
    """The windows of one standardised set at one horizon."""

    data: BenchmarkDataset
    horizon: int
    origins: np.ndarray
    split: str
    rows: range


def evaluate(
    model: Models = None,
    protocol: str = "zero-shot",
    data_root: str | PathLike[str] | None = None,
    sets: str | Sequence[str] | None = None,
    horizons: int | Sequence[int] | None = None,
    context_length: int | None = None,
    split: str = "test",
    precision: str | None = None,
    device: str | None = None,
) -> Evaluation:
    """Score models on public benchmark sets, in standardised units, on every window of a protocol.

    Args:
        model: A name, a path or a loaded model; a list of them; or a mapping from names to them.
        protocol: `zero-shot`, `long-horizon`, `ett`, `ett-test` or `exchange`.
        data_root: A directory of the sets' CSV files. By default they come from their publisher on the Hub.
        sets, horizons, context_length: By default, the protocol's.
        split: `test`, or `validation` for choosing among models.
    """
    if protocol not in PROTOCOLS:
        raise ValueError(f"There is no protocol {protocol!r}. {suggest_name(protocol, list(PROTOCOLS), 'protocols')}")
    definition = PROTOCOLS[protocol]
    context = definition.context if context_length is None else validate_count("context_length", context_length)
    names = dict.fromkeys(map(resolve_dataset_name, [sets] if isinstance(sets, str) else sets or definition.sets))
    # Sets that cannot be downloaded come last in a protocol, and should fail before the others are fetched.
    loaded = [load_benchmark_dataset(name, data_root) for name in reversed(names)][::-1]
    tasks = [task for data in loaded for task in _list_tasks(definition, data, horizons, split)]

    models = load_models(model, precision, device)
    for data in loaded:
        for name, loaded_model in models.items():
            validate_model(name, loaded_model, definition, data, split)
    rows = [{"protocol": protocol} | row for task in tasks for row in _score_task(task, models, context, definition)]
    return Evaluation(pd.DataFrame(rows))


def _list_tasks(
    definition: Protocol, data: BenchmarkDataset, horizons: int | Sequence[int] | None, split: str
) -> Iterator[Task]:
    standardized = definition.select_columns(data).standardize()
    split, rows = definition.get_scored_rows(data, split)
    requested = [] if horizons is None else np.ravel(horizons).tolist()
    for horizon in dict.fromkeys(requested or definition.get_horizons(data.name)):
        validate_horizon(horizon)
        if horizon > len(rows):
            raise ValueError(f"The {data.name} set has {len(rows):,} {split} rows: too few for horizon {horizon:,}.")
        yield Task(standardized, horizon, definition.origins(rows, horizon), split, rows)


def validate_model(
    name: str, model: TsfmPreTrainedModel, definition: Protocol, data: BenchmarkDataset, split: str
) -> None:
    scored = definition.select_columns(data)
    if (channels := model.config.num_input_channels) not in (1, len(scored.columns)):
        raise ValueError(
            f"The model {name} takes {channels} channels, but {data.name} gives {len(scored.columns)} here."
        )
    first = definition.get_scored_rows(data, split)[1].start
    fitted = max(count_fitted_rows(model.config.provenance, variant.values) for variant in (data, data.standardize()))
    if fitted > first:
        raise ValueError(
            f"The model {name} was fitted on the first {fitted:,} rows of {data.name}, and this protocol scores from "
            f"row {first:,}. Fit it on the rows before that one."
        )


def _score_task(
    task: Task, models: Mapping[str, TsfmPreTrainedModel], context: int | None, definition: Protocol
) -> Iterator[dict[str, Any]]:
    data, blocks, metrics = task.data, Blocks(task.origins, task.horizon), definition.metrics
    baselines = {name: load(name, device="cpu") for name in (SEASONAL_NAIVE, NAIVE) if name not in models}
    contexts, results = {}, {}
    for name, model in {**models, **baselines}.items():
        model = model.with_season(data.season)
        contexts[name] = min(context or model.config.context_length, model.config.context_length)
        if name in (SEASONAL_NAIVE, NAIVE):
            # The baselines' context is the protocol's. Only their quantiles need more than one season.
            contexts[name] = (
                definition.context if definition.context and "crps" in metrics else model.config.season_length
            )
        results[name] = blocks.resample(compute_sums_by_origin(model, task, contexts[name], metrics))

    baseline_mae = results[SEASONAL_NAIVE].scores["mae"]
    for name, result in results.items():
        row: dict[str, Any] = {"set": data.name, "horizon": task.horizon, "model": name}
        row |= {metric: float(result.scores[metric]) for metric in metrics}
        row |= {f"relative_{metric}": row[metric] / baseline_mae for metric in ("mae", "crps") if metric in metrics}
        row["mae_over_naive"] = row["mae"] / results[NAIVE].scores["mae"]
        for baseline in (SEASONAL_NAIVE, NAIVE):
            verdict = blocks.classify_difference(blocks.compute_difference(result, results[baseline], "mae"))
            row[f"vs_{baseline.replace('-', '_')}"] = "" if name == baseline else verdict
        yield row | {
            "units": "standardised",
            "split": task.split,
            "first_row": task.rows.start,
            "end_row": task.rows.stop,
            "context": min(contexts[name], int(task.origins[-1])),
            "stride": round(np.ptp(task.origins) / max(len(task.origins) - 1, 1), 2),
            "windows": len(task.origins),
            "channels": len(data.columns),
            "season": data.season,
        }


def compute_sums_by_origin(model: TsfmPreTrainedModel, task: Task, context: int, metrics: Sequence[str]) -> MetricSums:
    """Sum the metrics' terms for each origin, in batches that bound the memory. No batch is dropped."""
    values, horizon = task.data.values, task.horizon
    channels, native_levels = values.shape[1], model.config.quantile_levels
    has_deciles = native_levels is not None and native_levels[0] <= DECILES[0] and DECILES[-1] <= native_levels[-1]
    levels = None if native_levels is None else DECILES if has_deciles and "crps" in metrics else (0.5,)
    futures = np.lib.stride_tricks.sliding_window_view(values, horizon, axis=0)
    batches = []
    with show_progress(len(task.origins), f"{task.data.name}, horizon {horizon}") as advance:
        for origins in np.array_split(
            task.origins, -(-len(task.origins) // max(BATCH_POINTS // (horizon * channels), 1))
        ):
            start = max(origins[0] - context, 0)
            history = values[start : origins[-1]]
            offsets, series = np.array([0, len(history)]), np.zeros_like(origins)
            # Standardized values can be negative, so forecasts are not clamped.
            result = model.forecast_at(
                history,
                offsets,
                series,
                origins - start,
                horizon,
                quantile_levels=levels,
                context_length=context,
                non_negative="no",
                progress=advance,
            )
            actual = futures[origins].reshape(-1, horizon)
            point = result.point.swapaxes(1, 2).reshape(actual.shape)
            quantiles = result.quantiles if levels == DECILES else None
            quantiles = None if quantiles is None else quantiles.swapaxes(1, 2).reshape(*actual.shape, -1)
            by_channel = compute_metric_sums(actual, point, quantiles, levels, metrics=metrics).by_forecast
            batches.append(sum_by_group(by_channel, np.arange(len(actual)) // channels))
    return {term: np.concatenate([batch[term] for batch in batches]) for term in batches[0]}
