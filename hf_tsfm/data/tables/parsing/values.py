"""Infer the format of target and covariate columns, and parse their cells as numbers or categories."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ....utils.messages import warn_user
from ....utils.parallel import parallel_map
from ..io.raw_table import Column, RawTable
from ..options import Names, TableOptions
from .cells import FULL_WIDTH_TO_ASCII, NUMBER_PATTERNS, is_missing

DecimalMark = Literal[".", ","]
_SCALE_EXPONENTS = {"k": 3, "K": 3, "M": 6, "mn": 6, "B": 9, "bn": 9, "T": 12}
# Cells in which a mark must be the decimal one: `1.23`, `0.234`, `1,234.567` and `1,234,567`, but not `1.234`.
_EVIDENCE = {
    mark: re.compile(
        rf"[{mark}](?:\d\d?|\d{{4,}})(?:[eE].*|\D*)$|(?:^\D*0?|\d{{4}}|[{other} \xa0'’]\d{{3}})[{mark}]\d+\D*$"
        rf"|[{other}]\d{{2,3}}[{other}]\d{{3}}"
    )
    for mark, other in (".,", ",.")
}
MISSING_VALUE_CODES = (-99.9, -99.99, -999, -999.9, -999.99, -9999, -9999.9, -9999.99, -99_999, -999_999)
# A covariate with more than this fraction of blank cells marks events: a blank means that there is none.
_MIN_EVENT_BLANK_FRACTION = 0.1
_BOOLEANS = {"true": 1.0, "yes": 1.0, "y": 1.0, "1": 1.0, "false": 0.0, "no": 0.0, "n": 0.0, "0": 0.0}


def find_missing(column: Column, na_values: Names = ()) -> np.ndarray:
    """Return a mask over `column.distinct` of the cells that denote a missing value."""
    if not column.is_text and not na_values:
        return column.distinct.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    mask = ~column.texts.str.contains("[0-9]").to_numpy()
    mask[mask] = list(map(is_missing, column.texts.array[mask]))
    markers = [text.strip().lower() for text in na_values]
    return mask | column.texts.str.lower().isin(markers).to_numpy() if markers else mask


def infer_decimal_mark(column: Column, table: RawTable, options: TableOptions) -> DecimalMark:
    """Decide by the column, then by the other columns, then by the delimiter. Raise ValueError if none decides."""
    if options.decimal or not column.is_text:
        return options.decimal or "."
    if mark := _vote_decimal_mark(column.sample[:7]):
        return mark
    buffers = (np.frombuffer(chunk.buffers()[2] or b"", np.uint8) for chunk in column.cells.chunks)
    if not any(((buffer == ord(".")) | (buffer == ord(","))).any() for buffer in buffers):
        return "."
    texts = column.texts.mask(find_missing(column, options.na_values), "")
    is_ambiguous = texts.str.contains(r"\d[.,]\d")
    evidence = texts[texts.str.contains("|".join(pattern.pattern for pattern in _EVIDENCE.values()))]
    if (mark := _vote_decimal_mark(evidence[:1000].tolist())) or not is_ambiguous.any():
        return mark or "."
    row = column.find_first_row(is_ambiguous)
    text = column.get_text(row)
    others = [other for other in table.columns[:100] if other.is_text and other.is_numeric]
    mark = _vote_decimal_mark([cell for other in others for cell in other.sample])
    # `987` beside `1.230` suggests thousands: a writer that omits `.000` would omit the trailing zero too.
    has_zero_end = texts[is_ambiguous].str.contains(r"0\D*$").any()
    suggests_thousands = has_zero_end and texts.str.fullmatch(r"\D*[1-9]\d\d\D*").any()
    if mark is None and table.delimiter != ";":
        is_point = not suggests_thousands if "." in text else suggests_thousands or table.delimiter != "\t"
        mark = "." if is_point or ("$" in text and "," in text) else None
    if mark is None:
        problem = "which has a decimal mark or a thousands separator"
        raise ValueError(f"{table.describe_cell(column, row)}, {problem}. Set decimal='.' or decimal=',' (--decimal).")
    if mark not in text:
        warn_user(f"Read {text!r} in {column.name!r} as thousands. If it has decimals, set decimal (--decimal).")
    return mark


def parse_numbers(
    column: Column, table: RawTable, options: TableOptions, decimal: DecimalMark | None, groups: np.ndarray
) -> np.ndarray:
    """Return one float64 per row, NaN if missing. Other text, or two units within one of `groups`, is an error."""
    decimal = decimal or infer_decimal_mark(column, table, options)
    cells, has_commas = column.cells, column.is_text and decimal == ","
    currency = next((symbol for symbol in "€£" if symbol in "".join(column.sample)), "$")
    try:
        numbers = parallel_map(lambda rows: _cast_to_float(cells[rows], has_commas, currency), len(cells), float)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        numbers = _parse_formatted(column, table, options, decimal)[column.codes]
        _validate_units(column, table, groups, numbers)
    if options.na_values:
        markers = pd.to_numeric([text.replace(",", ".") for text in options.na_values], errors="coerce")
        numbers = np.where(np.isin(numbers, markers), np.nan, numbers)
    return _mask_missing_codes(numbers, groups, column.name)


def _cast_to_float(cells: pa.ChunkedArray, has_commas: bool, currency: str) -> np.ndarray:
    """Parse the usual cells without capture groups, which are slow. Raise `ArrowInvalid` if there are others."""
    if has_commas:  # Swap the marks.
        cells = pc.replace_substring(pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", "."), "_", ",")
    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.float64(), safe=False).to_numpy()
    pattern = rf"^-?[{currency}]?([0-9]+|[1-9][0-9]{{0,2}}(,[0-9]{{3}})+)(\.[0-9]+)?( ?[{currency}])?$"
    plain = pc.ascii_rtrim(pc.replace_substring(pc.replace_substring(cells, currency, ""), ",", ""), " ")
    cells = pc.if_else(pc.match_substring_regex(cells, pattern), plain, cells)
    return pc.if_else(pc.is_in(cells, pa.array(["", "NA", "null"])), None, cells).cast(pa.float64()).to_numpy()


def _vote_decimal_mark(texts: list[str]) -> DecimalMark | None:
    point_count, comma_count = (sum(bool(_EVIDENCE[mark].search(text)) for text in texts) for mark in ".,")
    return "," if comma_count > point_count else "." if point_count else None


def _parse_formatted(column: Column, table: RawTable, options: TableOptions, decimal: DecimalMark) -> np.ndarray:
    """Return the value of each distinct cell."""
    is_blank = find_missing(column, options.na_values)
    texts = column.texts.mask(is_blank | column.texts.str.fullmatch("[$€£] *-|- *[$€£]"), "0")  # accounting zero
    texts = texts if texts.str.isascii().all() else texts.str.translate(FULL_WIDTH_TO_ASCII)
    matches = pc.extract_regex(pa.array(texts), NUMBER_PATTERNS[decimal].pattern)
    if matches.null_count:
        row = column.find_first_row(np.asarray(matches.is_null()))
        text, problem = column.get_text(row), f"{table.describe_cell(column, row)}, which is not a number"
        if any(pattern.match(text) for pattern in NUMBER_PATTERNS.values()):
            raise ValueError(f"{problem} with decimal={decimal!r} (--decimal). Use one decimal mark in the column.")
        raise ValueError(f"{problem}. Correct it or, if it means missing, add it to na_values (--na-values).")
    parts = pa.Table.from_struct_array(matches).to_pandas()
    affixes = parts["prefix"] + parts["suffix"]
    digits = parts["digits"].str.replace(f"[^0-9a-zA-Z{decimal}]", "", regex=True).str.replace(",", ".")
    is_percent, has_exponent = affixes.str.contains("%", regex=False), parts["exponent"] + parts["scale"] != ""
    if (is_percent | has_exponent).any():
        # Scaling by the exponent is exact: `12.3%` gives the float 0.123, which is what a workbook stores.
        exponents = parts["exponent"].replace("", "0").astype(int) - 2 * is_percent
        if not (parts["scale"][~is_blank] == " K").all():  # kelvin
            exponents += parts["scale"].str.strip().map(_SCALE_EXPONENTS).fillna(0).astype(int)
        digits = digits.where(digits.str.isalpha(), digits + "e" + exponents.astype("str"))
    numbers = np.asarray(pa.array(digits).cast(pa.float64())) * np.where(affixes.str.contains("[-−–(]"), -1, 1)
    if (is_upper_bound := parts["prefix"].str.match("[<≤]") & (numbers > 0)).any():
        warn_user(f"Read {column.texts[is_upper_bound].iloc[0]!r} in {column.name!r} as half the bound.")
    return np.where(is_blank, np.nan, np.where(is_upper_bound, numbers / 2, numbers))


def _validate_units(column: Column, table: RawTable, groups: np.ndarray, numbers: np.ndarray) -> None:
    """Raise if one group mixes `$12` with `€12`, or `12%` with a bare number. `$12` beside `12` is valid."""
    symbols = pc.extract_regex(pa.array(column.texts), "(?P<symbol>[$€£¥₹₩₽₺₪฿%])").flatten()[0]
    units, names = pd.factorize(pd.Series(symbols.fill_null(""), dtype="str"))
    if len(names) == 1:
        return
    rows = np.flatnonzero(np.abs(numbers) > 0)
    cells = pd.DataFrame({"group": groups[rows], "unit": units[column.codes[rows]]}, rows).drop_duplicates()
    symbol = names[cells["unit"]]
    cells = cells[(symbol != "") | cells["group"].isin(cells["group"][symbol == "%"])]
    if (is_second := cells["group"].duplicated()).any():
        rows = cells.index[cells["group"] == cells["group"][is_second].iloc[0]].to_numpy()[:2]
        examples = " and ".join(f"{column.get_text(row)!r} in {table.describe_row(row)}" for row in rows)
        raise ValueError(f"Column {column.name!r} holds {examples}, which are in different units. Use one per series.")


@dataclass(frozen=True)
class ValueFormat:
    """A `flag` is 1 or blank, where blank means 0. In `events`, blank is a category. A `blank` column has no value."""

    kind: Literal["numbers", "flag", "blank", "categories", "events"]
    decimal: DecimalMark | None = None


def find_sources(name: str, *tables: RawTable | None) -> list[tuple[Column, RawTable]]:
    """Return the column `name` of each table that has it, with that table."""
    return [(column, table) for table in tables if table is not None and (column := table.find_column(name))]


def infer_covariate_format(sources: list[tuple[Column, RawTable]], options: TableOptions) -> ValueFormat:
    (column, table), columns = sources[0], [column for column, _ in sources]
    if not (next((c.is_numeric for c in columns if c.sample), True) or all(map(_is_boolean, columns))):
        blank_fraction = (column.texts == "").to_numpy()[column.codes].mean()
        return ValueFormat("events" if blank_fraction > _MIN_EVENT_BLANK_FRACTION else "categories")
    decimal = infer_decimal_mark(column, table, options)
    if len(column.sample) > 3:
        return ValueFormat("numbers", decimal)
    numbers = _parse_covariate_numbers(column, table, options, decimal)
    is_blank = np.isnan(numbers)
    is_flag = is_blank.mean() > _MIN_EVENT_BLANK_FRACTION and (numbers[~is_blank] == 1).all()
    return ValueFormat("blank" if is_blank.all() else "flag" if is_flag else "numbers", decimal)


def parse_covariate(
    sources: list[tuple[Column, RawTable]], value_format: ValueFormat, options: TableOptions, groups: np.ndarray
) -> tuple[list[np.ndarray], tuple[str, ...] | None]:
    """Return each source as numbers and None, or as indices and the categories. `groups` are the first one's ids."""
    kind, name = value_format.kind, sources[0][0].name
    if kind in ("categories", "events"):
        markers = [text.strip().lower() for text in options.na_values] + [""] * (kind == "categories")
        texts = [column.texts.str.lower().mask(lambda text: text.isin(markers)) for column, _ in sources]
        categories = pd.Index(pd.concat(texts).dropna().unique()).sort_values()
        codes = [categories.get_indexer(text)[column.codes] for text, (column, _) in zip(texts, sources, strict=True)]
        return [np.where(code < 0, np.nan, code) for code in codes], tuple(categories)

    numbers = [_parse_covariate_numbers(*sources[0], options, value_format.decimal, groups)]
    numbers += [_parse_covariate_numbers(*source, options, None) for source in sources[1:]]
    nonzero = [column for (column, _), values in zip(sources, numbers, strict=True) if (np.abs(values) > 0).any()]
    if len({any("%" in text for text in column.sample) for column in nonzero}) > 1:
        raise ValueError(f"The covariate {name!r} has percent signs in only one of the table and the future table.")
    if kind != "numbers" and not (np.isnan(numbers[0]) | (numbers[0] == (1 if kind == "flag" else np.nan))).all():
        raise ValueError(
            f"The covariate {name!r} is {'1 or blank' if kind == 'flag' else 'blank'} in the sampled series, but "
            "not in all. Fill in its blanks in every file."
        )
    return [np.nan_to_num(values) if kind == "flag" else values for values in numbers], None


