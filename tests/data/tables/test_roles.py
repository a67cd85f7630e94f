"""Which column is the time, which the id, and which are forecast, where names or shapes mislead."""

import numpy as np
import pandas as pd
import pytest

from tests.panels import contents, counting, days, next_time, read

MONTHS = list(pd.date_range("2024-01-01", periods=12, freq="MS").strftime("%b"))


def make_cross_product(**columns):
    """A row for each combination, whose y counts the rows."""
    table = pd.MultiIndex.from_product(columns.values(), names=list(columns)).to_frame(index=False)
    return table.assign(y=np.arange(len(table)) + 0.5)


@pytest.mark.parametrize("name", ["ID", "MO", "NO", "HR", "index", "day", "weekend"])
def test_measurements_named_like_an_index_or_a_date_part_are_forecast(name):
    numbers = np.random.default_rng(0).integers(60, 900, (2, 30))
    panel = read(pd.DataFrame({"date": days(30), "CA": numbers[0], name: numbers[1]}))
    assert panel.keys["target"].tolist() == ["CA", name]
    np.testing.assert_array_equal(panel.values, numbers.ravel())


def test_heart_rate_is_no_hour():
    table = make_cross_product(patient=["a", "b"], date=days(9)).rename(columns={"y": "hr"})
    panel = read(table.assign(hr=np.random.default_rng(0).integers(60, 90, 18)))
    assert (len(panel), panel.freq) == (2, "D")


def test_counters_and_date_components_are_not_forecast():
    dates = pd.date_range("2024-01-01", periods=90, freq="W")
    table = pd.DataFrame({"date": dates, "sales": 0.5, "week": range(90), "month": dates.month, "row": range(90)})
    assert read(table.sample(frac=1, random_state=0)).keys["target"].tolist() == ["sales"]


@pytest.mark.parametrize(
    "other",
    [
        {"month": days(90).strftime("%Y-%m")},
        {"week_start": days(90).to_period("W").start_time},
        {"updated_at": days(90) + pd.Timedelta(hours=50)},
    ],
    ids=lambda other: next(iter(other)),
)
def test_coarser_date_or_an_audit_timestamp_is_not_the_time(other):
    panel = read(pd.DataFrame({**other, "order_date": days(90), "y": 1.0}))
    assert (len(panel), next_time(panel)) == (1, "2024-03-31")


def test_shops_opening_is_not_the_time():
    table = make_cross_product(store=["a", "b"], week_start=pd.date_range("2024-01-01", periods=9, freq="W-MON"))
    table.insert(1, "opened", table["store"].map({"a": "2001-03-04", "b": "2011-05-06"}))
    panel = read(table)
    assert (panel.keys["id"].tolist(), next_time(panel)) == (["a", "b"], "2024-03-04")


@pytest.mark.parametrize(
    "table",
    [
        make_cross_product(year=[2021, 2022, 2023], period=range(1, 14)),
        make_cross_product(year=[2022, 2023], month=range(1, 13), week=range(1, 5)),
        make_cross_product(date=days(5), time=range(0, 2400, 100)),
        make_cross_product(date=days(5), hours=["00:00 - 12:00", "12:00 - 24:00"]),
        make_cross_product(week=pd.date_range("2024-01-01", periods=5, freq="W"), weekday=["Mon", "Tue", "Wed"]),
    ],
    ids=lambda table: table.columns[-2],
)
def test_part_of_the_time_is_an_id_only_if_named_so(table):
    part = table.columns[-2]
    with pytest.raises(ValueError, match=f"'{part}' seems to be a part of the time"):
        read(table)
    assert len(read(table, id_column=part)) == table[part].nunique()
    assert len(read(table, aggregate="sum")) == 1


def test_machines_are_not_months():
    assert len(read(make_cross_product(year=range(2015, 2024), machine=["M1", "M2", "M3"]))) == 3
    assert len(read(make_cross_product(unique_id=["Q1", "Q2", "Q3", "Q4"], ds=range(2015, 2024)))) == 4


def test_periods_that_cover_part_of_a_year_join_it():
    assert next_time(read(make_cross_product(year=[2023], period=["Q1", "Q2", "Q3"]))) == "2023-10-01"


def test_week_number_joins_its_year():
    assert next_time(read(make_cross_product(**{"Year": [2022, 2023], "Week No": range(1, 53)}))) == "2024-01-01"


