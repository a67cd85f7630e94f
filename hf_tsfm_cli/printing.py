"""Print results to standard output or a file, and messages to standard error."""

from __future__ import annotations

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    import pandas as pd

    from hf_tsfm.evaluation.results import Backtest

MAX_ROWS_SHOWN = 24
CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def print_message(message: object) -> None:
    """Print a line on standard error."""
    print(_escape_control_characters(str(message)), file=sys.stderr)


@contextmanager
def redirect_messages() -> Iterator[None]:
    """Print the package's log records and each `TsfmWarning` as plain lines."""
    logger, handler, show_default = logging.getLogger("hf_tsfm"), _MessageHandler(), warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *location: Any) -> None:
        if category.__module__.startswith("hf_tsfm"):
            print_message(message)
        else:
            show_default(message, category, *location)

    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning  # type: ignore[assignment]
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def write_result(frame: pd.DataFrame, output: Path | None = None, max_rows: int = MAX_ROWS_SHOWN) -> None:
    """Write `frame` to `output` if there is one, as a short table to a terminal, and otherwise as CSV."""
    from hf_tsfm.forecasting.output import write_csv, write_table

    if output is not None:
        write_table(frame, output)
    elif sys.stdout.isatty():
        _print_table(frame, max_rows)
    else:
        write_csv(frame, sys.stdout.buffer)
        sys.stdout.flush()


def write_scores(run: Backtest, output: Path | None, report: Path | None) -> None:
    """Write a backtest's description, scores and verdict."""
    print_message(run.description)
    write_result(run.brief if output is None and sys.stdout.isatty() else run.scores, output)
    if run.windows.hierarchy:
        columns = dict.fromkeys(["level", "model", run.metric, "coverage"])
        print_message(run.by_level[list(columns)].round(3).to_string(index=False))
    if report is not None:
        print_message(f"Wrote the report to {report}.")
    print_message(run.verdict)


def _print_table(frame: pd.DataFrame, max_rows: int) -> None:
    """Print the first and last rows of `frame`, without its blank columns."""
    half, is_truncated = max_rows // 2, len(frame) > max_rows
    shown = frame.iloc[[*range(half), *range(-half, 0)]] if is_truncated else frame
    cells = {str(name): _format_cells(column) for name, column in shown.items() if not column.eq("").all()}
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in cells:
        header = Text(_escape_control_characters(name))
        if shown[name].dtype.kind in "biuf":
            table.add_column(header, justify="right", no_wrap=True)
        else:
            table.add_column(header, overflow="fold")
    for index, row in enumerate(zip(*cells.values(), strict=True)):
        if is_truncated and index == half:
            table.add_row(*["…"] * len(cells))
        table.add_row(*(Text(_escape_control_characters(cell)) for cell in row))
    Console().print(table)
    if is_truncated:
        print_message(f"Showing {len(shown)} of {len(frame):,} rows. For all of them, use --output or a pipe.")


class _MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


def _format_cells(column: pd.Series) -> list[str]:
    if column.dtype.kind == "f":
        return [f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:#.5g}".rstrip(".") for value in column]
    return column.astype(str).fillna("").tolist()


def _escape_control_characters(text: str) -> str:
    return CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
