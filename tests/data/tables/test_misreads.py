"""Tables that could be misread silently, and that the advice in each refusal gives the right result."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

from tests.panels import contents, counting, days, following, next_time, read, values

MONTHS = list(pd.date_range("2024-01-01", periods=12, freq="MS").strftime("%b"))


def test_few_weekend_rows_keep_business_days_and_freq_keeps_the_rows():
    weekdays = pd.bdate_range("2024-01-01", periods=200)
    table = pd.concat([counting(weekdays), counting(pd.to_datetime(["2024-02-03", "2024-05-05"]))])
    with pytest.warns(UserWarning, match=r"2 row.*first 2024-02-03.*freq='D'"):
        panel = read(table)
    assert (panel.freq, values(panel), next_time(panel)) == ("B", list(range(1, 201)), "2024-10-07")
    assert np.nansum(read(table, freq="D").values) == table["y"].sum()


def test_one_series_that_trades_all_week_keeps_its_weekends():
    table = pd.concat(counting(pd.bdate_range("2024-01-01", periods=40), shop=f"s{index}") for index in range(20))
    assert read(pd.concat([table, counting(days(56), shop="z")])).freq == "D"


def test_row_after_closing_time_keeps_working_hours():
    times = pd.date_range("2024-01-01 09:00", periods=410, freq="bh")
    with pytest.warns(UserWarning, match="first 2024-01-10 21:00"):
        panel = read(pd.concat([counting(times[:400]), counting(pd.to_datetime(["2024-01-10 21:00"]))]))
    assert following(panel, 10) == list(times[400:])


@pytest.mark.parametrize("freq", ["WOM-3FRI", "WOM-1MON", "LWOM-SAT", "3WOM-3WED", "SMS-16", "SME-10", "SMS", "SME"])
def test_monthly_schedules_continue_as_in_pandas(freq):
    times = pd.date_range("2020-01-01", periods=44, freq=freq)
    assert following(read(counting(times[:30]).drop(7)), 14) == list(times[30:])


@pytest.mark.parametrize("days_of_month", [(1, 11, 21), (10, 25)])
def test_fixed_days_of_the_month(days_of_month):
    times = days(500)[days(500).day.isin(days_of_month)]
    assert following(read(counting(times[:-5])), 5) == list(times[-5:])


@pytest.mark.parametrize(("weeks", "season"), [([4, 4, 5] * 8, 12), ([13] * 9 + [14] + [13] * 9, 4)])
def test_retail_calendar_is_refused_and_step_numbers_work(weeks, season):
    table = counting(pd.Timestamp("2019-02-02") + pd.to_timedelta(np.cumsum(weeks) * 7, "D"))
    with pytest.raises(ValueError, match=r"retail \(4-4-5\).*time_column.*season_length"):
        read(table)
    panel = read(table.assign(number=table.index + 1), time_column="number", season_length=season)
    assert (values(panel), next_time(panel)) == (table["y"].tolist(), str(len(weeks) + 1))


@pytest.mark.parametrize(("slower_freq", "count", "freq"), [("MS", 12, "D"), ("YS", 4, "MS")])
def test_stacked_frequencies_are_refused_and_both_options_work(slower_freq, count, freq):
    times = pd.date_range("2020-01-01", periods=366 if freq == "D" else 48, freq=freq)
    slower = pd.date_range("2020-01-01", periods=count, freq=slower_freq)
    table = pd.concat([counting(times, item="tea"), counting(slower, item="rent")])
    with pytest.raises(ValueError, match=r"'rent' .* several frequencies.*on_error='skip'.*freq"):
        read(table)
    assert contents(read(table, on_error="skip")) == [("tea", times[0], list(range(1, len(times) + 1)))]
    assert np.nansum(read(table, freq=freq).values) == table["y"].sum()


@pytest.mark.parametrize(("zone", "start"), [("America/New_York", "2024-02-26"), ("Australia/Sydney", "2024-03-18")])
def test_sessions_in_utc_ask_for_timezone_which_restores_them(zone, start):
    times = pd.date_range(f"{start} 09:00", periods=210, freq="bh").tz_localize(zone)
    table = counting(times[:200].tz_convert("UTC").astype(str))
    with pytest.raises(ValueError, match="timezone"):
        read(table)
    panel = read(table, timezone=zone)
    assert (values(panel), following(panel, 10)) == (list(range(1, 201)), list(times[200:]))


def test_offsets_in_text_continue_across_the_next_clock_change():
    times = pd.date_range("2024-03-01", "2024-11-10", tz="America/Chicago")
    with pytest.warns(UserWarning, match="timezone"):
        assert following(read(counting(times[:-20].astype(str))), 20) == list(times[-20:])


@pytest.mark.parametrize("order", [1, -1])
def test_timezone_separates_the_repeated_hour_of_naive_times(order):
    times = pd.date_range("2021-10-30 20:00", periods=13, freq="h", tz="Europe/Berlin")
    panel = read(counting(times[:-1].tz_localize(None))[::order], timezone="Europe/Berlin")
    assert (values(panel), following(panel)) == (list(range(1, 13)), [times[-1]])


def test_timezone_converts_epoch_seconds():
    times = pd.date_range("2024-01-01", periods=10, tz="Asia/Tokyo", unit="s")
    assert str(following(read(counting(times[:-1].asi8), timezone="Asia/Tokyo"))[0]) == str(times[-1])


@pytest.mark.parametrize("code", [-999, -9999, -999.9])
def test_missing_value_code_is_missing_only_far_outside_its_series(code):
    table = pd.DataFrame({"date": days(4), "heat": [-3, code, 21, code], "balance": [-2e4, code, 3e4, 5]})
    with pytest.warns(UserWarning, match=f"{code} in column 'heat' as a missing value"):
        panel = read(table)
    assert (values(panel, 0), values(panel, 1)) == ([-3, None, 21, None], table["balance"].tolist())


@pytest.mark.parametrize(("year_name", "order"), [("year", 1), ("year", -1), ("fiscal_year", 0), ("FY", 0)])
def test_fiscal_months_are_refused_in_any_row_order(year_name, order):
    table = pd.DataFrame({year_name: np.repeat([2022, 2023], 12), "month": (MONTHS[6:] + MONTHS[:6]) * 2, "y": 1.5})
    with pytest.raises(ValueError, match="fiscal years"):
        read(table[::order] if order else table.sample(frac=1, random_state=0))


@pytest.mark.parametrize("seed", range(3))
def test_calendar_months_are_read_in_any_row_order(seed):
    dates = pd.date_range("2021-07-01", periods=30, freq="MS")
    table = pd.DataFrame({"year": dates.year, "month": dates.strftime("%b"), "y": range(30)})
    assert values(read(table.sample(frac=1, random_state=seed) if seed else table[::-1])) == list(range(30))


def test_year_and_day_of_year():
    dates = days(30, "2024-12-15")
    assert next_time(read(pd.DataFrame({"YEAR": dates.year, "DOY": dates.day_of_year, "t2m": 1.5}))) == "2025-01-14"


def test_complete_date_column_is_preferred_to_a_partly_blank_one():
    table = pd.DataFrame({"paid_at": days(20, "2024-01-03").where(np.arange(20) % 4 > 0), "created_at": days(20)})
    assert next_time(read(table.assign(y=1.0))) == "2024-01-21"


def test_ids_are_compared_in_nfc_in_both_tables():
    composed, decomposed = (unicodedata.normalize(form, "Café") for form in ("NFC", "NFD"))
    table = counting(days(6), store=[composed] * 3 + [decomposed] * 3, price=1.0)
    table = pd.concat([table, table.assign(store="b")])
    panel = read(table, pd.DataFrame({"store": [decomposed], "date": ["2024-01-07"], "price": [2.0]}))
    assert (panel.keys["id"].tolist(), panel.covariates.get_values(0, [6]).item()) == ([composed, "b"], 2)


def test_counters_codes_decimal_years_and_static_columns_are_not_targets():
    dates, rng = pd.date_range("2020-01-01", periods=24, freq="MS"), np.random.default_rng(0)
    table = pd.DataFrame({"date": dates, "decimal": dates.year + (dates.month - 0.5) / 12, "record": range(70, 94)})
    table = pd.concat([table.assign(site="a", table=0, lat=19.5), table.assign(site="b", table=1, lat=-4.1)])
    table = table.assign(qc_flag=rng.integers(3, size=48), ppm=rng.normal(400, size=48), visits=rng.poisson(2020, 48))
    assert read(table).keys["target"].tolist() == ["ppm", "visits"] * 2


def test_id_that_is_only_in_the_future_table_is_warned_of():
    table = pd.concat([counting(days(5), item=item, price=1.0) for item in "ab"])
    with pytest.warns(UserWarning, match="no history get no forecast: 'new'"):
        read(table, pd.DataFrame({"item": ["a", "b", "new"], "date": "2024-01-06", "price": 2.0}))


@pytest.mark.parametrize("unit", ["h", "D", "B", "W", "MS", "YE", "SMS", "bh"])
@pytest.mark.parametrize("count", [10**7, 10**12, 10**30])
def test_vast_freq_is_refused(count, unit):
    with pytest.raises(ValueError, match="freq="):
        read(counting(days(5)), freq=f"{count}{unit}", aggregate="sum")


def test_advice_for_a_row_off_the_steps_and_for_duplicates():
    times = pd.date_range("2024-01-01", periods=50, freq="h")
    table = counting(times.insert(20, pd.Timestamp("2024-01-01 19:25"))).assign(y=1.0)
    assert values(read(table, freq="h", aggregate="sum")) == [1] * 19 + [2] + [1] * 30
    copied = pd.concat([counting(times), counting(times)[7:8]])
    with pytest.raises(ValueError, match="--aggregate last"):
        read(copied)
    assert values(read(copied, aggregate="last")) == list(range(1, 51))


def test_skip_leaves_out_each_kind_of_invalid_series_in_one_call():
    hours = pd.date_range("2024-01-01", periods=100, freq="h")
    extra_times = {
        "duplicate": hours[5],
        "misaligned": "2024-01-01 07:13",
        "late": "2204-01-01",
        "early": "1024-01-01",
    }
    tables = [counting(hours.insert(9, pd.Timestamp(time)), item=item) for item, time in extra_times.items()]
    panel = read(pd.concat([*tables, counting(hours, item="valid")]), on_error="skip", fill="zero")
    assert contents(panel) == [("valid", hours[0], list(range(1, 101)))]


def test_order_numbers_that_resemble_years_are_not_times():
    table = pd.DataFrame({"Name": [f"#{number}" for number in range(1801, 1821)], "Created at": days(20), "y": 1.5})
    assert next_time(read(table)) == "2024-01-21"
