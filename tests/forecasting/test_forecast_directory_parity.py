"""A directory gives the forecasts of the joined table, or a refusal."""

import numpy as np
import pandas as pd
import pytest

import hf_tsfm
from hf_tsfm.data.tables import TableOptions, partitioned
from hf_tsfm.data.tables.io.parquet_directory import ParquetDirectory

DAYS = pd.date_range("2024-01-01", "2024-03-30")
HOURS = pd.date_range("2024-01-01", "2024-02-02 23:00", freq="h")
WEEKS = pd.date_range("2024-01-03", periods=12, freq="7D")
WEEKLY = {"freq": "W", "aggregate": "sum"}


def make_shops(times=DAYS, names="abc"):
    rows = pd.MultiIndex.from_product([list(names), times], names=["shop", "date"]).to_frame(index=False)
    return rows.assign(sales=np.random.default_rng(0).uniform(1, 9, len(rows)))


def add_to_shops(*others):
    return pd.concat([make_shops(), *others], ignore_index=True)


def write_directory(table, directory, by="shop"):
    directory.mkdir()
    for number, (_, rows) in enumerate(table.groupby(by)):
        rows.to_parquet(directory / f"{number:03d}.parquet", index=False)
    return directory


def forecast(table, tmp_path, by="shop", horizon=7, **options):
    hf_tsfm.forecast_folder(
        write_directory(table, tmp_path / "in", by), tmp_path / "out", horizon, "seasonal-naive", **options
    )
    return pd.read_parquet(tmp_path / "out").sort_values(["id", "target", "timestamp"], ignore_index=True)


def blank_last_rows(table):
    return table.assign(sales=table["sales"].mask((table["shop"] == "c") & (table["date"] > "2024-03-27")))


def make_decimal_commas():
    table = make_shops()
    digits = np.where(table["shop"] == "c", 3, 2)
    return table.assign(sales=[f"{x:.{n}f}".replace(".", ",") for x, n in zip(table["sales"], digits, strict=True)])


def make_promotions(mark=1.0):
    table = make_shops()
    promo = pd.Series(mark, table.index).where((table.index % 5 == 0) & (table["shop"] != "c"))
    return table.assign(promo=promo, sales=table["sales"].mask(table["date"] > "2024-03-23"))


CASES = {
    "working hours": (make_shops(HOURS[(HOURS.hour >= 9) & (HOURS.hour < 17) & (HOURS.day_of_week < 5)]), {}),
    "Monday to Saturday": (make_shops(DAYS[DAYS.day_of_week < 6]), {}),
    "Tuesday to Friday": (make_shops(DAYS[DAYS.day_of_week.isin([1, 2, 3, 4])]), {}),
    "jitter": (make_shops(HOURS + pd.to_timedelta(np.random.default_rng(0).integers(-20, 20, len(HOURS)), "s")), {}),
    "a zone": (make_shops(pd.date_range("2024-03-20", periods=400, freq="h", tz="Europe/Berlin")), {}),
    "step numbers": (make_shops(np.arange(50)), {"time_column": "date"}),
    "a slower series": (add_to_shops(make_shops(WEEKS, "z")), {"on_error": "skip"}),
    "gaps to aggregate": (add_to_shops(make_shops(DAYS[::3][:8], "z")), {"aggregate": "sum"}),
    "a mistyped year": (
        blank_last_rows(add_to_shops(make_shops(DAYS.append(pd.DatetimeIndex(["2034-03-31"])), "z"))),
        {"on_error": "skip"},
    ),
    "a reopened shop": (
        pd.concat(
            [
                make_shops(pd.date_range("2023", "2025"), "a"),
                make_shops(pd.date_range("2023", "2025").delete(slice(50, -1)), "z"),
            ]
        ),
        {},
    ),
    "zeros to the end": (add_to_shops(make_shops(DAYS[5:40:3], "y"), make_shops(DAYS[:2], "z")), {"fill": "zero"}),
    "weekly zeros to the end": (add_to_shops(make_shops(DAYS[5:40:3], "z")), {"fill": "zero", **WEEKLY}),
    "blanks at an end": (blank_last_rows(make_shops()), {}),
    "an unfinished week": (add_to_shops(make_shops(DAYS[:-10], "y"), make_shops(DAYS[:-10:3], "z")), WEEKLY),
    "weekly rows to gather": (add_to_shops(make_shops(WEEKS, "z")), WEEKLY),
    "steps from the first day": (add_to_shops(make_shops(DAYS[1:], "z")), {"freq": "5D", "aggregate": "sum"}),
    "decimal commas": (make_decimal_commas(), {}),
    "a flag": (make_promotions(), {"covariates": "promo"}),
    "events": (make_promotions("flyer"), {"covariates": "promo"}),
    "a pool": (make_shops(DAYS[:30], [f"s{n:02d}" for n in range(30)]), {"calibrate": True, "horizon": 12}),
}


