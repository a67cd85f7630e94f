"""The training settings that publish a finished run, named as in transformers."""

from pathlib import Path
from tempfile import mkdtemp
from typing import Annotated

from pydantic import Field

from ..checkpoints import compute_weights_digest
from ..data.corpus.settings import Settings
from ..hub.card_metadata import UNSAVED_METADATA, CardMetadata
from ..hub.cards import write_card
from ..hub.publish import publish
from ..hub.repository import Repository, resolve_token, validate_repo_id
from ..models import TsfmPreTrainedModel


class PushSettings(Settings):
    """`push_to_hub` is a repository id, or True for `hub_model_id` or else the output directory's name.

    `hub_private_repo` is `publish`'s `private`.
    """

    push_to_hub: Annotated[bool | str, Field(union_mode="left_to_right")] = False
    hub_model_id: str | None = None
    hub_private_repo: bool | None = None

    def validate_push(self, output_directory: Path, has_user_data: bool = False) -> None:
        """Raise before training what would fail the upload after it: no write access, or a public repository."""
        if self.push_to_hub:
            validate_repo_id(repo_id := self._get_repo_id(output_directory))
            repository = Repository(repo_id, resolve_token())
            repository.validate_write_access()
            repository.request_visibility(self.hub_private_repo, has_user_data)
        elif self.hub_model_id or self.hub_private_repo:
            raise ValueError("hub_model_id and hub_private_repo have no effect without push_to_hub. Add it.")

    def push(self, model: TsfmPreTrainedModel, output_directory: Path) -> None:
        if not self.push_to_hub:
            return
        try:
            publish(model, self._get_repo_id(output_directory), private=self.hub_private_repo)
        except (ValueError, ConnectionError) as error:
            if model.name_or_path:
                raise
            # A fit without output_dir only returns its model, which this exception would discard.
            model.save_pretrained(backup_directory := Path(mkdtemp(prefix="hf-tsfm-unpublished-")))
            write_card(backup_directory, model, UNSAVED_METADATA.get(compute_weights_digest(model), CardMetadata()))
            error_class = ConnectionError if isinstance(error, ConnectionError) else ValueError
            raise error_class(f"{error} The model is saved in {backup_directory}") from error

    def _get_repo_id(self, output_directory: Path) -> str:
        if not isinstance(self.push_to_hub, str):
            return self.hub_model_id or output_directory.resolve().name
        if self.hub_model_id not in (None, self.push_to_hub):
            raise ValueError(f"push_to_hub={self.push_to_hub!r} and hub_model_id={self.hub_model_id!r} differ.")
        return self.push_to_hub
