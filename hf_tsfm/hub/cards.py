"""Render model cards. A card depends only on the model and its `CardMetadata`."""

import html
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from ..checkpoints import compute_weights_digest
from ..models import PIPELINE_TASK, TsfmPreTrainedModel
from ..models.configuration_base import MIN_TRANSFORMERS_VERSION, PRIVATE_LABEL_PREFIX, VOCABULARY_FIELDS
from ..utils.digests import compute_digest
from ..utils.files import atomic_write
from ..utils.messages import warn_user
from .card_metadata import METADATA_FILE, UNSAVED_METADATA, CardMetadata
from .examples import EXAMPLES

CARD_FILE = "README.md"
TEMPLATE_PATH = Path(__file__).with_name("card_template.md")
DEFAULT_LICENSE = {"license": "apache-2.0"}
SOURCE_PLACEHOLDER = "path/to/this/folder"
HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
DIGEST_COMMENT = "<!-- hf_tsfm replaces this card only while it is unedited: {} -->"
METRIC_NAMES = {
    "relative_mae": "Relative MAE",
    "relative_crps": "Relative CRPS",
    "coverage": "Coverage of the 80% interval",
    "mase": "MASE",
    "scaled_crps": "Scaled CRPS",
}
# The display name and arXiv id of each published architecture. Any other is named after its config class.
PAPERS = {
    "autoformer": ("Autoformer", "2106.13008"),
    "cats": ("CATS", "2405.16877"),
    "chronos2": ("Chronos-2", "2510.15821"),
    "dlinear": ("DLinear", "2205.13504"),
    "fedformer": ("FEDformer", "2201.12740"),
    "nhits": ("N-HiTS", "2201.12886"),
    "patchtst": ("PatchTST", "2211.14730"),
    "tft": ("TFT", "1912.09363"),
    "timesfm": ("TimesFM", "2310.10688"),
}


def write_card(directory: Path | None, model: TsfmPreTrainedModel, metadata: CardMetadata) -> None:
    """Write the card, its images and its metadata into `directory`. An edited card is kept.

    With no directory, the metadata stays in memory for a later `publish`.
    """
    metadata = metadata.model_copy(update={"weights": compute_weights_digest(model)})
    if directory is None:
        UNSAVED_METADATA[metadata.weights] = metadata
        return
    draw_examples(model, directory)
    files = {CARD_FILE: render_card(model, metadata), METADATA_FILE: metadata.to_bytes()}
    if is_edited(read_optional_file(directory / CARD_FILE)):
        warn_user(f"Kept your {directory / CARD_FILE}, which may describe other weights. Delete it for a new card.")
        del files[CARD_FILE]
    for name, content in files.items():
        with atomic_write(directory / name) as temporary_path:
            temporary_path.write_bytes(content)


def draw_examples(model: TsfmPreTrainedModel, directory: Path) -> None:
    for example in EXAMPLES:
        example.draw_forecast(model, directory / example.image_file)


