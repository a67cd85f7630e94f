"""`hf_tsfm.publish`: upload a model to the Hub, with its card, its endpoint handler and optionally a Space."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitInfo, SpaceCard

from ..checkpoints import compute_weights_digest, load, resolve_model, resolve_model_path
from ..evaluation.model_resolution import SEASONAL_NAIVE
from ..models import TsfmPreTrainedModel
from ..models.configuration_base import VOCABULARY_FILE
from ..utils.arguments import validate_booleans
from ..utils.messages import warn_user
from ..utils.progress import disable_progress_bars
from .bundle import APP_FILE, SPACE_SETTINGS, build_endpoint_files, build_space_files
from .card_metadata import METADATA_FILE, UNSAVED_METADATA, CardMetadata, get_hub_origin
from .cards import (
    CARD_FILE,
    SOURCE_PLACEHOLDER,
    compute_card_digest,
    draw_examples,
    escape_markdown,
    get_base_model,
    is_edited,
    parse_license,
    read_optional_file,
    render_card,
)
from .privacy import redact_config
from .repository import Files, Repository, resolve_token, validate_repo_id

logger = logging.getLogger(__name__)

WEIGHT_PATTERNS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
UPLOAD_PATTERNS = ("config.json", *WEIGHT_PATTERNS, VOCABULARY_FILE, "*.py", "example-*.png")
# What an upload contained before card.json listed its files.
LEGACY_UPLOAD_PATTERNS = (
    *("hf_tsfm/*", "configuration_*.py", "modeling_*.py", "timesfm_*.py", "attention.py", "decomposition.py"),
    *("dropout.py", "fast_linear.py", "features.py", "forecast_mixin.py", "histories.py", "losses.py", "outputs.py"),
    *("patching.py", "patchtst_extensions.py", "product_kernels.py", "quantiles.py", "scaling.py", "tft_layers.py"),
    "trained_product.py",
)
EMPTY_SPACE_PATHS = {CARD_FILE, ".gitattributes"}
LICENSE_ID_PATTERN = r"[a-z0-9][a-z0-9.+-]*"
# The Hub's form for a new repository writes this card, which does not count as edited.
LICENSE_ONLY_CARD = re.compile(rf"\s*(---\s+license: {LICENSE_ID_PATTERN}\s+---\s*)?".encode())


@dataclass(frozen=True)
class Publication:
    """The size in bytes of each file of the model repository and of the Space. A dry run has no `commit`."""

    files: dict[str, int]
    space_files: dict[str, int]
    commit: CommitInfo | None = None


def publish(
    model: str | PathLike[str] | TsfmPreTrainedModel,
    repo_id: str,
    *,
    private: bool | None = None,
    space: bool = False,
    dry_run: bool = False,
    include_vocabulary: bool = False,
    license: str | None = None,
    tags: str | Sequence[str] | None = None,
    token: str | bool | None = None,
    commit_message: str | None = None,
    commit_description: str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    max_shard_size: int | str | None = None,
) -> Publication:
    """Upload a model in one commit. It is saved anew, so no other file of a run directory can reach the Hub.

    Args:
        model: A directory, or a loaded model.
        repo_id: `account/name`, or a name under the token's account. A missing repository is created.
        private: True creates a private repository and refuses a public one. False creates a public one, and omits
            the fingerprints of the training rows. Default: True if the model was trained on user data.
        space: Also upload the demo, as a Space of the same name.
        dry_run: Only list the files. This needs no token and no network.
        include_vocabulary: Also upload the names of the covariates and categories that the model was fitted with.
        license: The Hub's id of the card's license. Default: that of the card on the Hub, or else the base
            model's, or else `apache-2.0`.

    The other arguments are those of transformers' `push_to_hub`.
    """
    validate_repo_id(repo_id)
    validate_booleans(space=space, dry_run=dry_run, include_vocabulary=include_vocabulary, create_pr=create_pr)
    if private is not None and not isinstance(private, bool):
        raise ValueError(f"private must be True, False or None, not {private!r}.")
    if license is not None and not re.fullmatch(LICENSE_ID_PATTERN, license):
        raise ValueError(f"license must be one of the Hub's ids, such as mit or cc-by-4.0, not {license!r}.")
    if space and (create_pr or revision):
        raise ValueError("space=True cannot be combined with revision or create_pr: a Space loads the main branch.")
    token = None if dry_run else resolve_token(token)
    model = resolve_model(model, device="cpu") if isinstance(model, str | PathLike) else resolve_model(model)
    tags = [*(model.model_tags or []), *([tags] if isinstance(tags, str) else tags or [])]

    repository = space_repository = None
    if token is not None:
        repository = Repository(repo_id, token, revision=revision)
        repository.request_visibility(private, model.config.has_user_data())
        if space:
            space_repository = Repository(repository.id, token, "space")
            space_repository.request_visibility(repository.private)
    repo_id = repository.id if repository else repo_id if "/" in repo_id else f"account/{repo_id}"
    space_files = _build_space_update(repo_id, space_repository) if space else {}
    hub_metadata = CardMetadata.parse(repository.read_file(METADATA_FILE) if repository else None)

    with TemporaryDirectory() as directory:
        saved_model = _save_for_upload(model, Path(directory), max_shard_size, private is False, include_vocabulary)
        files: dict[str, bytes | Path] = {
            file.name: file for pattern in UPLOAD_PATTERNS for file in sorted(Path(directory).glob(pattern))
        }
        files |= build_endpoint_files()
        card, metadata = _select_card(saved_model, model, repository, hub_metadata, repo_id, license, tags)
        files[METADATA_FILE] = metadata.model_copy(update={"files": sorted(files)}).to_bytes()
        files |= {} if card is None else {CARD_FILE: card}
        sizes = _get_sizes(files), _get_sizes(space_files)
        if repository is None:
            return Publication(*sizes)
        previous_files = hub_metadata.files or (LEGACY_UPLOAD_PATTERNS if hub_metadata.weights else ())
        message, delete_patterns = commit_message or "Upload model", [*WEIGHT_PATTERNS, *previous_files]
        commit = repository.commit(files, message, commit_description, create_pr, delete_patterns)
    logger.info(f"Published the {'private ' if repository.private else ''}model at {commit.pr_url or repository.url}")
    if private is False and repository.private:
        warn_user(f"{repo_id} already existed and stays private. Make it public in its settings on the Hub.")
    if space_repository:
        space_repository.commit(space_files, "Upload demo", delete_patterns=["hf_tsfm/*"])
        logger.info(f"Published the demo at {space_repository.url}")
        if repository.private:
            warn_user(f"{repo_id} is private, so its Space needs a read token, as a secret named HF_TOKEN.")
    return Publication(*sizes, commit)


def _save_for_upload(
    model: TsfmPreTrainedModel,
    directory: Path,
    max_shard_size: int | str | None,
    is_public: bool,
    include_vocabulary: bool,
) -> TsfmPreTrainedModel:
    """Write the redacted checkpoint and the card's images, and return the model reloaded from them."""
    with disable_progress_bars():
        model.save_pretrained(directory, max_shard_size=max_shard_size or "50GB")
    if is_public:
        redact_config(directory / "config.json")
    if not include_vocabulary and (directory / VOCABULARY_FILE).exists():
        (directory / VOCABULARY_FILE).unlink()
        warn_user(
            f"{VOCABULARY_FILE}, which names the model's covariates and categories, is not uploaded, so the published "
            "model cannot match a table's covariates by name. To upload it, pass include_vocabulary=True."
        )
    try:
        saved_model = load(directory, device="cpu")
    except ValueError as error:
        raise ValueError(f"The saved model does not load. If it has adapters, merge them first. {error}") from None
    draw_examples(saved_model, directory)
    return saved_model


