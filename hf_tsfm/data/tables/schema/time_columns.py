"""Find the time column, or the columns that times are split over."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa

from ..io.raw_table import Column, RawTable
from ..options import TableOptions
from ..parsing.cells import get_weekday_names, is_date, is_total, parse_month
from ..parsing.dates import TIME_COLUMN_PATTERN, AmbiguousDateError, DateParseError, infer_timestamps
from ..parsing.values import find_missing

CLOCK_PATTERN = re.compile(r"\d\d?(:\d\d(:\d\d(\.\d+)?)?|\.\d\d\.\d\d|h\d\d|(?= ?[ap]m))( ?[ap]m)?", re.I)
YEAR_PATTERN = re.compile(r"1[5-9]\d\d|2[01]\d\d")
_DATE_NAMES = ("ds", "date", "timestamp", "datetime", "date_time", "datum", "fecha")
_STEP_NAMES = ("t", "time", "step", "time_step", "timestep", "time_idx", "period", "ds", "timestamp")
_AUDIT_NAME = re.compile("(^|_)(updated?|modified|loaded|ingested|inserted|exported|extracted|refreshed|etl)($|_)")
# Each date component's maximum value and column names.
_COMPONENTS = {
    "year": (0, "year|yr|yyyy|fy|jahr|année|annee|año|ano|anno|jaar"),
    "quarter": (4, "quarter|qtr|quartal|trimestre"),
    "month": (12, "month|mo|mnth|monat|mois|mes|mese|maand"),
    "week": (53, "week|wk|week_of_year|weekofyear|woche|kw|semaine|semana"),
    "day": (31, "day|dy|day_of_month|tag|jour|día|dia|giorno|dag"),
    "hour": (24, "hour|hr|hour_ending|hour_of_day|stunde|heure|hora|ora|uur"),
    "minute": (59, "minute"),
    "weekday": (7, "weekday|day_of_week|dayofweek|dow"),
    "weekend": (1, "weekend|is_weekend"),
    "day_of_year": (366, "day_of_year|dayofyear|doy|yday|jday|julian_day"),
}
_COMPONENT_BY_NAME = {name: component for component, (_, names) in _COMPONENTS.items() for name in names.split("|")}


def find_time_columns(table: RawTable, options: TableOptions) -> list[Column]:
    """Return the columns that together give each row's time, coarsest first; none if rows are ordered by position."""
    named = {*table.get_columns(options.id_column or (), "id_column"), *table.get_columns(options.target, "target")}
    columns = [column for column in table.columns if column not in named and column.sample]
    parts = {component: column for column in reversed(columns) if (component := detect_date_component(column))}
    clocks = [column for column in columns if not column.is_numeric and column.is_mostly(CLOCK_PATTERN.fullmatch)]
    dates = [column for column in columns if column not in clocks and _has_dates(column, table, options)]
    if table.is_pivoted and (headers := table.columns[-2]) in dates:
        if not headers.is_mostly(YEAR_PATTERN.fullmatch):
            return [headers]
        dates, parts["year"] = [], headers
    labels = (column for column in columns if not column.is_numeric and has_month_labels(column))
    month = parts.get("month") or parts.get("quarter") or next(labels, None)
    time_of_day = clocks[:1] or [parts[name] for name in ("hour", "minute") if name in parts and "hour" in parts]

    years = [column for column in dates if column.is_mostly(YEAR_PATTERN.fullmatch) or (month and _has_spans(column))]
    if full_dates := [column for column in dates if column not in years]:
        date = _select_date_column(full_dates, options)
        return [date, *time_of_day] if date.has_repeats and not _has_time_of_day(date) else [date]
    if not (year := parts.get("year") or next(iter(years), None)):
        steps = [column for column in columns if _has_step_numbers(column, table)]
        return (steps or clocks or [column for column in columns if _has_unknown_dates(column, table)])[:1]
    if "day_of_year" in parts and not ("month" in parts and "day" in parts):
        return [year, parts["day_of_year"], *time_of_day]
    if "week" in parts and not ("month" in parts and ("day" in parts or len(parts["week"].distinct) <= 6)):
        return [year, parts["week"]]
    if not month:
        return [year]
    return [year, month, parts["day"], *time_of_day] if "day" in parts else [year, month]