def _mask_missing_codes(values: np.ndarray, groups: np.ndarray, name: str) -> np.ndarray:
    """Replace codes such as -999 with NaN in each series whose other values are non-negative or far above them."""
    if not (values <= max(MISSING_VALUE_CODES)).any():
        return values
    is_code = np.isin(values.astype(np.float32), np.float32(MISSING_VALUE_CODES))
    rows = np.flatnonzero(is_code)
    others = pd.Series(np.where(is_code, np.nan, values)).groupby(groups).agg(["min", "max"]).loc[groups[rows]]
    low, high = others.to_numpy().T
    # The comparisons are false for a series with no other value.
    if len(rows := rows[~((low < 0) & (low - values[rows] <= high - low))]):
        warn_user(f"Read {values[rows[0]]:g} in column {name!r} as a missing value, in {len(rows):,} row(s).")
        values = values.copy()
        values[rows] = np.nan
    return values


def _is_boolean(column: Column) -> bool:
    return bool(column.texts.str.lower().isin([*_BOOLEANS, ""]).all())


def _parse_covariate_numbers(
    column: Column,
    table: RawTable,
    options: TableOptions,
    decimal: DecimalMark | None,
    groups: np.ndarray | None = None,
) -> np.ndarray:
    if not column.is_numeric and _is_boolean(column):
        return column.texts.str.lower().map(_BOOLEANS).to_numpy(float)[column.codes]
    numbers = parse_numbers(column, table, options, decimal, np.zeros(len(table), int) if groups is None else groups)
    if (is_infinite := np.isinf(numbers)).any():
        raise ValueError(f"The covariate {column.name!r} is infinite in {table.describe_row(is_infinite.argmax())}.")
    return numbers