def _find_source_directory(model: TsfmPreTrainedModel, weights_digest: str) -> Path | None:
    """Return the checkpoint directory that `model` was loaded from, if it still holds the same weights.

    Adapters and converted checkpoints are excluded, since their cards can name local paths and other libraries.
    """
    directory = resolve_model_path(model.name_or_path or "")
    with suppress(ValueError, OSError):
        is_native = json.loads((directory / "config.json").read_bytes()).get("model_type") == model.config.model_type
        if (
            model.name_or_path
            and is_native
            and compute_weights_digest(load(directory, device="cpu")) == weights_digest
        ):
            return directory
    return None


def _select_card(
    saved_model: TsfmPreTrainedModel,
    model: TsfmPreTrainedModel,
    repository: Repository | None,
    hub_metadata: CardMetadata,
    repo_id: str,
    license: str | None,
    tags: Sequence[str],
) -> tuple[bytes | None, CardMetadata]:
    """Return the card to upload and its metadata. The card is None if uploading one would undo edits on the Hub."""
    digest = compute_weights_digest(saved_model)
    source = _find_source_directory(model, digest)
    local_card = read_optional_file(source / CARD_FILE) if source else None
    local_metadata = CardMetadata.parse(read_optional_file(source / METADATA_FILE) if source else None)
    fallback = CardMetadata(weights=digest, base_model=get_hub_origin(model))
    candidates = (local_metadata, UNSAVED_METADATA.get(digest), hub_metadata, fallback)
    metadata = next(candidate for candidate in candidates if candidate and candidate.weights == digest)
    user_card = None
    if local_card and is_edited(local_card):
        user_card = local_card.replace(SOURCE_PLACEHOLDER.encode(), repo_id.encode())
    metadata = metadata.model_copy(update={"sent_card": user_card and compute_card_digest(user_card)})

    hub_card = repository.read_file(CARD_FILE) if repository else None
    is_edited_on_hub = hub_card and is_edited(hub_card) and not LICENSE_ONLY_CARD.fullmatch(hub_card)
    # A user's card that is unchanged since its upload may be replaced by a later local edit.
    is_replaceable = user_card and compute_card_digest(hub_card or b"") in (hub_metadata.sent_card, metadata.sent_card)
    keeps_hub_card = is_edited_on_hub and not is_replaceable
    if (keeps_hub_card or user_card) and (license or tags):
        location = "on the Hub" if keeps_hub_card else f"in {source}"
        raise ValueError(f"license and tags cannot be applied to the edited {CARD_FILE} {location}. Write them in it.")
    if keeps_hub_card:
        warn_user(f"Kept the edited {CARD_FILE} on the Hub, which may describe other weights.")
        return None, metadata.model_copy(update={"sent_card": hub_metadata.sent_card})
    if user_card:
        _validate_user_card(user_card, f"The {CARD_FILE} in {source}")
        logger.info(f"Uploading your edited {CARD_FILE} as the card.")
        return user_card, metadata
    license_fields = {"license": license} if license else parse_license(hub_card)
    if not license_fields and repository and (base_model := get_base_model(saved_model, metadata, repo_id)):
        license_fields = parse_license(Repository(base_model, repository.token).read_file(CARD_FILE))
    return render_card(saved_model, metadata, repo_id, license_fields, tags), metadata