def get_named_component(column: Column) -> str | None:
    """Return the date component that the column's name denotes."""
    return _COMPONENT_BY_NAME.get(re.sub("^(iso|cal|calendar|fiscal)_|_(no|nr|num|number|name)$", "", column.key))


def detect_date_component(column: Column) -> str | None:
    """Return the component that both name and cells indicate: HR may be a heart rate, and MO Missouri."""
    component = get_named_component(column)
    if component in (None, "year"):
        return component if component and column.is_mostly(YEAR_PATTERN.fullmatch) else None

    def is_valid(text: str) -> bool:
        match = re.fullmatch(r"[wW]?(\d{1,3})(\.0+)?", text)
        return int(match[1]) <= _COMPONENTS[component][0] if match else parse_month(text) is not None

    # One mistyped cell is tolerated here, and refused by row number later.
    return component if sum(not is_valid(text) for text in column.sample) < min(2, len(column.sample)) else None


def has_month_labels(column: Column) -> bool:
    """Return whether the cells name months or quarters. M1, M2 and M3 alone are more likely machines."""
    if not column.is_mostly(parse_month) or re.search("(^|_)(id|series|item|sku|code)$", column.key):
        return False
    if column.key == "period" or not any(re.search(r"\d", text) for text in column.sample):
        return True
    months = {parse_month(text) for text in column.texts[:100]} - {None}
    return months == {1, 4, 7, 10} or len(months) == 12


def validate_calendar_years(year: Column, month: Column) -> None:
    """Refuse the months of a fiscal year: read as a calendar year, its January would precede its April."""
    months = np.array([parse_month(text) or (int(text) if text.isdecimal() else 0) for text in month.texts])
    if len(set(months)) <= 4 or not (has_month_labels(month) or detect_date_component(month) == "month"):
        return
    pairs = pd.DataFrame({"year": year.codes, "month": months[month.codes]}).drop_duplicates()
    steps = pairs.groupby("year")["month"].diff().dropna()
    # In ascending or descending row order, December and January are adjacent within one year.
    wraps_around = any(steps.isin([sign, -11 * sign]).all() and (steps == -11 * sign).any() for sign in (1, -1))
    if wraps_around or _has_spans(year) or re.search("(^|_)(fy|fiscal|financial)(_|$)", year.key):
        raise ValueError(
            f"Column {year.name!r} holds fiscal years, so the calendar year of each month in {month.name!r} is "
            "unknown. Write each month with its calendar year, such as 2024-01."
        )


def _has_spans(column: Column) -> bool:
    """Return whether the cells are years that span two calendar years, such as 2023/24."""
    matches = [re.fullmatch(r"(?i)(?:fy ?)?\d\d(\d\d)[-/–](?:\d\d)?(\d\d)", text) for text in column.sample]
    return all(match and (int(match[1]) + 1) % 100 == int(match[2]) for match in matches)


def _select_date_column(columns: list[Column], options: TableOptions) -> Column:
    """Return the first best-ranked column, unless a peer is far finer: days beside months, or an opening date."""
    if len(columns) == 1:
        return columns[0]
    blanks = {column: find_missing(column, options.na_values)[column.codes].sum() for column in columns}

    def get_rank(column: Column) -> tuple[bool, ...]:
        excess = blanks[column] - min(blanks.values())
        is_varied, is_audit = len(column.sample) > 1, bool(_AUDIT_NAME.search(column.key))
        return is_varied, not is_audit, excess <= 1, column.key in _DATE_NAMES, excess == 0

    best = max(columns, key=get_rank)
    for other in columns:
        is_comparable = other.key in _DATE_NAMES or _has_time_of_day(other) == _has_time_of_day(best)
        if get_rank(other) == get_rank(best) and is_comparable and len(other.distinct) >= 2.5 * len(best.distinct):
            best = other
    return best


def _has_time_of_day(column: Column) -> bool:
    clocks = (re.search(r"\d\d?(:\d\d)+( ?[ap]m)?", text, re.I) for text in column.sample)
    return any(clock and not re.fullmatch(r"[0:]+|12(:00)+ ?am", clock[0], re.I) for clock in clocks)


