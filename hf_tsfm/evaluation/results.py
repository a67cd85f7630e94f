"""`Backtest`: the forecasts, scores and significance tests of a finished backtest."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..forecasting.frames import build_forecast_frame
from ..models import Forecast
from .metrics import (
    LOSSES,
    METRICS,
    MarginalSums,
    compute_metric_sums,
    compute_scores,
    count_points,
    sum_all,
    sum_by_group,
)
from .significance import BETTER, MIN_BLOCKS, TOO_FEW, UNCLEAR, WORSE, Blocks, Interval
from .windows import Windows, format_cutoff

UNSCORED_POINT_MESSAGES = {
    "missing": "points have no actual value, and are not scored",
    "undefined_mase": "points are left out of MASE and RMSSE, as their history never changes over a season",
    "undefined_smape": "points are left out of sMAPE, as both forecast and actual value are zero",
    "undefined_wql": "points have no weighted quantile loss, as every actual value is zero",
}
VERDICT_TEMPLATES = {
    BETTER: "{} beats seasonal naive",
    WORSE: "{} loses to seasonal naive",
    UNCLEAR: "{} cannot be told apart from seasonal naive",
    TOO_FEW: "There are too few separate windows to judge {} against seasonal naive",
}


class ModelForecasts(NamedTuple):
    """A model's forecasts for the windows, and the maximum context length that it used."""

    forecast: Forecast
    context: int

    @property
    def nominal_coverage(self) -> float:
        """The probability of the widest prediction interval."""
        levels = self.forecast.quantile_levels or ()
        return round(max(levels) - min(levels), 12) if len(levels) > 1 else np.nan