def _validate_user_card(card: bytes, description: str) -> None:
    try:
        text = card.decode()
    except UnicodeDecodeError:
        raise ValueError(f"{description} is not in UTF-8, which the Hub requires. Save it as UTF-8.") from None
    if re.search(r"\bhf_[A-Za-z0-9]{30,}", text):
        raise ValueError(f"{description} contains an access token. Remove it before publishing.")


def _build_space_update(model_id: str, repository: Repository | None) -> Files:
    """Return a Space's files. An existing Space keeps its app.py and its card, apart from the runtime settings."""
    files = build_space_files([model_id, SEASONAL_NAIVE])
    card = SpaceCard(f"---\n{{}}\n---\n\nUpload a table, and forecast it with {escape_markdown(model_id)}.\n")
    card.data["title"], card.data["models"] = model_id.rpartition("/")[2], [model_id]
    if repository and repository.paths - EMPTY_SPACE_PATHS:
        if b"hf_tsfm" not in (repository.read_file(APP_FILE) or b""):
            raise ValueError(
                f"The Space {repository.id} contains another app. Nothing was uploaded. Choose another repo_id."
            )
        del files[APP_FILE]
        if existing_card := repository.read_file(CARD_FILE):
            card = SpaceCard(existing_card.decode())
    for name, value in SPACE_SETTINGS.items():
        card.data[name] = value
    return files | {CARD_FILE: card.content.encode()}


def _get_sizes(files: Files) -> dict[str, int]:
    return {
        path: content.stat().st_size if isinstance(content, Path) else len(content) for path, content in files.items()
    }
