"""Expand a `reproduce` recipe into its experiments: one for each model, dataset, horizon and seed."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import AfterValidator, Field, PositiveInt
from yaml import YAMLError

from ..data.corpus.settings import SPLIT_AT_COMMAS, Seed, Settings
from ..evaluation.benchmarks.datasets import resolve_dataset_name
from ..evaluation.benchmarks.protocols import PROTOCOLS
from ..training.pretrain.recipe import parse_fields, parse_yaml
from ..utils.digests import compute_json_digest
from ..utils.messages import format_list, suggest_name
from .settings import ExperimentSettings

PROTOCOL = PROTOCOLS["long-horizon"]

Item = TypeVar("Item")
UniqueList = Annotated[
    list[Item],
    Field(min_length=1),
    SPLIT_AT_COMMAS,
    AfterValidator(lambda items: list(dict.fromkeys(items))),
]
SetName = Annotated[str, AfterValidator(resolve_dataset_name)]


class Selection(Settings):
    """A subset of a grid; `None` selects all. `seeds` replaces the recipe's seeds."""

    models: UniqueList[str] | None = None
    sets: UniqueList[SetName] | None = None
    horizons: UniqueList[PositiveInt] | None = None
    seeds: UniqueList[Seed] | None = None

    def contains(self, model: str, data: str, horizon: int) -> bool:
        pairs = (model, self.models), (data, self.sets), (horizon, self.horizons)
        return all(allowed is None or item in allowed for item, allowed in pairs)


class GridFile(Settings):
    """An experiment's settings are `settings`, then its model's, then those of each matching exception."""

    sets: UniqueList[SetName]
    models: dict[str, dict[str, Any]]
    horizons: UniqueList[PositiveInt] | None = None
    seeds: UniqueList[Seed] = Field(default_factory=lambda: [2021])
    settings: dict[str, Any] = Field(default_factory=dict)
    exceptions: list[dict[str, Any]] = Field(default_factory=list)
    published: str | None = None
    ranks: bool = False


@dataclass(frozen=True)
class Experiment:
    """One run. `digest` identifies the recipe's settings, and `changes` contains the flags that override them."""

    recipe: str
    model: str
    set: str
    horizon: int
    seed: int
    digest: str
    changes: str
    settings: ExperimentSettings

    def __str__(self) -> str:
        return f"{self.model} on {self.set}, horizon {self.horizon}, seed {self.seed} {self.changes}".strip()

    @property
    def run_path(self) -> Path:
        """The relative run directory. It includes the settings' digest, so no run replaces another."""
        model = re.sub(r"\W", "-", self.model)
        return Path(self.recipe, model, f"{self.set}-{self.horizon}-{self.seed}-{_compute_digest(self.settings)}")


class Grid:
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.stem
        fields = parse_yaml(path.read_bytes(), str(path))
        if not isinstance(fields, dict):
            raise ValueError(f"{path} is not a recipe, which is a YAML file that lists `sets` and `models`.")
        self.file = parse_fields(GridFile, fields)
        self._exceptions = []
        for exception in self.file.exceptions:
            changes = {name: value for name, value in exception.items() if name not in Selection.model_fields}
            selection = parse_fields(Selection, {name: exception[name] for name in exception.keys() - changes.keys()})
            _validate_selection(selection, [self])
            self._exceptions.append((selection, changes))

    def iter_combinations(self) -> Iterator[tuple[str, str, int]]:
        for model in self.file.models:
            for data in self.file.sets:
                for horizon in self.file.horizons or PROTOCOL.get_horizons(data):
                    yield model, data, horizon

    def iter_experiments(
        self, selection: Selection | None = None, overrides: Mapping[str, str] | None = None
    ) -> Iterator[Experiment]:
        """Yield the selected experiments. `overrides` maps dotted names of settings to YAML values."""
        selection = selection or Selection()
        overrides = {name.replace("-", "_"): value for name, value in (overrides or {}).items()}
        for key in filter(lambda key: selection.contains(*key), self.iter_combinations()):
            layers, seeds = [self.file.settings, self.file.models[key[0]]], self.file.seeds
            for scope, changes in self._exceptions:
                if scope.contains(*key):
                    layers, seeds = [*layers, changes], scope.seeds or seeds
            base = _merge_settings(layers, {})
            flags = [
                word
                for name, value in sorted(overrides.items())
                if _merge_settings(layers, {name: value}).get_identity() != base.get_identity()
                for word in (f"--{name}", value)
            ]
            settings = _merge_settings(layers, overrides) if overrides else base
            for seed in selection.seeds or seeds:
                yield Experiment(self.name, *key, seed, _compute_digest(base), shlex.join(flags), settings)


def load_grids(path: Path) -> list[Grid]:
    """Load the recipe in a file, or all recipes in a directory."""
    files = [path] if path.is_file() else sorted(path.glob("*.yaml"))
    if not files:
        raise ValueError(f"There is no recipe at {path}. Name a YAML file, or a directory of them.")
    return [Grid(file) for file in files]


def select_experiments(grids: Sequence[Grid], selection: Selection, overrides: Mapping[str, str]) -> list[Experiment]:
    _validate_selection(selection, grids)
    if not (
        experiments := [experiment for grid in grids for experiment in grid.iter_experiments(selection, overrides)]
    ):
        raise ValueError("No experiment matches the selected models, sets and horizons.")
    return experiments


def _validate_selection(selection: Selection, grids: Sequence[Grid]) -> None:
    keys = [key for grid in grids for key in grid.iter_combinations()]
    for index, kind in enumerate(("models", "sets", "horizons")):
        valid_names = list(dict.fromkeys(str(key[index]) for key in keys))
        if unknown := [str(item) for item in getattr(selection, kind) or () if str(item) not in valid_names]:
            hint = (
                f"They are {format_list(valid_names, 25)}."
                if kind == "horizons"
                else suggest_name(unknown[0], valid_names, kind)
            )
            raise ValueError(f"{unknown[0]} is not among the recipe's {kind}. {hint}")


def _merge_settings(layers: Sequence[dict[str, Any]], overrides: Mapping[str, str]) -> ExperimentSettings:
    try:
        merged = OmegaConf.merge(*layers, OmegaConf.from_dotlist([f"{name}={overrides[name]}" for name in overrides]))
    except (OmegaConfBaseException, YAMLError) as error:
        raise ValueError(f"The recipe's settings cannot be merged with the flags {dict(overrides)}: {error}") from None
    return parse_fields(ExperimentSettings, OmegaConf.to_container(merged))


def _compute_digest(settings: ExperimentSettings) -> str:
    return compute_json_digest(settings.get_identity())[:8]
