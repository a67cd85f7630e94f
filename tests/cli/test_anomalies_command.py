import io
import sys

import numpy as np
import pandas as pd
import pytest

from hf_tsfm_cli.app import main


@pytest.fixture
def anomalies(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    load = np.random.default_rng(0).normal(50, 1, 200)
    load[150] = 99
    pd.DataFrame({"day": pd.date_range("2024-01-01", periods=200), "load": load}).to_csv("load.csv", index=False)

    def run(*flags):
        with pytest.raises(SystemExit) as stop:
            main(["anomalies", "load.csv", "--model", "naive", "--false-alarm-rate", "0.0001", *flags])
        return stop.value.code, *capsys.readouterr()

    return run


def test_a_pipe_gets_every_point(anomalies):
    code, out, notes = anomalies()
    found = pd.read_csv(io.StringIO(out))
    assert (code, len(found)) == (0, 200)
    assert found["timestamp"][found["is_anomaly"]].tolist() == ["2024-05-30"]
    assert "Flagged 1 of 176 points" in notes


def test_a_terminal_shows_the_anomalies_alone(anomalies, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    out = anomalies()[1]
    assert "2024-05-30" in out
    assert out.count("2024-") == 1


def test_files_are_written(anomalies, tmp_path):
    assert anomalies("--output", "found.parquet", "--plot", "found.png")[:2] == (0, "")
    assert pd.read_parquet("found.parquet")["event"].max() == 1
    assert (tmp_path / "found.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("flags", "cause"), [(["--output", "load.csv"], "is an input"), (["--step", "0"], "step")])
def test_bad_input_exits_2(anomalies, flags, cause):
    code, out, notes = anomalies(*flags)
    assert (code, out) == (2, "")
    assert cause in notes