def render_card(
    model: TsfmPreTrainedModel,
    metadata: CardMetadata,
    repo_id: str | None = None,
    license_fields: Mapping[str, str] | None = None,
    tags: Sequence[str] = (),
) -> bytes:
    """Return the card as Markdown. Its last line holds the digest of the rest, which `is_edited` checks."""
    config, provenance = model.config, model.config.provenance or {}
    architecture = config.model_type.removeprefix("tsfm_")
    class_name = type(config).__name__.removeprefix("Tsfm").removesuffix("Config")
    architecture_name, paper = PAPERS.get(architecture, (class_name, None))
    name = repo_id.partition("/")[2] if repo_id else f"{architecture_name} forecaster"
    corpus = _parse_hub_id(str(provenance.get("corpus")).partition("@")[0])
    results = [
        EvalResult(
            task_type=PIPELINE_TASK,
            dataset_type=re.sub(r"\W+", "-", scores.title.lower()),
            dataset_name=scores.title,
            dataset_split=scores.split,
            metric_type=metric,
            metric_name=METRIC_NAMES.get(metric),
            metric_value=round(value, 4),
        )
        for scores in metadata.scores
        for metric, value in next(iter(scores.rows.values())).items()
    ]
    license_arguments: dict[str, Any] = {**(license_fields or DEFAULT_LICENSE)}
    card_data = ModelCardData(
        library_name="transformers",
        pipeline_tag=PIPELINE_TASK,
        **license_arguments,
        base_model=get_base_model(model, metadata, repo_id),
        datasets=[corpus] if corpus else None,
        tags=["time-series", "forecasting", "hf_tsfm", architecture, *map(_collapse_whitespace, tags)],
        model_name=name if results else None,
        eval_results=results or None,
        widget=[
            {
                "example_title": example.title,
                "text": ", ".join(map(str, example.generate_history())),
                "output": {"url": example.image_file},
            }
            for example in EXAMPLES
        ],
    )
    hidden_fields = ("format_version", *VOCABULARY_FIELDS)
    settings = {field: getattr(config, field) for field in config.get_own_fields() if field not in hidden_fields}
    card = ModelCard.from_template(
        card_data,
        template_path=str(TEMPLATE_PATH),
        escape=escape_markdown,
        name=name,
        source=repo_id or SOURCE_PLACEHOLDER,
        is_published=repo_id is not None,
        min_transformers_version=MIN_TRANSFORMERS_VERSION,
        architecture_name=architecture_name,
        paper=paper,
        config=config,
        parameter_count=f"{model.num_parameters():,}",
        settings={field: value for field, value in settings.items() if _is_flat(value)},
        metadata=metadata,
        metric_names=METRIC_NAMES,
        examples=EXAMPLES,
        corpus=corpus,
        fractions=_compute_source_fractions(provenance.get("windows", {})),
        held_out=[_get_source_name(label) for label in provenance.get("held_out", [])],
        excluded=provenance.get("excluded", []),
        has_user_data=config.has_user_data(),
    )
    body = card.content.rstrip()
    return f"{body}\n\n{DIGEST_COMMENT.format(compute_card_digest(body.encode()))}\n".encode()


def get_base_model(model: TsfmPreTrainedModel, metadata: CardMetadata, repo_id: str | None) -> str | None:
    """Return the nearest Hub model that the weights derive from, other than an earlier version in `repo_id`."""
    fits = (model.config.provenance or {}).get("fits", [])
    candidates = [metadata.base_model, *(fit.get("base_model") for fit in reversed(fits))]
    return next((name for name in candidates if _parse_hub_id(name) and name != repo_id), None)


def parse_license(card: bytes | None) -> dict[str, str]:
    """Return a card's license fields, including the name and link of a custom license."""
    card_data = ModelCard((card or b"---\n{}\n---").decode(errors="replace"), ignore_metadata_errors=True).data
    return {key: value for key in ("license", "license_name", "license_link") if (value := card_data.get(key))}


def is_edited(card: bytes | None) -> bool:
    """Return whether `card` exists and differs from what `render_card` produced."""
    body, _, last_line = (card or b"").rstrip().rpartition(b"\n")
    return card is not None and last_line != DIGEST_COMMENT.format(compute_card_digest(body)).encode()


def compute_card_digest(card: bytes) -> str:
    """Return a short digest that ignores line endings, which git may convert."""
    return compute_digest(card.replace(b"\r\n", b"\n").rstrip())[:16]


def read_optional_file(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def escape_markdown(value: object) -> str:
    """Return one line of Markdown that renders as `value`, never as a tag, a link or a table delimiter."""
    line = _collapse_whitespace(", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value))
    special_characters = r"[\\`*\[\]|~$#@!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(special_characters, r"\\\g<0>", html.escape(line, quote=False), flags=re.IGNORECASE)


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _is_flat(value: object) -> bool:
    """Return whether `value` is a scalar or a list of scalars. Nested config fields describe the training data."""
    return all(isinstance(item, int | float | str) for item in (value if isinstance(value, list | tuple) else [value]))


def _parse_hub_id(name: object) -> str | None:
    return name if isinstance(name, str) and HUB_ID_PATTERN.fullmatch(name) else None


def _compute_source_fractions(window_counts: Mapping[str, int]) -> dict[str, float]:
    """Return each source's fraction of the training windows, largest first."""
    counts: Counter[str] = Counter()
    for label, count in window_counts.items():
        counts[_get_source_name(label)] += count
    return {name: count / counts.total() for name, count in counts.most_common() if count}


def _get_source_name(label: str) -> str:
    if label.startswith("synthetic/"):
        return "synthetic series"
    return "private data" if label.startswith(PRIVATE_LABEL_PREFIX) else label
