"""Containers, compression limits, encodings and delimiters."""

import gzip
import io
import json
import lzma
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import xlwt
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_tsfm.utils.messages import TsfmWarning
from tests.data.tables.sample_tables import make_daily_csv, make_store_sales
from tests.panels import contents, counting, days, read, values

NUMBER_FORMATS = {
    "plain": lambda number: f"{number:.2f}",
    "comma": lambda number: f"{number:.2f}".replace(".", ","),
    "thousands": lambda number: f"{number:,.2f}",
    "german": lambda number: f"{number:,.2f} €".translate(str.maketrans(",.", ".,")),
    "french": lambda number: f"{number:,.2f}".translate(str.maketrans(",.", "\u00a0,")),
    "accounting": lambda number: f"${number:,.2f}" if number >= 0 else f"(${-number:,.2f})",
    "percent": lambda number: f"{100 * number:.0f}%",
}
DATE_FORMATS = [
    *("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%Y%m%d"),
    *("%d %b %Y", "%B %d, %Y", "%a %d-%b-%y", "%G-W%V-%u"),
]


@pytest.mark.filterwarnings("ignore:Guessed the encoding")
@settings(max_examples=25)
@given(
    seed=st.integers(0, 99),
    number_format=st.sampled_from(list(NUMBER_FORMATS)),
    date_format=st.sampled_from(DATE_FORMATS),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    layout=st.sampled_from(["long", "shuffled", "indexed", "pivoted"]),
    extras=st.sets(st.sampled_from(["title", "footer", "blank row", "blank column", "upper"])),
)
def test_result_is_independent_of_csv_formatting(
    tmp_path_factory, seed, number_format, date_format, delimiter, encoding, newline, layout, extras
):
    table, expected = make_store_sales(seed)
    table = table.assign(date=table["date"].dt.strftime(date_format))
    table = table.assign(sales=table["sales"].map(NUMBER_FORMATS[number_format]))
    if layout == "pivoted":
        table = table.pivot(index="store", columns="date", values="sales")[table["date"].unique()].reset_index()
    if layout == "shuffled":
        table = table.sample(frac=1, random_state=seed)
    if "upper" in extras:
        table = table.rename(columns=str.upper)
    if "blank column" in extras:
        table = table.assign(**{"": ""})
    lines = table.to_csv(sep=delimiter, index=layout == "indexed").splitlines()
    lines[2:2] = [""] * ("blank row" in extras)
    lines = ["Sales by store", ""] * ("title" in extras) + lines + ["", "Source: head office"] * ("footer" in extras)
    path = tmp_path_factory.mktemp("csv") / "table.csv"
    path.write_bytes(newline.join(lines).encode(encoding))
    assert contents(read(path)) == expected


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_workbook(path, sheets):
    with pd.ExcelWriter(path) as writer:
        for name, table in sheets.items():
            table.to_excel(writer, sheet_name=name, index=False)
    return path


def write_xls(table, path):
    workbook, date_style = xlwt.Workbook(), xlwt.easyxf(num_format_str="YYYY-MM-DD")
    sheet = workbook.add_sheet("Sales")
    for row, cells in enumerate([table.columns, *table.itertuples(index=False)]):
        for column, cell in enumerate(cells):
            sheet.write(row, column, cell, date_style if column == 1 else xlwt.XFStyle())
    workbook.save(path)


def write_csv(table, path):
    table.to_csv(path, index=False)


def write_wrapped_json(table, path):
    records = json.loads(table.to_json(orient="records", date_format="iso"))
    path.write_text(json.dumps({"count": len(records), "links": [], "observations": records}, indent=2))


WRITERS = {
    **dict.fromkeys(["t.csv.gz", "t.csv.zip", "t.csv.xz", "t.csv.bz2", "t.csv.tar.gz", "text.xlsx"], write_csv),
    "t.csv.zst": lambda table, path: path.write_bytes(pa.compress(table.to_csv().encode(), "zstd", asbytes=True)),
    "tabs.xls": lambda table, path: table.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "t.parquet": lambda table, path: table.to_parquet(path),
    "indexed.parquet": lambda table, path: table.set_index(["store", "date"]).to_parquet(path),
    "partitioned": lambda table, path: table.to_parquet(path, partition_cols=["store"]),
    "t.feather": lambda table, path: table.to_feather(path),
    "stream.arrow": lambda table, path: pl.from_pandas(table).write_ipc_stream(path),
    "t.xlsx": lambda table, path: table.to_excel(path, index=False),
    "merged_ids.xlsx": lambda table, path: table.set_index(["store", "date"]).to_excel(path),
    "t.ods": lambda table, path: table.to_excel(path, index=False, engine="odf"),
    "t.xls": write_xls,
    "t.jsonl.gz": lambda table, path: table.to_json(path, orient="records", lines=True, date_format="iso"),
    "records.json": lambda table, path: table.to_json(path, orient="records", date_format="iso", indent=2),
    "columns.json": lambda table, path: table.to_json(path, date_format="iso"),
    "split.json": lambda table, path: table.to_json(path, orient="split", date_format="iso"),
    "wrapped.json": write_wrapped_json,
    "macos.zip": lambda table, path: write_zip(
        path, {"d/": "", "d/.DS_Store": "\0\1", "d/t.csv": table.to_csv(), "__MACOSX/d/._t.csv": "\0\5"}
    ),
}


