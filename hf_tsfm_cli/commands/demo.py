"""`hf-tsfm demo`: arguments of the local demo."""

from typing import Annotated

import typer

from ..arguments import Models, split_at_commas


def run_command(
    model: Models = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: the first free one from 7860.")] = None,
) -> None:
    """Serve a local web page that forecasts an uploaded file with the named models or seasonal naive."""
    from hf_tsfm.evaluation.model_resolution import SEASONAL_NAIVE
    from hf_tsfm.hub.demo import serve

    names: list[str | None] = [*(split_at_commas(model) or [])]
    # None is the default model.
    serve(list(dict.fromkeys([*(names or [None]), SEASONAL_NAIVE])), port=port)
