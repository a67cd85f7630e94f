"""`Frequency`: a step on a calendar, and its conversion from a pandas alias."""

import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas import offsets
from pandas.tseries.frequencies import to_offset

from ..parsing.dates import Timestamps
from . import calendars
from .calendars import DAY, FIRST_MONDAY, HOUR, MINUTE, MONTH_END, WEEK, FixedIntervalCalendar, ScheduleCalendar

MAX_STEP_YEARS = 100
_LEGACY_ALIASES = {
    **{"H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "BH": "bh", "d": "D", "w": "W", "b": "B"},
    **{"M": "ME", "Q": "QE", "Y": "YE", "A": "YE", "AS": "YS", "SM": "SME", "BM": "BME", "BQ": "BQE", "BA": "BYE"},
    **{"hourly": "h", "daily": "D", "weekly": "W", "monthly": "MS", "quarterly": "QS", "yearly": "YS"},
}


@dataclass(frozen=True)
class Frequency:
    """A step of `stride` periods of a calendar. Without an `alias`, times are step numbers.

    Rows that are assigned to steps get the timestamp at `label_phase`, in periods equal to `anchor` modulo the stride:
    each step's first period or, if `is_right_labelled`, its last. If `is_tolerant`, a time may lie anywhere in its
    period. For times with a zone, the calendar runs on the local clock if `is_local`, and otherwise in UTC.
    """

    calendar: calendars.Calendar
    stride: int = 1
    alias: str | None = None
    season: int = 1
    label_phase: int = 0
    anchor: int = 0
    is_right_labelled: bool = False
    is_tolerant: bool = False
    is_local: bool = True

    @property
    def is_intraday(self) -> bool:
        return isinstance(self.calendar, FixedIntervalCalendar) and self.calendar.length % DAY > 0

    def get_clock(self, timestamps: Timestamps) -> np.ndarray:
        return timestamps.local if self.is_local else timestamps.utc

    def is_valid_in_period(self, times: np.ndarray) -> np.ndarray:
        """Return which times may represent their periods at any phase. A Saturday does not represent Friday."""
        if self.is_tolerant and isinstance(self.calendar, ScheduleCalendar):
            return times - self.calendar.get_start(self.calendar.get_period(times)) < DAY
        return np.full(len(times), self.is_tolerant)

    def assign_periods(self, times: np.ndarray) -> np.ndarray:
        """Return the period that labels the step of each time."""
        periods = self.calendar.get_period(times)
        if self.is_right_labelled:
            return periods + (self.anchor - periods) % self.stride
        return periods - (periods - self.anchor) % self.stride

    def get_step_bounds(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and the exclusive end of the step of each time."""
        first_periods = self.assign_periods(times) - (self.stride - 1) * self.is_right_labelled
        return self.calendar.get_start(first_periods), self.calendar.get_start(first_periods + self.stride)


def get_season_length(freq: str) -> int:
    """Return the steps in a season: a day of hours, a week of days, a year of weeks or months; otherwise 1."""
    return parse_frequency(freq).season


def parse_frequency(freq: str, origin: int = 0) -> Frequency:
    """Convert a pandas alias. Steps that do not divide a day are counted from the time `origin`."""
    offset = _parse_offset(freq)
    alias, count, rule = offset.freqstr, offset.n, offset.rule_code.split("-")[0]
    calendar: calendars.Calendar
    if isinstance(offset, offsets.Day | offsets.Tick):
        return make_fixed_frequency(count * DAY if rule == "D" else offset.nanos // 1000, origin)
    if isinstance(offset, offsets.Week) and (weekday := offset.kwds.get("weekday")) is not None:
        calendar = FixedIntervalCalendar(WEEK, FIRST_MONDAY + (weekday + 1) * DAY)
        return Frequency(calendar, count, alias, count_steps(52, count), 6 * DAY, is_right_labelled=True)
    if rule == "B":
        calendar = ScheduleCalendar(np.arange(5) * DAY)
        return Frequency(calendar, count, alias, count_steps(5, count), is_tolerant=count == 1)
    if match := re.fullmatch(r"(B?)([MQY])([SE])", rule):
        is_business, stride, is_end = bool(match[1]), {"M": 1, "Q": 3, "Y": 12}[match[2]] * count, match[3] == "E"
        business_calendar = calendars.WeekdayOfMonthCalendar("backward" if is_end else "forward")
        calendar = business_calendar if is_business else calendars.MonthlyCalendar()
        month = getattr(offset, "startingMonth", None) or getattr(offset, "month", 12 if is_end else 1)
        phase = MONTH_END if is_end and not is_business else 0
        return Frequency(calendar, stride, alias, count_steps(12, stride), phase, month - 1, is_end, is_tolerant=True)
    season = {"SMS": 24, "SME": 24, "bh": 8, "C": 5, "WOM": 12, "LWOM": 12}.get(rule, 1)
    if count > max(season, 12):
        raise ValueError(f"freq={freq!r} is too long a step: the maximum multiple of {rule} is {max(season, 12)}.")
    start = pd.Timestamp(origin, unit="us").normalize() - pd.DateOffset(years=1)
    return Frequency(calendars.OffsetCalendar(offset.base, start), count, alias, count_steps(season, count))


def make_fixed_frequency(length: int, origin: int = 0) -> Frequency:
    """Return the frequency whose steps all last `length` microseconds."""
    if length % DAY:
        alias = to_offset(pd.Timedelta(length, "us")).freqstr
        cycle = HOUR if length < MINUTE else WEEK if DAY % length else DAY
    else:
        alias, cycle = offsets.Day(length // DAY).freqstr, 52 * WEEK if length % WEEK == 0 else WEEK
    calendar = FixedIntervalCalendar(length, origin)
    return Frequency(calendar, 1, alias, count_steps(cycle, length), is_tolerant=length == DAY)


def count_steps(cycle: int, step: int) -> int:
    return 1 if cycle % step else cycle // step


def _parse_offset(freq: str) -> offsets.BaseOffset:
    alias = re.sub("[A-Za-z]+", lambda word: _LEGACY_ALIASES.get(word[0], word[0]), freq.strip(), count=1)
    start = pd.Timestamp("2000-01-01")
    with suppress(ValueError, OverflowError):
        offset = to_offset(alias)
        # The product uses Python integers, since `start + offset` wraps around for a large multiple.
        duration = offset.n * ((start + offset.base * 2) - (start + offset.base)).total_seconds()
        is_microseconds = not isinstance(offset, offsets.Tick) or offset.nanos % 1000 == 0
        if offset.n >= 1 and is_microseconds and duration <= MAX_STEP_YEARS * 366 * 86_400:
            return offset
    raise ValueError(
        f"freq={freq!r:.60} is not a frequency between a microsecond and {MAX_STEP_YEARS} years. "
        "Use a pandas alias, such as 15min, h, D, B, W-MON, MS or QE."
    )