@pytest.mark.filterwarnings("error::hf_tsfm.utils.messages.TsfmWarning")
@pytest.mark.parametrize("name", WRITERS)
def test_containers_give_equal_series(tmp_path, name):
    table, expected = make_store_sales()
    WRITERS[name](table, tmp_path / name)
    assert contents(read(tmp_path / name)) == expected


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_standard_input(monkeypatch, compress):
    table, expected = make_store_sales()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(compress(table.to_csv(index=False).encode()))))
    assert contents(read("-")) == expected


def test_one_sheet_per_store_gives_one_series_each(tmp_path):
    table, expected = make_store_sales()
    sheets = {store: rows.drop(columns="store") for store, rows in table.groupby("store")}
    path = write_workbook(tmp_path / "t.xlsx", {"Cover": pd.DataFrame({"About": ["Sales by store"]}), **sheets})
    with pytest.warns(TsfmWarning, match="but not 'Cover'"):
        assert contents(read(path)) == expected


def test_sheets_or_archive_members_of_consecutive_periods_are_joined(tmp_path):
    table, expected = make_store_sales()
    parts = {"early": table[table["date"] < "2024-01-12"], "late": table[table["date"] >= "2024-01-12"]}
    assert contents(read(write_workbook(tmp_path / "t.xlsx", parts))) == expected
    members = {"Metadata.csv": "code,note\nA,b\n"} | {name: part.to_csv(index=False) for name, part in parts.items()}
    with pytest.warns(TsfmWarning, match="but not 'Metadata.csv'"):
        assert contents(read(write_zip(tmp_path / "t.zip", members))) == expected


def test_formula_errors_follow_the_rules_for_text(tmp_path):
    path = tmp_path / "t.xlsx"
    counting(days(5)).assign(y=[1.234, "#DIV/0!", 987, "#N/A", 5]).to_excel(path, index=False, engine="openpyxl")
    with pytest.raises(ValueError, match=r"'#DIV/0!' in row 3.*na_values"):
        read(path)
    assert values(read(path, na_values="#DIV/0!")) == [1.234, None, 987, None, 5]


