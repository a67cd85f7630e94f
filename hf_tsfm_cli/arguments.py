"""The arguments and flags that several subcommands share."""

import csv
import time
from pathlib import Path
from typing import Annotated

import typer

# The approximate time that Python takes to reach argument parsing, and to exit.
STARTUP_AND_EXIT_SECONDS = 1.5

File = Annotated[
    str, typer.Argument(metavar="FILE", help="A CSV, TSV, Parquet or Excel file, or - for standard input.")
]
Horizon = Annotated[int, typer.Option(help="The number of steps to forecast.")]
MODEL_HELP = (
    "A directory, a Hub id, nano, naive or seasonal-naive. Default: TimesFM 2.5, or Chronos-2 with covariates."
)
Model = Annotated[str | None, typer.Option(help=MODEL_HELP, metavar="NAME")]
Models = Annotated[list[str] | None, typer.Option("--model", help=f"{MODEL_HELP} Repeatable.", metavar="NAME")]
Future = Annotated[str | None, typer.Option(help="A file of the known covariates, by time.", metavar="FILE")]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="A .csv, .parquet or .xlsx file to write. Default: standard output."),
]
Plot = Annotated[Path | None, typer.Option(help="A .png, .svg or .pdf file to draw.")]
Calibrate = Annotated[bool, typer.Option("--calibrate", help="Calibrate the quantiles on the model's earlier errors.")]
Step = Annotated[int | None, typer.Option(help="The number of steps between cutoffs. Default: the horizon.")]
Cutoffs = Annotated[
    list[str] | None, typer.Option(help="The last time that each forecast sees, such as 2024-03-31.", metavar="A,B")
]
Metric = Annotated[
    str | None,
    typer.Option(help="The loss that ranks the models. Default: rmsse if most series are intermittent, else mase."),
]
Cumulative = Annotated[bool, typer.Option("--cumulative", help="Give the running total through each step.")]
Hierarchy = Annotated[
    list[str] | None,
    typer.Option(help='Add the totals over these id columns; "" is the grand total. Repeatable.', metavar="A,B"),
]
Report = Annotated[Path | None, typer.Option(help="An .html file to write.")]
DataRoot = Annotated[
    Path | None,
    typer.Option("--data-root", "--data_root", help="A directory of the datasets' files. Default: download them."),
]
RUN_DIRECTORY_OPTION = typer.Option(
    "--output-dir", "--output_dir", help="The run directory, where the model is saved."
)
TimeLimit = Annotated[
    float | None,
    typer.Option(
        "--time-limit",
        "--time_limit",
        help="The time limit of the whole command. Default: 300, unless --max-steps is given.",
        metavar="SECONDS",
    ),
]
MaxSteps = Annotated[
    int | None, typer.Option("--max-steps", "--max_steps", help="The maximum number of optimizer steps in a fit.")
]
Seed = Annotated[int, typer.Option(help="The random seed.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the run that is in the output directory.")]
# Evaluated during parsing, so that the time limit includes the import of torch.
StartTime = Annotated[
    float, typer.Option(default_factory=lambda: time.monotonic() - STARTUP_AND_EXIT_SECONDS, hidden=True)
]


def split_at_commas(values: list[str] | None) -> list[str] | None:
    """Return the items of a flag that is repeated or holds a list. Double quotes protect a comma, as in CSV."""
    return None if values is None else [item for row in csv.reader(values, skipinitialspace=True) for item in row]


def parse_hierarchy(levels: list[str] | None) -> list[list[str]] | None:
    return None if levels is None else [split_at_commas([level]) or [] for level in levels]


def parse_recipe_arguments(arguments: list[str]) -> tuple[str | None, dict[str, str]]:
    """Return the recipe's path, and each `--name value` flag by dotted name. A flag with no value is true."""
    recipe, overrides = None, {}
    while arguments:
        argument, *arguments = arguments
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            if not equals:
                value = arguments.pop(0) if arguments and not arguments[0].startswith("--") else "true"
            field, dot, key = name.partition(".")
            overrides[field.replace("-", "_") + dot + key] = value
        elif recipe is None:
            recipe = argument
        else:
            raise ValueError(f"Unexpected argument {argument!r}. Give one recipe, and each field as --name value.")
    return recipe, overrides
