"""Formatting of error messages, and warnings to the user."""

import difflib
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


class TsfmWarning(UserWarning):
    """A decision that changes the meaning of a result, such as a skipped series or a dropped period."""


def warn_user(message: str) -> None:
    """Issue a `TsfmWarning`, attributed to the first caller outside this package."""
    frame, stack_level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY):
        frame, stack_level = frame.f_back, stack_level + 1
    warnings.warn(message, TsfmWarning, stacklevel=stack_level)


def suggest_name(name: str, valid_names: Sequence[str], kind: str) -> str:
    """Return a sentence that suggests the closest of `valid_names`, or lists them as `kind`."""
    if matches := difflib.get_close_matches(name, valid_names, n=1):
        return f"Did you mean {matches[0]!r}?"
    return f"The {kind} are {format_list(valid_names, limit=25)}."


def format_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` items with commas, and count the rest."""
    texts = [str(item) for item in items]
    remainder = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + remainder
