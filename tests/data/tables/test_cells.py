"""Numbers, missing values and date formats in cells, and the options that their messages advise."""

import re
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

from hf_tsfm.utils.messages import TsfmWarning
from tests.data.tables.sample_tables import make_daily_csv
from tests.panels import contents, counting, days, next_time, read, values


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$5", "6", "$ -", "($8.50)"], [5, 6, 0, -8.5]),
        (["1.234,50 €", "-12,25 €", "1.000 €", "", "7"], [1234.5, -12.25, 1000, None, 7]),
        (["$1,234.50", "-$2,000", "$0.25"], [1234.5, -2000, 0.25]),
        (["５", "６", "８．５"], [5, 6, 8.5]),
        (["5 kr", "kr. 6", "7-", "−1.5e2"], [5, 6, -7, -150]),
        (["4.9 p", "5.1 bu", "5.2 (e)", "5.3[r]", "5.4*", "5.5E", "-3 b"], [4.9, 5.1, 5.2, 5.3, 5.4, 5.5, -3]),
        (
            ["60.5K", "1.1k", "950", "1.25M", "$2.5B", "1.5 bn", "-0.2T"],
            [60500, 1100, 950, 1.25e6, 2.5e9, 1.5e9, -2e11],
        ),
        (["60,5K", "1,25M", "3K"], [60500, 1.25e6, 3000]),
        ([f"{number}K" for number in range(20, 40)], list(range(20_000, 40_000, 1000))),
        (["293.1 K", "294.5 K", "290 K"], [293.1, 294.5, 290]),
        (["1", "***", "*", "---", "#####", ": z", "[x]", "(D)", "2"], [1, *[None] * 7, 2]),
        (["5", ">100", "7"], [5, 100, 7]),
    ],
    ids=lambda cells: str(cells[1]),
)
def test_formatted_numbers(saved, cells, expected):
    assert values(read(saved(make_daily_csv(cells)))) == expected


@pytest.mark.parametrize(("cells", "expected"), [(["<1", "0", "3"], [0.5, 0, 3]), (["<1"] * 3, [0.5] * 3)])
def test_upper_bound_is_half_its_value(saved, cells, expected):
    with pytest.warns(TsfmWarning, match="'<1' in 'y' as half"):
        assert values(read(saved("Category: All\n\n" + make_daily_csv(cells)))) == expected


@pytest.mark.parametrize("labels", [["1M", "3M", "6M"], ["1A", "1B", "2B"], ["<18", ">65"]])
def test_labels_that_resemble_numbers_are_ids(saved, labels):
    table = pd.concat(counting(days(4), group=label).rename(columns={"y": "rate"}) for label in labels)
    assert read(saved(table.to_csv(index=False))).keys["id"].tolist() == labels
    wide = table.pivot(index="date", columns="group", values="rate")
    assert read(saved(wide.to_csv())).keys["target"].tolist() == labels


def test_percentages_are_equal_in_csv_and_xlsx(saved, tmp_path):
    fractions = [0.12, 0.07, 0.123, -0.005]
    with pd.ExcelWriter(tmp_path / "t.xlsx", engine="xlsxwriter") as writer:
        counting(days(4)).assign(y=fractions).to_excel(writer, index=False)
        writer.sheets["Sheet1"].set_column(1, 1, None, writer.book.add_format({"num_format": "0.0%"}))
    assert values(read(tmp_path / "t.xlsx")) == fractions
    assert values(read(saved(make_daily_csv(["12%", "7 %", "12.3%", "-0.5%"])))) == fractions


def test_units_may_differ_between_series(saved):
    rows = "".join(f"{day:%F},rate,5%\n{day:%F},us,$6\n{day:%F},de,€7\n{day:%F},units,8\n" for day in days(3))
    assert [numbers[-1] for _, _, numbers in contents(read(saved(f"date,series,y\n{rows}")))] == [7, 0.05, 8, 6]


