"""The demo's computations, without a browser."""

import zipfile

import numpy as np
import pandas as pd
import pytest

import hf_tsfm
from hf_tsfm.hub.demo_backend import read_column_names, run_forecast_and_backtest
from hf_tsfm.hub.examples import EXAMPLES, generate_promotion_tables
from tests.tiny import tiny_model

TABLE = EXAMPLES[1].generate_table()


def test_point_model_gets_calibrated_intervals_and_a_verdict():
    model = tiny_model("cats", quantile_levels=None)
    result = run_forecast_and_backtest(TABLE, None, "mine", model, 6)
    pd.testing.assert_frame_equal(result.forecast, hf_tsfm.forecast(TABLE, 6, model, calibrate=True))
    assert result.verdict.startswith(hf_tsfm.backtest(TABLE, 6, {"mine": model}).verdict)


def test_history_too_short_to_backtest_is_still_forecast():
    result = run_forecast_and_backtest(TABLE.head(4), None, "naive", hf_tsfm.load("naive"), 6)
    assert result.verdict.startswith("There is no backtest.")
    assert set(result.forecast["forecast"]) == {TABLE["value"][3]}


def test_future_table_reaches_the_forecast_and_the_backtest():
    table, future = generate_promotion_tables()
    model = tiny_model("dlinear")
    result = run_forecast_and_backtest(table, future, "mine", model, 7)
    pd.testing.assert_frame_equal(result.forecast, hf_tsfm.forecast(table, 7, model, future))
    assert result.verdict.startswith(hf_tsfm.backtest(table, 7, {"mine": model}, covariates="promotion").verdict)


def test_skipped_series_gets_a_warning_and_the_chart_shows_the_selected_one():
    table = TABLE.assign(value=TABLE["value"].where(TABLE["series"] == "B"))
    result = run_forecast_and_backtest(table, None, "naive", hf_tsfm.load("naive"), 6, on_error="skip")
    ((label, index),) = result.list_series()
    history, *_, forecast = result.create_chart(index).data
    assert label == "B · value" and any("'A'" in message for message in result.warnings)
    assert list(history.y) == list(table["value"].dropna()) and list(forecast.y) == [TABLE["value"].iloc[-1]] * 6


def test_small_file_that_decompresses_beyond_the_limits_is_rejected(tmp_path):
    pd.DataFrame({"y": np.zeros(1_000_001)}).to_parquet(tmp_path / "long.parquet")
    with zipfile.ZipFile(tmp_path / "long.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("sheet.xml", bytes(101 * 2**20))
    (tmp_path / "long.csv.gz").touch()
    for suffix, message in {"parquet": "1,000,001", "xlsx": "decompressed bytes", "csv.gz": "must end"}.items():
        with pytest.raises(ValueError, match=message):
            read_column_names(tmp_path / f"long.{suffix}")
