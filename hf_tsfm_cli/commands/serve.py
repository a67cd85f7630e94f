"""`hf-tsfm serve`: arguments of the HTTP server."""

from typing import Annotated

import typer

from ..arguments import Model


def run_command(
    model: Model = None,
    host: Annotated[str, typer.Option(help="The address to bind. The server has no authentication.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port. 0 selects a free one.")] = 8000,
    precision: Annotated[str, typer.Option(help="The model's arithmetic: auto, fp32, bf16 or int8.")] = "auto",
    device: Annotated[str, typer.Option(help="Where the model runs: auto, cpu, cuda or mps.")] = "auto",
) -> None:
    """Serve a model's forecasts over HTTP, batching concurrent requests."""
    from hf_tsfm.checkpoints import resolve_model
    from hf_tsfm.hub.endpoint import EndpointHandler
    from hf_tsfm.hub.server import serve

    serve(EndpointHandler(resolve_model(model, precision, device)), host, port)
