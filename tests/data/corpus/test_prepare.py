import datasets
import numpy as np
import pandas as pd
import pytest

from hf_tsfm.data.corpus.catalog import open_corpus
from hf_tsfm.data.corpus.mixture import plan_mixture
from hf_tsfm.data.corpus.prepare import prepare
from hf_tsfm.data.corpus.settings import DataSettings
from hf_tsfm.data.corpus.validation_windows import build_validation_sources
from hf_tsfm.data.windows import Window
from hf_tsfm_cli.app import main

SALES = """shop,day,units
north,2024-01-01,1
north,2024-01-02,2
north,2024-01-04,4
south,2024-01-02,5
south,2024-01-03,6
"""


@pytest.fixture
def sales(tmp_path):
    path = tmp_path / "shop sales.csv"
    path.write_text(SALES)
    return path


def run_prepare(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["prepare", *map(str, arguments)])
    return stop.value.code


def test_a_table_becomes_a_subset_in_lotsas_layout(sales, tmp_path):
    assert run_prepare(sales, "--output_dir", tmp_path / "corpus") == 0
    rows = datasets.load_from_disk(tmp_path / "corpus" / "shop_sales").to_dict()
    assert rows["item_id"] == ["north/units", "south/units"] and rows["freq"] == ["D", "D"]
    assert rows["start"] == [pd.Timestamp("2024-01-01"), pd.Timestamp("2024-01-02")]
    np.testing.assert_equal(rows["target"], [[1, 2, np.nan, 4], [5, 6]])


def test_prepared_data_streams_back_and_is_private_whatever_its_name(tmp_path):
    times = pd.date_range("2024-03-30", periods=100, freq="h", tz="Europe/Berlin")
    prepare(pd.DataFrame({"time": times, "load": 1e10 + np.arange(100)}), tmp_path, name="hospital")
    (held_out,) = build_validation_sources(plan_mixture(DataSettings(data_root=tmp_path)), Window(8, 1), 20)
    assert held_out.season_length == 24 and (np.diff(held_out.windows.values) == 1).all()
    assert open_corpus(str(tmp_path)).subsets[0].label.startswith("sha256:")


def test_a_table_without_times_is_taken_by_row(tmp_path):
    prepare(pd.DataFrame({"y": np.sin(np.arange(50))}), tmp_path, name="rows")
    assert (
        build_validation_sources(plan_mixture(DataSettings(data_root=tmp_path)), Window(8, 1), 5)[0].season_length == 1
    )


def test_a_subset_is_replaced_only_on_request_and_only_by_a_good_table(sales, tmp_path, capsys):
    corpus = tmp_path / "corpus"
    assert run_prepare(sales, "-o", corpus) == 0
    first = open_corpus(str(corpus))
    assert run_prepare(sales, "-o", corpus, "--fill", "zero") == 2 and "--overwrite" in capsys.readouterr().err
    assert run_prepare(sales, "-o", corpus, "--target", "price", "--overwrite") == 2
    assert open_corpus(str(corpus)) == first
    assert run_prepare(sales, "-o", corpus, "--fill", "zero", "--overwrite") == 0
    assert datasets.load_from_disk(corpus / "shop_sales")[0]["target"] == [1, 2, 0, 4]
    assert [entry.name for entry in corpus.iterdir()] == ["shop_sales"]


def test_other_directories_are_never_written_over(sales, tmp_path, capsys):
    (tmp_path / "photos").mkdir()
    for flags, message in [
        (["--name", "photos", "--overwrite"], "not written by prepare"),
        (["--name", "../up"], "cannot name a subset"),
        ([sales], "the same subset"),
    ]:
        assert run_prepare(sales, *flags, "-o", tmp_path) == 2 and message in capsys.readouterr().err


def test_options_of_forecasting_are_refused(sales, tmp_path):
    assert run_prepare(sales, "-o", tmp_path, "--device", "cpu") == 2
    with pytest.raises(ValueError, match="no option 'holidays'"):
        prepare(sales, tmp_path, holidays="US")


@pytest.mark.parametrize("multivariate", [False, True])
def test_covariates_and_related_targets_are_stored_with_their_series(tmp_path, multivariate):
    table = pd.DataFrame({"shop": [*"aaabb"], "day": pd.to_datetime([0, 1, 2, 1, 2], unit="D")})
    table = table.assign(units=[1, 2, 3, 4, 5], returns=[None, 1, 0, 2, 3], price=[9, 8, 7, 6, 5], sky=[*"xyzzx"])
    options = {"target": ["units", "returns"], "covariates": "price", "past_covariates": "sky", "id_column": "shop"}
    rows = datasets.load_from_disk(prepare(table, tmp_path, "shops", multivariate=multivariate, **options)).to_dict()
    if multivariate:
        np.testing.assert_equal(rows["target"], [[[1, 2, 3], [np.nan, 1, 0]], [[4, 5], [2, 3]]])
        assert rows["feat_dynamic_real"] == [[[9, 8, 7]], [[6, 5]]]
        assert rows["past_feat_dynamic_real"] == [[[0, 1, 0], [0, 0, 1]], [[0, 0], [1, 0]]]
    else:
        assert rows["target"] == [[1, 2, 3], [1, 0], [4, 5], [2, 3]]
        assert rows["feat_dynamic_real"] == [[[9, 8, 7]], [[8, 7]], [[6, 5]], [[6, 5]]]
