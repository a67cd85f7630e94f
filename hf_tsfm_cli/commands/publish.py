"""`hf-tsfm publish`: arguments and output of `hf_tsfm.publish`."""

from pathlib import Path
from typing import Annotated

import typer

from ..printing import print_message, write_result


def run_command(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A finished run, or any saved model.")],
    repo: Annotated[str, typer.Argument(metavar="REPO", help="The repository on the Hub, as account/name.")],
    private: Annotated[
        bool | None, typer.Option("--private/--public", help="Default: private if the model was trained on your data.")
    ] = None,
    include_vocabulary: Annotated[
        bool, typer.Option("--include-vocabulary", help="Also upload the covariate and category names of a tft.")
    ] = False,
    space: Annotated[bool, typer.Option("--space", help="Also write the demo, as a Space of the same name.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the files, and upload nothing.")] = False,
    license: Annotated[
        str | None,
        typer.Option(help="The card's licence, such as mit. Default: as on the Hub, the base model's or apache-2.0."),
    ] = None,
    message: Annotated[str | None, typer.Option(help="The commit's message.")] = None,
) -> None:
    """Upload a model to the Hub in one commit, with its code, its card and a handler for Inference Endpoints."""
    import pandas as pd

    from hf_tsfm import publish

    if not directory.expanduser().is_dir():
        raise ValueError(f"There is no directory {directory}. Name a finished run, then the repository.")
    result = publish(
        directory,
        repo,
        private=private,
        space=space,
        dry_run=dry_run,
        license=license,
        commit_message=message,
        include_vocabulary=include_vocabulary,
    )
    if dry_run:
        file_sizes = {"model": result.files, "space": result.space_files}
        rows = [(kind, path, size) for kind, sizes in file_sizes.items() for path, size in sizes.items()]
        table = pd.DataFrame(rows, columns=["repository", "file", "bytes"])
        write_result(table, max_rows=len(table))
        print_message(f"Nothing was sent. These are {len(table)} files, of {table['bytes'].sum() / 1e6:,.1f} MB.")
