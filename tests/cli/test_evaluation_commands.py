import io
import sys
from pathlib import Path

import pandas as pd
import pytest
from pytest import approx

import hf_tsfm
from hf_tsfm.forecasting.aggregation.paths import sample_paths
from hf_tsfm_cli.app import main
from tests.evaluation.tables import shops
from tests.evaluation.test_benchmark import write_illness

BACKTEST = ["backtest", "sales.csv", "--horizon", "7", "--model", "naive"]
EVALUATE = ["evaluate", "--model", "naive", "--data-root", ".", "--sets", "illness"]


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(write_illness(tmp_path))
    shops().to_csv("sales.csv", index=False)

    def run_cli(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        return stop.value.code, *capsys.readouterr()

    return run_cli


def test_backtest_pipes_its_scores_and_writes_the_files_asked_for(run_cli):
    files = ["--forecasts", "all.parquet", "--by-series", "series.csv", "--by-step", "steps.csv"]
    status, out, err = run_cli(
        *BACKTEST, "--cutoffs", "2024-03-01,2024-04-01", "--gap", "2", "--covariates", "price", *files
    )
    run = hf_tsfm.backtest("sales.csv", 7, "naive", cutoffs=["2024-03-01", "2024-04-01"], gap=2, covariates="price")
    assert status == 0 and err.endswith(f"{run.verdict}\n")
    assert list(pd.read_csv(io.StringIO(out))["mase"]) == approx(list(run.scores["mase"]))
    pd.testing.assert_frame_equal(pd.read_parquet("all.parquet"), run.forecasts)
    assert len(pd.read_csv("series.csv")) == 4 and set(pd.read_csv("steps.csv")["step"]) == set(range(3, 10))


def test_totals_and_paths_have_flags(run_cli):
    flags = ["--cumulative", "--hierarchy", "", "--on-error", "skip"]
    assert run_cli(*BACKTEST, *flags, "--windows", "2", "--by-level", "levels.csv")[0] == 0
    run = hf_tsfm.backtest("sales.csv", 7, "naive", 2, cumulative=True, hierarchy=[[]], on_error="skip")
    assert list(pd.read_csv("levels.csv")["mae"]) == approx(list(run.by_level["mae"]))
    paths = pd.read_csv(io.StringIO(run_cli("paths", *BACKTEST[1:], "--num-samples", "3", "--seed", "4")[1]))
    assert list(paths["value"]) == approx(list(sample_paths("sales.csv", 7, 3, 4, "naive")["value"]))


def test_evaluate_pipes_a_row_for_each_horizon_and_model(run_cli):
    status, out, err = run_cli(*EVALUATE, "--protocol", "long-horizon", "--horizons", "24,36")
    assert status == 0 and "relative_mae" in err
    assert list(pd.read_csv(io.StringIO(out))["windows"]) == [170, 170, 158, 158]


@pytest.mark.parametrize(("arguments", "heading"), [(BACKTEST, "mase_low"), (EVALUATE, "vs_seasonal_naive")])
def test_a_terminal_gets_a_short_table(run_cli, monkeypatch, arguments, heading):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    status, out, _ = run_cli(*arguments)
    assert status == 0 and heading in out and "units" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*BACKTEST, "--forecasts", "sales.csv"], "would be overwritten"),
        ([*BACKTEST, "--output", "a.csv", "--by-step", "./a.csv"], "one file"),
        ([*BACKTEST, "--report", "nowhere/out.html"], "nowhere"),
        ([*BACKTEST, "--windows", "99"], "room for 28"),
        ([*EVALUATE, "--horizons", "soon"], "whole numbers"),
        ([*EVALUATE, "--output", "national_illness.csv"], "would be overwritten"),
    ],
)
def test_bad_input_gets_one_message_and_changes_no_file(run_cli, arguments, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = run_cli(*arguments)
    assert (status, out) == (2, "") and message in err and "Traceback" not in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
