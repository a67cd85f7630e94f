"""Aggregation of events, incomplete periods, and `fill="zero"`."""

import numpy as np
import pandas as pd
import pytest

from tests.panels import contents, counting, days, next_time, read, values

WEEKLY = {"freq": "W", "aggregate": "sum"}


def make_events(seed, counts, start="2024-01-01", end="2024-02-12", id_name="store"):
    """Return sales of one unit at unique random times, `counts[store]` for each store."""
    rng, start = np.random.default_rng(seed), pd.Timestamp(start)
    seconds = rng.choice(int((pd.Timestamp(end) - start).total_seconds()), sum(counts.values()), replace=False)
    stores = np.repeat(list(counts), list(counts.values()))
    return pd.DataFrame({"time": start + pd.to_timedelta(seconds, "s"), id_name: stores, "units": 1.0})


def sum_weekly(events):
    return events.groupby(["store", pd.Grouper(key="time", freq="W")])["units"].sum().unstack(fill_value=0)


@pytest.mark.parametrize("seed", range(10))
def test_weeks_that_run_through_sunday_night_are_kept_for_every_store(seed):
    events = make_events(seed, {"large": 5000, "small": 150, "tiny": 100})
    panel = read(events, **WEEKLY)
    assert [series for _, _, series in contents(panel)] == sum_weekly(events).to_numpy().tolist()


@pytest.mark.parametrize("seed", range(5))
def test_incomplete_first_and_last_weeks_are_dropped_for_every_store(seed):
    events = make_events(seed, {"a": 900, "b": 200}, start="2024-01-03", end="2024-02-10")
    with pytest.warns(UserWarning, match="4 incomplete first or last period"):
        panel = read(events, **WEEKLY)
    assert [series for _, _, series in contents(panel)] == sum_weekly(events).to_numpy()[:, 1:-1].tolist()


def test_incomplete_first_month_is_dropped():
    table = pd.DataFrame({"date": pd.date_range("2024-01-30", "2024-03-31"), "y": 10.0})
    assert contents(read(table, freq="MS", aggregate="sum")) == [("", pd.Timestamp("2024-02-01"), [290, 310])]


def test_regular_series_that_starts_and_stops_within_periods_loses_only_those():
    table = pd.concat([counting(days(35), meter="a"), counting(days(22, "2024-01-04"), meter="b")]).assign(y=1.0)
    assert [series for _, _, series in contents(read(table, **WEEKLY))] == [[7] * 5, [7, 7, None]]


def test_table_with_no_complete_period_is_refused_and_a_shorter_freq_works():
    with pytest.raises(ValueError, match=r"no complete period.*shorter freq"):
        read(counting(days(14)), freq="MS", aggregate="sum")
    assert values(read(counting(days(14)), **WEEKLY)) == [28, 77]


@pytest.mark.parametrize("id_name", ["store", "filiale"])
@pytest.mark.parametrize("collision_count", [0, 3])
def test_event_ids_do_not_depend_on_chance_collisions(id_name, collision_count):
    events = make_events(0, {"a": 300, "b": 200}, id_name=id_name).assign(payment_status=["paid", "open"] * 250)
    events.loc[300 : 299 + collision_count, "time"] = events["time"][:collision_count].to_numpy()
    assert [(name, sum(series)) for name, _, series in contents(read(events, **WEEKLY))] == [("a", 300), ("b", 200)]
    assert [sum(series) for _, _, series in contents(read(events, id_column=[], **WEEKLY))] == [500]


def test_ambiguous_event_ids_are_refused_and_id_column_settles_them():
    events = make_events(0, {"a": 300, "b": 200}, id_name="filiale").assign(kanal=["web", "app"] * 250)
    with pytest.raises(ValueError, match=r"'filiale', 'kanal' may identify a series.*id_column"):
        read(events, **WEEKLY)
    assert read(events, id_column="kanal", **WEEKLY).keys["id"].tolist() == ["app", "web"]


