"""Infer a column's `TimeFormat`, one for all its cells, and parse the column as timestamps or step numbers."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta, timezone, tzinfo
from typing import Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..frequency.calendars import DAY, HOUR, MINUTE, MONTHS, SECOND
from ..io.raw_table import Column
from .cells import UTC_OFFSET_HOURS, WORD, get_month_numbers, get_weekday_names

TIME_COLUMN_PATTERN = re.compile(
    r"(^|_)(ds|ts|dt|date|datum|fecha|time|timestamp|datetime|epoch|unix|period"
    r"|year|yearmonth|yyyymm(dd)?|month|week|day|at)($|_)"
)
_EXCEL_SERIAL_OF_1970 = 25_569
_NAT = np.iinfo(np.int64).min
# Patterns match the output of `_normalize_date`. Each key is the frequency that its patterns imply.
_PATTERNS = {
    None: (
        *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d", "%Y %m %d %H", "%G w%V %u"),
        *("%d m%m %Y", "m%m %d %Y", "%Y m%m %d", "%d m%m %y", "m%m %d %y", "%Y d%j"),
        *("%y%m%d", "%d%m%y", "%m%d%y", "%Y%m%d", "%d%m%Y", "%m%d%Y", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"),
    ),
    "MS": ("%Y %m", "%m %Y", "m%m %Y", "%Y m%m", "m%m %y", "%Y%m"),
    "QS": ("%Y q%m", "q%m %Y", "q%m %y", "%y q%m"),
    "W": ("%G w%V", "w%V %G", "%G%V"),
    "YS": ("%Y", "%Y-%y"),
}
_FREQUENCIES = {pattern: frequency for frequency, patterns in _PATTERNS.items() for pattern in patterns}
_ZONE = rf"(?P<zone>(?:utc|gmt)? ?[+-]\d\d(?::?\d\d)?|{'|'.join(UTC_OFFSET_HOURS)})"
_TIME = r"(?P<hour>\d\d?)(?:[:.h](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+)?))?)"
_CLOCK = rf"{_TIME}[ \x{{202f}}]?(?P<am_pm>[ap]\.?m\.?)? ?{_ZONE}?"
_DATETIME = rf"^(?P<date>.+?)(?:(?:t|[ _,]+(?:at )?){_CLOCK}(?: - .*)?)?$"


@dataclass(frozen=True)
class TimeFormat:
    """How a column encodes times. `pattern` is one of `_PATTERNS`, the user's `date_format`, or the epoch's unit."""

    kind: Literal["timestamp", "text", "strftime", "epoch", "excel_serial", "decimal_year", "step"]
    pattern: str = ""


@dataclass(frozen=True)
class Timestamps:
    """Microseconds since 1970, as wall-clock time and in UTC. The two are equal if `zone` is None."""

    local: np.ndarray
    utc: np.ndarray
    zone: tzinfo | None = None
    format: TimeFormat = field(default_factory=lambda: TimeFormat("step"))

    @property
    def period(self) -> str | None:
        """The frequency that the format implies, such as "QS" for `2024 Q1`."""
        return _FREQUENCIES.get(self.format.pattern) if self.format.kind == "text" else None

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, local=self.local[indices], utc=self.utc[indices])


class DateParseError(ValueError):
    """`mask` marks the invalid cells. The message completes the sentence "Column c holds x, which ..."."""

    def __init__(self, mask: np.ndarray, problem: str) -> None:
        super().__init__(problem)
        self.mask = np.asarray(mask)


class AmbiguousDateError(DateParseError):
    """Several formats match all cells."""


def infer_timestamps(
    column: Column, date_format: str | None = None, preferred: TimeFormat | None = None
) -> Timestamps:
    """Parse `column.distinct`, and return the inferred format in `.format`. `preferred` resolves an ambiguity."""
    if pa.types.is_timestamp(column.cells.type):
        return parse_timestamps(column, TimeFormat("timestamp"))
    if date_format:
        return parse_timestamps(column, TimeFormat("strftime", date_format))
    if not column.is_numeric:
        return _parse_dates(column.texts, TimeFormat("text"), preferred)
    numbers = _parse_finite_numbers(column)
    if column.key in ("t", "step", "time_step", "timestep", "time_idx"):
        return parse_timestamps(column, TimeFormat("step"))
    median, months = float(np.median(numbers)), numbers * 12
    if "week" in column.key and ((numbers >= 1e5) & (numbers < 1e6) & (numbers % 1 == 0)).all():
        return parse_timestamps(column, TimeFormat("text", "%G%V"))
    if median >= 1500 and ((numbers % 1 == 0).all() or column.texts.str.fullmatch(r"\d{4}\.(0[1-9]|1[0-2])").all()):
        try:
            return _parse_dates(column.texts, TimeFormat("text"), preferred)
        except DateParseError as error:
            if isinstance(error, AmbiguousDateError) or error.mask.mean() < 0.2:
                raise
    if median >= 1e8:
        unit = next((unit for unit, limit in (("s", 1e10), ("ms", 1e13), ("us", 1e16)) if median < limit), "ns")
        return parse_timestamps(column, TimeFormat("epoch", unit))
    if 15_000 < median < 60_000 and TIME_COLUMN_PATTERN.search(column.key):
        return parse_timestamps(column, TimeFormat("excel_serial"))
    is_decimal_year = 1500 < median < 2200 and np.abs(months - np.rint(months)).max() <= 0.05
    return parse_timestamps(column, TimeFormat("decimal_year" if is_decimal_year else "step"))


def parse_timestamps(column: Column, time_format: TimeFormat) -> Timestamps:
    """Parse `column.distinct` with `time_format`. Raise `DateParseError` for cells that do not match it."""
    if time_format.kind == "timestamp":
        index = pd.DatetimeIndex(column.distinct.to_pandas()).as_unit("us")
        return Timestamps(index.tz_localize(None).asi8, index.asi8, index.tz, time_format)
    if time_format.kind in ("text", "strftime"):
        return _parse_dates(column.texts, time_format)
    times = numbers = _parse_finite_numbers(column)
    if time_format.kind == "epoch":
        if (is_outlier := np.abs(numbers / np.median(numbers)) > 20).any():
            raise DateParseError(is_outlier, "is in another time unit than the other rows. Correct it.")
        unit = time_format.pattern
        times = numbers // 1000 if unit == "ns" else numbers * {"s": SECOND, "ms": 1000}.get(unit, 1)
    elif time_format.kind == "excel_serial":
        times = np.rint((numbers - _EXCEL_SERIAL_OF_1970) * DAY / SECOND) * SECOND
    elif time_format.kind == "decimal_year":
        times = np.rint((numbers - 1970) * 12).astype(np.int64).astype("M8[M]").astype("M8[us]").view(np.int64)
    elif (is_fraction := numbers % 1 != 0).any():
        raise DateParseError(is_fraction, "is neither a date nor an integer step. Replace the column with dates.")
    times = times if times.dtype.kind == "i" else np.rint(times).astype(np.int64)
    return Timestamps(times, times, None, time_format)


def _parse_finite_numbers(column: Column) -> np.ndarray:
    numbers = pd.to_numeric(column.texts.str.replace(r"\.0+$", "", regex=True), errors="coerce").to_numpy()
    if (is_invalid := ~(np.abs(numbers) < 2**63)).any():
        raise DateParseError(is_invalid, "is not a numeric time like the other rows. Correct it.")
    return numbers


def _parse_dates(texts: pd.Series, time_format: TimeFormat, preferred: TimeFormat | None = None) -> Timestamps:
    """Parse `texts`. If `time_format.pattern` is empty, infer it; `preferred` wins if it matches."""
    pattern, is_strftime = time_format.pattern, time_format.kind == "strftime"
    if is_strftime and re.search("%[HIXcT]", pattern):
        zones = pd.Series("", index=texts.index)
        if re.search("%[zZ]$", pattern):
            zones = texts.str.lower().str.extract(f"{_ZONE}$")["zone"].fillna("")
            texts, pattern = texts.str.replace(f"(?i) ?{_ZONE}$", "", regex=True), pattern[:-2].rstrip()
        return _apply_offsets(_parse_with_date_format(texts, pattern), zones, time_format)
    is_iso = not is_strftime and re.fullmatch(r"\d{4}-\d\d-\d\d([ T][\d:.]+)?", texts.iloc[0])
    if is_iso and pattern in ("", "%Y %m %d"):
        with suppress(pa.ArrowInvalid):
            times = pa.array(texts).cast(pa.timestamp("us")).cast(pa.int64()).to_numpy()
            return Timestamps(times, times, None, TimeFormat("text", "%Y %m %d"))
    texts = texts.str.lower().str.removeprefix("'").str.replace("\n", " ")
    texts = texts.str.replace(r"(^|\s)(\d\d?) ?([ap]m)$", r"\1\2:00 \3", regex=True)
    texts = texts.str.replace(r"^(\d{8})[t _](\d\d)(\d\d)(\d\d)", r"\1 \2:\3:\4", regex=True)
    fields = pa.Table.from_struct_array(pc.extract_regex(pa.array(texts), _DATETIME)).to_pandas()
    codes, distinct = pd.factorize(fields["date"])
    dates = pd.Series(distinct).str.replace(r"^(\d{4,})\.0+$", r"\1", regex=True)
    if not pattern.startswith("%Y"):
        dates = dates.str.replace(r"^(\d{7})$", r"0\1", regex=True)  # 01022024 stored as an integer
    try:
        if is_strftime:
            days = _parse_with_date_format(dates, pattern)
        else:
            days, pattern = _select_pattern(dates, pattern, preferred.pattern if preferred else "")
    except DateParseError as error:
        error.mask = error.mask[codes]
        raise
    times = days[codes] + _parse_time_of_day(fields)
    return _apply_offsets(times, fields["zone"], replace(time_format, pattern=pattern))


def compute_regularity(days: np.ndarray) -> float:
    """Return the fraction of steps that hold one of `days`, on the coarsest regular grid that contains them all."""
    days = np.unique(days[days != _NAT])
    if len(days) < 2:
        return 1.0
    steps = np.diff(MONTHS.get_period(days) if np.ptp(MONTHS.get_phase(days)) == 0 else days)
    return float(len(days) / (steps.sum() / np.gcd.reduce(steps) + 1))


def _parse_with_date_format(texts: pd.Series, date_format: str) -> np.ndarray:
    if not re.search("%[YyGcx]", date_format):
        raise ValueError(f"date_format={date_format!r} has no year. Use strftime directives, such as %d/%m/%Y.")
    try:
        times = _strptime(texts, date_format)
    except (re.error, ValueError) as error:
        cause = "a directive is repeated" if isinstance(error, re.error) else error
        raise ValueError(f"date_format={date_format!r} is invalid: {cause}. An example is %d/%m/%Y.") from None
    if (times == _NAT).any():
        raise DateParseError(times == _NAT, f"does not match date_format={date_format!r}. Correct one or the other.")
    return times


def _strptime(texts: pd.Series, pattern: str) -> np.ndarray:
    """Return microseconds since 1970, or `_NAT` for a text that does not match."""
    if re.search("%[VWU]", pattern) and not re.search("%[uwaA]", pattern):
        texts, pattern = texts + (" 7" if "%U" in pattern else " 1"), pattern + " %u"
    times = pd.DatetimeIndex(pd.to_datetime(texts, format=pattern, errors="coerce"))
    if "%y" in pattern:  # A two-digit year is in the century that ends ten years from now.
        times = times.where(~(times.year > pd.Timestamp.now().year + 10), times - pd.DateOffset(years=100))
    return times.as_unit("us").asi8


def _select_pattern(dates: pd.Series, required: str, preferred: str) -> tuple[np.ndarray, str]:
    """Parse `dates` with the `required` pattern, or else with the only plausible one, and return that pattern."""
    years = dates.str.extract(r"^(\d{4})[-/](?:\d\d)?(\d\d)$").astype(float)
    if required == "%Y-%y" or (not required and len(dates) > 1 and ((years[0] + 1) % 100 == years[1]).all()):
        return _parse_with_date_format(dates.str[:4], "%Y"), "%Y-%y"  # fiscal years: 2008-09, 2009-10
    normalized = dates.map(_normalize_date)
    shapes = np.array([text.count(" ") or -len(text) for text in normalized])
    patterns = [required] if required else [pattern for pattern in _FREQUENCIES if pattern not in ("%G%V", "%Y-%y")]
    parsed = {pattern: _match_pattern(normalized, shapes, pattern, not required) for pattern in patterns}
    matching = {pattern: days for pattern, days in parsed.items() if (days != _NAT).all()}
    if not matching:
        is_valid = max((days != _NAT for days in parsed.values()), key=np.count_nonzero)
        example = f" in the format of {dates[np.argmax(is_valid)]!r}" if is_valid.any() else ""
        raise DateParseError(~is_valid, f"is not a date{example}. Correct it, or set date_format (--date-format).")
    if len(matching) > 1 and len(dates) > 2 and normalized.str[2:].nunique() == 1:
        matching.pop("%y %m %d", None)  # 01.03.24, 02.03.24 are days of one month, not one day of each year
    if certain := preferred if preferred in matching else "%Y%m" if "%Y%m" in matching else "":
        return matching[certain], certain
    best, *others = sorted(matching, key=lambda pattern: -compute_regularity(matching[pattern]))
    for other in others:
        differs = matching[other] != matching[best]
        if differs.any() and compute_regularity(matching[best]) < max(0.3, 2 * compute_regularity(matching[other])):
            index = int(np.argmax(differs))
            separator = (re.findall(r"\W", dates[index]) or [""])[0]
            first, second = (
                f"{pd.Timestamp(matching[pattern][index], unit='us'):%d %B %Y} "
                f"({pattern.replace('m%m', '%b').replace(' ', separator)})"
                for pattern in (best, other)
            )
            raise AmbiguousDateError(differs, f"may be {first} or {second}. Set date_format (--date-format).")
    return matching[best], best


def _normalize_date(date: str) -> str:
    """Reduce a date to fields: `mon, 5th march 2024` gives `5 m3 2024`, and `2024q2` gives `2024 q4` (its month)."""
    months = [word for word in WORD.findall(date) if word in get_month_numbers()]

    def replace_word(match: re.Match[str]) -> str:
        word = match[0]
        if months and word == months[-1]:
            return f" m{get_month_numbers()[word]} "
        if word in get_weekday_names() or word in ("st", "nd", "rd", "th", "of", "de", "t", "年", "月", "日"):
            return " "
        return " w" if word in ("week", "wk", "kw") else f" {word}"

    date = re.sub(r"^(\d{4}-\d\d-\d\d)(/| - )\d{4}-\d\d-\d\d$", r"\1", date)  # a range, such as a pandas week
    date = re.sub(r"^([1-4])q\W*", r"q\1 ", date)
    date = re.sub(r"\b([qw]) ", r"\1", re.sub(r"[\W_]+", " ", WORD.sub(replace_word, date)))
    return re.sub(r"q(\d+)", lambda match: f"q{3 * int(match[1]) - 2}", date).strip()


def _match_pattern(dates: pd.Series, shapes: np.ndarray, pattern: str, is_inferring: bool) -> np.ndarray:
    """Apply `_strptime` to normalized dates, with `_NAT` also for implausible results."""
    # A shape is the count of spaces or, with none, minus the length: strptime would accept fields of one digit.
    if not (is_valid := shapes == (pattern.count(" ") or -len(re.sub("%[YG]", "0000", pattern)))).any():
        return np.full(len(dates), _NAT)
    days = _strptime(dates.where(is_valid, ""), pattern)
    years = days.view("M8[us]").astype("M8[Y]").astype(np.int64) + 1970
    if is_inferring and pattern == "m%m %y":  # Jan-01 to Jan-31 are days without a year
        numbers = set(years % 100)
        are_days = numbers <= set(range(1, 32)) and (compute_regularity(days) < 0.5 or {1, 28} <= numbers)
        if are_days or (len(numbers) > 1 and dates.str.split().str[0].nunique() == 1):
            return np.full(len(dates), _NAT)
    return np.where((shapes < 0) & ((years < 1500) | (years > 2200)), _NAT, days)


def _parse_time_of_day(fields: pd.DataFrame) -> np.ndarray:
    texts = (fields[name].replace("", "0").str.replace(",", ".") for name in ("hour", "minute", "second"))
    hour, minute, second = (pa.array(text).cast(pa.float64()).to_numpy() for text in texts)
    is_12_hour = (fields["am_pm"] != "").to_numpy()
    hours = np.where(is_12_hour, hour % 12 + 12 * fields["am_pm"].str.startswith("p"), hour)
    times = np.rint(hours * HOUR + minute * MINUTE + second * SECOND).astype(np.int64)
    if (is_invalid := (times > DAY) | (minute > 59) | (second > 60) | (is_12_hour & (hour > 12))).any():
        raise DateParseError(is_invalid, "has an invalid time of day. Correct it.")
    return times


def _apply_offsets(local: np.ndarray, zones: pd.Series, time_format: TimeFormat) -> Timestamps:
    """Offsets do not identify a time zone, so the result's `zone` is the fixed offset of the latest time."""
    if (is_naive := (zones == "").to_numpy()).all():
        return Timestamps(local, local, None, time_format)
    if is_naive.any():
        minority, problem = (is_naive, "lacks the") if is_naive.mean() <= 0.5 else (~is_naive, "has a")
        raise DateParseError(minority, f"{problem} UTC offset, unlike other rows. Write all times in one format.")
    codes, names = pd.factorize(zones)
    offsets = np.array([_parse_offset(name) for name in names])[codes]
    if (is_invalid := (offsets < -12 * HOUR) | (offsets > 14 * HOUR)).any():
        raise DateParseError(is_invalid, "has an invalid UTC offset. Write a range of hours as 9:00 - 17:00.")
    utc = local - offsets
    return Timestamps(local, utc, timezone(timedelta(microseconds=int(offsets[utc.argmax()]))), time_format)


def _parse_offset(zone: str) -> int:
    if match := re.search(r"([+-])(\d\d):?(\d\d)?", zone):
        return int(f"{match[1]}1") * (int(match[2]) * HOUR + int(match[3] or 0) * MINUTE)
    return UTC_OFFSET_HOURS[zone] * HOUR
