import subprocess
import sys

import pytest

HEAVY_PACKAGES = {"torch", "transformers", "datasets", "matplotlib", "evaluate", "gradio", "peft", "holidays"}
PROGRAM = """
import sys
from hf_tsfm_cli.app import main
try:
    main()
finally:
    print(*sys.modules, file=sys.stderr)
"""


def run_subprocess(*arguments):
    """Return the exit status, the output, and the heavy packages that were imported."""
    process = subprocess.run([sys.executable, "-c", PROGRAM, *arguments], capture_output=True, text=True)
    return process.returncode, process.stdout, HEAVY_PACKAGES & set(process.stderr.splitlines()[-1].split())


@pytest.mark.parametrize(
    ("arguments", "status"), [(["forecast", "--help"], 0), (["forecast", "a.csv", "--horzon", "3"], 2)]
)
def test_help_and_mistyped_flags_wait_for_no_heavy_import(arguments, status):
    code, _, imported = run_subprocess(*arguments)
    assert (code, imported) == (status, set())


@pytest.mark.slow
def test_a_forecast_imports_only_what_the_models_need(tmp_path):
    (tmp_path / "a.csv").write_text("date,y\n2024-01-01,5\n2024-01-02,3\n2024-01-03,4\n")
    code, out, imported = run_subprocess("forecast", str(tmp_path / "a.csv"), "--horizon", "1", "--model", "naive")
    assert (code, imported) == (0, {"torch", "transformers"})
    assert out.splitlines()[1].startswith(",y,2024-01-04,4,")
