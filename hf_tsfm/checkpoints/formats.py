"""The registry of checkpoint formats, and the reader of hf_tsfm's own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import CONFIG_MAPPING, AutoModel

from ..models import TsfmPreTrainedModel
from ..utils.progress import disable_progress_bars
from .chronos2 import is_chronos2_checkpoint, load_chronos2_checkpoint
from .chronos_package import is_chronos_package_checkpoint, load_chronos_package_checkpoint
from .files import CheckpointFiles
from .timesfm import is_google_checkpoint, load_google_checkpoint


class CheckpointFormat(NamedTuple):
    """`matches` and `load` both take the content of config.json."""

    name: str
    matches: Callable[[dict[str, Any]], bool]
    load: Callable[[CheckpointFiles, dict[str, Any]], TsfmPreTrainedModel]


def is_native_checkpoint(settings: dict[str, Any]) -> bool:
    return str(settings.get("model_type")).startswith("tsfm_")


def load_native_checkpoint(files: CheckpointFiles, settings: dict[str, Any]) -> TsfmPreTrainedModel:
    if (model_type := settings["model_type"]) not in CONFIG_MAPPING:
        raise ValueError(f"{files.name} is a model of type {model_type}, which this release lacks: upgrade hf_tsfm.")
    with disable_progress_bars():
        return AutoModel.from_pretrained(files.name, trust_remote_code=False, dtype=torch.float32, **files.hub_options)


FORMATS = [
    CheckpointFormat("its own checkpoints", is_native_checkpoint, load_native_checkpoint),
    CheckpointFormat("TimesFM 2.5", is_google_checkpoint, load_google_checkpoint),
    CheckpointFormat("Chronos-2", is_chronos2_checkpoint, load_chronos2_checkpoint),
    CheckpointFormat("Chronos-3 and Chronos-Bolt", is_chronos_package_checkpoint, load_chronos_package_checkpoint),
]


def load_checkpoint(files: CheckpointFiles, settings: dict[str, Any]) -> TsfmPreTrainedModel:
    for checkpoint_format in FORMATS:
        if checkpoint_format.matches(settings):
            try:
                return checkpoint_format.load(files, settings)
            except KeyError as error:
                raise ValueError(f"The checkpoint {files.name} is damaged: it lacks {error}.") from error
    names = ", ".join(checkpoint_format.name for checkpoint_format in FORMATS)
    raise ValueError(f"{files.name} is a model of type {settings.get('model_type')}. hf_tsfm opens {names}.")
