import io
import subprocess
import sys
from dataclasses import fields
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from tqdm import tqdm
from transformers import pipeline

import hf_tsfm
from hf_tsfm.data.tables import TableOptions
from hf_tsfm.utils import progress
from hf_tsfm.utils.arrays import concatenate_ranges
from hf_tsfm_cli.app import main
from tests.tiny import tiny_model

FORECAST = ["forecast", "sales.csv", "--horizon", "3", "--model", "seasonal-naive"]
READ_PANEL = "hf_tsfm.forecasting.forecast.read_panel"
MISMATCHED = np.arange(2), np.arange(3)


@pytest.fixture(autouse=True)
def sales(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    days = pd.date_range("2024-01-01", periods=60)
    table = pd.DataFrame({"shop": np.repeat(["007", "[red]b"], 60), "date": days.append(days)})
    table[["tea", "cake, iced", "price"]] = rng.uniform(10, 20, (120, 3)).round(2)
    table.to_csv("sales.csv", index=False)
    return table


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(arguments))
        return stop.value.code, *capsys.readouterr()

    return run


def read_forecasts(text):
    return pd.read_csv(io.StringIO(text), dtype={"id": str}, parse_dates=["timestamp"])


def test_a_pipe_gets_the_functions_table_as_csv_and_notes_go_elsewhere(run):
    status, out, err = run(*FORECAST)
    assert status == 0
    pd.testing.assert_frame_equal(read_forecasts(out), hf_tsfm.forecast("sales.csv", 3, model="seasonal-naive"))
    assert err.count("'date'") == 1


def test_output_and_plot_are_written_and_nothing_is_printed(run):
    status, out, err = run(*FORECAST, "--output", "out.parquet", "--plot", "out.png")
    assert (status, out) == (0, "")
    assert "Wrote 18 rows to out.parquet" in err
    assert sorted(path.name for path in Path().iterdir()) == ["out.parquet", "out.png", "sales.csv"]
    expected = hf_tsfm.forecast("sales.csv", 3, model="seasonal-naive")
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), expected)


@pytest.mark.parametrize(
    "targets", [["--target", 'tea, "cake, iced"'], ["--target", "tea", "--target", '"cake, iced"']]
)
def test_flags_reach_the_function(run, sales, targets):
    pd.DataFrame({"date": pd.date_range("2024-03-01", periods=3), "price": 15.0}).to_csv("plan.csv", index=False)
    _, out, _ = run(*FORECAST, *targets, "--quantiles", "0.2,0.8", "--season-length", "2", "--future", "plan.csv")
    options = {"target": ["tea", "cake, iced"], "quantile_levels": [0.2, 0.8], "season_length": 2}
    expected = hf_tsfm.forecast(sales, 3, model="seasonal-naive", future="plan.csv", **options)
    pd.testing.assert_frame_equal(read_forecasts(out), expected)


def test_every_table_option_is_a_flag_that_means_what_its_keyword_does(run, monkeypatch):
    keywords = {
        **{"time_column": "a", "freq": "D", "date_format": "%d/%m/%Y", "id_column": "b", "target": "c"},
        **{"covariates": "d", "past_covariates": "e", "static_covariates": "f", "holidays": "DE-BY"},
        **{"quantile_levels": 0.25, "na_values": -200, "decimal": ",", "fill": "zero", "aggregate": "sum"},
        **{"season_length": 4, "point": "mean", "non_negative": "no", "on_error": "skip", "context_length": 9},
        **{"precision": "bf16", "device": "cpu", "encoding": "cp1250", "delimiter": ";", "timezone": "UTC"},
        "batch_size": 3,
    }
    assert {*keywords, "multivariate"} == {option.name for option in fields(TableOptions)}
    reading = Mock(side_effect=OSError)
    monkeypatch.setattr(READ_PANEL, reading)
    run(*FORECAST, "--multivariate", *(f"--{name.replace('_', '-')}={value}" for name, value in keywords.items()))
    assert reading.call_args.args[1] == TableOptions.from_keywords(**keywords, multivariate=True)
    run(*FORECAST, "--id-column", "")
    assert reading.call_args.args[1] == TableOptions.from_keywords(id_column=[]) != TableOptions()


@pytest.mark.parametrize("read_panel", [lambda *_, **__: np.ones(2) + np.ones(3), lambda *_, **__: None])
def test_a_bug_keeps_its_traceback(monkeypatch, read_panel):
    monkeypatch.setattr(READ_PANEL, read_panel)
    with pytest.raises((ValueError, TypeError, AttributeError)):
        main(FORECAST)


def test_a_value_error_from_an_operator_in_the_package_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(READ_PANEL, lambda *_, **__: concatenate_ranges(*MISMATCHED))
    with pytest.raises(ValueError, match="broadcast"):
        main(FORECAST)