def test_distant_formatted_cell_does_not_count_towards_the_limit(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx", engine="xlsxwriter") as writer:
        counting(days(3)).to_excel(writer, index=False)
        writer.sheets["Sheet1"].write_blank("CU50000", None, writer.book.add_format({"bold": True}))
    assert values(read(tmp_path / "t.xlsx")) == [1, 2, 3]


def test_workbook_times_lose_their_floating_point_drift(tmp_path):
    times = pd.date_range("2024-01-01", periods=30, freq="h")
    counting(times + pd.to_timedelta(np.resize([0, 3, -4], 30), "ms")).to_excel(tmp_path / "t.xlsx", index=False)
    assert list(read(tmp_path / "t.xlsx").get_timestamps(0, np.arange(30))) == list(times)


@pytest.mark.filterwarnings("ignore:Guessed the encoding")
@pytest.mark.parametrize("order", ["store", "date"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_first_non_ascii_byte_may_come_late_in_a_large_file(saved, order, encoding):
    stores = [f"S{number:04}" for number in range(1499)] + ["São Paulo Médio"]
    numbers = np.random.default_rng(0).normal(size=150_000).round(4)
    dates = np.tile(days(100).strftime("%Y-%m-%d"), 1500)
    table = pd.DataFrame({"store": np.repeat(stores, 100), "date": dates, "y": numbers}).sort_values(order)
    panel = read(saved(pl.from_pandas(table).write_csv().encode(encoding)))
    assert panel.keys["id"].tolist() == stores
    np.testing.assert_array_equal(panel.values, numbers)


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        *(("cp1252", name) for name in ["Köln", "Größe", "Malmö", "Þórshöfn", "Conceição", "µg/m³ à 20 °C", "«Été»"]),
        ("gbk", "上海门店销售额"),
        ("big5", "台北門市銷售額"),
        ("shift_jis", "トヨタ自動車の売上"),
        ("euc_jp", "トヨタ自動車の売上"),
        ("cp949", "삼성전자 서울 매출"),
    ],
)
def test_legacy_encoding_is_detected_with_a_warning(saved, encoding, name):
    with pytest.warns(TsfmWarning, match="Guessed the encoding .*--encoding"):
        panel = read(saved(counting(days(5), id=name).to_csv(index=False).encode(encoding)))
    assert panel.keys["id"].tolist() == [name]


@pytest.mark.filterwarnings("error::hf_tsfm.utils.messages.TsfmWarning")
@pytest.mark.parametrize(("encoding", "name"), [("cp1251", "Москва"), ("cp1250", "Łódź"), ("gbk", "北京")])
def test_encoding_option_corrects_a_wrong_guess(saved, encoding, name):
    path = saved(counting(days(5), id=name).to_csv(index=False).encode(encoding))
    with pytest.raises((TsfmWarning, ValueError), match="--encoding"):
        read(path)
    with pytest.raises(ValueError, match=r"not valid utf-8.*--encoding"):
        read(path, encoding="utf-8")
    assert read(path, encoding=encoding).keys["id"].tolist() == [name]


@pytest.mark.parametrize("delimiter", ["^", " "])
def test_delimiter_option(saved, delimiter):
    assert values(read(saved(make_daily_csv([5, 6, 8], delimiter)), delimiter=delimiter)) == [5, 6, 8]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "file is empty"),
        ("date,y\n", "no rows of data"),
        ("date,y\n2024-01-01,5\n2024-01-02,6\x007\n2024-01-03,8\n", "row 3|not text"),
        ('date,y\n2024-01-01,5\n2024-01-02,"6\n2024-01-03,8\n', "row 3 is never closed"),
        (gzip.compress(bytes(range(256)) * 9, mtime=0), "not text"),
        (",".join(["a"] * 50_001), "limit is 50,000"),
        ("<html><body><table><tr><td>5</td></tr></table></body></html>", "HTML or XML"),
        ('[{"date": "2024-01-01", "y": 5},', "Cannot read"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_invalid_file_raises_with_its_cause(saved, content, message):
    with pytest.raises(ValueError, match=message):
        read(saved(content))


@pytest.mark.parametrize("name", ["t.parquet", "t.feather", "t.xlsx", "t.xls", "t.csv.gz", "t.csv.xz", "t.csv.zst"])
def test_truncated_file_raises(tmp_path, saved, name):
    WRITERS[name](make_store_sales()[0], tmp_path / name)
    content = (tmp_path / name).read_bytes()
    with pytest.raises(ValueError, match="Cannot read"):
        read(saved(content[: len(content) // 3], name))


def write_oversized_files(directory):
    """Write small files that decompress to more than their limit, and return their paths."""
    rows = b"0,0\n" * 10_000_000
    streams = {codec: pa.compress(rows, codec, asbytes=True) for codec in ("gzip", "zstd")}
    streams |= {"xz": lzma.compress(rows, preset=0), "gzip_4_gb": streams["gzip"] * 100}
    streams["nested"] = gzip.compress(streams["gzip_4_gb"])
    for name, content in streams.items():
        (directory / name).write_bytes(content)
    write_zip(directory / "t.zip", {"t.csv": rows})
    write_zip(directory / "t.xlsx", {"[Content_Types].xml": "<Types/>", "xl/worksheets/sheet1.xml": rows})
    with pd.ExcelWriter(directory / "sparse.xlsx", engine="xlsxwriter") as writer:
        sheet = writer.book.add_worksheet()
        sheet.write("A1", 1)
        sheet.write("CU1000000", 1)
    zeros = pa.table({"y": np.zeros(1 << 22, np.int64)})
    with pyarrow.parquet.ParquetWriter(directory / "t.parquet", zeros.schema) as writer:
        writer.write_table(pa.concat_tables([zeros] * 33))
    pyarrow.feather.write_feather(pa.concat_tables([zeros] * 2), directory / "t.feather", "zstd")
    return sorted(directory.iterdir())


def test_decompression_limit(saved):
    path = saved(pa.compress(b"0,0\n" * 10_000_000, "zstd", asbytes=True))
    with pytest.raises(ValueError, match=r"decompresses to at least .* limit .* 33,554,432"):
        read(path)


READ_UNDER_MEMORY_CAP = """
import resource, sys
from hf_tsfm.data.tables import read_panel

used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (512 << 20),) * 2)
for path in sys.argv[1:]:
    try:
        read_panel(path)
    except ValueError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA and /proc")
def test_oversized_files_are_refused_under_a_memory_cap(tmp_path):
    paths = write_oversized_files(tmp_path)
    command = [sys.executable, "-c", READ_UNDER_MEMORY_CAP, *paths]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert ["the limit for a file of its size" in line for line in result.stdout.splitlines()] == [True] * len(paths)
