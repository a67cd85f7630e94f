"""Calendars: vectorized conversion between times and the period indices of one frequency.

Times are int64 microseconds since 1970. A series' *phase* is the offset of its timestamps within each period: half
past the hour, Wednesday, the 15th.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
YEAR = 365 * DAY
FIRST_MONDAY = 4 * DAY
MONTH_END = 30 * DAY


class Calendar(ABC):
    @abstractmethod
    def get_time(self, period: np.ndarray, phase: np.ndarray | int) -> np.ndarray:
        """Return the timestamp of each period."""

    @abstractmethod
    def get_period(self, time: np.ndarray) -> np.ndarray:
        """Return the period that contains each time."""

    def get_start(self, period: np.ndarray) -> np.ndarray:
        return self.get_time(period, 0)

    def get_phase(self, time: np.ndarray) -> np.ndarray:
        """Return the latest phase whose timestamp is `time`. For a time off the calendar, no phase reproduces it."""
        return (time - self.get_time(self.get_period(time), 0)) % DAY


@dataclass(frozen=True)
class FixedIntervalCalendar(Calendar):
    length: int
    origin: int = 0

    def get_time(self, period: np.ndarray, phase: np.ndarray | int) -> np.ndarray:
        return period * self.length + (self.origin + phase)

    def get_period(self, time: np.ndarray) -> np.ndarray:
        return (time - self.origin) // self.length

    def get_phase(self, time: np.ndarray) -> np.ndarray:
        return (time - self.origin) % self.length


@dataclass(frozen=True)
class MonthlyCalendar(Calendar):
    """A day that a month lacks is clipped to its last, so the phase `MONTH_END` gives month ends."""

    def get_time(self, period: np.ndarray, phase: np.ndarray | int) -> np.ndarray:
        return np.minimum(self.get_start(period) + phase // DAY * DAY, self.get_start(period + 1) - DAY) + phase % DAY

    def get_period(self, time: np.ndarray) -> np.ndarray:
        return time.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)

    def get_start(self, period: np.ndarray) -> np.ndarray:
        return period.astype("datetime64[M]").astype("datetime64[us]").astype(np.int64)

    def get_phase(self, time: np.ndarray) -> np.ndarray:
        period = self.get_period(time)
        is_last_day = time >= self.get_start(period + 1) - DAY
        return np.where(is_last_day, MONTH_END + time % DAY, time - self.get_start(period))


@dataclass(frozen=True)
class WeekdayOfMonthCalendar(MonthlyCalendar):
    """Of each month's days in `weekmask`, the one `offset` after the first or last: business days, third Fridays."""

    roll: Literal["forward", "backward"]
    weekmask: str = "Mon Tue Wed Thu Fri"
    offset: int = 0

    def get_time(self, period: np.ndarray, phase: np.ndarray | int) -> np.ndarray:
        days = (super().get_time(period, 0 if self.roll == "forward" else MONTH_END) // DAY).astype("datetime64[D]")
        return np.busday_offset(days, self.offset, self.roll, self.weekmask).astype(np.int64) * DAY + phase % DAY

    def get_phase(self, time: np.ndarray) -> np.ndarray:
        return time % DAY


WEEKS, MONTHS = FixedIntervalCalendar(WEEK, FIRST_MONDAY), MonthlyCalendar()


@dataclass(frozen=True)
class ScheduleCalendar(Calendar):
    """The same phases, `slots`, in every period of `cycle`: business days, working hours, the 1st and the 16th."""

    slots: np.ndarray
    cycle: Calendar = WEEKS

    def get_time(self, period: np.ndarray, phase: np.ndarray | int) -> np.ndarray:
        cycles, slot = np.divmod(period, len(self.slots))
        return self.cycle.get_time(cycles, self.slots[slot]) + phase

    def get_period(self, time: np.ndarray) -> np.ndarray:
        slot = np.searchsorted(self.slots, self.cycle.get_phase(time), side="right") - 1
        return self.cycle.get_period(time) * len(self.slots) + slot


@dataclass(frozen=True)
class OffsetCalendar(Calendar):
    """Any other pandas offset, enumerated from an `origin` before the first time."""

    offset: pd.offsets.BaseOffset
    origin: pd.Timestamp

    def get_time(self, period: np.ndarray, phase: np.ndarray | int) -> np.ndarray:
        times = pd.date_range(self.origin, periods=int(period.max(initial=0)) + 1, freq=self.offset, unit="us")
        return times.asi8[np.maximum(period, 0)] + phase

    def get_period(self, time: np.ndarray) -> np.ndarray:
        end = pd.Timestamp(time.max(), unit="us") if time.size else self.origin
        return np.searchsorted(pd.date_range(self.origin, end, freq=self.offset, unit="us").asi8, time, "right") - 1  # type: ignore[call-overload]
