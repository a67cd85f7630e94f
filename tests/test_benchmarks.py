"""The benchmarks are not run in CI, so this catches a name that they import and that has changed."""

from importlib import import_module
from pathlib import Path

import pytest

PATHS = sorted((Path(__file__).parents[1] / "benchmarks").glob("[a-z]*.py"))


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_benchmark_imports_and_has_an_entry_point(path):
    module = import_module(f"benchmarks.{path.stem}")
    assert hasattr(module, "run") == (path.stem not in ("harness", "timesfm_peers"))
