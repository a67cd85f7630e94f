"""`hf-tsfm export`: arguments of the ONNX export."""

import logging
import warnings
from pathlib import Path
from typing import Annotated, Literal

import typer


def run_command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A directory, a Hub id or nano.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .onnx file to write.")],
    horizon: Annotated[int | None, typer.Option(help="The steps to forecast. Default: the model's.")] = None,
    context_length: Annotated[int | None, typer.Option(help="The maximum history. Default: the model's.")] = None,
    non_negative: Annotated[
        Literal["auto", "yes", "no"], typer.Option(help="Whether forecasts are clamped at zero, as in forecast.")
    ] = "auto",
    dtype: Annotated[Literal["float32", "float64"], typer.Option(help="The input and output type.")] = "float32",
) -> None:
    """Export a model's forecast, scaling included, as an ONNX graph with dynamic batch and time axes."""
    from hf_tsfm.hub.export import export_onnx

    # The exporter warns of torchvision's absence, and of float64 limits that become infinite in float32.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "overflow encountered in cast", RuntimeWarning)
        export_onnx(model, output, horizon, context_length, non_negative, dtype)
