"""Build the files that run this package on Inference Endpoints and on Spaces.

The package is in no registry, so both get a copy of the modules that their entry point imports.
"""

import ast
import io
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

PACKAGE_DIRECTORY = Path(__file__).parents[1]
RESOURCE_SUFFIXES = (".css", ".html", ".jinja")
REQUIREMENTS_FILE = "requirements.txt"
ARCHIVE_FILE = "hf_tsfm.zip"
APP_FILE = "app.py"

# Both platforms run an older Python than this package requires, so its own version floors do not resolve there.
COMMON_REQUIREMENTS = (
    *("chardet>=7,<8", "clevercsv>=0.8.5"),
    *("transformers>=5.27.1,<6", "numpy>=2,<3", "pandas>=3,<4", "pyarrow>=21", "pydantic>=2.12,<3"),
    *("scipy>=1.15", "babel>=2.17", "holidays>=0.112", "python-calamine>=0.12", "tenacity>=9"),
)
# The inference toolkit imports these at start-up, and the versions in its image fail to import with transformers 5.
ENDPOINT_REQUIREMENTS = (*COMMON_REQUIREMENTS, "sentence-transformers>=5.2", "peft>=0.18")
# ZeroGPU, the only hardware of free accounts, supports Python 3.10 and 3.12, and torch up to 2.13.0.
SPACE_SETTINGS = {"sdk": "gradio", "sdk_version": "6.34.0", "python_version": "3.12", "app_file": APP_FILE}
SPACE_REQUIREMENTS = (
    *COMMON_REQUIREMENTS,
    *("torch>=2.11,<=2.13.0", "plotly>=6,<8"),
)

HANDLER_SOURCE = f'''"""The Inference Endpoints handler. It runs the hf_tsfm modules in {ARCHIVE_FILE}."""

import shutil
import sys
import tempfile
from pathlib import Path

source_directory = tempfile.TemporaryDirectory()
shutil.unpack_archive(Path(__file__).with_name("{ARCHIVE_FILE}"), source_directory.name)
sys.path.insert(0, source_directory.name)

from hf_tsfm.hub.endpoint import EndpointHandler
'''
APP_TEMPLATE = """import spaces  # ZeroGPU requires this import before torch initializes CUDA.

from hf_tsfm.hub.demo import serve

# Visitors can choose only these. A private model needs a read token, as this Space's secret HF_TOKEN.
MODELS = {models!r}

serve(MODELS, host=None, gpu_decorator=spaces.GPU)
"""


@cache
def build_endpoint_files() -> dict[str, bytes]:
    """Return the handler, its requirements and its source archive, keyed by repository path."""
    archive_bytes = io.BytesIO()
    with ZipFile(archive_bytes, "w") as archive:
        for path, content in _collect_sources("hub/endpoint.py").items():
            # ZipInfo's fixed default timestamp makes the archive reproducible.
            archive.writestr(ZipInfo(path), content, ZIP_DEFLATED)
    return {
        "handler.py": HANDLER_SOURCE.encode(),
        REQUIREMENTS_FILE: _format_requirements(ENDPOINT_REQUIREMENTS),
        ARCHIVE_FILE: archive_bytes.getvalue(),
    }


def build_space_files(model_names: list[str]) -> dict[str, bytes]:
    """Return the demo app for `model_names`, its requirements and its sources, keyed by repository path."""
    return {
        APP_FILE: APP_TEMPLATE.format(models=model_names).encode(),
        REQUIREMENTS_FILE: _format_requirements(SPACE_REQUIREMENTS),
        **_collect_sources("hub/demo.py"),
    }


def _format_requirements(requirements: tuple[str, ...]) -> bytes:
    return "".join(f"{requirement}\n" for requirement in requirements).encode()


@cache
def _collect_sources(entry_point: str) -> dict[str, bytes]:
    """Return the transitive imports of `entry_point` within this package, and the resources named after them."""
    pending = [PACKAGE_DIRECTORY / entry_point]
    modules: set[Path] = set()
    while pending:
        if (module := pending.pop()) not in modules and module.is_file():
            modules.add(module)
            pending += (PACKAGE_DIRECTORY / parent / "__init__.py" for parent in _get_relative_path(module).parents)
            pending += _iter_imported_paths(ast.parse(module.read_bytes()), module)
    siblings = (file for module in modules for file in module.parent.glob(f"{module.stem}*"))
    resources = {file for file in siblings if file.suffix in RESOURCE_SUFFIXES}
    return {
        f"hf_tsfm/{_get_relative_path(file).as_posix()}": file.read_bytes() for file in sorted(modules | resources)
    }


def _get_relative_path(file: Path) -> Path:
    return file.relative_to(PACKAGE_DIRECTORY)


def _iter_imported_paths(node: ast.AST, module: Path) -> Iterator[Path]:
    """Yield every file that a relative import under `node` could refer to at run time."""
    if isinstance(node, ast.ImportFrom) and node.level:
        base = module.parents[node.level - 1].joinpath(*(node.module or "").split("."))
        for target in (base, *(base / alias.name for alias in node.names)):
            yield from (target.with_suffix(".py"), target / "__init__.py")
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                yield from _iter_imported_paths(child, module)