@pytest.mark.parametrize("convert", [pa.Table.to_pandas, pa.table], ids=["pandas", "arrow"])
@pytest.mark.parametrize(("first_id", "scale"), [(10**17, 0), (10**17, 9), (10**25, 0)])
def test_decimal_ids_keep_their_digits(convert, first_id, scale):
    ids = pa.array([Decimal(first_id + offset) for offset in (1, 1, 2, 2)], pa.decimal128(38, scale))
    amounts = pa.array(map(Decimal, ["1.250", "2.000", "3.125", "4.000"]), pa.decimal128(9, 3))
    panel = read(convert(pa.table({"sim_id": ids, "date": [*days(2)] * 2, "y": amounts})))
    assert panel.keys["id"].tolist() == [str(first_id + 1), str(first_id + 2)]
    assert panel.values.tolist() == [1.25, 2, 3.125, 4]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["5", "about 6", "8"], "'about 6' in row 3"),
        (["5", "6", "5m"], "'5m' in row 4"),
        (["1.5", "2.5", "3,5"], "'3,5' in row 4, which is not a number with decimal='.'"),
        (["11%", "12%", "13"], "'13' in row 4, which are in different units"),
        (["$11", "€12", "$9"], "'€12' in row 3, which are in different units"),
    ],
)
def test_invalid_number_raises_with_its_row(saved, cells, message):
    with pytest.raises(ValueError, match=message):
        read(saved(make_daily_csv(cells)))


def test_na_values_advice(saved):
    path = saved(make_daily_csv([5, "tbd", 8]))
    with pytest.raises(ValueError, match=r"'tbd' in row 3.*--na-values"):
        read(path)
    assert values(read(path, na_values="tbd")) == [5, None, 8]


@pytest.mark.parametrize("text", [make_daily_csv(["1,500", "2,250"], ";"), "y\n1,500\n2,250\n"])
def test_decimal_advice(saved, text):
    with pytest.raises(ValueError, match="--decimal"):
        read(saved(text))
    assert values(read(saved(text), decimal=",")) == [1.5, 2.25]
    assert values(read(saved(text), decimal=".")) == [1500, 2250]


def test_guessed_thousands_separator_warns(saved):
    path = saved(make_daily_csv(["1,500", "2,250"]))
    with pytest.warns(TsfmWarning, match="'1,500' in 'y' as thousands.*--decimal"):
        assert values(read(path)) == [1500, 2250]
    assert values(read(path, decimal=",")) == [1.5, 2.25]


@pytest.mark.parametrize(
    "dates", [["01/02/2024", "01/03/2024"], ["01.02.2024 08:00", "01.03.2024 08:00"], [1022024, 1032024]]
)
def test_each_date_format_advised_for_ambiguous_dates_works(dates):
    with pytest.raises(ValueError, match="--date-format") as raised:
        read(counting(dates))
    advice = re.findall(r"(\d\d \w+ \d{4}) \((%.+?)\)", str(raised.value))
    assert len(advice) == 2
    for date, date_format in advice:
        assert read(counting(dates), date_format=date_format).get_timestamps(0, 0)[0].normalize() == pd.Timestamp(date)


def test_date_format_advice_for_an_unknown_format():
    table = counting(["2024_29_01", "2024_30_01", "2024_31_01"])
    with pytest.raises(ValueError, match=r"is not a date.*--date-format"):
        read(table)
    assert next_time(read(table, date_format="%Y_%d_%m")) == "2024-02-01"


@pytest.mark.parametrize(
    ("date_format", "cause"),
    [
        ("%Y-%m-%m", "repeated"),
        ("%Y %H:%H", "repeated"),
        ("%Y-%Q", "invalid"),
        ("%Y-%", "invalid"),
        ("ymd", "no year"),
    ],
)
def test_invalid_date_format_raises(saved, date_format, cause):
    with pytest.raises(ValueError, match=f"date_format='{date_format}'.*{cause}"):
        read(saved(make_daily_csv([5, 6, 8])), date_format=date_format)