def test_label_beside_regular_readings_is_not_an_id():
    table = counting(pd.date_range("2024-01-01", periods=72, freq="h"), sky=["sun", "rain", "rain"] * 24)
    assert values(read(table, freq="D", aggregate="mean")) == [12.5, 36.5, 60.5]


def test_zero_fill_keeps_an_item_that_is_new_in_the_incomplete_last_week():
    table = pd.concat([counting(days(17), item="old"), counting(days(1, "2024-01-16"), item="new")])
    panel = read(table, fill="zero", **WEEKLY)
    assert (values(panel, 0), next_time(panel, 0), next_time(panel, 1)) == ([0], "2024-01-21", "2024-01-21")


def test_zero_fill_stops_at_the_last_value_and_not_at_future_rows():
    future_rows = counting(days(2, "2024-01-11"), item="a").assign(y=np.nan)
    panel = read(pd.concat([counting(days(10), item="a"), future_rows, counting(days(2), item="b")]), fill="zero")
    assert (values(panel, 1), next_time(panel, 0)) == ([1, 2] + [0] * 8, "2024-01-11")


def make_promoted_sales(promotion_keys, rate):
    """Return sales with their zeros. The promotion depends on the date and on the columns `promotion_keys`."""
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([list("abcdefgh"), list("stuvwxyz"), days(60)], names=["store", "item", "date"])
    table = index.to_frame(index=False)
    groups = table.groupby([*promotion_keys, "date"]).ngroup()
    table["promo"] = (rng.random(groups.max() + 1) < 0.2)[groups] * 1.0
    return table.assign(y=rng.poisson(rate * (1 + 3 * table["promo"])) + (table["date"] == "2024-01-01"))


@pytest.mark.parametrize("promotion_keys", [[], ["store"], ["item"]])
def test_zero_filled_steps_take_a_shared_covariate_from_other_series(promotion_keys):
    table = make_promoted_sales(promotion_keys, rate=1.2)
    panel = read(table[table["y"] > 0], fill="zero", covariates="promo")
    np.testing.assert_array_equal(panel.values, table["y"])
    np.testing.assert_array_equal(
        panel.covariates.get_values(np.arange(64)[:, None], np.arange(60)).ravel(), table["promo"]
    )


def test_unknown_covariate_of_zero_filled_steps_is_refused_and_the_future_table_supplies_it():
    table = make_promoted_sales(["store", "item"], rate=0.4)
    with pytest.raises(ValueError, match=r"'promo' is unknown.*past values.*future table"):
        read(table[table["y"] > 0], fill="zero", covariates="promo")
    panel = read(table[table["y"] > 0], table.drop(columns="y"), fill="zero")
    np.testing.assert_array_equal(
        panel.covariates.get_values(np.arange(64)[:, None], np.arange(60)).ravel(), table["promo"]
    )


def test_rare_zero_filled_step_does_not_inherit_the_previous_promotion():
    table = counting(days(30), promo=[0, 0, 0, 0, 1] * 6).drop(10)
    with pytest.warns(UserWarning, match="at 1 zero-filled"):
        assert read(table, fill="zero", covariates="promo").covariates.get_values(0, [9, 10]).ravel().tolist() == [
            1,
            0,
        ]


@pytest.mark.parametrize("promotion_fraction", [0.2, 0.7])
@pytest.mark.parametrize("rate", [2, 5])
def test_zero_fill_keeps_the_promotion_lift_or_refuses(promotion_fraction, rate):
    rng = np.random.default_rng(0)
    promo = rng.random(2000) < promotion_fraction
    table = counting(days(2000), promo=promo * 1.0).assign(y=rng.poisson(rate * (1 + 3 * promo)))
    if rate == 2:
        with pytest.raises(ValueError, match="'promo' is unknown"):
            read(table[table["y"] > 0], fill="zero", covariates="promo")
    else:
        with pytest.warns(UserWarning, match="Estimated the covariate 'promo'"):
            panel = read(table[table["y"] > 0], fill="zero", covariates="promo")
        np.testing.assert_array_equal(panel.covariates.values[:, 0], promo)
