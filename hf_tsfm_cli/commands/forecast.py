"""`hf-tsfm forecast`: arguments and output of `hf_tsfm.forecast` and `hf_tsfm.forecast_folder`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from ..arguments import (
    Calibrate,
    Cumulative,
    File,
    Future,
    Hierarchy,
    Horizon,
    Model,
    Output,
    Plot,
    parse_hierarchy,
    split_at_commas,
)
from ..printing import write_result
from ..table_flags import add_table_flags


@add_table_flags
def run_command(
    file: File,
    horizon: Horizon = 24,
    model: Model = None,
    output: Output = None,
    plot: Plot = None,
    future: Future = None,
    calibrate: Calibrate = False,
    cumulative: Cumulative = False,
    hierarchy: Hierarchy = None,
    plot_ids: Annotated[
        list[str] | None, typer.Option(help="The ids to draw. Default: the largest series.", metavar="A,B")
    ] = None,
    **options: Any,
) -> None:
    """Forecast every series in a file, or in a directory of Parquet files into an output directory."""
    from hf_tsfm import forecast, forecast_folder

    arguments: dict[str, Any] = {"plot": plot, "plot_ids": split_at_commas(plot_ids), "cumulative": cumulative}
    arguments = {
        name: value for name, value in (arguments | {"hierarchy": parse_hierarchy(hierarchy)}).items() if value
    }
    if Path(file).expanduser().is_dir() and output and not output.name.lower().endswith((".csv", ".csv.gz", ".xlsx")):
        if arguments:
            raise ValueError(
                f"A directory is forecast one partition at a time, so it takes no {next(iter(arguments))}."
            )
        forecast_folder(file, output, horizon, model, future, calibrate, **options)
        return
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("Several processes share only a directory of Parquet files, with a directory as --output.")
    table = forecast(file, horizon, model, future, calibrate, output=output, **arguments, **options)
    if output is None:
        write_result(table)
