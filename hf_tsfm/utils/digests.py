"""SHA-256 digests of values and files."""

import hashlib
import json
import os
from pathlib import Path


def compute_digest(*parts: bytes | memoryview | str) -> str:
    """Return the hexadecimal digest of the concatenated parts. Text is encoded as UTF-8."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()


def compute_json_digest(value: object) -> str:
    """Return the digest of `value` as JSON with sorted keys."""
    return compute_digest(json.dumps(value, sort_keys=True, default=str))


def compute_file_digest(path: str | os.PathLike[str]) -> str:
    """Return the digest of a file's content."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
