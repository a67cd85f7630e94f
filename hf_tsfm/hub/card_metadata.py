"""The schema of `card.json`: the scores and training settings that a model card shows."""

import json
from contextlib import suppress
from typing import Self

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from pydantic import BaseModel, ValidationError

from ..models import TsfmPreTrainedModel

METADATA_FILE = "card.json"
FORMAT_VERSION = 1


class Scores(BaseModel):
    """A score table: for each row name, a value for each metric of `cards.METRIC_NAMES`.

    The first of `rows` is the card's model, and also goes into the card's YAML. `by_set` splits it by dataset.
    """

    title: str
    protocol: str
    split: str
    rows: dict[str, dict[str, float]]
    by_set: dict[str, dict[str, float]] = {}


class CardMetadata(BaseModel):
    """The content of `card.json`. It is uploaded, so it contains no local path and no name from user data.

    Args:
        weights: The digest of the weights that the other fields describe.
        base_model: The Hub model that the weights were loaded from.
        settings: The training settings.
        credits: The publisher and license of each source in the model's provenance.
        command: The command that reproduces the model.
        remarks: Plain text paragraphs for the top of the card.
        sent_card: On the Hub, the digest of the user-edited card that was uploaded with this file.
        files: On the Hub, the uploaded paths, which the next upload replaces or deletes.
    """

    format_version: int = FORMAT_VERSION
    weights: str = ""
    base_model: str | None = None
    settings: dict[str, str] = {}
    scores: list[Scores] = []
    credits: dict[str, str] = {}
    command: str | None = None
    remarks: list[str] | None = None
    sent_card: str | None = None
    files: list[str] | None = None

    @classmethod
    def parse(cls, content: bytes | None) -> Self:
        """Parse a file's content. None gives empty metadata."""
        try:
            metadata = cls.model_validate_json(content or "{}")
        except ValidationError:
            raise ValueError(f"{METADATA_FILE} is corrupt. Delete it, and the card will show no scores.") from None
        if metadata.format_version > FORMAT_VERSION:
            raise ValueError(f"{METADATA_FILE} has format_version={metadata.format_version}: upgrade hf_tsfm.")
        return metadata

    def to_bytes(self) -> bytes:
        return (json.dumps(self.model_dump(exclude_none=True), indent=2) + "\n").encode()


# The metadata of models that were trained without an output directory, by weights digest, for a later `publish`.
UNSAVED_METADATA: dict[str, CardMetadata] = {}


def get_hub_origin(model: TsfmPreTrainedModel) -> str | None:
    """Return the Hub id that `model` was loaded from. A relative path looks like one, so it must be in the cache."""
    with suppress(HFValidationError):
        if isinstance(try_to_load_from_cache(model.name_or_path or "", "config.json"), str):
            return model.name_or_path
    return None