@pytest.mark.parametrize("as_headers", [False, True])
def test_months_of_a_fiscal_year_are_not_reordered(as_headers):
    months = MONTHS[3:] + MONTHS[:3]
    table = make_cross_product(year=[2022, 2023], month=months)
    if as_headers:
        table = table.pivot(index="year", columns="month", values="y")[months].reset_index()
    with pytest.raises(ValueError, match="'year' holds fiscal years"):
        read(table)


def test_numbered_columns_are_not_years():
    table = pd.DataFrame({"Order Date": days(9), "2001": 1.0, "2002": 2.0, "2003": 3.0})
    assert read(table).keys["target"].tolist() == ["2001", "2002", "2003"]
    assert len(read(pd.DataFrame(np.full((3, 1000), 0.5), columns=range(1000, 2000)))) == 1000


@pytest.mark.parametrize(
    "times",
    [
        days(9).strftime("%a %b %d %Y %H:%M GMT+0100 (Central European Time)"),
        [f"Q{quarter} FY{year}" for year in (23, 24) for quarter in (1, 2, 3, 4)],
        days(9).strftime("%Y-%m-%d 09:00-17:00"),
    ],
    ids=["browser", "fiscal", "span"],
)
def test_dates_in_an_unknown_format_are_refused_and_not_taken_by_row(times):
    with pytest.raises(ValueError, match=r"Column 'when' holds .* in row 0"):
        read(counting(times[::-1]).rename(columns={"date": "when"}))


def test_markets_that_share_no_time_stay_apart():
    table = counting(days(9).append(days(9, "2025-01-01")), market=["BE"] * 9 + ["DE"] * 9)
    assert [(name, len(numbers)) for name, _, numbers in contents(read(table))] == [("BE", 9), ("DE", 9)]


@pytest.mark.parametrize("freq", ["D", "W", "MS"])
def test_one_year_too_many_near_the_end_of_a_long_history_is_refused(freq):
    dates = list(pd.date_range("2015-01-01", "2024-01-01", freq=freq))
    dates[-1] += pd.DateOffset(years=1)
    with pytest.raises(ValueError, match=f"in row {len(dates) - 1} .* lies far from all others"):
        read(counting(dates))


def test_real_gap_before_the_last_row_is_kept_once_freq_is_given():
    assert next_time(read(counting(days(800).append(days(1, "2027-03-11"))), freq="D")) == "2027-03-12"


@pytest.mark.parametrize("freq", ["D", "B", "W"])
def test_days_and_months_that_a_spreadsheet_swapped_are_refused(freq):
    dates = pd.date_range("2024-01-01", "2024-06-30", freq=freq)
    with pytest.raises(ValueError, match="day and month swapped"):
        read(counting([date.strftime("%Y-%d-%m" if date.day <= 12 else "%Y-%m-%d") for date in dates]))


def test_random_gaps_are_not_taken_for_swapped_days():
    rng = np.random.default_rng(0)
    for _ in range(40):
        dates = days(rng.integers(20, 300), pd.Timestamp("2023-01-01") + pd.Timedelta(days=rng.integers(365)))
        dates = dates[rng.random(len(dates)) < 0.8]
        assert read(counting(dates)).lengths[0] == (dates[-1] - dates[0]).days + 1


def test_local_midnights_saved_in_utc_continue_at_the_latest_hour():
    dates = pd.date_range("2024-06-01", "2024-11-10", tz="Europe/Berlin").tz_convert("UTC")
    assert pd.Timestamp(next_time(read(counting(dates)))) == pd.Timestamp("2024-11-11", tz="Europe/Berlin")


def test_frames_dates_join_their_hours():
    panel = read(make_cross_product(date=days(3), hour=range(24)))
    assert (len(panel), panel.freq, next_time(panel)) == (1, "h", "2024-01-04")


def test_order_numbers_and_postcodes_are_not_summed():
    table = pd.DataFrame({"date": days(9).repeat(3), "Order Number": range(500, 527), "Zip": 90210, "amount": 1.5})
    table["id"] = np.arange(27) * 37
    assert contents(read(table, freq="D", aggregate="sum")) == [("", days(1)[0], [4.5] * 9)]


def test_column_that_stops_within_the_last_period_is_not_summed_short():
    table = pd.DataFrame({"date": days(28), "a": 1.0, "b": [1.0] * 25 + [np.nan] * 3})
    panel = read(table, freq="W", aggregate="sum")
    assert [numbers for _, _, numbers in contents(panel)] == [[7, 7, 7, 7], [7, 7, 7, None]]
