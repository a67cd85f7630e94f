"""`hf-tsfm backtest`: arguments and output of `hf_tsfm.backtest`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..arguments import (
    Calibrate,
    Cumulative,
    Cutoffs,
    File,
    Future,
    Hierarchy,
    Horizon,
    Metric,
    Models,
    Output,
    Report,
    Step,
    parse_hierarchy,
    split_at_commas,
)
from ..printing import write_result, write_scores
from ..table_flags import add_table_flags


@add_table_flags
def run_command(
    file: File,
    horizon: Horizon = 24,
    model: Models = None,
    windows: Annotated[
        int | None, typer.Option(help="The number of windows per series. Default: 10, or as many as fit.")
    ] = None,
    step: Step = None,
    cutoffs: Cutoffs = None,
    gap: Annotated[int, typer.Option(help="The steps after each cutoff that are neither seen nor scored.")] = 0,
    metric: Metric = None,
    calibrate: Calibrate = False,
    future: Future = None,
    cumulative: Cumulative = False,
    hierarchy: Hierarchy = None,
    output: Output = None,
    forecasts: Annotated[Path | None, typer.Option(help="A file for every forecast and its actual value.")] = None,
    by_series: Annotated[Path | None, typer.Option(help="A file for the scores of each series.")] = None,
    by_step: Annotated[Path | None, typer.Option(help="A file for the scores at each step.")] = None,
    by_level: Annotated[Path | None, typer.Option(help="A file for the scores at each level of --hierarchy.")] = None,
    report: Report = None,
    **options: Any,
) -> None:
    """Forecast from cutoffs in a file's history, and score the models beside seasonal naive."""
    from hf_tsfm import backtest
    from hf_tsfm.forecasting.output import TABLE_SUFFIXES, validate_output_path

    table_paths = {"forecasts": forecasts, "by_series": by_series, "by_step": by_step, "by_level": by_level}
    paths = [path for path in (output, *table_paths.values()) if path is not None]
    for path in paths:
        validate_output_path(path, TABLE_SUFFIXES, inputs=[file, future])
    if len({path.expanduser().resolve() for path in paths}) < len(paths):
        raise ValueError(f"Two results would be written to one file: {', '.join(map(str, paths))}. Rename one.")
    if by_level and not hierarchy:
        raise ValueError(f"--by-level {by_level} requires --hierarchy.")
    options |= {"future": future, "cumulative": cumulative, "hierarchy": parse_hierarchy(hierarchy)}
    models, times = split_at_commas(model), split_at_commas(cutoffs)
    run = backtest(file, horizon, models, windows, step, times, calibrate, gap, metric, report, **options)
    for name, table_path in table_paths.items():
        if table_path is not None:
            write_result(getattr(run, name), table_path)
    write_scores(run, output, report)
