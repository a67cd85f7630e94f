"""Synthetic example series for the card's images and the demo, so that neither shows user data."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ..forecasting import plot
from ..forecasting.forecaster import DEFAULT_LEVELS
from ..models import TsfmPreTrainedModel

# A table and its future table.
ExampleTables = tuple[pd.DataFrame, pd.DataFrame | None]

HISTORY_SEASONS = 8
TABLE_SEASONS = 24


@dataclass(frozen=True)
class Example:
    """Two harmonics on a linear trend, with Gaussian noise. `growth` is the relative increase per season."""

    name: str
    freq: str
    start: str
    season_length: int
    growth: float
    horizon: int

    @property
    def title(self) -> str:
        return f"A synthetic {self.name} series"

    @property
    def image_file(self) -> str:
        return f"example-{self.name}.png"

    def generate_values(self, length: int, seed: int = 0) -> np.ndarray:
        generator = np.random.default_rng([self.season_length, seed])
        seasons = np.arange(length) / self.season_length
        angle = 2 * np.pi * seasons + generator.uniform(0, 2 * np.pi)
        wave = 0.2 * np.sin(angle) + 0.08 * np.sin(2 * angle + 1) + generator.normal(0, 0.03, length)
        return (100 * (1 + seed) * (1 + self.growth * seasons + wave)).round(1)

    def generate_history(self) -> np.ndarray:
        """Return the model's input for the card's image."""
        return self.generate_values(HISTORY_SEASONS * self.season_length)

    def generate_table(self) -> pd.DataFrame:
        """Return two series as a long table, with enough history for a backtest."""
        times = pd.date_range(self.start, periods=TABLE_SEASONS * self.season_length, freq=self.freq)
        frames = [
            pd.DataFrame({"time": times, "series": name, "value": self.generate_values(len(times), seed)})
            for seed, name in enumerate(["A", "B"])
        ]
        return pd.concat(frames, ignore_index=True)

    def draw_forecast(self, model: TsfmPreTrainedModel, path: Path) -> None:
        """Plot the model's forecast against the held-out values."""
        history, native_levels = self.generate_history(), model.config.quantile_levels or [0.5]
        actual = self.generate_values(len(history) + self.horizon)[len(history) :]
        has_levels = native_levels[0] <= DEFAULT_LEVELS[0] and DEFAULT_LEVELS[-1] <= native_levels[-1]
        channels = np.repeat(history[:, None], model.config.num_input_channels, axis=1)
        levels = DEFAULT_LEVELS if has_levels else None
        result = model.with_season(self.season_length).forecast([channels], self.horizon, levels)
        future_steps = np.arange(1, self.horizon + 1)
        with plot.create_figure(1) as (figure, (axes,)):
            figure.set_size_inches(8, 2.8)
            axes.set(title=self.title, xlabel="steps ahead")
            axes.plot(np.arange(1 - len(history), 1), history, color=plot.HISTORY_COLOR, label="History")
            quantiles = None if result.quantiles is None else result.quantiles[0, :, 0]
            plot.draw_forecast(axes, future_steps, result.point[0, :, 0], quantiles, result.quantile_levels)
            axes.plot(future_steps, actual, ".", color=plot.HISTORY_COLOR, ms=3, label="Actual")
            plot.save_figure(figure, path)


EXAMPLES = (
    Example("hourly", "h", "2024-01-01", season_length=24, growth=0.01, horizon=48),
    Example("monthly", "MS", "2000-01-01", season_length=12, growth=0.06, horizon=18),
)


def generate_promotion_tables(day_count: int = 420, future_day_count: int = 90) -> ExampleTables:
    """Return the daily sales of three stores, which promotions raise by 60%, and the planned promotions."""
    generator, dates = np.random.default_rng(0), pd.date_range("2024-01-01", periods=day_count + future_day_count)
    table = pd.MultiIndex.from_product([["North", "South", "West"], dates]).to_frame(False, ["store", "date"])
    table["promotion"] = (generator.random(len(table)) < 0.12).astype(int)
    level = np.repeat([120, 80, 200], len(dates)) * np.where(table["date"].dt.day_of_week >= 5, 1.3, 1)
    is_past = table["date"] < dates[day_count]
    return table.assign(sales=generator.poisson(level * (1 + 0.6 * table["promotion"])))[is_past], table[~is_past]


# The demo's examples, by title.
EXAMPLE_TABLES: dict[str, Callable[[], ExampleTables]] = {
    "Hourly series": lambda: (EXAMPLES[0].generate_table(), None),
    "Monthly series": lambda: (EXAMPLES[1].generate_table(), None),
    "Sales with promotions": generate_promotion_tables,
}
