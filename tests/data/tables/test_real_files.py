"""Public data files, read with default options."""

import numpy as np
import pandas as pd
import pytest

from tests.panels import next_time, read, values


@pytest.mark.parametrize(
    ("name", "freq", "series_count", "first_forecast"),
    [
        ("wild/uk_daily_flights.csv", "D", 1, "2022-01-24"),
        ("wild/international-airline-passengers.csv", "MS", 1, "1961-01-01"),
        ("wild/example_wp_log_peyton_manning.csv", "D", 1, "2016-01-21"),
        ("wild/DEXUSEU.csv", "B", 1, "2026-05-11"),
        ("wild/tourism.csv", "QS-JAN", 304, "2018-01-01"),
        ("wild/hourly_DA_price_2021.csv", "h", 1, "2022-01-01"),
        ("wild/AirQualityUCI.csv", "h", 13, "2005-04-04 15:00:00"),
        ("wild/shampoo.csv", None, 1, "36"),
        ("ltsf/ETTh1.csv.gz", "h", 7, "2018-06-26 20:00:00"),
        ("ltsf/ETTm2.csv.gz", "15min", 7, "2018-06-26 20:00:00"),
        ("ltsf/national_illness.csv.gz", "W-TUE", 7, "2020-07-07"),
        ("ltsf/exchange_rate.csv.gz", "D", 8, "2010-10-11"),
        ("study/air-pollution.csv.gz", "h", 8, "2024-06-24"),
        ("study/microsoft-stock.csv.gz", "B", 6, "2022-03-25"),
        ("study/QPS_clean.csv.gz", "min", 10, "2022-06-19 23:59:00"),
    ],
)
def test_real_file_needs_no_options(data_root, name, freq, series_count, first_forecast):
    panel = read(data_root / name)
    assert (panel.freq, len(panel)) == (freq, series_count)
    assert {next_time(panel, series) for series in range(series_count)} == {first_forecast}


def test_duplicate_row_requires_aggregate(data_root):
    path = data_root / "ltsf/weather.csv.gz"
    with pytest.raises(ValueError, match=r"2020-05-12 06:00:00 in row \d+ comes again .*--aggregate last"):
        read(path)
    panel = read(path, aggregate="last")
    assert (panel.freq, len(panel), next_time(panel)) == ("10min", 21, "2021-01-01 00:10:00")


def test_each_series_is_forecast_from_its_own_end(data_root):
    path = data_root / "wild/electricity-short-with-ex-vars.csv"
    panel = read(path)
    for series, (name, rows) in enumerate(pd.read_csv(path, parse_dates=["ds"]).groupby("unique_id")):
        assert (panel.keys["id"][series], values(panel, series)) == (name, rows["y"].tolist())
        assert pd.Timestamp(next_time(panel, series)) == rows["ds"].max() + pd.Timedelta(hours=1)


def test_na_values_with_decimal_commas(data_root):
    path = data_root / "wild/AirQualityUCI.csv"
    panel = read(path, na_values="-200", target="CO(GT)")
    expected = pd.read_csv(path, sep=";", decimal=",")["CO(GT)"].dropna().replace(-200, np.nan)
    np.testing.assert_array_equal(panel.values, expected)
    assert next_time(panel) == "2005-04-04 15:00:00"
