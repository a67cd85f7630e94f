"""Run the unfinished experiments of a recipe, and report all of its results."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from accelerate import PartialState

from ..evaluation.benchmarks.datasets import load_benchmark_dataset
from ..training.distributed import run_on_main_process
from .experiment_run import ExperimentRun
from .grid import Selection, load_grids, select_experiments
from .report import Report
from .results import ResultsFile

logger = logging.getLogger(__name__)


def reproduce(
    recipes: Path,
    output_dir: Path,
    data_root: Path | None,
    selection: Selection,
    overrides: Mapping[str, str],
    results_file: Path | None = None,
    report_only: bool = False,
) -> str:
    """Run a selection from a recipe or a directory of recipes. The main process returns the report, as Markdown."""
    is_main = PartialState(cpu=not torch.accelerator.is_available()).is_main_process
    grids, output_dir = load_grids(recipes.expanduser()), output_dir.expanduser()
    experiments = select_experiments(grids, selection, overrides)
    reports = [Report(grid) for grid in grids]
    output_dir.mkdir(parents=True, exist_ok=True)
    results = ResultsFile(results_file or output_dir / "results.csv")
    pending = [] if report_only else results.select_unfinished(experiments)
    # Validate all data and settings before the first run starts.
    sets = {
        name: load_benchmark_dataset(name, data_root)
        for name in dict.fromkeys(experiment.set for experiment in pending)
    }
    runs = [ExperimentRun(experiment, sets[experiment.set], output_dir) for experiment in pending]
    for index, run in enumerate(runs, 1):
        if is_main:
            logger.info("Experiment %d of %d: %s", index, len(runs), run.experiment)
        run.train()
        run_on_main_process(partial(_record_scores, run, results))
    return "\n".join(report.write(results.read_rows(), output_dir) for report in reports) if is_main else ""


def _record_scores(run: ExperimentRun, results: ResultsFile) -> None:
    results.add_row(run.experiment, run.compute_test_scores())
