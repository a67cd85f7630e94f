"""`hf-tsfm reproduce`: arguments and output of the supervised experiments."""

from pathlib import Path
from typing import Annotated

import typer

from ..arguments import DataRoot, parse_recipe_arguments

CONTEXT_SETTINGS = {"ignore_unknown_options": True}


def run_command(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="RECIPE [--FIELD VALUE]...",
            help="A YAML recipe or a directory of them, and any settings to override: --epochs 20 --model.dropout 0.1",
        ),
    ],
    output_dir: Annotated[
        Path, typer.Option("--output-dir", "--output_dir", help="The directory for models, tables and plots.")
    ] = Path("reproduction"),
    data_root: DataRoot = None,
    models: Annotated[str | None, typer.Option(help="Only these of the recipe's models.", metavar="A,B")] = None,
    sets: Annotated[str | None, typer.Option(help="Only these of its sets.", metavar="A,B")] = None,
    horizons: Annotated[str | None, typer.Option(help="Only these of its horizons.", metavar="N,N")] = None,
    seeds: Annotated[str | None, typer.Option(help="Seeds in place of the recipe's.", metavar="N,N")] = None,
    results: Annotated[
        Path | None,
        typer.Option(help="The CSV file of finished experiments. Default: results.csv in the output directory."),
    ] = None,
    report_only: Annotated[
        bool, typer.Option("--report-only", "--report_only", help="Run nothing; report the finished experiments.")
    ] = False,
) -> None:
    """Train and score a paper's grid of models, sets and horizons. The same command resumes it."""
    from hf_tsfm.experiments.grid import Selection
    from hf_tsfm.experiments.reproduce import reproduce
    from hf_tsfm.training.pretrain.recipe import parse_fields

    recipe, overrides = parse_recipe_arguments(arguments)
    if recipe is None:
        raise ValueError("Name a recipe, such as configs/supervised/dlinear.yaml.")
    selection = parse_fields(Selection, {"models": models, "sets": sets, "horizons": horizons, "seeds": seeds})
    print(reproduce(Path(recipe), output_dir, data_root, selection, overrides, results, report_only), end="")
