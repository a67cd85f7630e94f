"""`hf-tsfm pretrain`: arguments of `hf_tsfm.pretrain`."""

from pathlib import Path
from typing import Annotated

import typer

from ..arguments import RUN_DIRECTORY_OPTION, Overwrite, parse_recipe_arguments

CONTEXT_SETTINGS = {"ignore_unknown_options": True}


def run_command(
    output_dir: Annotated[Path, RUN_DIRECTORY_OPTION],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE] [--FIELD VALUE]...",
            help="A YAML recipe, and any fields to override: --data_root DIR --max_steps 100 --model.dropout 0.1",
        ),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Pretrain a model on synthetic series and, given --data_root, on a corpus. The same command resumes a run."""
    from hf_tsfm import pretrain

    recipe, overrides = parse_recipe_arguments(arguments or [])
    pretrain(recipe, output_dir=output_dir, overwrite=overwrite, **overrides)
