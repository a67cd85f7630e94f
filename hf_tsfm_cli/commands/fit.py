"""`hf-tsfm fit`: arguments and output of `hf_tsfm.fit`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..arguments import RUN_DIRECTORY_OPTION, File, Horizon, MaxSteps, Overwrite, Seed, StartTime, TimeLimit
from ..printing import print_message, write_result
from ..table_flags import add_table_flags


@add_table_flags
def run_command(
    file: File,
    started: StartTime,
    horizon: Horizon = 24,
    model: Annotated[
        str,
        typer.Option(
            help="An architecture to train from scratch, or a directory or Hub id to fine-tune.", metavar="NAME"
        ),
    ] = "patchtst",
    output_dir: Annotated[Path, RUN_DIRECTORY_OPTION] = Path("fitted"),
    time_limit: TimeLimit = None,
    max_steps: MaxSteps = None,
    lora: Annotated[bool, typer.Option("--lora", help="Fine-tune low-rank adapters only.")] = False,
    head_only: Annotated[
        bool, typer.Option("--head-only", "--head_only", help="Fine-tune the forecasting head only.")
    ] = False,
    refit: Annotated[bool, typer.Option("--refit", help="Afterwards, train on the validation rows too.")] = False,
    learning_rate: Annotated[
        float | None, typer.Option(help="The peak learning rate. Default: from the model.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(help="The windows per step. Default: from the time limit.")] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    push_to_hub: Annotated[
        str | None,
        typer.Option("--push-to-hub", "--push_to_hub", help="Publish the model to this repository.", metavar="REPO"),
    ] = None,
    private: Annotated[
        bool | None,
        typer.Option("--private/--public", "--hub_private_repo/--no_hub_private_repo", help="Default: private."),
    ] = None,
    **options: Any,
) -> None:
    """Train a model on a file, or fine-tune one. The same command resumes an interrupted fit."""
    import pandas as pd

    from hf_tsfm import fit

    options |= {"refit": refit, "learning_rate": learning_rate, "batch_size": batch_size, "seed": seed}
    options |= {"overwrite": overwrite, "started": started, "push_to_hub": push_to_hub, "hub_private_repo": private}
    fitted = fit(file, horizon, model, output_dir, max_steps, time_limit, lora, head_only, **options)
    scores = (fitted.config.provenance or {})["fits"][-1]["validation"]
    rows = {"before": "before", "after": "after", "seasonal_naive": "seasonal naive"}
    frame = pd.DataFrame([{"model": label} | scores[key] for key, label in rows.items()])
    write_result(frame[["model", "mase", "crps"]])
    print_message(f"The model is in {output_dir}.")
