"""The settings that every model shares, and their validation."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import transformers
from transformers.utils.versions import require_version

from .capabilities import ModelCapabilities
from .quantiles import validate_levels

# A checkpoint's config is the first of its files that transformers imports, so this check precedes any newer API.
MIN_TRANSFORMERS_VERSION = "5.10.1"
require_version(f"transformers>={MIN_TRANSFORMERS_VERSION}", "Upgrade transformers to load this model.")

FORMAT_VERSION = 1
PIPELINE_TASK = "time-series-forecasting"
# These fields derive from the user's column and category names, so they are stored apart from config.json.
VOCABULARY_FILE, VOCABULARY_FIELDS = "vocabulary.json", ("covariate_names", "table_columns", "member_vocabularies")
# Its name in the output directory of a `Trainer` that uploads, which skips names that start with an underscore.
UNUPLOADED_VOCABULARY_FILE = f"_{VOCABULARY_FILE}"
# A private corpus subset is labelled by this prefix and the digest of its files.
PRIVATE_LABEL_PREFIX = "sha256:"
HELD_OUT_KEYS = ("held_out", "held_out_tails")
DECILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
NON_NEGATIVE_FIELDS = ("num_features", "num_past_features", "num_static_features", "mode_seed")


def validate_sizes(name: str, sizes: object, minimum: int = 1) -> list[int]:
    values = np.asarray(sizes, dtype=object).tolist()
    if not (
        isinstance(values, list) and values and all(isinstance(n, Integral) and int(n) >= minimum for n in values)
    ):
        raise ValueError(f"{name} must be a list of whole numbers of at least {minimum}, not {sizes!r}.")
    return [int(size) for size in values]


def validate_rotary_head_size(head_size: int, name: str = "hidden_size / num_attention_heads") -> None:
    if head_size % 2:
        raise ValueError(f"{name} must be even, since rotary embeddings act on pairs of features, not {head_size}.")


def iter_provenances(config: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the provenance of `config`, and that of each member if it is an ensemble."""
    yield config.get("provenance") or {}
    for member in config.get("members") or ():
        yield from iter_provenances(member)


