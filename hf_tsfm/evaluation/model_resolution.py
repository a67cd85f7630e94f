"""Load the models of an evaluation, each under a unique name."""

from collections.abc import Container, Mapping, Sequence

from ..checkpoints import ModelSource, resolve_model
from ..models import TsfmPreTrainedModel

NAIVE, SEASONAL_NAIVE = "naive", "seasonal-naive"

Models = ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource]


def load_models(models: Models, precision: str | None, device: str | None) -> dict[str, TsfmPreTrainedModel]:
    """Load one model, a list, or a mapping from the caller's names."""
    if isinstance(models, Mapping):
        loaded = {str(name): resolve_model(source, precision, device) for name, source in models.items()}
    else:
        loaded = {}
        for source in models if isinstance(models, list | tuple) else [models]:
            model = resolve_model(source, precision, device)  # type: ignore[arg-type]
            stem = model.config.name_or_path or model.config.model_type.removeprefix("tsfm_")
            loaded[make_unique_name(stem, loaded)] = model
    if not loaded:
        raise ValueError("The list of models is empty. Name at least one.")
    for name, model in loaded.items():
        if name in (NAIVE, SEASONAL_NAIVE) and model.config.name_or_path != name:
            raise ValueError(f"The model name {name!r} is reserved for that baseline. Choose another name.")
    return loaded


def make_unique_name(stem: str, used_names: Container[str]) -> str:
    """Return `stem`, with a numeric suffix if it is already in `used_names`."""
    name, suffix = stem, 1
    while name in used_names:
        name = f"{stem} ({(suffix := suffix + 1)})"
    return name
