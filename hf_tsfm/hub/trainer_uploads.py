"""Apply the privacy rules to `transformers.Trainer`, which uploads its output directory without calling `publish`."""

from pathlib import Path

from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, HubStrategy

from ..models import TsfmConfig
from ..models.configuration_base import UNUPLOADED_VOCABULARY_FILE, VOCABULARY_FILE
from ..utils.messages import warn_user
from .repository import Repository, resolve_token


def protect_trainer_upload(trainer: Trainer, config: TsfmConfig, token: str | None, private: bool | None) -> None:
    """Make the upload that follows a save safe, or raise. `token` and `private` are those of `trainer.push_to_hub`."""
    if config.has_user_data():
        private = trainer.args.hub_private_repo if private is None else private
        repository = Repository(str(trainer.hub_model_id), resolve_token(token or trainer.args.hub_token))
        _require_private_repository(repository, private)
    _exclude_vocabulary(Path(str(trainer.args.output_dir)), trainer.args.hub_strategy)


def _require_private_repository(repository: Repository, private: bool | None) -> None:
    if repository.private:
        return
    # Trainer creates the repository, public by default, before it first calls the model.
    if private is False or not repository.is_empty:
        raise ValueError(
            f"The repository {repository.id} is public, but the model is trained on your data, and Trainer would "
            "upload its row fingerprints. The model is saved, and nothing was uploaded. Choose a private "
            "hub_model_id, or call model.push_to_hub(repo_id, private=False), which removes the fingerprints."
        )
    repository.make_private()
    warn_user(f"Made the empty repository {repository.id} private, because the model is trained on your data.")


def _exclude_vocabulary(output_directory: Path, strategy: HubStrategy | str) -> None:
    """Trainer skips top-level paths that start with `_` or `checkpoint-`, unless `strategy` uploads checkpoints."""
    for file in sorted(output_directory.rglob(VOCABULARY_FILE)):
        top_level_name = file.relative_to(output_directory).parts[0]
        if top_level_name == VOCABULARY_FILE:
            file.replace(file.with_name(UNUPLOADED_VOCABULARY_FILE))
        elif top_level_name.startswith(f"{PREFIX_CHECKPOINT_DIR}-"):
            if strategy in (HubStrategy.CHECKPOINT, HubStrategy.ALL_CHECKPOINTS):
                file.replace(output_directory / UNUPLOADED_VOCABULARY_FILE)
        elif not top_level_name.startswith("_"):
            raise ValueError(
                f"Trainer would upload {file}, which names your covariates and categories. Nothing was uploaded. "
                f"Move it out of output_dir={str(output_directory)!r}, or call model.push_to_hub."
            )
