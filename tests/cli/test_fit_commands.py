import io
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch

import hf_tsfm
from hf_tsfm_cli.app import main
from tests.training.tables import have_equal_weights, record, shops


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shops(200, 150).to_csv("sales.csv", index=False)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, *capsys.readouterr()

    return run


def test_fit_prints_its_scores_and_every_command_opens_the_result(run):
    code, out, err = run("fit sales.csv --horizon 7 --max-steps 10")
    assert code == 0
    table, scores = pd.read_csv(io.StringIO(out)), record(hf_tsfm.load("fitted"))["validation"]
    assert list(table["model"]) == ["before", "after", "seasonal naive"]
    assert list(table["mase"]) == pytest.approx([scores[key]["mase"] for key in ("before", "after", "seasonal_naive")])
    assert "The model is in fitted." in err
    assert Path("fitted/loss.png").read_bytes().startswith(b"\x89PNG")
    shops(400, seed=9).to_csv("new.csv", index=False)
    for command in ("forecast", "backtest", "anomalies"):
        assert run(f"{command} new.csv --model fitted")[0] == 0

    code, out, err = run("fit sales.csv --horizon 8 --max-steps 10")
    assert (code, out) == (2, "")
    assert "horizon was 7" in err
    assert "--overwrite" in err


def test_compare_prints_a_ranked_table_and_saves_the_winner(run):
    flags = "--models patchtst,naive,typo --no-ensemble --max-steps 20 --output-dir best"
    code, out, err = run(f"compare sales.csv --horizon 6 {flags}")
    assert code == 0
    assert list(pd.read_csv(io.StringIO(out))["model"]) == ["patchtst", "naive", "seasonal-naive"]
    assert "Left out, having failed: typo." in err
    assert isinstance(hf_tsfm.load("best"), hf_tsfm.TsfmPatchTSTForPrediction)


def test_compare_adds_an_ensemble_by_default(run):
    code, out, _ = run("compare sales.csv --horizon 6 --models naive,seasonal-naive")
    assert code == 0
    assert set(pd.read_csv(io.StringIO(out))["model"]) == {"naive", "seasonal-naive", "ensemble"}


def test_prepare_stores_the_covariates_and_groups_that_its_flags_name(run):
    columns = {"units": [1, 2, 3], "returns": [0, 1, 0], "price": [9, 8, 7], "visits": [4, 6, 5]}
    pd.DataFrame({"date": pd.date_range("2024-01-01", periods=3), **columns}).to_csv("shop.csv", index=False)
    flags = "--target units,returns --covariates price --past-covariates visits --multivariate"
    assert run(f"prepare shop.csv -o corpus {flags}")[0] == 0
    (row,) = datasets.load_from_disk("corpus/shop")
    assert row["target"] == [columns["units"], columns["returns"]]
    assert (row["feat_dynamic_real"], row["past_feat_dynamic_real"]) == ([columns["price"]], [columns["visits"]])


@pytest.mark.slow
def test_a_killed_fit_resumes_to_the_same_weights(run, tmp_path, request):
    # Sums depend on the thread count, so both processes get the same one.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    line = "fit sales.csv --horizon 7 --max-steps 100 --batch-size 8"
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen([sys.executable, "-m", "hf_tsfm", *line.split()], env=environment) as process:
        while process.poll() is None and not list(tmp_path.glob("fitted/checkpoint-*/complete.json")):
            time.sleep(0.01)
        process.kill()
    code, out, err = run(line)
    assert code == 0
    assert "Resuming from step" in err
    assert run(f"{line} --output-dir uninterrupted")[1] == out
    assert have_equal_weights(hf_tsfm.load("fitted"), hf_tsfm.load("uninterrupted"))
