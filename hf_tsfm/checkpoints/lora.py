"""Merge a LoRA adapter into the base model that it was trained on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open

from ..models import TsfmPreTrainedModel
from ..models.configuration_base import VOCABULARY_FILE
from .digests import compute_sampled_digest, compute_weights_digest
from .files import NANO, NANO_DIRECTORY, CheckpointFiles, HubOptions

# Adapters of format 1 name their base as "nano" with no digest. They mean the weights of this release.
FORMAT_1_NANO_DIRECTORY = NANO_DIRECTORY / "0.1.0"
# peft records the base's class, which identifies an adapter of the current nano that was not written by `fit`.
NANO_CLASS_NAME = "TsfmTimesFmXForPrediction"

ModelOpener = Callable[[str, HubOptions], TsfmPreTrainedModel]


def load_adapter(files: CheckpointFiles, settings: dict[str, Any], open_model: ModelOpener) -> TsfmPreTrainedModel:
    """Return the merged model. `settings` is the content of adapter_config.json."""
    from peft import PeftModel, get_peft_model_state_dict

    path = files.require_file("adapter_model.safetensors")
    with safe_open(path, "pt") as weights:
        saved_keys = set(weights.keys())
    base = _open_base(files, settings, open_model)
    # Backtests refuse the rows that the provenance fingerprints.
    base.config.provenance = files.read_json("provenance.json") or base.config.provenance
    if base.config.has_fitted_covariates and (vocabulary_path := files.find_file(VOCABULARY_FILE)):
        base.config.load_vocabulary(vocabulary_path)
    adapted = PeftModel.from_pretrained(base, str(path.parent), torch_device="cpu")
    # peft only warns, and would merge a partial adapter.
    if keys := saved_keys ^ set(get_peft_model_state_dict(adapted, save_embedding_layers=False)):
        raise ValueError(
            f"The adapter {files.name} has {len(keys)} missing or unexpected weights, such as {min(keys)}."
        )
    return adapted.merge_and_unload().requires_grad_()


def _open_base(files: CheckpointFiles, settings: dict[str, Any], open_model: ModelOpener) -> TsfmPreTrainedModel:
    if not (name := settings.get("base_model_name_or_path")):
        raise ValueError(f"The adapter {files.name} does not name its base model: set base_model_name_or_path.")
    digest = (files.read_json("base.json") or {}).get("digest")
    candidates = [name]
    if (own_copy := Path(files.name, files.hub_options.get("subfolder") or "", "base")).is_dir():
        candidates = [str(own_copy)]
    elif name == NANO and (settings.get("auto_mapping") or {}).get("base_model_class") != NANO_CLASS_NAME:
        candidates = [*([NANO] if digest else []), str(FORMAT_1_NANO_DIRECTORY)]
    hub_options: Any = {key: value for key, value in files.hub_options.items() if key not in ("revision", "subfolder")}
    for candidate in candidates:
        try:
            base = open_model(candidate, hub_options)
        except ValueError as error:
            raise ValueError(f"The base model of the adapter {files.name} does not open. {error}") from error
        if compute_weights_digest(base) == digest if digest else _matches_format_1_records(files, base, candidate):
            return base
    raise ValueError(
        f"The model at {candidates[0]} is not the base that the adapter {files.name} was trained on. Restore that "
        "base, or set base_model_name_or_path in adapter_config.json to its present location."
    )


def _matches_format_1_records(files: CheckpointFiles, base: TsfmPreTrainedModel, base_name: str) -> bool:
    """Check a base against what format 1 recorded in place of a digest: the run's start and the history of fits."""
    directory = Path(files.name)
    if (provenance := files.read_json("provenance.json")) is None or Path(base_name).parent == directory:
        return True
    if Path(base_name).parts[-2:] == ("adapter", "base"):
        # The adapter has lost its own copy of the base, and this one may belong to another run.
        return False
    run = CheckpointFiles(str(directory.parent), {}).read_json("run.json") if directory.is_dir() else None
    expected_digest = (run or {}).get("identity", {}).get("model", {}).get("weights")
    if directory.name == "adapter" and expected_digest and expected_digest != compute_sampled_digest(base):
        return False
    return (base.config.provenance or {}).get("fits", []) == provenance.get("fits", [])[:-1]
