"""Headers, metadata, footers and pivoted tables, in the shapes of public exports."""

import numpy as np
import pandas as pd
import pytest

from hf_tsfm.utils.messages import TsfmWarning
from tests.data.tables.sample_tables import make_store_sales
from tests.panels import contents, days, next_time, read, values

ROWS = "2024-01-01,5\n2024-01-02,6\n2024-01-03,8\n"


def get_values_by(panel, key):
    return {name: values(panel, index) for index, name in enumerate(panel.keys[key])}


@pytest.mark.parametrize(
    ("text", "expected", "first_forecast"),
    [
        (ROWS, [5, 6, 8], "2024-01-04"),
        ("5\n6\n8\n", [5, 6, 8], "3"),
        ("y\n1,5\n2\n4,75\n", [1.5, 2, 4.75], "3"),
        ("y\n5\n\n6\n8\n", [5, None, 6, 8], "4"),
        (f"date,y\n{ROWS},19\n", [5, 6, 8], "2024-01-04"),
        (f"date,y\n{ROWS}date,y\n2024-01-04,9\n", [5, 6, 8, 9], "2024-01-05"),
        (f"date,y\n,kg\n{ROWS}\ndate,y\n,kg\n2024-01-04,9\n", [5, 6, 8, 9], "2024-01-05"),
        (f"sep=;\ndate,y\n{ROWS}".replace(",", ";"), [5, 6, 8], "2024-01-04"),
        (f"date,y\n{ROWS}".replace("\n", "\r"), [5, 6, 8], "2024-01-04"),
        ("# one; two; three\n" * 90 + f"date,y\n{ROWS}", [5, 6, 8], "2024-01-04"),
        (f"Station,Kew\nLatitude,51.5\nLongitude,-0.3\nElevation,6\n\ndate,y\n{ROWS}", [5, 6, 8], "2024-01-04"),
        (f"Station,Kew\nLatitude,51.5\nStart,2024-01-01\n{ROWS}", [5, 6, 8], "2024-01-04"),
        (f"latitude,longitude,zone\n51.5,-0.3,GMT\n\ntime,temperature\n{ROWS}", [5, 6, 8], "2024-01-04"),
        ("country,2021 [YR2021],2022 [YR2022],2023 [YR2023]\nPeru,5,6,8\n", [5, 6, 8], "2024-01-01"),
        ("unit,FY2021,FY2022,FY2023\nTools,5,6,8\n", [5, 6, 8], "2024-01-01"),
        ("country,2021,2022,2023,Total\nPeru,5,6,8,19\n", [5, 6, 8], "2024-01-01"),
        ("item,Nov,Dec,Jan,Feb\ntea,5,6,8,9\n", [5, 6, 8, 9], "5"),
        ("id,d_1,d_2,d_3,d_4,d_5,d_6,d_7,d_8\ntea,5,6,8,0,0,1,2,3\n", [5, 6, 8, 0, 0, 1, 2, 3], "9"),
        ("Quarter,2022,2023\nQ1,1,5\nQ2,2,6\nQ3,3,\nQ4,4,\n", [1, 2, 3, 4, 5, 6], "2023-07-01"),
        ("Year,Q1,Q2,Q3,Q4\n2022,1,2,3,4\n2023,5,6,,\n", [1, 2, 3, 4, 5, 6], "2023-07-01"),
        (
            "Anomaly\nYear,Q1,Q2,Q3,Q4,J-D\n2022,-.1,.2,.3,.4,.2\n2023,.5,***,***,***,****\n",
            [-0.1, 0.2, 0.3, 0.4, 0.5],
            "2023-04-01",
        ),
        ("item,2023 nov,2023 dec,2024 jan,2024 feb\ntea,5,6,8,9\n", [5, 6, 8, 9], "2024-03-01"),
        ("year,y\n2008-09,5\n2009-10,6\n2010-11,8\n", [5, 6, 8], "2011-01-01"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_single_series_layouts(saved, text, expected, first_forecast):
    panel = read(saved(text))
    assert (len(panel), values(panel), next_time(panel)) == (1, expected, first_forecast)


def test_totals_are_skipped_and_reported(saved):
    rows = "".join(f"{s},2024-01-01,1\n{s},2024-01-02,2\n{s},2024-01-03,4\n{s} Total,,7\n" for s in "ab")
    panel = read(saved(f"store,date,sales\n{rows}Grand Total,,14\n"))
    assert get_values_by(panel, "id") == {"a": [1, 2, 4], "b": [1, 2, 4]}
    assert "totals: row 5, 9" in " ".join(panel.notes)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("level_names", [["Price", "Ticker"], [None, None]])
@pytest.mark.parametrize(
    ("levels", "names"),
    [
        ([["Close", "Open"], ["X", "Y", "Z"]], ["Close/X", "Close/Y", "Close/Z", "Open/X", "Open/Y", "Open/Z"]),
        ([["X", "Y", "Z"], ["Close", "Open"]], ["X/Close", "X/Open", "Y/Close", "Y/Open", "Z/Close", "Z/Open"]),
        ([["Close", "High", "Low"], ["X"]], ["Close", "High", "Low"]),
    ],
)
def test_header_of_two_levels(tmp_path, suffix, level_names, levels, names):
    prices = np.random.default_rng(0).uniform(50, 90, (12, len(names))).round(2)
    table = pd.DataFrame(prices, days(12).rename("Date"), pd.MultiIndex.from_product(levels, names=level_names))
    (table.to_csv if suffix == ".csv" else table.to_excel)(tmp_path / f"t{suffix}")
    panel = read(tmp_path / f"t{suffix}", time_column="Date")
    assert get_values_by(panel, "target") == dict(zip(names, prices.T.tolist(), strict=True))


@pytest.mark.parametrize("value_columns", ["sales", ["sales"]])
def test_pandas_pivot_table(saved, value_columns):
    table, expected = make_store_sales()
    assert contents(read(saved(table.pivot_table(value_columns, "store", "date").to_csv()))) == expected


@pytest.mark.parametrize("years", [",2022,,,,2023,", ",2022,2022,2022,2022,2023,2023"])
def test_years_above_quarters(saved, years):
    panel = read(saved(f"{years}\nitem,Q1,Q2,Q3,Q4,Q1,Q2\na,1,2,3,4,5,6\nb,2,3,4,5,6,7\nc,3,4,5,6,7,8\n"))
    assert (len(panel), values(panel), next_time(panel)) == (3, [1, 2, 3, 4, 5, 6], "2023-07-01")


def test_units_below_the_header_do_not_change_names(saved):
    panel = read(saved("date,wind,rain\n,m/s,mm\n2024-01-01,5,1\n2024-01-02,6,0\n2024-01-03,8,2\n"))
    assert get_values_by(panel, "target") == {"wind": [5, 6, 8], "rain": [1, 0, 2]}


METADATA = (
    '"Title","Jobless rate"\n"CDID","ZZ9X"\n"Source dataset ID","LM"\n"PreUnit",""\n"Unit","%"\n'
    '"Release date","12-03-2024"\n"Next release","16 April 2024"\n"Important notes",\n'
)
STACKED = {
    "YS": {str(year): year - 2000 for year in range(2019, 2024)},
    "QS": {f"{year} Q{quarter}": quarter + 0.5 for year in (2022, 2023) for quarter in (1, 2, 3, 4)},
    "MS": {f"{day:%Y %b}".upper(): day.month / 4 for day in pd.date_range("2022-01", "2023-12", freq="MS")},
}


@pytest.mark.parametrize("freq", STACKED)
def test_key_value_metadata_above_data_without_a_header(saved, freq):
    panel = read(saved(METADATA + "".join(f'"{period}","{value}"\n' for period, value in STACKED[freq].items())))
    assert get_values_by(panel, "target") == {"Jobless rate": list(STACKED[freq].values())}
    assert next_time(panel) == "2024-01-01"


@pytest.mark.parametrize("is_pivoted", [False, True])
def test_stacked_frequencies_are_selected_by_freq(saved, is_pivoted):
    cells = {period: value for periods in STACKED.values() for period, value in periods.items()}
    rows = "".join(f'"{period}","{value}"\n' for period, value in cells.items())
    path = saved(pd.DataFrame(cells, ["UK"]).to_csv(index_label="geo") if is_pivoted else METADATA + rows)
    with pytest.raises(ValueError, match=r"stacked frequencies: '2019' \(freq='YS'\), '2022 Q1' \(freq='QS'\)"):
        read(path)
    for freq, expected in STACKED.items():
        panel = read(path, freq=freq)
        assert (values(panel), next_time(panel)) == (list(expected.values()), "2024-01-01")


def make_report(metric, row_count):
    rows = "".join(f"{day:04},{40 + day % 7}\n" for day in range(row_count))
    return f"# ------\n# Start date: 20240101\nNth day,{metric}\n{rows}\n"


@pytest.mark.parametrize(
    "text",
    [
        make_report("Users", 9) + make_report("Sessions", 9),
        make_report("Users", 4) + make_report("Sessions", 300),
        make_report("Users", 300) + "Channel,Users,Sessions\nDirect,5,9\nEmail,3,4\n",
        make_report("Users", 5) + "date,a,b,c,d\n" + "".join(f"{day:%F},1,2,3,4\n" for day in days(40)),
        "geo,2020,2021,2022\nA,1,2,3\nB,4,5,6\n\ngeo,2021,2022,2023\nC,7,8,9\nD,1,2,3\n",
    ],
    ids=["equal", "short first", "other columns", "wider second", "pivoted"],
)
def test_several_tables_are_refused(saved, text):
    with pytest.raises(ValueError, match="several tables"):
        read(saved(text))


@pytest.mark.parametrize(
    "text",
    [
        '"Data Source","Indicators",\n\n"Last Updated Date","2024-06-28",\n\n'
        '"Country","Indicator Name","2020","2021","2022","2023",\n'
        '"A","GDP","1","2","","4",\n"Unclassified","GDP","","","","",\n"B","GDP","5","6","7","8",\n',
        "Country,Series Name,2020 [YR2020],2021 [YR2021],2022 [YR2022],2023 [YR2023]\n"
        "A,GDP (constant 2015 US$),1,2,..,4\nC,GDP (constant 2015 US$),..,..,..,..\n"
        "B,GDP (constant 2015 US$),5,6,7,8\n,,,,,\nData from database: Indicators,,,,,\n",
        "Dataset:,Prices\n\nTIME,2020,,2021,,2022,,2023,\nGEO (Labels),,,,,,,,\nA,1,,2,b,:,,4,p\nB,5,,6,,7,,8,p\n"
        "\nSpecial value\n:,not available\nObservation flags:\np,provisional\n",
        "country,2020,2021,2022,2023\nNorth,,,,\nA,1,2,,4\n\nSouth,,,,\nB,5,6,7,8\n",
        "country,2020,2021,2022,2023\nA,1,2,,4\nB,5,6,7,8\nTotal,6,8,7,12\n",
    ],
    ids=["empty row", "marker row", "flags and legend", "headings", "total"],
)
def test_pivoted_rows_without_values_are_not_series(saved, text):
    with pytest.warns(TsfmWarning, match="rows with no values"):
        assert get_values_by(read(saved(text)), "id") == {"A": [1, 2, None, 4], "B": [5, 6, 7, 8]}


def test_headings_tell_repeated_labels_apart(saved):
    text = "item,2021,2022,2023\nNorth,,,\ntea,1,2,3\nrum,4,5,6\nSouth,,,\ntea,7,8,9\n"
    with pytest.warns(TsfmWarning, match="'North', 'South'"):
        panel = read(saved(text))
    assert get_values_by(panel, "id") == {"North/rum": [4, 5, 6], "North/tea": [1, 2, 3], "South/tea": [7, 8, 9]}


def test_tab_delimited_file_with_commas_in_its_ids(saved):
    text = "freq,adj,age,unit,sex,geo\\TIME_PERIOD\t2023-Q2 \t2023-Q3 \t2023-Q4 \n"
    panel = read(saved(f"{text}Q,SA,Y15,PC,T,AT\t4.1 \t: c\t4.3 p\nQ,SA,Y15,PC,T,BE\t5 b\t6 \t7 ep\n"))
    assert get_values_by(panel, "id") == {"Q,SA,Y15,PC,T,AT": [4.1, None, 4.3], "Q,SA,Y15,PC,T,BE": [5, 6, 7]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("date,y\n2024-01-01,5\n2024-01-02,1,234\n2024-01-03,8\n", "more cells in row 3"),
        ("date,y\n2024-01-01,5\n,6\n2024-01-03,8\n", "no time in row 3"),
        (f"date,y\n2023-12-3l,4\n{ROWS}", "'2023-12-3l' in row 2"),
        *(
            (
                f"year,Apr,May,Jun,Jul,Aug,Sep,Oct,Nov,Dec,Jan,Feb,Mar\n{first}{',5' * 12}\n{second}{',6' * 12}\n",
                "fiscal",
            )
            for first, second in [("2021/22", "2022/23"), ("2022", "2023")]
        ),
        ("date,y,y\n2024-01-01,5,6\n2024-01-02,6,7\n", "2 columns are named 'y'"),
    ],
)
def test_invalid_layout_raises_with_its_cause(saved, text, message):
    with pytest.raises(ValueError, match=message):
        read(saved(text))
