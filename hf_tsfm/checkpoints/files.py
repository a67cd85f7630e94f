"""The files of a checkpoint, in a directory or on the Hub."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import cached_file

NANO, NANO_DIRECTORY = "nano", Path(__file__).parents[1] / "nano"


class HubOptions(TypedDict, total=False):
    """The options of `from_pretrained` that locate a checkpoint's files."""

    revision: str | None
    token: str | bool | None
    cache_dir: str | Path | None
    subfolder: str
    local_files_only: bool
    force_download: bool


@dataclass(frozen=True)
class CheckpointFiles:
    """`name` is a directory or a Hub id."""

    name: str
    hub_options: HubOptions

    def find_file(self, file_name: str) -> Path | None:
        """Return the file's local path, downloading it if necessary, or None if the checkpoint has no such file."""
        try:
            path = cached_file(self.name, file_name, **self.hub_options)
        except (OSError, ValueError) as error:
            if Path(self.name).is_dir() or self._is_known_absent(file_name):
                return None
            raise ValueError(
                f"{self.name} is not a directory here, and the Hub did not provide it. Check the name and the "
                f"connection, or use the model nano, which needs no download. {error}"
            ) from error
        return None if path is None else Path(path)

    def require_file(self, file_name: str) -> Path:
        if (path := self.find_file(file_name)) is None:
            raise FileNotFoundError(f"there is no {file_name}.")
        return path

    def read_json(self, file_name: str) -> dict[str, Any] | None:
        path = self.find_file(file_name)
        try:
            return None if path is None else {**json.loads(path.read_bytes())}
        except (ValueError, TypeError) as error:
            raise ValueError(f"The {file_name} of {self.name} is damaged: {error}") from error

    def read_weights(self, renames: Mapping[str, str]) -> dict[str, Tensor]:
        """Return the memory-mapped tensors, after applying each regular expression of `renames` to their names."""
        weights = {}
        for name, tensor in load_file(self.require_file("model.safetensors")).items():
            for pattern, replacement in renames.items():
                name = re.sub(pattern, replacement, name)
            weights[name] = tensor
        return weights

    def _is_known_absent(self, file_name: str) -> bool:
        """The Hub cache records a missing file with a sentinel, and knows nothing if the Hub was unreachable."""
        options = self.hub_options
        path = Path(options.get("subfolder") or "", file_name).as_posix()
        try:
            return (
                try_to_load_from_cache(self.name, path, options.get("cache_dir"), options.get("revision")) is not None
            )
        except ValueError:
            return False


def resolve_model_path(name: str) -> Path:
    """Return the directory of the model with this name, if it is local and not on the Hub."""
    return NANO_DIRECTORY if name == NANO else Path(name).expanduser()
