import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hf_tsfm
from hf_tsfm.data.fingerprint import add_fingerprint, count_fitted_steps
from hf_tsfm.data.tables import TableOptions, read_panel
from tests.evaluation.tables import shops
from tests.tiny import tiny_model

TABLE = shops([200, 200]).drop(columns="price")
FITTED = TABLE[TABLE["date"] <= "2024-05-31"]


def read_table_panel(table):
    return read_panel(table, TableOptions())


def build_daily_panel(values, start=0):
    return read_table_panel(
        pd.DataFrame({"date": pd.date_range("2020-01-01", periods=start + len(values))[start:], "y": values})
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fitted")
    tiny_model("patchtst", provenance=add_fingerprint(None, read_table_panel(FITTED))).save_pretrained(directory)
    return hf_tsfm.load(directory)


CHANGES = {
    "grown": lambda table: table,
    "early rows lost": lambda table: table[table["date"] > "2024-04-01"],
    "nearly all fitted rows lost": lambda table: table[table["date"] > "2024-05-18"],
    "reordered": lambda table: table.sample(frac=1, random_state=0),
    "renamed": lambda table: table.assign(shop=table["shop"].map({"s0": "z", "s1": "a"})).set_axis(
        list("idv"), axis=1
    ),
    "wide": lambda table: table.pivot(index="date", columns="shop", values="y").reset_index(),
    "one series": lambda table: table[table["shop"] == "s1"],
    "float32": lambda table: table.astype({"y": "float32"}),
    "other units": lambda table: table.assign(y=1.8 * table["y"] + 32),
    "negated": lambda table: table.assign(y=-1e-3 * table["y"]),
    "rounded": lambda table: table.assign(y=table["y"].round()),
    "other units, rounded": lambda table: table.assign(y=(table["y"] / 2.54 - 7).round(1)),
    "other units, rounded, early rows lost": lambda table: table[50:].assign(y=(table["y"] * 0.9144).round(1)),
    "last fitted row revised": lambda table: table.assign(y=table["y"] + (table["date"] == "2024-05-31")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_fitted_rows_are_refused_and_the_named_cutoff_is_accepted(model, change):
    table = CHANGES[change](TABLE)
    with pytest.raises(ValueError, match=r"first safe cutoff is 2024-05-31\..*compare"):
        hf_tsfm.backtest(table, 7, model, cutoffs=["2024-05-30", "2024-06-30"])
    assert hf_tsfm.backtest(table, 7, model, cutoffs="2024-05-31").scores["points"].min() >= 7


@pytest.mark.parametrize("last", ["2024-05-31", "2024-03-15"])
def test_the_fitted_table_and_its_first_part_are_refused(model, last):
    with pytest.raises(ValueError, match=r"first safe cutoff is 2024-05-31\. Wait for more rows"):
        hf_tsfm.backtest(TABLE[TABLE["date"] <= last], 7, model)


def test_other_series_under_the_same_names_and_dates_are_accepted(model):
    assert hf_tsfm.backtest(shops([200, 200], seed=1), 7, model, windows=20).scores["windows"][0] == 40


KINDS = {
    "noise": lambda random, size: random.normal(size=size),
    "gappy": lambda random, size: np.where(np.arange(size) % 5 == 3, np.nan, random.normal(size=size)),
    "high level": lambda random, size: 1e9 + random.normal(size=size),
    "intermittent": lambda random, size: random.poisson(0.3, size).astype(float),
}


@given(st.sampled_from(list(KINDS)), st.integers(0, 10**6), st.integers(100, 900), st.floats(0, 0.5))
def test_the_end_of_a_fit_is_found_exactly(kind, seed, end, lost):
    values, start = KINDS[kind](np.random.default_rng(seed), 1_000), int(lost * end) // 5 * 5
    provenance = add_fingerprint(None, build_daily_panel(values), np.array([end]))
    assert count_fitted_steps(provenance, build_daily_panel(values[start:], start)).tolist() == [end - start]


@pytest.mark.parametrize("values", [np.tile(np.arange(7.0), 40), np.sqrt(np.arange(20.0))], ids=["repeating", "short"])
def test_repeating_and_short_series_are_fitted_only_up_to_the_fits_end(values):
    half = len(values) // 2
    assert count_fitted_steps(
        add_fingerprint(None, build_daily_panel(values[:half])), build_daily_panel(values)
    ).tolist() == [half]


@given(st.sampled_from(list(KINDS)), st.integers(0, 10**6), st.integers(200, 900), st.sampled_from([0.3048, 6, -1e3]))
def test_the_end_of_a_fit_is_found_in_other_units(kind, seed, end, factor):
    values = KINDS[kind](np.random.default_rng(seed), 1_000)
    provenance = add_fingerprint(None, build_daily_panel(values), np.array([end]))
    assert count_fitted_steps(provenance, build_daily_panel((factor * (values + 17)).round(4))).tolist() == [end]


def test_a_fit_on_rounded_values_is_found_in_the_exact_ones():
    values = np.random.default_rng(0).normal(20, 5, 300)
    assert count_fitted_steps(
        add_fingerprint(None, build_daily_panel(values[:200].round())), build_daily_panel(values)
    ).tolist() == [200]


@pytest.mark.parametrize("level", [3, 30, 3_000])
def test_counts_with_the_same_season_and_promotions_do_not_match(level):
    def read_counts(seed):
        rate = level * (2 + np.sin(np.arange(200) * 2 * np.pi / 7)) * np.where(np.arange(200) % 31, 1, 20)
        counts = pd.DataFrame(np.random.default_rng(seed).poisson(rate, (300, 200)).T.astype(float)).add_prefix("p")
        return read_table_panel(counts.assign(date=pd.date_range("2024-01-01", periods=200)))

    assert not count_fitted_steps(add_fingerprint(None, read_counts(0)), read_counts(1)).any()


def test_sparse_counts_of_other_products_do_not_match_by_chance():
    def read_products(seed):
        counts = pd.DataFrame(np.random.default_rng(seed).poisson(0.3, (200, 1_000)).astype(float)).add_prefix("p")
        return read_table_panel(counts.assign(date=pd.date_range("2024-01-01", periods=200)))

    provenance = add_fingerprint(None, read_products(0))
    assert (count_fitted_steps(provenance, read_products(0)) == 200).all()
    assert not count_fitted_steps(provenance, read_products(1)).any()


def test_any_one_of_very_many_series_is_recognised():
    count, days = 20_000, pd.date_range("2024-01-01", periods=36)
    values = np.random.default_rng(0).normal(size=count * 36)
    table = pd.DataFrame({"id": np.arange(count).repeat(36), "date": np.tile(days, count), "y": values})
    panel, ends = read_panel(table, TableOptions(id_column="id")), np.arange(count) % 25 + 10
    provenance = add_fingerprint(None, panel, ends)
    assert (count_fitted_steps(provenance, panel) == ends).all() and len(json.dumps(provenance)) < 33 * count + 260_000


def test_provenance_keeps_earlier_fits_and_holds_no_name_or_value():
    first = add_fingerprint({"corpus": "public"}, read_table_panel(FITTED.replace({"s0": "acme_payroll"})))
    second = add_fingerprint(first, read_table_panel(shops(seed=1)))
    assert second["corpus"] == "public" and count_fitted_steps(second, read_table_panel(TABLE)).tolist() == [152, 152]
    assert [set(record) for record in second["fingerprints"]] == [
        {"version", "long", "short", "unitless", "sketches"}
    ] * 2
    assert not any(text in json.dumps(second) for text in ("acme_payroll", "2024-", "."))


def test_a_saved_fingerprint_stays_readable_and_a_newer_one_is_refused():
    saved = {"version": 1, "long": "4inSeytHubcBAAAAEj4VT6BfW8IAAAAA", "short": "T54ai1JK/nsZAAAAL+wWfOQluv8AAAAA"}
    assert count_fitted_steps({"fingerprints": [saved]}, build_daily_panel(np.arange(60.0) ** 2)).tolist() == [33]
    with pytest.raises(ValueError, match="Upgrade hf_tsfm"):
        count_fitted_steps({"fingerprints": [saved | {"version": 3}]}, build_daily_panel(np.arange(60.0)))