def _has_unknown_dates(column: Column, table: RawTable) -> bool:
    """Dates in an unknown format must be refused: read by row, a newest-first file would be forecast backwards."""
    if column.is_numeric or not column.is_mostly(re.compile(r"(?<!\d)(19|20)\d\d(?!\d)|\bfy ?\d\d\b", re.I).search):
        return False
    is_index = column is table.columns[0] and 2 * len(column.distinct) > len(table)
    has_time_name = TIME_COLUMN_PATTERN.search(column.key) or get_named_component(column)
    return bool(is_index or has_time_name or _has_time_of_day(column))


def _has_dates(column: Column, table: RawTable, options: TableOptions) -> bool:
    if pa.types.is_timestamp(column.cells.type):
        return True
    has_time_name, is_first = bool(TIME_COLUMN_PATTERN.search(column.key)), column is table.columns[0]
    if not column.is_numeric:
        if column.key in _DATE_NAMES or not (options.date_format or column.is_mostly(is_date)):
            return column.key in _DATE_NAMES
        is_index = is_first and not column.is_mostly(re.compile(r"\D*\d+").fullmatch)
        return has_time_name or is_index or _parses_as_dates(column, options)
    if not (has_time_name or (is_first and len(table.columns) > 1)) or not _parses_as_dates(column, options):
        return False
    if column.key in _DATE_NAMES or get_named_component(column) == "year":
        return True
    # Other numbers that could be dates are dates only if they are evenly spaced.
    numbers = np.unique(parse_distinct_numbers(column))
    steps, min_steps, tolerance = np.diff(numbers), *((1, 0.11) if has_time_name else (3, 1e-5))
    is_even = len(steps) >= min_steps and np.isclose(steps, np.nanmedian(steps), tolerance).mean() >= 0.6
    return is_even or numbers[0] > 1e8 if has_time_name else is_even and not (column.has_name and column.has_repeats)


def _parses_as_dates(column: Column, options: TableOptions) -> bool:
    sample = pa.chunked_array([[text for text in column.sample if not is_total(text)] or [""]])
    try:
        return infer_timestamps(replace(column, cells=sample), options.date_format).format.kind != "step"
    except DateParseError as error:
        return isinstance(error, AmbiguousDateError) or error.mask.mean() < 0.5


def _has_step_numbers(column: Column, table: RawTable) -> bool:
    if not (column.key in _STEP_NAMES or get_named_component(column)) or not column.is_integer:
        return False
    steps = np.diff(np.unique(parse_distinct_numbers(column)))
    if len(table.columns) < 2 or len(steps) == 0 or (steps == np.fmin.reduce(steps)).mean() < 0.6:
        return False
    # Repeating months 1 to 12, or a temperature T, are not steps: a step occurs once for each id.
    ids = [c for c in table.columns[:10] if c is not column and (c.is_integer or not c.is_numeric)]
    pairs = (pd.DataFrame({0: column.codes, 1: c.codes}) for c in ids if 2 * len(c.distinct) <= len(table))
    return not column.has_repeats or any(column.key in _STEP_NAMES[2:] or not p.duplicated().any() for p in pairs)


def parse_distinct_numbers(column: Column) -> np.ndarray:
    """Return `column.distinct` as float64, with NaN for a cell that is not a plain number."""
    return pd.to_numeric(column.texts if column.is_text else column.distinct.to_pandas(), "coerce").to_numpy(float)


def is_calendar_label(text: str) -> bool:
    return bool(parse_month(text)) or text.lower() in get_weekday_names() or (is_date(text) and not text.isdigit())


def is_calendar_column(column: Column) -> bool:
    return any(is_calendar_label(text) or text.lower() in ("true", "false", "yes") for text in column.sample)


def has_yearless_labels(column: Column) -> bool:
    """Return whether the cells are labels such as 1-01, Jan 5 or 13:00, mostly in chronological order."""
    texts, max_fields = column.texts, 3 if column.is_mostly(CLOCK_PATTERN.fullmatch) else 2
    if (texts.str.count(r"\d+").gt(max_fields) | texts.str.contains(r"\d{4}")).any():
        return False
    keys = [[parse_month(re.sub(r"[\W\d]", "", t)) or 0, *map(int, re.findall(r"\d+", t))] for t in texts[:1000]]
    return column.is_mostly(is_calendar_label) and sum(a <= b for a, b in pairwise(keys)) >= 0.7 * (len(keys) - 1)
