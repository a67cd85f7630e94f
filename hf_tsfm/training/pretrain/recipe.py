"""Load and validate a pretraining recipe: a YAML file and overrides of its fields."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from huggingface_hub.errors import StrictDataclassError
from pydantic import BaseModel, BeforeValidator, PositiveInt, ValidationError

from ...data.corpus.settings import BatchShape, DataSettings
from ...models import ARCHITECTURES, TsfmConfig
from ...utils.messages import suggest_name
from ..pushing import PushSettings
from ..settings import TrainingSettings

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
DEFAULT_MODEL = {"architecture": "timesfm", "context_length": 512, "prediction_length": 96, "dropout": 0.0, **SIZES}
# The divisor of the context length, and the variates, of each default shape.
GROUP_SHAPES = ((1, 1), (2, 4), (4, 1), (4, 8))

Schema = TypeVar("Schema", bound=BaseModel)


class Recipe(TrainingSettings, DataSettings, PushSettings):
    """`model` holds `architecture`, an optional `preset`, and fields of that architecture's config."""

    model: dict[str, Any] = DEFAULT_MODEL
    init_checkpoint: Annotated[str, BeforeValidator(str)] | None = None
    validation_windows: PositiveInt = 1024

    def build_config(self, initial: TsfmConfig | None = None) -> TsfmConfig:
        """With the config of `init_checkpoint`, `model` only overrides its fields."""
        fields = self.model
        if initial is not None:
            inherited = {name: getattr(initial, name) for name in initial.get_own_fields()}
            fields = inherited | {"architecture": initial.model_type.removeprefix("tsfm_")} | self.model
        config = build_model_config(fields)
        if config.num_input_channels != 1:
            raise ValueError(f"Pretraining needs num_input_channels=1, not {config.num_input_channels}.")
        return config

    def get_shapes(self, config: TsfmConfig) -> list[BatchShape]:
        """By default, a model that takes groups alternates between long and short series, alone and in groups."""
        takes_groups, context_length = config.capabilities.variates == "any", config.context_length
        for shape in self.shapes:
            if shape.context_length > context_length or (shape.variates > 1 and not takes_groups):
                raise ValueError(
                    f"shapes has context_length={shape.context_length} and variates={shape.variates}, but the model "
                    f"takes {context_length} steps and {'any number of variates' if takes_groups else 'one variate'}."
                )
        return self.shapes or [
            BatchShape(context_length=max(context_length // divisor, 1), variates=variates)
            for divisor, variates in (GROUP_SHAPES if takes_groups else [(1, 1)])
        ]


def build_model_config(model: Mapping[str, Any]) -> TsfmConfig:
    """The config that a recipe's `model` describes."""
    values = dict(model)
    architecture, preset = values.pop("architecture", "timesfm"), values.pop("preset", None)
    if architecture not in list(ARCHITECTURES):
        hint = suggest_name(str(architecture), list(ARCHITECTURES), "architectures")
        raise ValueError(f"There is no architecture {architecture!r}. {hint}")
    config_class: Any = ARCHITECTURES[architecture].config_class
    valid_names = [*config_class.__dataclass_fields__]
    for name in values.keys() - set(valid_names):
        raise ValueError(f"{architecture} has no field {name!r}. {suggest_name(name, valid_names, 'fields')}")
    if preset and not hasattr(config_class, "from_preset"):
        raise ValueError(f"{architecture} has no presets. Remove model.preset, and give its sizes.")
    try:
        config = config_class.from_preset(preset, **values) if preset else config_class(**values)
    except (TypeError, StrictDataclassError) as error:
        raise ValueError(f"A field of the recipe's model has the wrong type: {error}.") from None
    return config


def load_recipe(source: str | os.PathLike[str] | Mapping[str, Any] | None, overrides: Mapping[str, Any]) -> Recipe:
    """A recipe from a file or a mapping. An override such as `model.dropout` changes one entry of a field."""
    values = (
        dict(source or {})
        if source is None or isinstance(source, Mapping)
        else _read_recipe_file(Path(source).expanduser())
    )
    if isinstance(values.get("model"), str):
        values["model"] = DEFAULT_MODEL | {"architecture": values["model"]}
    if {**values, **overrides}.get("init_checkpoint"):
        values.setdefault("model", {})
    # A preset comes first, so that it replaces the recipe's sizes but not those given beside it.
    for name in sorted(overrides, key=lambda name: name != "model.preset"):
        _apply_override(values, name, overrides[name])
    recipe = parse_fields(Recipe, values)
    if recipe.init_checkpoint is None:
        recipe.get_shapes(recipe.build_config())
    return recipe


def _apply_override(values: dict[str, Any], name: str, value: Any) -> None:
    field, _, entry = name.partition(".")
    if isinstance(value, str) and (entry or value.startswith(("[", "{")) or value == "null"):
        value = parse_yaml(value, f"--{name}")
    if name == "model" and isinstance(value, str):
        entry = "architecture"
    if entry:
        default = Recipe.model_fields[field].default if field in Recipe.model_fields else {}
        if not isinstance(entries := values.get(field, default), Mapping):
            raise ValueError(f"{field} has no entries, so there is no {name}.")
        if name == "model.preset":
            entries = {key: setting for key, setting in entries.items() if key not in SIZES}
        value = {**entries, entry.replace("-", "_") if field == "model" else entry: value}
    values[field] = value


def _read_recipe_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"There is no recipe at {path}. Name a YAML file, or none to train a small TimesFM.")
    values = parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(values, dict):
        raise ValueError(f"{path} is not a recipe, which is a YAML file of lines such as `max_steps: 1000`.")
    return values


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(f"{source} is not valid YAML: {error}") from None


def parse_fields(schema: type[Schema], fields: object) -> Schema:
    """Validate `fields` against a pydantic model, and raise a `ValueError` that names the first invalid one."""
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise ValueError(_format_validation_error(error, schema)) from None


def _format_validation_error(error: ValidationError, settings_class: type[BaseModel]) -> str:
    problem = error.errors()[0]
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return f"A recipe has no field {name!r}. {suggest_name(name, list(settings_class.model_fields), 'fields')}"
    if problem["type"] == "missing":
        return f"The recipe must give {name}."
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return f"The recipe's {name} cannot be {problem['input']!r}: {reason[0].lower()}{reason[1:]}."
