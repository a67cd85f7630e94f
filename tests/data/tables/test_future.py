"""Known covariates and the future table."""

import numpy as np
import pandas as pd
import pytest

from tests.panels import counting, days, next_time, read


def get_future_values(panel, count, series=0):
    """The first covariate over the steps after a series' end."""
    return panel.covariates.get_values(series, panel.lengths[series] + np.arange(count))[:, 0].tolist()


def make_stores():
    return pd.concat([counting(days(6), store="007", price=1.0), counting(days(5), store="012", price=2.0)])


@pytest.mark.parametrize("ids", [["012", "007", "999"], [12, 7, 999]])
def test_future_table_is_joined_by_id_and_time(ids):
    future = pd.DataFrame({"store": ids, "date": ["2024-01-06", "2024-01-07", "2024-01-07"], "price": [5.0, 6, 7]})
    panel = read(make_stores(), future)
    assert (panel.covariates.names, get_future_values(panel, 1, 0), get_future_values(panel, 1, 1)) == (
        ("price",),
        [6],
        [5],
    )


def test_future_table_is_joined_by_time_alone():
    panel = read(make_stores(), pd.DataFrame({"date": days(4, "2024-01-06"), "price": [5.0, 6, 7, 8]}))
    assert (get_future_values(panel, 2, 0), get_future_values(panel, 2, 1)) == ([6, 7], [5, 6])
    assert panel.covariates.get_values(0, [5])[0, 0] == 1


def test_covariate_of_the_future_table_is_no_target():
    table = pd.DataFrame({"date": days(5), "sales": 3.0, "price": 1.0})
    future = pd.DataFrame({"date": days(1, "2024-01-06"), "sales": np.nan, "price": 2.0})
    panel = read(table, future)
    assert (panel.keys["target"].tolist(), get_future_values(panel, 1)) == (["sales"], [2])


def test_trailing_rows_with_a_blank_target_are_the_future():
    panel = read(pd.DataFrame({"date": days(5), "y": [None, 1, 2, None, None], "price": range(5)}), covariates="price")
    assert (next_time(panel), get_future_values(panel, 2)) == ("2024-01-04", [3, 4])


def test_categories_mean_the_same_in_both_tables():
    table = counting(days(4), weather=["sun", "rain", "sun", "snow"])
    panel = read(table, pd.DataFrame({"date": days(2, "2024-01-05"), "weather": ["Snow", "fog"]}))
    codes = panel.covariates.get_values(0, np.arange(6))[:, 0].astype(int)
    assert np.take(panel.covariates.categories[0], codes).tolist() == ["sun", "rain", "sun", "snow", "snow", "fog"]


def test_none_is_a_category_like_any_other():
    panel = read(
        counting(days(4), advert="none"), pd.DataFrame({"date": days(2, "2024-01-05"), "advert": ["tv", "none"]})
    )
    assert (panel.covariates.categories, get_future_values(panel, 2)) == ((("none", "tv"),), [1, 0])


def test_flag_may_be_written_differently_in_the_future():
    future = pd.DataFrame({"date": days(2, "2024-01-05"), "sale": [True, False]})
    assert get_future_values(read(counting(days(4), sale=[0, 1, 0, 0]), future), 2) == [1, 0]


def test_future_keeps_the_tables_date_format():
    table = counting(days(31).strftime("%d/%m/%Y"), price=1.0)
    assert get_future_values(read(table, pd.DataFrame({"date": ["01/02/2024"], "price": [2.0]})), 1) == [2]


def test_weekends_in_the_future_do_not_reach_business_days():
    table = counting(pd.bdate_range("2024-01-01", periods=14), price=0.0)
    assert get_future_values(read(table, pd.DataFrame({"date": days(5, "2024-01-19"), "price": range(5)})), 3) == [
        0,
        3,
        4,
    ]


@pytest.mark.parametrize("freq", ["h", "D"])
@pytest.mark.parametrize("zone", ["UTC", "Europe/Berlin", None])
def test_future_may_be_in_another_zone(freq, zone):
    times = pd.date_range("2024-07-01", periods=8, freq=freq, tz="Europe/Berlin")
    later = times[5:].tz_convert(zone) if zone else times[5:].tz_localize(None)
    panel = read(counting(times[:5], price=0.0), pd.DataFrame({"date": later, "price": [1, 2, 3]}))
    assert get_future_values(panel, 3) == [1, 2, 3]


def test_without_times_the_future_follows_each_series():
    table = pd.DataFrame({"item": list("aaabb"), "y": 1.5, "price": 0.5})
    panel = read(table, pd.DataFrame({"item": list("baba"), "price": [1, 2, 3, 4]}))
    assert (get_future_values(panel, 2, 0), get_future_values(panel, 2, 1)) == ([2, 4], [1, 3])


@pytest.mark.parametrize(
    ("future", "message"),
    [
        ({"date": ["2024-01-07"] * 2, "price": [1, 2]}, "2024-01-07 recurs in row 1 of the future"),
        ({"date": ["2024-01-07"], "rain": [1]}, "'rain' is in the future table only"),
        ({"date": ["2024-01-07"], "price": ["tbd"]}, "'tbd' in row 0 of the future"),
        ({"date": ["2024-01-07"]}, "no covariate"),
        ({"price": [1.5]}, "no times"),
    ],
)
def test_invalid_future_is_refused(future, message):
    with pytest.raises(ValueError, match=message):
        read(make_stores(), pd.DataFrame(future))


@pytest.mark.parametrize("mark", ["1", "yes"])
def test_blank_in_a_flag_means_no(mark):
    table = counting(days(4), promo=[mark, "", "", mark])
    panel = read(table, pd.DataFrame({"date": days(2, "2024-01-05"), "promo": ["", mark]}))
    assert panel.covariates.get_values(0, range(6)).ravel().tolist() == [1, 0, 0, 1, 0, 1]


def test_percent_signs_in_only_one_table_are_refused():
    table = counting(days(3), discount=["0%", "20%", "10%"])
    with pytest.raises(ValueError, match="'discount' has percent signs in only one"):
        read(table, pd.DataFrame({"date": days(1, "2024-01-04"), "discount": [0.2]}))


def test_category_that_the_history_lacks_is_reported():
    table = counting(days(3), promo=["none", "flyer", "none"])
    with pytest.warns(UserWarning, match=r"'promo' has categories with no history.*: 'flier'"):
        read(table, pd.DataFrame({"date": days(2, "2024-01-04"), "promo": ["flier", "none"]}))


def test_trailing_rows_without_named_covariates_get_a_hint():
    table = counting(days(4), price=[1.5, 2, 2, 3]).assign(y=[1, 2, 3, None])
    assert "--covariates" in read(table).notes[-1]
