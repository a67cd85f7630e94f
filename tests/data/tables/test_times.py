"""Time formats, frequency detection and time zones."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_tsfm.data.tables import TableOptions, get_season_length, read_panel
from tests.panels import counting, days, following, next_time, read, values

FREQUENCIES = ["s", "15min", "h", "6h", "D", "3D", "B", "W-WED", "2W-SUN", "MS", "ME", "BME", "QS-FEB", "QE-NOV", "YE"]


@settings(max_examples=80)
@given(freq=st.sampled_from(FREQUENCIES), day=st.integers(0, 5000), seed=st.integers(0, 99), named=st.booleans())
def test_any_frequency_continues_as_in_pandas_despite_gaps(freq, day, seed, named):
    times = pd.date_range(pd.Timestamp("1990-01-01") + pd.Timedelta(days=day), periods=53, freq=freq)
    gaps = np.random.default_rng(seed).choice(np.arange(1, 39), 4, replace=False)
    table = counting(times[:40]).drop(gaps).sample(frac=1, random_state=seed)
    panel = read(table, freq=freq if named else None)
    assert values(panel) == [None if row in gaps else row + 1 for row in range(40)]
    assert following(panel, 13) == list(times[40:])


@pytest.mark.parametrize(
    ("freq", "date_format"),
    [
        ("MS", "%b-%y"),
        ("MS", "%B %Y"),
        ("MS", "%YM%m"),
        ("MS", "%Y%m"),
        ("MS", "%d/%m/%Y"),
        ("MS", "%m/%d/%Y"),
        ("W-MON", "%G-W%V"),
        ("YS", "%Y"),
        ("h", "%m/%d/%Y %I:%M %p"),
        ("h", "%Y%m%d%H"),
        ("h", "%d.%m.%Y %H:%M"),
    ],
)
def test_date_formats(freq, date_format):
    times = pd.date_range("2019-12-30", periods=61, freq=freq)
    assert following(read(counting(times[:-1].strftime(date_format)))) == [times[-1]]


MONTHS = pd.date_range("2020-01-01", periods=24, freq="MS")
HOURS = pd.date_range("2021-12-29", periods=72, freq="h")
QUARTERS = pd.period_range("2019Q1", periods=12, freq="Q")


@pytest.mark.parametrize(
    "columns",
    [
        {"year": MONTHS.year, "month": MONTHS.month},
        {"Year": MONTHS.year, "Month": MONTHS.month_name()},
        {"year": QUARTERS.year, "quarter": QUARTERS.quarter},
        {"period": QUARTERS},
        {"period": QUARTERS.strftime("Q%q %Y")},
        {"month": (MONTHS - pd.Timestamp("1899-12-30")).days},
        {"time": (HOURS - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)},
        {"ts": HOURS.as_unit("s").asi8},
        {"ts": HOURS.as_unit("ms").asi8},
        {"date": HOURS.date, "time": HOURS.time},
        {"date": HOURS.date, "hour": HOURS.hour},
        {"year": HOURS.year, "month": HOURS.month, "day": HOURS.day, "hour": HOURS.hour},
    ],
    ids="+".join,
)
def test_times_as_numbers_or_in_parts(columns):
    panel = read(pd.DataFrame(columns).assign(sales=lambda table: table.index * 1.5))
    assert (len(panel), next_time(panel), None in values(panel)) == (1, "2022-01-01", False)


def test_two_formats_that_fit_equally_are_not_guessed():
    table = counting(["01/02/2024", "01/03/2024", "01/04/2024"])
    with pytest.raises(ValueError, match="--date-format"):
        read(table)
    assert next_time(read(table, date_format="%d/%m/%Y")) == "2024-05-01"
    assert next_time(read(table, date_format="%m/%d/%Y")) == "2024-01-05"


def test_one_format_holds_for_the_whole_column():
    with pytest.raises(ValueError, match="'01/16/2024' in row 3"):
        read(counting(["13/01/2024", "14/01/2024", "15/01/2024", "01/16/2024"]))


def test_one_or_two_rows_continue_at_a_named_frequency():
    assert next_time(read(counting(["2024-01-31", "2024-02-29"]), freq="ME")) == "2024-03-31"
    assert next_time(read(counting(["2024-01-05"]), freq="B")) == "2024-01-08"
    with pytest.raises(ValueError, match="--freq"):
        read(counting(["2024-01-05"]))


def test_holiday_among_trading_days_is_a_missing_value():
    panel = read(counting(pd.bdate_range("2024-01-08", periods=30)).drop(5))
    assert (panel.freq, values(panel)[4:7], next_time(panel)) == ("B", [5, None, 7], "2024-02-19")
    assert "first at 2024-01-15" in " ".join(panel.notes)


def test_saturday_among_business_days_is_named():
    with pytest.raises(ValueError, match="2024-01-06 in row 5"):
        read(counting(days(6)), freq="B")


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("zone", "start", "freq"),
    [
        ("Europe/Berlin", "2024-03-30", "h"),
        ("Europe/Berlin", "2024-10-26", "h"),
        ("Europe/Berlin", "2024-03-01", "D"),
        ("America/New_York", "2020-01-01", "MS"),
        ("Asia/Kolkata", "2024-03-30", "h"),
    ],
)
def test_hours_run_in_absolute_time_and_days_by_the_calendar(zone, start, freq, as_text):
    times = pd.date_range(start, periods=55, freq=freq, tz=zone)
    panel = read(counting(times[:53].astype(str) if as_text else times[:53]))
    assert values(panel) == list(range(1, 54))
    assert list(map(str, following(panel, 2))) == list(map(str, times[53:]))


def test_local_midnights_continue_across_a_clock_change():
    times = pd.date_range("2024-03-20", periods=15, tz="Europe/Berlin")
    assert following(read(counting(times[:10])), 5) == list(times[10:])


def test_repeated_night_hour_is_averaged_only_when_clocks_go_back():
    times = pd.date_range("2021-10-31", periods=7, freq="h", tz="Europe/Berlin").tz_localize(None)
    assert values(read(counting(times))) == [1, 2, 3.5, 5, 6, 7]
    with pytest.raises(ValueError, match="comes again"):
        read(counting(times - pd.Timedelta(days=3)))


def test_working_hours_skip_nights_and_weekends():
    times = pd.date_range("2024-01-01 09:00", periods=130, freq="bh")
    panel = read(counting(times[:120]))
    assert (following(panel, 10), panel.season_length, None in values(panel)) == (list(times[120:]), 8, False)


def test_loggers_late_timestamps_are_aligned_to_their_steps():
    times = pd.date_range("2024-01-01", periods=60, freq="5min")
    panel = read(counting(times + pd.to_timedelta(np.random.default_rng(0).integers(9, size=60), unit="s")))
    assert (values(panel), next_time(panel)) == (list(range(1, 61)), "2024-01-01 05:00:00")


@pytest.mark.parametrize(("freq", "year"), [("s", 9024), ("D", 2042), ("D", 2025), ("D", 1024), ("MS", 2204)])
def test_mistyped_year_is_refused_by_its_row(freq, year):
    times = list(pd.date_range("2024-01-01", periods=50, freq=freq).astype(str))
    times[30] = f"{year}{times[30][4:]}"
    with pytest.raises(ValueError, match=f"{year}-.* in row 30"):
        read(counting(times))


def test_grid_past_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"2124-01-01 in row 2.*limits are 50,000,000"):
        read(counting(["2024-01-01 00:00:00", "2024-01-01 00:00:01", "2124-01-01 00:00:00"]), freq="s")


def test_server_can_lower_the_limit_on_values():
    class Served(TableOptions):
        max_values = 300

    with pytest.raises(ValueError, match=r"366 values.*and 300 values"):
        read_panel(counting(["2024-01-01", "2024-12-31"]), Served(freq="D"))


def test_row_off_the_steps_is_named():
    times = pd.date_range("2024-01-01", periods=50, freq="h").insert(20, pd.Timestamp("2024-01-01 19:25"))
    with pytest.raises(ValueError, match="19:25:00 in row 20"):
        read(counting(times))


@pytest.mark.parametrize("method", ["sum", "mean", "last"])
@pytest.mark.parametrize("freq", ["W", "W-WED", "MS", "ME", "QS"])
@pytest.mark.parametrize("count", [182, 200])
def test_aggregates_agree_with_pandas_without_an_incomplete_period(freq, method, count):
    table = counting(days(count))
    expected = table.set_index("date")["y"].resample(freq).agg(method)
    one_more_day = counting(days(count + 1)).set_index("date").resample(freq).sum()
    # The table starts on a Monday, within a week that ends on Wednesday.
    expected = expected[int(freq == "W-WED" and method != "last") : len(one_more_day) - 1]
    panel = read(table[::-1], freq=freq, aggregate=method)
    assert values(panel) == pytest.approx(expected.tolist())
    assert following(panel) == [one_more_day.index[-1]]


@pytest.mark.parametrize(("end", "after"), [("2024-01-21", "2024-01-21"), ("2024-01-20 11:00", "2024-01-20")])
def test_events_are_summed_by_the_day(end, after):
    seconds = np.sort(np.random.default_rng(0).integers(20 * 86_400, size=3000))
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, unit="s")
    table = counting(times[(times < end) & (times.day != 5) & (times.hour >= 9) & (times.hour < 18)])
    with pytest.raises(ValueError, match="--aggregate"):
        read(table)
    panel = read(table, freq="D", aggregate="sum", fill="zero")
    expected = table.set_index("date")["y"].resample("D").sum()
    assert values(panel) == expected[expected.index < after].tolist()
    assert next_time(panel) == after


def test_durations_are_not_taken_for_dates():
    assert read(pd.DataFrame({"time": pd.to_timedelta(range(9), unit="h"), "y": 1.5})).freq is None


def test_seasons():
    seasons = {"H": 24, "5T": 288, "D": 7, "B": 5, "W-SUN": 52, "M": 12, "Q-DEC": 4, "A-DEC": 1, "30min": 48}
    assert {freq: get_season_length(freq) for freq in seasons} == seasons
    with pytest.raises(ValueError, match="not a frequency"):
        get_season_length("often")
