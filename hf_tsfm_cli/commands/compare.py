"""`hf-tsfm compare`: arguments and output of `hf_tsfm.compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..arguments import (
    RUN_DIRECTORY_OPTION,
    Cutoffs,
    File,
    Horizon,
    MaxSteps,
    Metric,
    Output,
    Overwrite,
    Report,
    Seed,
    StartTime,
    Step,
    TimeLimit,
    split_at_commas,
)
from ..printing import print_message, write_scores
from ..table_flags import add_table_flags

Models = Annotated[
    list[str] | None,
    typer.Option(
        "--models",
        "--model",
        help="Architectures to train, and checkpoints to run zero-shot or, as NAME+full, NAME+lora or "
        "NAME+head_only, to fine-tune. Default: patchtst, cats, Google's TimesFM 2.5 and naive.",
        metavar="A,B",
    ),
]


@add_table_flags
def run_command(
    file: File,
    started: StartTime,
    horizon: Horizon = 24,
    models: Models = None,
    time_limit: TimeLimit = None,
    metric: Metric = None,
    output_dir: Annotated[Path | None, RUN_DIRECTORY_OPTION] = None,
    windows: Annotated[
        int | None, typer.Option(help="The number of windows. Default: up to 10, within a series' last third.")
    ] = None,
    step: Step = None,
    cutoffs: Cutoffs = None,
    max_steps: MaxSteps = None,
    refit: Annotated[bool, typer.Option("--refit", help="Fit the winner again, on the whole table.")] = False,
    ensemble: Annotated[bool, typer.Option(help="Add a weighted average of the models.")] = True,
    output: Output = None,
    report: Report = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Fit several models on a file's earlier rows, and rank them on its later ones."""
    from hf_tsfm import compare
    from hf_tsfm.forecasting.output import TABLE_SUFFIXES, validate_output_path

    validate_output_path(output, TABLE_SUFFIXES, inputs=[file])
    comparison = compare(
        file,
        horizon,
        split_at_commas(models),
        time_limit,
        metric,
        output_dir,
        windows=windows,
        step=step,
        cutoffs=split_at_commas(cutoffs),
        max_steps=max_steps,
        refit=refit,
        ensemble=ensemble,
        report=report,
        overwrite=overwrite,
        seed=seed,
        started=started,
        **options,
    )
    if comparison.failures:
        print_message(f"Left out, having failed: {', '.join(comparison.failures)}.")
    write_scores(comparison.backtest, output, report)
