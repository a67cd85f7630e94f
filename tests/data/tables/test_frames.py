"""In-memory frames, with one row per time or one list per series."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from datasets import Dataset

from hf_tsfm.utils.messages import TsfmWarning
from tests.data.tables.sample_tables import make_store_sales
from tests.panels import contents, next_time, read, values

CONVERTERS = {
    "indexed": lambda table: table.set_index(["store", "date"]),
    "objects": lambda table: table.astype(object),
    "reversed": lambda table: table[::-1],
    "polars": pl.from_pandas,
    "lazy": lambda table: pl.from_pandas(table).lazy(),
    "arrow": pa.table,
}


@pytest.mark.parametrize("name", CONVERTERS)
def test_frames_give_equal_series(name):
    table, expected = make_store_sales()
    assert contents(read(CONVERTERS[name](table))) == expected


def test_dataset_keeps_its_selection():
    table, expected = make_store_sales()
    assert contents(read(Dataset.from_pandas(table).select(range(20, 60)))) == expected[1:]


@pytest.mark.parametrize("convert", [Dataset.from_dict, pl.DataFrame, pd.DataFrame])
def test_lists_of_timestamps_and_values(convert):
    table, expected = make_store_sales()
    table = table.rename(columns={"store": "id", "date": "timestamp"})
    lists = pl.from_pandas(table).group_by("id", maintain_order=True).agg("timestamp", "sales")
    assert contents(read(convert(lists.to_dict(as_series=False)))) == expected


@pytest.mark.parametrize(
    ("freq", "start", "first_forecast"),
    [
        ("H", "2024-01-01 22:00", "2024-01-02 01:00:00"),
        ("15T", "2024-01-01", "2024-01-01 00:45:00"),
        ("4S", "2024-01-01", "2024-01-01 00:00:12"),
        ("D", "2024-02-27", "2024-03-01"),
        ("B", "2024-01-04", "2024-01-09"),
        ("W-SUN", "2024-01-07", "2024-01-28"),
        ("M", "2024-01-31", "2024-04-30"),
        ("M", "2024-01-01", "2024-04-01"),
        ("MS", "2024-01-01", "2024-04-01"),
        ("Q-DEC", "2023-03-31", "2023-12-31"),
        ("A-DEC", "1750-12-31", "1753-12-31"),
    ],
)
def test_start_and_frequency_alias(freq, start, first_forecast):
    columns = {"item_id": ["a", "b"], "start": [pd.Timestamp(start)] * 2, "freq": [freq] * 2}
    panel = read(Dataset.from_dict(columns | {"target": [[1, None, 3], [4, 5, 6, 7]], "feat_static_cat": [[0], [1]]}))
    assert [values(panel, 0), values(panel, 1)] == [[1, None, 3], [4, 5, 6, 7]]
    assert (panel.keys["id"].tolist(), next_time(panel)) == (["a", "b"], first_forecast)


def test_multivariate_target_gives_one_series_per_variate():
    row = {"item_id": "a", "start": pd.Timestamp("2024-01-01"), "freq": "D", "target": [[1, 2, 3], [4, 5, 6]]}
    dataset = Dataset.from_list([row | {"past_feat_dynamic_real": [[7, 8, 9]]}])
    panel = read(dataset)
    assert (panel.keys["target"].tolist(), panel.values.tolist()) == (["target_0", "target_1"], [1, 2, 3, 4, 5, 6])
    panel = read(dataset, past_covariates="past_feat_dynamic_real_0")
    assert (len(panel), panel.past_covariates.values.ravel().tolist()) == (2, [7, 8, 9])


def test_freq_advice_for_lists_without_a_frequency(saved):
    path = saved('{"start": "2024-01-01", "target": [1, 2, 3]}\n{"start": "2024-01-02", "target": [4, 5.5]}\n')
    with pytest.raises(ValueError, match="needs one frequency"):
        read(path)
    panel = read(path, freq="D")
    assert [values(panel, 0), values(panel, 1), next_time(panel, 1)] == [[1, 2, 3], [4, 5.5], "2024-01-04"]


def test_other_lists_are_not_exploded_unless_named():
    table, expected = make_store_sales()
    with pytest.warns(TsfmWarning, match="'tags'.*name it in target"):
        assert contents(read(table.assign(tags=[[1, 2]] * len(table)))) == expected
    assert values(read(pa.table({"id": ["a"], "sales": [[5, 6, 8]]}), target="sales")) == [5, 6, 8]


def test_lists_of_different_lengths_raise():
    timestamps = [list(pd.date_range("2024-01-01", periods=3))]
    with pytest.raises(ValueError, match="'sales' and 'timestamp' differ in length in row 0"):
        read(pa.table({"id": ["a"], "timestamp": timestamps, "sales": [[1, 2]]}), target="sales")