def test_warnings_are_printed_as_plain_lines(run, sales):
    sales.drop(index=range(80, 120)).to_csv("sales.csv", index=False)
    status, _, err = run("backtest", *FORECAST[1:], "--id-column", "shop")
    assert status == 0 and "3 series are too short for all 10 windows, and are scored on fewer." in err.splitlines()
    assert "Warning" not in err


def test_command_function_and_pipeline_agree_on_a_saved_model(run):
    tiny_model("timesfm").save_pretrained("run")
    expected = hf_tsfm.forecast("sales.csv", 20, model="run")
    pd.testing.assert_frame_equal(
        read_forecasts(run("forecast", "sales.csv", "--horizon", "20", "--model", "run")[1]), expected
    )
    pd.testing.assert_frame_equal(pipeline("time-series-forecasting", model="run")("sales.csv", horizon=20), expected)


def test_a_terminal_gets_a_short_table_in_which_text_stays_text(run, sales, monkeypatch):
    sales.replace("007", "\x1b[2Jx").to_csv("sales.csv", index=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    _, out, err = run(*FORECAST, "--horizon", "50", "--target", "tea")
    assert len(out.splitlines()) < 30
    assert "[red]b" in out
    assert r"\x1b[2Jx" in out
    assert "\x1b[2J" not in out + err
    assert "Showing 24 of 100 rows" in err


def test_long_work_shows_progress_on_a_terminal_only(run, monkeypatch):
    monkeypatch.setattr(progress, "tqdm", partial(tqdm, mininterval=0))
    monkeypatch.setattr(progress, "SECONDS_BEFORE_BAR", 0)
    assert "Forecasting" not in run(*FORECAST)[2]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "6/6" in run(*FORECAST)[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["forecast", "absent.csv", "--horizon", "3"], "absent.csv"),
        ([*FORECAST, "--horizon", "0"], "horizon must be"),
        ([*FORECAST, "--target", "tee"], "Did you mean 'tea'"),
        ([*FORECAST, "--quantiles", "10,90"], "between 0 and 1"),
        ([*FORECAST, "--fill", "none"], "'missing' or 'zero'"),
        ([*FORECAST, "--prediction-length", "7"], "Did you mean --horizon 7?"),
        ([*FORECAST, "--model", "./absent"], "absent"),
        ([*FORECAST, "--covariates", "price"], "covariate 'price'"),
        ([*FORECAST, "--output", "./sales.csv"], "is an input"),
        ([*FORECAST, "--plot", "absent/out.png"], "absent"),
    ],
)
def test_bad_input_exits_with_one_message_and_writes_nothing(run, arguments, message):
    before = Path("sales.csv").read_bytes()
    status, out, err = run(arguments[0], "--output", "out.csv", "--plot", "out.png", *arguments[1:])
    assert (status, out, err.count("Error: ")) == (2, "", 1)
    assert message in err.partition("Error: ")[2]
    assert list(Path().iterdir()) == [Path("sales.csv")]
    assert Path("sales.csv").read_bytes() == before


@pytest.mark.slow
def test_the_module_is_the_same_program_and_reads_standard_input(run):
    command = [sys.executable, "-m", "hf_tsfm", "forecast", "-", *FORECAST[2:]]
    done = subprocess.run(command, input=Path("sales.csv").read_text(), capture_output=True, text=True, check=True)
    assert done.stdout == run(*FORECAST)[1]


def test_calibrate_changes_the_quantiles_and_keeps_the_forecast(run):
    plain, calibrated = (read_forecasts(run(*FORECAST, *flags)[1]) for flags in ([], ["--calibrate"]))
    assert calibrated["forecast"].equals(plain["forecast"])
    assert not np.allclose(calibrated["q0.9"], plain["q0.9"])
    assert (calibrated["q0.1"] < calibrated["q0.9"]).all()


def test_explain_prints_the_effect_of_a_planned_price(run):
    prices = np.random.default_rng(0).choice([9.0, 10.0, 10.0, 11.0], 200)
    days = pd.date_range("2024-01-01", periods=203)
    pd.DataFrame({"date": days[:200], "y": 100 - 5 * prices, "price": prices}).to_csv("sales.csv", index=False)
    pd.DataFrame({"date": days[200:], "price": [9, 10, 11]}).to_csv("plan.csv", index=False)
    status, out, _ = run("explain", *FORECAST[1:], "--future", "plan.csv")
    effects = read_forecasts(out)
    assert status == 0 and set(effects["covariate"]) == {"price"}
    assert list(effects["effect"]) == pytest.approx([5, 0, -5], abs=0.1)
    status, _, err = run("explain", *FORECAST[1:])
    assert status == 2 and "no covariate to explain" in err
