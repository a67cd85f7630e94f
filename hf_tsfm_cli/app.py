"""The entry point: register the subcommands, run one, and report invalid input without a traceback."""

import importlib
import pkgutil
import sys
import traceback
from collections.abc import Sequence

import typer

from . import commands
from .printing import print_message, redirect_messages

INVALID_INPUT_STATUS = 2
EXTRAS_BY_MODULE = {
    **dict.fromkeys(["gradio", "plotly"], "demo"),
    **dict.fromkeys(["fastapi", "uvicorn"], "serve"),
    **dict.fromkeys(["onnx", "onnxscript"], "export"),
}


def build_app() -> typer.Typer:
    """Register each module in `commands` as a subcommand, with its `CONTEXT_SETTINGS` if it has any."""
    app = typer.Typer(
        help="Forecast time series with models native to Hugging Face transformers.",
        context_settings={"help_option_names": ["--help", "-h"]},
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for _, name, _ in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{name}")
        app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(module.run_command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `hf-tsfm`. Raises `SystemExit`, or the original exception if it is a bug."""
    try:
        with redirect_messages():
            build_app()(args=arguments, prog_name="hf-tsfm")
    except ModuleNotFoundError as error:
        if not (extra := EXTRAS_BY_MODULE.get(error.name or "")):
            raise
        print_message(f'Error: This command requires {error.name}. Install it with: pip install ".[{extra}]"')
        sys.exit(INVALID_INPUT_STATUS)
    except (ValueError, OSError) as error:
        if isinstance(error, ValueError) and not _is_validation_error(error):
            raise
        print_message(f"Error: {error}")
        sys.exit(INVALID_INPUT_STATUS)


def _is_validation_error(error: ValueError) -> bool:
    """Return whether a `raise` statement of this project raised `error`, as opposed to a library or an operator."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    statement = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return frame.f_globals.get("__name__", "").startswith("hf_tsfm") and statement.startswith("raise")
