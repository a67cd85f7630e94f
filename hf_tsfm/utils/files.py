"""Atomic file writes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

# Parquet dataset readers ignore names that start with an underscore.
TEMPORARY_PREFIX = "_hf-tsfm-"


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same file name, which replaces `path` only if the block succeeds."""
    final_path = Path(path).expanduser().resolve()
    with TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=final_path.parent) as directory:
        temporary_path = Path(directory, Path(path).name)
        yield temporary_path
        if final_path.exists():
            shutil.copymode(final_path, temporary_path)
        temporary_path.replace(final_path)
