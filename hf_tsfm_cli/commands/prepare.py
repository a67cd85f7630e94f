"""`hf-tsfm prepare`: arguments of the conversion of tables to a pretraining corpus."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ..table_flags import READING_FLAGS, TABLE_FLAGS, add_flags

FLAGS = {name: TABLE_FLAGS[name] for name in (*READING_FLAGS, "covariates", "past_covariates", "multivariate")}


@partial(add_flags, flags=FLAGS)
def run_command(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Tables, each of which becomes a subset.")],
    output_dir: Annotated[
        Path, typer.Option("--output-dir", "--output_dir", "--output", "-o", help="The corpus to create or extend.")
    ],
    name: Annotated[
        str | None, typer.Option(help="The subset's name, for a single file. Default: the file's.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a subset of the same name.")] = False,
    **options: Any,
) -> None:
    """Convert tables to a corpus for pretraining."""
    from hf_tsfm.data.corpus.prepare import get_subset_directory, prepare

    directories = [get_subset_directory(file, output_dir, name, overwrite) for file in files]
    if len(set(directories)) < len(directories):
        raise ValueError("Two files would become the same subset. Prepare them one at a time, each with its --name.")
    for file in files:
        prepare(file, output_dir, name, overwrite, **options)