class TsfmConfig(transformers.PreTrainedConfig):
    """The base class of every model's configuration.

    Args:
        context_length: The maximum number of past steps that the model reads.
        prediction_length: The steps of one forward pass. Longer horizons are decoded autoregressively.
        num_input_channels: With 1, the model takes any number of channels.
        quantile_levels: The levels that the head predicts, including 0.5, or None for a point model.
        scaling: `standard` (the context's mean and standard deviation), `revin` (the same with an ε) or `none`.
        loss_units: Whether the loss is computed on `scaled` values or in the `input`'s units.
        mean_loss_weight: With quantiles, the weight of the mean's squared error beside the pinball loss.
        provenance: What the model was trained on.
        covariate_names: Set by `fit`: the columns of each covariate role, and the holidays, that a forecast needs.
    """

    _auto_class = "AutoConfig"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["last_hidden_state", "hidden_states"]
    choices: ClassVar[dict[str, tuple[str, ...]]] = {
        "scaling": ("standard", "revin", "none"),
        "loss_units": ("scaled", "input"),
    }

    context_length: int = 512
    prediction_length: int = 96
    num_input_channels: int = 1
    quantile_levels: Sequence[float] | None = None
    scaling: str = "standard"
    loss_units: str = "scaled"
    mean_loss_weight: float = 1.0
    provenance: dict[str, Any] | None = None
    covariate_names: dict[str, list[str]] | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        # Where the task is registered already, the checkpoint's copy of the pipeline need not be trusted.
        if "custom_pipelines" in kwargs and PIPELINE_TASK in transformers.pipelines.get_supported_tasks():
            del kwargs["custom_pipelines"]
        super().__post_init__(**kwargs)
        self.check_settings()

    @property
    def capabilities(self) -> ModelCapabilities:
        return ModelCapabilities(
            context_length=self.context_length,
            max_direct_horizon=self.prediction_length,
            quantile_levels=None if self.quantile_levels is None else tuple(self.quantile_levels),
            variates="independent" if self.num_input_channels == 1 else "fixed",
            variate_count=self.num_input_channels,
            covariates="fitted" if any(self.feature_counts) else "none",
            has_mean=not self.minimizes_absolute_error,
        )

    @property
    def minimizes_absolute_error(self) -> bool:
        return self.quantile_levels is None and getattr(self, "point_loss", "mse") == "mae"

    @property
    def outputs_per_step(self) -> int:
        """A head gives the mean, then each quantile."""
        return 1 + len(self.quantile_levels or ())

    @property
    def feature_counts(self) -> tuple[int, int, int]:
        """The numbers of known, past and static covariates that the model is fitted with."""
        return 0, 0, 0

    @classmethod
    def get_own_fields(cls) -> list[str]:
        """Return the names of the fields that `PreTrainedConfig` lacks."""
        inherited_names = {field.name for field in fields(transformers.PreTrainedConfig)}
        return [field.name for field in fields(cls) if field.name not in inherited_names]

    def check_settings(self) -> None:
        """Validate the settings, and convert them to the plain values that JSON can hold."""
        if self.format_version > FORMAT_VERSION:
            raise ValueError(f"This checkpoint has format {self.format_version}: upgrade hf_tsfm to open it.")
        own_names = self.get_own_fields()
        for field in (field for field in fields(self) if field.name in own_names):
            if isinstance(value := getattr(self, field.name), np.generic):
                setattr(self, field.name, value := value.item())
            is_size = field.type is int or (field.type == int | None and value is not None)
            minimum = int(field.name not in NON_NEGATIVE_FIELDS)
            if is_size and (type(value) is not int or value < minimum):
                raise ValueError(f"{field.name} must be a whole number of at least {minimum}, not {value!r}.")
            if field.type is float and type(value) not in (int, float):
                raise ValueError(f"{field.name} must be a number, not {value!r}.")
            if field.type is bool and type(value) is not bool:
                raise ValueError(f"{field.name} must be True or False, not {value!r}.")
        for name, allowed in self.choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {', '.join(allowed)}, not {getattr(self, name)!r}.")
        hidden_size, head_count = getattr(self, "hidden_size", 0), getattr(self, "num_attention_heads", 1)
        if hidden_size % head_count:
            raise ValueError(f"hidden_size ({hidden_size}) must be a multiple of num_attention_heads ({head_count}).")
        if not 0 <= (dropout := getattr(self, "dropout", 0)) < 1:
            raise ValueError(f"dropout must be at least 0 and under 1, not {dropout!r}.")
        if not 0 < self.mean_loss_weight < np.inf:
            raise ValueError(f"mean_loss_weight must be above 0, not {self.mean_loss_weight!r}.")
        if self.quantile_levels is not None:
            self.quantile_levels = sorted(validate_levels(self.quantile_levels))
            if 0.5 not in self.quantile_levels:
                raise ValueError(f"quantile_levels must include 0.5, the point forecast, not {self.quantile_levels}.")

    def has_user_data(self) -> bool:
        """Return whether the model, or one that it derives from, was trained on a user's table or private corpus."""
        for provenance in iter_provenances(vars(self)):
            labels = [label for key in ("windows", *HELD_OUT_KEYS) for label in provenance.get(key, ())]
            has_private_subset = any(label.startswith(PRIVATE_LABEL_PREFIX) for label in labels)
            if has_private_subset or provenance.get("fingerprints") or provenance.get("fits"):
                return True
        return False

    def validate_no_user_data(self) -> None:
        """Refuse an upload by transformers, which is public by default and includes the provenance."""
        if self.has_user_data():
            raise ValueError(
                "This model was trained on user data. Publish it with hf_tsfm.publish, which keeps it private and "
                "removes row fingerprints from public repositories."
            )

    def push_to_hub(self, *args: Any, **options: Any) -> Any:
        self.validate_no_user_data()
        return super().push_to_hub(*args, **options)

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **options: Any
    ) -> None:
        if push_to_hub:
            self.validate_no_user_data()
        super().save_pretrained(save_directory, push_to_hub, **options)
        self.save_vocabulary(save_directory)

    def to_diff_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_diff_dict().items() if name not in VOCABULARY_FIELDS}

    @property
    def has_fitted_covariates(self) -> bool:
        """Whether the model takes covariates by name, or was fitted on what a covariate regression leaves."""
        fits = (self.provenance or {}).get("fits") or [{}]
        return sum(self.feature_counts) > len(getattr(self, "calendar", None) or ()) or bool(
            fits[-1].get("covariates")
        )

    def save_vocabulary(self, directory: str | os.PathLike[str]) -> None:
        """Write `VOCABULARY_FILE` into `directory`, if any of `VOCABULARY_FIELDS` is set."""
        if vocabulary := {name: value for name in VOCABULARY_FIELDS if (value := getattr(self, name, None))}:
            Path(directory, VOCABULARY_FILE).write_text(json.dumps(vocabulary), encoding="utf-8")

    def load_vocabulary(self, file: str | os.PathLike[str]) -> None:
        vocabulary = json.loads(Path(file).read_bytes())
        self.update({name: vocabulary[name] for name in VOCABULARY_FIELDS if name in vocabulary})


class TsfmTransformerConfig(TsfmConfig):
    """The sizes of a transformer over patches."""

    hidden_size: int = 128
    intermediate_size: int = 256
    num_hidden_layers: int = 3
    num_attention_heads: int = 16
    dropout: float = 0.0
    patch_length: int = 16

    def check_settings(self) -> None:
        super().check_settings()
        if self.patch_length > self.context_length:
            raise ValueError(f"patch_length ({self.patch_length}) exceeds context_length ({self.context_length}).")
