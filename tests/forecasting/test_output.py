"""Output paths, and the writing of tables."""

import errno
import io
import resource
import signal
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hf_tsfm
from hf_tsfm.forecasting.output import TABLE_SUFFIXES, validate_output_path, write_csv, write_table
from hf_tsfm.utils.files import atomic_write

IDS = ["007", "=1+1", "{=A1}", "+cmd", "@sum", "-x", " =2", "-5", "http://example.org", "Zürich"]


@pytest.fixture
def frame():
    times = pd.date_range("2024-03-31", periods=len(IDS), freq="h", tz="Europe/Berlin", unit="us")
    return pd.DataFrame({"id": IDS, "timestamp": times, "forecast": np.random.default_rng(0).normal(size=len(IDS))})


def test_parquet_keeps_everything(frame, tmp_path):
    write_table(frame, tmp_path / "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), frame)


@pytest.mark.parametrize("name", ["out.csv", "OUT.CSV", "out.csv.gz"])
def test_csv_keeps_zeros_digits_and_offsets_and_escapes_formulas(frame, tmp_path, name):
    write_table(frame.rename(columns={"id": "=id"}), tmp_path / name)
    result = pd.read_csv(tmp_path / name, dtype=str)
    assert list(result["'=id"]) == ["007", "'=1+1", "{=A1}", "'+cmd", "'@sum", "'-x", "' =2", *IDS[-3:]]
    assert list(result["timestamp"][1:3]) == ["2024-03-31 01:00:00+01:00", "2024-03-31 03:00:00+02:00"]
    assert [float(text) for text in result["forecast"]] == list(frame["forecast"])


def test_excel_cells_of_text_are_text(frame, tmp_path):
    write_table(frame, tmp_path / "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"][1:]
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in cells] == [(text, "s", None) for text in IDS]


@pytest.mark.parametrize("dtype", ["int64", "uint64", "Int64", "category", "object", "decimal"])
def test_excel_keeps_every_digit_of_a_long_id(tmp_path, dtype):
    ids = [2**53 + 1, 2**63 - 1]
    column = pd.Series(map(Decimal, ids)) if dtype == "decimal" else pd.Series(ids, dtype=dtype)
    write_table(pd.DataFrame({"account": column, "store": [7, 8]}), tmp_path / "out.xlsx")
    rows = list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.values)[1:]
    assert rows == [(str(ids[0]), 7), (str(ids[1]), 8)]


@pytest.mark.parametrize("suffix", [*TABLE_SUFFIXES, ".png", ".svg", ".pdf"])
def test_a_write_that_runs_out_of_space_names_the_file_and_keeps_the_old_one(tmp_path, suffix):
    path, argument = tmp_path / f"out{suffix}", "output" if suffix in TABLE_SUFFIXES else "plot"
    path.write_text("old")
    table = pd.DataFrame({"y": np.random.default_rng(0).normal(size=30)})
    # Import the writer and build the font cache before writes are limited.
    hf_tsfm.forecast(table, 2, "naive", **{argument: tmp_path / f"first{suffix}"})
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with pytest.raises(OSError, match=rf"Cannot write .*out\{suffix}: File too large") as raised:
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
            hf_tsfm.forecast(table, 200, "naive", **{argument: path})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
    assert raised.value.errno == errno.EFBIG
    assert path.read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2


@given(st.lists(st.text('a0,"\n;é ', max_size=6), min_size=1, max_size=4))
def test_any_plain_text_survives_csv(ids):
    stream = io.BytesIO()
    write_csv(pd.DataFrame({"id": ids, "forecast": 1.5}), stream)
    assert list(pd.read_csv(io.BytesIO(stream.getvalue()), dtype=str, keep_default_na=False)["id"]) == ids


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_replaced_file_stays_private(frame, tmp_path):
    path = tmp_path / "out.csv"
    path.touch(mode=0o600)
    write_table(frame, path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_an_input_is_recognised_under_any_name(tmp_path, monkeypatch):
    source = tmp_path / "in.csv"
    source.write_text("y\n1\n")
    (tmp_path / "soft.csv").symlink_to(source)
    (tmp_path / "hard.csv").hardlink_to(source)
    monkeypatch.chdir(tmp_path)
    for name in ("in.csv", "soft.csv", "hard.csv"):
        with pytest.raises(ValueError, match="is an input"):
            validate_output_path(name, TABLE_SUFFIXES, inputs=[None, source])
    with source.open() as redirected, pytest.raises(ValueError, match="is an input"):
        monkeypatch.setattr("sys.stdin", redirected)
        validate_output_path(source, TABLE_SUFFIXES, inputs=["-"])


@pytest.mark.parametrize(
    ("name", "message"), [("", "is a directory"), ("a.doc", r"\.parquet"), ("no/a.csv", "no directory")]
)
def test_unusable_paths_are_refused(tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        validate_output_path(tmp_path / name, TABLE_SUFFIXES)


def test_more_rows_than_a_sheet_holds_are_refused(tmp_path):
    with pytest.raises(ValueError, match="do not fit in a sheet"):
        write_table(pd.DataFrame({"forecast": np.zeros(2**20)}), tmp_path / "out.xlsx")
    assert not list(tmp_path.iterdir())
