"""The checkout's virtual environment, made on first use with nothing but Python."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT_DIRECTORY = ROOT / ".venv"
PYTHON = ENVIRONMENT_DIRECTORY / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PIP_INSTALL = ("-m", "pip", "install", "--quiet", "--disable-pip-version-check")


def install_project(requirement: str, prefer_uv: bool = False) -> None:
    """Install the checkout, as `.` or `.[dev]`, unless that was done since `pyproject.toml` last changed."""
    if sys.version_info < (3, 14):
        sys.exit("hf_tsfm needs Python 3.14 or newer.")
    stamp, project = ENVIRONMENT_DIRECTORY / f"installed{requirement}.toml", (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == project:
        return
    print(f"Installing into {ENVIRONMENT_DIRECTORY}. This takes a few minutes, once.", file=sys.stderr)
    venv.create(ENVIRONMENT_DIRECTORY, with_pip=True, symlinks=os.name != "nt")
    if not (prefer_uv and install_with_uv(requirement)):
        run_python(*PIP_INSTALL, "--editable", requirement)
    stamp.write_bytes(project)


def install_with_uv(requirement: str) -> bool:
    """Return whether uv installed `requirement`. It unpacks in parallel, but would ignore a mirror set for pip."""
    pip_settings = subprocess.run([PYTHON, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    if ".index-url=" in pip_settings or ".no-index=" in pip_settings:
        return False
    run_python(*PIP_INSTALL, "uv")
    command = ["-m", "uv", "pip", "install", "--quiet", "--python", str(PYTHON), "--editable", requirement]
    return subprocess.run([PYTHON, *command], cwd=ROOT).returncode == 0


def run_python(*arguments: str) -> None:
    """Run the environment's Python in the checkout, and stop if it fails."""
    path = os.pathsep.join([str(PYTHON.parent), os.environ.get("PATH", "")])
    if status := subprocess.run([PYTHON, *arguments], cwd=ROOT, env={**os.environ, "PATH": path}).returncode:
        sys.exit(status)