class Backtest:
    """The result of `hf_tsfm.backtest`. Each table is built when it is first read.

    Args:
        entries: Every model's forecasts, including those of `baseline`.
        requested: The models that the user named.
        metric: The loss that ranks the models. MAE replaces it if no window defines it.
    """

    def __init__(
        self,
        windows: Windows,
        entries: Mapping[str, ModelForecasts],
        baseline: str,
        requested: Sequence[str],
        metric: str,
    ) -> None:
        self.windows, self.entries, self.baseline, self.requested = windows, entries, baseline, requested
        if np.isnan(windows.actual).all():
            raise ValueError("Every value in these windows is missing, so there is nothing to score.")
        cutoff_indices, positions = pd.factorize(windows.positions, sort=True)
        self.blocks = Blocks(positions, windows.span)
        self._sums = {name: self._compute_sums(name) for name in entries}
        self._resampled = {
            name: self.blocks.resample(sum_by_group(sums.by_forecast, cutoff_indices))
            for name, sums in self._sums.items()
        }
        is_undefined = any(np.isnan(self.compute_interval(name, metric).value) for name in entries)
        self.metric = "mae" if is_undefined else metric
        self.ranking = sorted(entries, key=lambda name: self.compute_interval(name).value)

    def __repr__(self) -> str:
        return f"{self.verdict}\n{self.description}\n\n{self.brief.to_string(index=False)}"

    def compute_interval(self, model: str, metric: str | None = None) -> Interval:
        """Return a model's score with its confidence interval."""
        return self.blocks.compute_interval(self._resampled[model], metric or self.metric)

    def compute_difference(self, model: str, against: str, metric: str | None = None) -> Interval:
        """Return one model's loss minus another's on the same windows."""
        return self.blocks.compute_difference(self._resampled[model], self._resampled[against], metric or self.metric)

    def compare_models(self, model: str, against: str) -> str:
        """Return the verdict on `model` under the ranking metric: better, worse, unclear or too few."""
        return self.blocks.classify_difference(self.compute_difference(model, against))

    @property
    def verdict(self) -> str:
        """One sentence on the best model against the baseline, and on the significance of its lead over the next."""
        label, baseline_loss = METRICS[self.metric].label, self.compute_interval(self.baseline).value
        if not (names := [name for name in self.ranking if name != self.baseline]):
            return f"Seasonal naive, the only model here, has {label} {format_number(baseline_loss)}."
        loss, outcome = self.compute_interval(names[0]).value, self.compare_models(names[0], self.baseline)
        text = VERDICT_TEMPLATES[outcome].format(names[0])
        text += f": {label} {format_number(loss)} against {format_number(baseline_loss)}"
        if outcome == TOO_FEW and self.blocks.count < MIN_BLOCKS:
            text += f", on {self.blocks.count} of the {MIN_BLOCKS} required"
        elif baseline_loss > 0 and abs(change := loss / baseline_loss - 1) >= 0.005 and change < 10:
            text += f", {abs(change):.0%} {'lower' if change < 0 else 'higher'}"
        if len(names) > 1 and outcome != TOO_FEW:
            is_significant = self.compare_models(names[0], names[1]) == BETTER
            text += f"; its lead over {names[1]} is {'significant' if is_significant else 'not significant'}"
        return f"{text}."

    @cached_property
    def forecasts(self) -> pd.DataFrame:
        """What `hf_tsfm.forecast` gives from each cutoff, with `model`, `cutoff` (the last time seen) and `actual`."""
        windows, frames = self.windows, []
        cutoffs = windows.cutoff_times.repeat(windows.horizon)
        for name in self.requested:
            frame = build_forecast_frame(
                windows.panel, windows.series, self.entries[name].forecast, windows.cutoffs + windows.gap
            )
            frames.append(_add_columns(frame, {"model": name, "cutoff": cutoffs, "actual": windows.actual.ravel()}))
        return pd.concat(frames, ignore_index=True)

    @cached_property
    def scores(self) -> pd.DataFrame:
        """One row per model, best first: the metrics, the comparison with seasonal naive, and what was scored."""
        rows = []
        for name in self.ranking:
            totals = sum_all(self._sums[name].by_step)
            interval, difference = self.compute_interval(name), self.compute_difference(name, self.baseline)
            rows.append(
                {"model": name}
                | {metric: value.item() for metric, value in compute_scores(totals).items()}
                | {"nominal_coverage": self.entries[name].nominal_coverage}
                | {f"{self.metric}_low": interval.low, f"{self.metric}_high": interval.high}
                | dict(zip(("difference", "difference_low", "difference_high"), difference, strict=True))
                | {"verdict": "baseline" if name == self.baseline else self.blocks.classify_difference(difference)}
                | {"windows": len(self.windows)}
                | {count: value.item() for count, value in count_points(totals).items()}
                | {"context": self.entries[name].context}
                | self._metadata
            )
        return pd.DataFrame(rows)

    @property
    def brief(self) -> pd.DataFrame:
        """The columns of `scores` that fit on a screen."""
        metric = self.metric
        columns = dict.fromkeys(["model", metric, f"{metric}_low", f"{metric}_high", "mae", "coverage", "verdict"])
        return self.scores[list(columns)].dropna(axis=1, how="all")

    @cached_property
    def by_series(self) -> pd.DataFrame:
        """One row per model and series."""
        indices, series = pd.factorize(self.windows.series)
        return self._score_groups(self.windows.panel.keys.iloc[series].reset_index(drop=True), indices)

    @cached_property
    def by_level(self) -> pd.DataFrame:
        """One row per model and level of the hierarchy."""
        if self.windows.hierarchy is None:
            raise ValueError("by_level requires a backtest with a hierarchy.")
        indices, levels = pd.factorize(self.windows.panel.keys["level"].iloc[self.windows.series])
        return self._score_groups(pd.DataFrame({"level": levels}), indices)

    @cached_property
    def by_step(self) -> pd.DataFrame:
        """One row per model and `step`, which is 1 just after the cutoff."""
        return self._score_groups(pd.DataFrame({"step": self.windows.gap + 1 + np.arange(self.windows.horizon)}))

    @cached_property
    def intervals(self) -> pd.DataFrame:
        """One row per model and metric, with its 95% confidence interval."""
        rows = [(name, metric, *self.compute_interval(name, metric)) for name in self.ranking for metric in METRICS]
        frame = pd.DataFrame(rows, columns=["model", "metric", "value", "low", "high"])
        return frame.assign(method=self.blocks.method, blocks=self.blocks.count)

    @cached_property
    def differences(self) -> pd.DataFrame:
        """One row per pair of models and loss: the loss of `model` minus that of `against`."""
        rows = []
        for pair in combinations(sorted(self.ranking, key=lambda name: name == self.baseline), 2):
            for metric in LOSSES:
                difference = self.compute_difference(*pair, metric)
                rows.append((*pair, metric, *difference, self.blocks.classify_difference(difference)))
        return pd.DataFrame(rows, columns=["model", "against", "metric", "difference", "low", "high", "verdict"])

    @property
    def description(self) -> str:
        """One sentence on what was scored."""
        metadata, windows, count = self._metadata, self.windows, len(self.blocks.positions)
        first, last = metadata["first_cutoff"], metadata["last_cutoff"]
        spacing = "" if pd.isna(metadata["step"]) else f", {metadata['step']:,} steps apart,"
        times = f"at {first}" if first == last else f"from {first} to {last}"
        gap = f" after a gap of {windows.gap:,}" if windows.gap else ""
        return (
            f"{metadata['series']:,} series; {count:,} cutoff{'s' * (count > 1)}{spacing} {times}; "
            f"{'running totals over ' * windows.cumulative}horizon {windows.horizon:,}{gap}; "
            f"season {metadata['season']:,}."
        )

    @property
    def notes(self) -> list[str]:
        """Sentences on the points that a metric could not score."""
        scores, point_count = self.scores, self.windows.actual.size
        return [
            f"{'Up to ' * (scores[name].nunique() > 1)}{scores[name].max():,} of {point_count:,} {message}."
            for name, message in UNSCORED_POINT_MESSAGES.items()
            if scores[name].any()
        ]

    @cached_property
    def _metadata(self) -> dict[str, str | float]:
        windows, strides = self.windows, np.unique(np.diff(self.blocks.positions))
        return {
            "units": "original",
            "horizon": windows.horizon,
            "gap": windows.gap,
            "step": int(strides[0]) if len(strides) == 1 else np.nan,
            "season": windows.panel.season_length,
            "series": 1 + np.count_nonzero(np.diff(windows.series)),
            "cutoffs": len(self.blocks.positions),
            "first_cutoff": format_cutoff(windows.cutoff_times.min()),
            "last_cutoff": format_cutoff(windows.cutoff_times.max()),
        }

    def _compute_sums(self, name: str) -> MarginalSums:
        forecast, windows = self.entries[name].forecast, self.windows
        try:
            return compute_metric_sums(
                windows.actual, forecast.point, forecast.quantiles, forecast.quantile_levels, windows.scales
            )
        except ValueError as error:
            raise ValueError(f"Cannot score the model {name}. {error}") from error

    def _score_groups(self, keys: pd.DataFrame, window_groups: np.ndarray | None = None) -> pd.DataFrame:
        """Score each model on each row of `keys`: a group of windows or, by default, a step."""
        frames = []
        for name in self.ranking:
            sums = self._sums[name]
            totals = sums.by_step if window_groups is None else sum_by_group(sums.by_forecast, window_groups)
            frames.append(_add_columns(keys, {"model": name, **compute_scores(totals), **count_points(totals)}))
        return pd.concat(frames, ignore_index=True)


def format_number(value: float) -> str:
    """Format to three significant digits, with no exponent below 1e12."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:#.3g}".rstrip(".")


def _add_columns(frame: pd.DataFrame, columns: Mapping[str, str | np.ndarray | pd.Index]) -> pd.DataFrame:
    """Add `columns`. An id column with one of their names, such as a car's `model`, becomes `model_id`."""
    return frame.rename(columns={name: f"{name}_id" for name in columns}).assign(**columns)
