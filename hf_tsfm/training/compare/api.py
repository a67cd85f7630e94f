"""`hf_tsfm.compare`: fit and backtest several models on a table, and return the best."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Unpack

import pandas as pd

from ...checkpoints import ModelSource
from ...data.tables import TableOptions, read_panel
from ...data.tables.io.sources import TableSource
from ...data.tables.options import TableKeywords
from ...evaluation.metrics import LOSSES, resolve_metric, validate_metric
from ...evaluation.report import REPORT_SUFFIXES, write_report
from ...evaluation.results import Backtest
from ...evaluation.windows import Cutoffs, validate_window_plan
from ...forecasting.output import validate_output_path
from ...models import TsfmConfig, TsfmPreTrainedModel
from ...utils.arguments import validate_booleans
from ...utils.messages import warn_user
from ..fit.arguments import FitArguments

REPORT_SECONDS = 2

CandidateSource = ModelSource | TsfmConfig


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `hf_tsfm.compare`.

    Args:
        backtest: Every forecast, score and interval, as `hf_tsfm.backtest` gives them.
        model: The winner, ready to forecast.
        failures: The error of each model that is not in `scores`.
    """

    backtest: Backtest
    model: TsfmPreTrainedModel
    failures: dict[str, str]

    @property
    def best(self) -> str:
        """The winner's name."""
        return self.backtest.ranking[0]

    @property
    def scores(self) -> pd.DataFrame:
        """One row per model, best first."""
        return self.backtest.scores

    @property
    def verdict(self) -> str:
        return self.backtest.verdict

    def __repr__(self) -> str:
        return "\n".join([repr(self.backtest), *(f"{name} failed: {error}" for name, error in self.failures.items())])


def compare(
    table: TableSource,
    horizon: int = 24,
    models: Sequence[CandidateSource] | Mapping[str, CandidateSource] | CandidateSource = None,
    time_limit: float | None = None,
    metric: str | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    windows: int | None = None,
    step: int | None = None,
    cutoffs: Cutoffs = None,
    max_steps: int | None = None,
    refit: bool = False,
    ensemble: bool = True,
    report: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    seed: int = 0,
    started: float | None = None,
    **options: Unpack[TableKeywords],
) -> Comparison:
    """Fit models on the rows before the first cutoff, and backtest them beside zero-shot ones and seasonal naive.

    Args:
        table: A path, a pandas or polars frame, an Arrow table or a `datasets.Dataset`; long or wide.
        horizon: The steps that each window is scored on.
        models: A list, or a mapping from names. An architecture's name or a config is trained from scratch. A
            checkpoint runs as it is, or is fine-tuned first if its name ends in `+full`, `+lora` or `+head_only`.
            An `ExternalModel` runs as it is. Default: patchtst, cats, the table's default model and naive.
        time_limit: The seconds for the whole comparison. Default: 300, unless `max_steps` is given.
        metric: The loss that ranks the models. Default: RMSSE if most series are intermittent, otherwise MASE.
        output_dir: The run directory, which receives the winner. The same call resumes an unfinished comparison.
        windows: The number of windows. Default: up to 10, within the last third of a typical series.
        step: The steps from one cutoff to the next. Default: the horizon.
        cutoffs: In place of `windows` and `step`, the last time that each forecast sees.
        max_steps: The number of steps of each fit.
        refit: If the winner was fitted, fit it again on the whole table.
        ensemble: Add a weighted average of the models, named `ensemble`.
        report: An .html file to write.
        overwrite: Replace the run in `output_dir`, once the new result is complete.
        started: The `time.monotonic()` from which the time limit counts, if that is earlier than this call.
        **options: Any of `TableOptions`.
    """
    started = started or time.monotonic()
    arguments = FitArguments.from_keywords(
        horizon=horizon, max_steps=max_steps, time_limit=time_limit, refit=refit, seed=seed
    )
    table_options = TableOptions.from_keywords(**options)
    validate_window_plan(horizon, windows, step, cutoffs, 0)
    validate_metric(metric, LOSSES)
    validate_booleans(ensemble=ensemble, overwrite=overwrite)
    validate_output_path(report, REPORT_SUFFIXES, inputs=[table])
    panel = read_panel(table, table_options)
    # `transformers.Trainer` imports `datasets`, which `import hf_tsfm` must not.
    from ..schedule import Deadline
    from .candidates import parse_candidates, plan_comparison_windows
    from .comparison import ModelComparison

    candidates = parse_candidates(models, panel, table_options)
    plan = plan_comparison_windows(panel, table_options, arguments.horizon, windows, step, cutoffs)
    deadline = Deadline(started + arguments.allowed_seconds - REPORT_SECONDS * (report is not None))
    comparison = ModelComparison(
        candidates, plan, table_options, arguments, deadline, resolve_metric(metric, panel), ensemble
    )
    backtest, winner = comparison.run_in_directory(output_dir, overwrite)
    for note in backtest.notes:
        warn_user(note)
    if report is not None:
        write_report(backtest, report, table)
    return Comparison(backtest, winner, comparison.failures)
