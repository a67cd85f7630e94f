"""`hf-tsfm anomalies`: arguments and output of `hf_tsfm.detect_anomalies`."""

import sys
from typing import Annotated, Any

import typer

from ..arguments import File, Model, Output, Plot
from ..printing import write_result
from ..table_flags import add_table_flags


@add_table_flags
def run_command(
    file: File,
    model: Model = None,
    false_alarm_rate: Annotated[
        float, typer.Option(help="The expected fraction of flagged points in a series with no anomaly.")
    ] = 0.01,
    step: Annotated[
        int | None, typer.Option(help="The steps between forecasts. Default: 8, or season / 24 for a naive model.")
    ] = None,
    output: Output = None,
    plot: Plot = None,
    **options: Any,
) -> None:
    """Flag the points that are far outside their forecast's prediction interval.

    A file or a pipe gets every point with its score. A terminal shows only the anomalies.
    """
    from hf_tsfm import detect_anomalies

    table = detect_anomalies(file, model, false_alarm_rate, step, plot=plot, output=output, **options)
    if output is None:
        write_result(table[table["is_anomaly"]].drop(columns="is_anomaly") if sys.stdout.isatty() else table)
