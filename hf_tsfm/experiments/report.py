"""Format a recipe's results as Markdown: scores beside published ones, average ranks, and remaining runs."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from ..evaluation.benchmarks.datasets import DATASETS
from ..utils.files import atomic_write
from .grid import PROTOCOL, Grid
from .plots import draw_scores
from .results import ERROR_COLUMNS

KEY_COLUMNS = ["model", "set", "horizon"]
PUBLISHED_COLUMNS = {"model": str, "set": str, "horizon": int, "mse": float, "mae": float}


class Report:
    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.experiments = pd.DataFrame(
            [vars(experiment) | {"stride": experiment.settings.stride} for experiment in grid.iter_experiments()]
        )
        self.published = pd.DataFrame(columns=list(PUBLISHED_COLUMNS)).astype(PUBLISHED_COLUMNS)
        if grid.file.published is not None:
            path = grid.path.parent / grid.file.published
            self.published = pd.read_csv(path, comment="#", usecols=list(PUBLISHED_COLUMNS), dtype=PUBLISHED_COLUMNS)

    def write(self, results: pd.DataFrame, output_dir: Path) -> str:
        """Write the tables and the plots into the recipe's directory, and return the tables."""
        key = ["recipe", *KEY_COLUMNS, "digest"]
        rows = self.experiments[[*key, "stride"]].drop_duplicates().merge(results, on=key)
        directory = output_dir / self.grid.name
        directory.mkdir(exist_ok=True)
        parts = [f"### {self.grid.path.name}\n"]
        if len(rows):
            summary = self._summarize(rows)
            parts += [_format_scores(summary), *(_format_ranks(summary) if self.grid.file.ranks else [])]
            for metric in PROTOCOL.metrics:
                draw_scores(summary, metric, directory / f"{metric}.png")
        if commands := list(self._iter_commands(rows)):
            parts.append("Not yet run:\n\n```sh\n" + "\n".join(commands) + "\n```\n")
        with atomic_write(directory / "report.md") as temporary_path:
            temporary_path.write_text(text := "\n".join(parts), encoding="utf-8")
        return text

    def _summarize(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Means over the seeds. `comparable_mse` and `comparable_mae` are on the windows that the authors scored."""
        groups = rows.groupby([*KEY_COLUMNS, "changes"], sort=False)
        summary = groups[[*ERROR_COLUMNS, "windows", "stride", "best_epoch", "epochs"]].mean()
        summary = summary.assign(
            seeds=groups.size(), converged=groups["converged"].all(), mse_std=groups["mse"].std()
        ).reset_index()
        summary["label"] = (summary["model"] + " " + summary["changes"]).str.strip()
        for metric in PROTOCOL.metrics:
            summary[f"comparable_{metric}"] = summary[f"{metric}_dropped"].fillna(summary[metric])
        return summary.merge(self.published, how="left", on=KEY_COLUMNS, suffixes=("", "_published"))

    def _iter_commands(self, rows: pd.DataFrame) -> Iterator[str]:
        """Yield a command for each group of models and sets that lack the same horizons."""
        # A run with overrides counts as finished, since the table lists the overrides.
        merged = self.experiments.merge(rows[[*KEY_COLUMNS, "seed"]].drop_duplicates(), how="left", indicator=True)
        pending = merged[merged["_merge"] == "left_only"].drop_duplicates(KEY_COLUMNS)
        pending = pending.groupby(["model", "set"], sort=False)["horizon"].agg(_join_items).reset_index()
        pending = pending.groupby(["model", "horizon"], sort=False)["set"].agg(_join_items).reset_index()
        pending = pending.groupby(["set", "horizon"], sort=False)["model"].agg(_join_items).reset_index()
        for sets, horizons, models in pending.itertuples(index=False):
            flags = ["--models", models, "--sets", sets, "--horizons", horizons]
            flags += ["--data_root", "DATA"] * any(DATASETS[name].hub_directory is None for name in sets.split(","))
            yield shlex.join(["hf-tsfm", "reproduce", self.grid.path.as_posix(), *flags])


def _join_items(items: pd.Series) -> str:
    return ",".join(map(str, items))


def _format_scores(summary: pd.DataFrame) -> str:
    def format_row(row: Any) -> dict[str, str]:
        notes = [f"{row.seeds} seeds, MSE ± {row.mse_std:.3f}"] * (row.seeds > 1)
        notes += [f"{row.windows:.0f} windows"] * (row.stride > 1)
        notes += ["not converged"] * (not row.converged)
        return {
            "Model": row.label,
            "Set": row.set,
            "Horizon": str(row.horizon),
            "MSE / MAE": _format_pair(row.mse, row.mae),
            "Last batch dropped": _format_pair(row.mse_dropped, row.mae_dropped),
            "Published": _format_pair(row.mse_published, row.mae_published),
            "Difference": _format_pair(
                row.comparable_mse / row.mse_published - 1, row.comparable_mae / row.mae_published - 1, "+.1%"
            ),
            "Epoch": "" if pd.isna(row.epochs) else f"{row.best_epoch:.0f} of {row.epochs:.0f}",
            "Notes": "; ".join(notes),
        }

    table = pd.DataFrame(map(format_row, summary.itertuples()))
    return table.loc[:, table.ne("").any()].to_markdown(index=False, disable_numparse=True) + "\n"


def _format_ranks(summary: pd.DataFrame) -> Iterator[str]:
    """Rank over the sets and horizons at which every model was scored on the same windows."""
    index = ["set", "horizon", "windows"]
    # A run with overrides represents its model only if there is no run without.
    representatives = summary.sort_values("changes").drop_duplicates(KEY_COLUMNS)
    errors = representatives.pivot(index=index, columns="model", values=list(PROTOCOL.metrics)).dropna()
    if len(errors) and summary["model"].nunique() > 1:
        ranks = pd.DataFrame({metric: pd.DataFrame(errors[metric]).rank(axis=1).mean() for metric in PROTOCOL.metrics})
        ranks = ranks.sort_values("mse").set_axis(["By MSE", "By MAE"], axis=1).rename_axis("Model")
        yield f"Average ranks over {len(errors)} pair(s) of a set and a horizon:\n"
        yield ranks.to_markdown(floatfmt=".2f") + "\n"


def _format_pair(first: float, second: float, style: str = ".3f") -> str:
    return " / ".join(format(value, style) for value in (first, second) if pd.notna(value))
