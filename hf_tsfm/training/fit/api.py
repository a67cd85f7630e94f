"""`hf_tsfm.fit`: train or fine-tune a model on a table."""

import os
import time
from pathlib import Path
from typing import Unpack

from ...checkpoints import resolve_model
from ...data.tables import TableOptions, read_panel
from ...data.tables.io.sources import TableSource
from ...data.tables.options import TableKeywords
from ...models import TsfmConfig, TsfmPreTrainedModel
from ...utils.arguments import validate_booleans
from ..pushing import PushSettings
from .arguments import FitArguments


# `batch_size` is the number of training windows here, and replaces the table option of that name.
def fit(  # type: ignore[misc]
    table: TableSource,
    horizon: int = 24,
    model: str | os.PathLike[str] | TsfmPreTrainedModel | TsfmConfig = "patchtst",
    output_dir: str | os.PathLike[str] | None = None,
    max_steps: int | None = None,
    time_limit: float | None = None,
    lora: bool = False,
    head_only: bool = False,
    *,
    refit: bool = False,
    overwrite: bool = False,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    push_to_hub: str | None = None,
    hub_private_repo: bool | None = None,
    started: float | None = None,
    **options: Unpack[TableKeywords],
) -> TsfmPreTrainedModel:
    """Train a model on a table, and return the weights that scored best on its latest rows.

    The scores before and after, and seasonal naive's, are in `model.config.provenance["fits"][-1]["validation"]`.

    Args:
        table: A path, a pandas or polars frame, an Arrow table or a `datasets.Dataset`; long or wide.
        horizon: How many steps ahead the model learns to forecast.
        model: An architecture's name or a config trains from scratch. A directory, a Hub id or a loaded model is
            fine-tuned, and is itself unchanged.
        output_dir: The run directory, which receives the model. The same call resumes an unfinished run.
        max_steps: The number of steps. By default, training continues while validation improves.
        time_limit: The maximum seconds, saving included. Default: 300, unless `max_steps` is given.
        lora: Fine-tune low-rank adapters only.
        head_only: Fine-tune the forecasting head only.
        refit: Afterwards, train on the validation rows too.
        overwrite: Replace the run in `output_dir`, once the new result is complete.
        push_to_hub: A repository to publish the result to, after the time limit.
        hub_private_repo: The repository is private unless this is False.
        started: The `time.monotonic()` from which the time limit counts, if that is earlier than this call.
        **options: Any of `TableOptions`.
    """
    started = started or time.monotonic()
    arguments = FitArguments.from_keywords(
        horizon=horizon,
        max_steps=max_steps,
        time_limit=time_limit,
        lora=lora,
        head_only=head_only,
        refit=refit,
        learning_rate=learning_rate,
        batch_size=batch_size,
        seed=seed,
    )
    table_options = TableOptions.from_keywords(**options)
    validate_booleans(overwrite=overwrite)
    if hub_private_repo is not None:
        validate_booleans(hub_private_repo=hub_private_repo)
    push_settings = PushSettings(push_to_hub=push_to_hub or False, hub_private_repo=hub_private_repo)
    push_settings.validate_push(output_directory := Path(output_dir or "."), has_user_data=True)
    panel = read_panel(table, table_options)
    # `transformers.Trainer` imports `datasets`, which `import hf_tsfm` must not.
    from ..schedule import Deadline
    from .run import fit_panel

    deadline = Deadline(started + arguments.allowed_seconds)
    fitted_model = fit_panel(panel, table_options, model, arguments, deadline, output_dir, overwrite)
    push_settings.push(fitted_model, output_directory)
    return resolve_model(fitted_model, table_options.precision)
