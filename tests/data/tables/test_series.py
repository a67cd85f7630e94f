"""Ids, gaps and the span of each series."""

import logging

import numpy as np
import pandas as pd
import pytest

from tests.panels import contents, counting, days, next_time, read, values


def test_columns_with_blanks_on_different_dates_stay_on_one_grid():
    panel = read(pd.DataFrame({"date": days(4), "a": [1, None, 3, 4], "b": [5, 6, 7, None]}))
    assert (values(panel, 0), values(panel, 1)) == ([1, None, 3, 4], [5, 6, 7, None])
    assert next_time(panel, 0) == next_time(panel, 1) == "2024-01-05"


def test_column_that_stopped_long_ago_continues_from_its_own_end():
    with pytest.warns(UserWarning, match="from their own ends: 'b'"):
        panel = read(pd.DataFrame({"date": days(60), "a": 1.0, "b": [2.0] * 20 + [None] * 40}))
    assert (next_time(panel, 0), next_time(panel, 1)) == ("2024-03-01", "2024-01-21")


@pytest.mark.parametrize("kind", [object, "string", "str", "category", int])
def test_shuffled_series_of_unequal_length_with_ids_of_any_type(kind):
    table = pd.concat([counting(days(9), shop=2), counting(days(5, "2024-01-03"), shop=10)])
    table["shop"] = table["shop"].astype(kind)
    assert contents(read(table.sample(frac=1, random_state=0))) == [
        ("2", pd.Timestamp("2024-01-01"), list(range(1, 10))),
        ("10", pd.Timestamp("2024-01-03"), list(range(1, 6))),
    ]


def test_the_minimal_columns_that_make_times_unique_are_the_id():
    index = pd.MultiIndex.from_product([["north", "south"], [7, 8], days(10)], names=["region", "item", "date"])
    table = index.to_frame(index=False).assign(currency="EUR", units=np.random.default_rng(0).integers(4, size=40))
    assert read(table).keys.to_dict("list") == {
        "id": ["north/7", "north/8", "south/7", "south/8"],
        "region": ["north", "north", "south", "south"],
        "item": [7, 8, 7, 8],
        "target": ["units"] * 4,
    }


def test_ids_that_look_missing_or_equal_as_numbers_stay_apart(saved):
    names = ["01", "1", "1.0", "NA", "None", "nan", "null"]
    table = pd.concat([counting(days(3), code=name) for name in names])
    assert sorted(read(saved(table.to_csv(index=False))).keys["id"]) == names


@pytest.mark.parametrize("names", [["007", "b7"], ["1", "2", "web"]])
def test_ids_may_mix_numbers_and_words(saved, names):
    table = pd.concat([counting(days(9), outlet=name).rename(columns={"y": "sales"}) for name in names])
    assert read(saved(table.to_csv(index=False))).keys["id"].tolist() == names


def test_series_with_no_time_in_common_stay_apart():
    table = pd.concat([counting(days(20), store="a"), counting(days(20, "2024-06-01"), store="b")])
    assert read(table).keys["id"].tolist() == ["a", "b"]


def test_units_sold_are_never_an_id():
    table = pd.DataFrame({"date": days(10).repeat(2), "units": [1, 2] * 10})
    with pytest.raises(ValueError, match=r"2024-01-01 in row 0.*again in row 1.*--aggregate"):
        read(table)
    assert values(read(table, aggregate="sum")) == [3] * 10


def test_integers_that_form_regular_series_are_an_id():
    table = pd.DataFrame({"date": days(9).repeat(3), "sales": np.arange(27) + 0.5, "branch": [1, 2, 3] * 9})
    assert read(table).keys["id"].tolist() == ["1", "2", "3"]


def test_remark_beside_a_duplicate_is_no_id():
    with pytest.raises(ValueError, match="comes again"):
        read(counting(days(9).insert(3, "2024-01-03"), note=["ok"] * 3 + ["corrected"] + ["ok"] * 6))


def test_default_targets_leave_out_flags_counters_and_date_components():
    table = pd.DataFrame(
        {"index": range(9), "date": days(9), "month": 1, "open": True, "a": 1.5, "b": 2, "order_id": 7}
    )
    assert read(table).keys["target"].tolist() == ["a", "b"]
    assert read(table.assign(Y=3)).keys["target"].tolist() == ["Y"]


def test_table_with_no_time_is_read_by_row():
    panel = read(pd.DataFrame({"item": list("ababab"), "y": [1.0, 4, 2, 5, 3, 6]}))
    assert (panel.freq, contents(panel)) == (None, [("a", 0, [1, 2, 3]), ("b", 0, [4, 5, 6])])


def test_zero_fills_absent_rows_but_not_blank_cells():
    table = counting(days(5)).drop(1).replace({"y": {4: np.nan}})
    assert values(read(table, fill="zero")) == [1, 0, 3, None, 5]


def test_zero_fill_extends_every_series_to_the_end_of_the_table():
    panel = read(pd.concat([counting(days(30), item="a"), counting(days(2, "2024-01-03"), item="b")]), fill="zero")
    assert values(panel, 1) == [1, 2] + [0] * 26
    assert next_time(panel, 0) == next_time(panel, 1) == "2024-01-31"


def test_invalid_series_is_skipped_and_listed_on_request():
    table = pd.concat([counting(days(9), item="a"), counting(days(9).insert(3, "2024-01-03"), item="b")])
    with pytest.raises(ValueError, match="2024-01-03 for 'b'"):
        read(table)
    with pytest.warns(UserWarning, match="Skipped 1 series: 'b'"):
        assert contents(read(table, on_error="skip")) == [("a", pd.Timestamp("2024-01-01"), list(range(1, 10)))]


def test_summary_is_logged(caplog):
    table = pd.concat([counting(days(40), store="a").drop(3), counting(days(9, "2024-02-01"), store="b")]).assign(
        note="x"
    )
    with caplog.at_level(logging.INFO, "hf_tsfm"):
        read(table)
    assert caplog.messages == [
        "Time: 'date', daily (D), from 2024-01-01 to 2024-02-09; season of 7.",
        "Series: 2, of 'y' by 'store'.",
        "Ignored columns: 'note'.",
        "Gaps: 1 of 49 values are missing, first at 2024-01-04 in 'a' (y).",
    ]