@pytest.mark.parametrize(("table", "options"), CASES.values(), ids=CASES)
def test_a_partition_is_read_as_in_the_joined_table(table, options, tmp_path):
    expected = hf_tsfm.forecast(table, **{"horizon": 7, "model": "seasonal-naive"} | options)
    pd.testing.assert_frame_equal(forecast(table, tmp_path, **options), expected)


def test_a_slower_series_is_refused_though_it_fills_a_partition(tmp_path, monkeypatch):
    monkeypatch.setattr(partitioned, "MAX_PARTITION_VALUES", 100)
    with pytest.raises(ValueError, match=r"003\.parquet: Series 'z' has a row only every 7"):
        forecast(add_to_shops(make_shops(WEEKS, "z")), tmp_path)


@pytest.mark.parametrize("by", [["shop", "item"], ["item", "shop"]])
def test_a_file_for_each_pair_of_ids_gives_both(by, tmp_path):
    table = pd.concat(make_shops(names="abcdefghijklmnopqrst").assign(item=item) for item in ("tea", "milk", "egg"))
    assert forecast(table, tmp_path, by, **WEEKLY)["id"].nunique() == 60


@pytest.mark.parametrize(
    ("alter_rows", "message"),
    [
        (lambda rows: pd.concat([rows, rows.assign(item="egg")]), "also by 'item'.*id_column"),
        (lambda rows: rows.assign(sales="7,29"), r"'7,29' in row 0 of 004\.parquet.*decimal"),
        (lambda rows: rows.assign(promo=2.0), "'promo' is 1 or blank"),
    ],
)
def test_a_partition_that_contradicts_the_sample_is_refused(alter_rows, message, tmp_path, monkeypatch):
    monkeypatch.setattr(partitioned.PartitionedTable, "_select_sample", lambda self, width: np.arange(2))
    table = make_shops(names=[f"s{n:02d}" for n in range(45)]).assign(item="tea", sales="6,369")
    table["promo"] = np.where(table.index % 5, np.nan, 1)
    table = pd.concat([table[table["shop"] != "s04"], alter_rows(table[table["shop"] == "s04"])])
    with pytest.raises(ValueError, match=message):
        forecast(table, tmp_path, covariates="promo", aggregate="sum", on_error="skip")


@pytest.mark.parametrize("max_values", [100, 10**6])
def test_skipped_series_are_listed_though_they_fill_the_sample(max_values, tmp_path, monkeypatch):
    monkeypatch.setattr(partitioned, "MAX_PARTITION_VALUES", max_values)
    table = make_shops(names="abcdef")
    table = pd.concat([table, table[table["shop"] < "e"].groupby("shop").tail(1)])
    assert set(forecast(table, tmp_path, on_error="skip", id_column="shop")["id"]) == {"e", "f"}
    skipped = pd.concat(map(pd.read_csv, sorted((tmp_path / "out").glob("_skipped-*"))))
    assert skipped.to_numpy().tolist() == [[shop, "sales"] for shop in "abcd"]


def test_an_error_counts_rows_within_the_file(tmp_path):
    (tmp_path / "in").mkdir()
    pd.concat([make_shops(), make_shops().tail(1)]).to_parquet(
        tmp_path / "in" / "all.parquet", row_group_size=50, index=False
    )
    with pytest.raises(ValueError, match=r"row 269 of all\.parquet.*row 270 of all\.parquet"):
        hf_tsfm.forecast_folder(tmp_path / "in", tmp_path / "out", 7, "naive")


@pytest.mark.parametrize(("pool", "sizes"), [(0, [1] * 10), (2, [5, 5]), (12, [10])])
def test_a_partitions_size_counts_gaps_and_targets(pool, sizes, tmp_path, monkeypatch):
    monkeypatch.setattr(partitioned, "MAX_PARTITION_VALUES", 1000)
    table = make_shops(DAYS[[0, 1, 2, -1]], "abcdefghij").assign(cost=1.5)
    files = ParquetDirectory(write_directory(table, tmp_path / "in", "date"))
    parts = partitioned.PartitionedTable(files, TableOptions(freq="D", fill="zero"), None).split_ids(10, pool)
    assert [len(part) for part in parts] == sizes


@pytest.mark.parametrize("by", [["shop"], ["year", "shop"]])
def test_ids_in_hive_partitions_keep_their_zeros(by, tmp_path):
    table, options = make_shops(names=["007", "012", "7"]).assign(year=2024), {"id_column": "shop", "target": "sales"}
    table.to_parquet(tmp_path / "in", partition_cols=by, index=False)
    expected = hf_tsfm.forecast(table, 2, "naive", **options).sort_values(["id", "timestamp"], ignore_index=True)
    assert list(expected["id"].unique()) == ["007", "012", "7"]
    hf_tsfm.forecast_folder(tmp_path / "in", tmp_path / "out", 2, "naive", **options)
    for actual in (pd.read_parquet(tmp_path / "out"), hf_tsfm.forecast(tmp_path / "in", 2, "naive", **options)):
        pd.testing.assert_frame_equal(actual.sort_values(["id", "timestamp"], ignore_index=True), expected)
