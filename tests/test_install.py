"""The package as a user gets it: built, installed outside the checkout, and run with no Hub."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import hf_tsfm
from tests.tiny import assert_close, wave

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_forecasts_and_draws_offline(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    site = tmp_path / "site"
    install = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", site]
    subprocess.run([sys.executable, *install, *tmp_path.glob("*.whl")], check=True)
    assert (site / "hf_tsfm/py.typed").exists()

    table = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=60), "y": wave(60)})
    table.to_csv(tmp_path / "sales.csv", index=False)
    offline = {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "PYTHONVERBOSE": "1"}
    command = [site / "bin/hf-tsfm", "forecast", "sales.csv", "--horizon", "7", "--model", "nano", "--plot", "out.png"]
    done = subprocess.run([*command, "-o", "out.csv"], cwd=tmp_path, env=os.environ | offline, capture_output=True)
    assert done.returncode == 0
    assert bytes(site / "hf_tsfm") in done.stderr and bytes(ROOT / "hf_tsfm") + b"/" not in done.stderr
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert_close(pd.read_csv(tmp_path / "out.csv")["forecast"], hf_tsfm.forecast(table, 7, "nano")["forecast"])
