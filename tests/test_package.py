import ast
import re
import sys
from importlib import metadata
from importlib.util import resolve_name
from pathlib import Path

import pytest

import hf_tsfm

PACKAGE = Path(hf_tsfm.__file__).parent
DATA_FILES = ["py.typed", "nano"]
LAYERS = [
    "utils",
    "models",
    "backends",
    "checkpoints",
    "data",
    "forecasting",
    "evaluation",
    "hub",
    "training",
    "experiments",
]


def list_file_imports(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def list_package_imports(subpackage):
    files = (PACKAGE / subpackage).rglob("*.py")
    return {name for file in files for name in list_file_imports(file)}


def test_every_subpackage_has_a_layer():
    assert {path.stem for path in PACKAGE.iterdir() if path.stem[0] != "_" and path.name not in DATA_FILES} <= set(
        LAYERS
    )


@pytest.mark.parametrize("subpackage", LAYERS)
def test_a_subpackage_imports_only_from_lower_layers(subpackage):
    allowed = (
        {subpackage, "utils"} if subpackage == "data" else {*LAYERS[: LAYERS.index(subpackage) + 1], "__version__"}
    )
    assert {name.split(".")[1] for name in list_package_imports(subpackage) if name.startswith("hf_tsfm.")} <= allowed


def test_the_code_that_is_saved_with_checkpoints_needs_only_transformers():
    outside = {name.split(".")[0] for name in list_package_imports("models")} - sys.stdlib_module_names
    assert outside <= {"hf_tsfm", "numpy", "torch", "transformers", "safetensors", "huggingface_hub"}


def test_the_files_in_a_checkpoint_shadow_no_library_from_a_program_started_there():
    requirements = {re.split(r"[^\w-]", line)[0].replace("-", "_") for line in metadata.requires("transformers")}
    libraries = requirements | set(metadata.packages_distributions()) | sys.stdlib_module_names
    assert not libraries & {path.stem for path in (PACKAGE / "models").glob("[a-z]*.py")}


@pytest.mark.parametrize("name", hf_tsfm.__all__)
def test_every_public_name_resolves_to_an_object_of_that_name(name):
    assert getattr(hf_tsfm, name).__name__ == name


def test_every_module_states_its_job_and_none_outside_models_tests_a_model_class():
    for path in PACKAGE.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        assert ast.get_docstring(ast.parse(source)), path
        if path.parent.name != "models":
            assert not re.search(
                r"isinstance\([^)]*(Tsfm\w+(ForPrediction|Config)|Ensemble|ExternalModel)\b", source
            ), path
