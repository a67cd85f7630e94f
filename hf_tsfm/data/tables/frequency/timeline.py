"""Convert between each series' steps and timestamps, and between time zones and their wall clocks."""

from dataclasses import dataclass, replace
from datetime import UTC, timezone, tzinfo
from typing import Self
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ....utils.messages import warn_user
from ..parsing.dates import Timestamps
from .calendars import DAY, HOUR
from .frequency import Frequency

# One zone for each common combination of a UTC offset and daylight saving rules.
_DST_ZONES = (
    *("Europe/Berlin", "Europe/London", "Europe/Helsinki", "Asia/Jerusalem", "Africa/Cairo", "Pacific/Auckland"),
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles", "America/Halifax"),
    *("America/Santiago", "America/Sao_Paulo", "America/Mexico_City", "Australia/Sydney", "Australia/Adelaide"),
)


@dataclass(frozen=True)
class Timeline:
    """Each series' first period and phase on a shared calendar."""

    frequency: Frequency
    zone: tzinfo | None
    starts: np.ndarray
    phases: np.ndarray

    def get_timestamps(self, series: np.ndarray, steps: np.ndarray) -> pd.Index:
        times = self._get_times(series, steps).ravel()
        if self.frequency.alias is None:
            return pd.Index(times)
        if self.zone is not None and self.frequency.is_local:
            return localize_times(times, self.zone)
        index = pd.DatetimeIndex(times.view("datetime64[us]"), copy=False)
        return index if self.zone is None else index.tz_localize("UTC").tz_convert(self.zone)

    def count_steps_until(self, series: np.ndarray, times: ArrayLike) -> np.ndarray:
        clock = self._convert_to_clock(np.ravel(times) if np.ndim(times) != 1 else times).reshape(np.shape(times))
        series, clock = np.broadcast_arrays(series, clock)
        steps = (self.frequency.calendar.get_period(clock) - self.starts[series]) // self.frequency.stride
        return np.maximum(steps + (self._get_times(series, steps) <= clock), 0)

    def select(self, series: np.ndarray) -> Self:
        return replace(self, starts=self.starts[series], phases=self.phases[series])

    def _get_times(self, series: np.ndarray, steps: np.ndarray) -> np.ndarray:
        periods = self.starts[series] + steps * self.frequency.stride
        return self.frequency.calendar.get_time(periods, self.phases[series])

    def _convert_to_clock(self, times: ArrayLike) -> np.ndarray:
        """Return microseconds on the calendar's clock. A naive time is in the table's zone."""
        if self.frequency.alias is None:
            return np.asarray(times).astype(np.int64)
        is_text = np.asarray(times).dtype.kind == "U"
        index = pd.DatetimeIndex(pd.Index(times).map(pd.Timestamp) if is_text else times).as_unit("us")  # type: ignore[arg-type]
        if self.zone is not None:
            index = localize_times(index.asi8, self.zone) if index.tz is None else index
            index = index.tz_convert(self.zone if self.frequency.is_local else "UTC")
        return index.tz_localize(None).asi8


def localize_times(local: np.ndarray, zone: tzinfo, is_dst: bool = True) -> pd.DatetimeIndex:
    """Attach `zone` to wall-clock microseconds. `is_dst` selects the first of the two occurrences of an hour."""
    index = pd.DatetimeIndex(local.view("datetime64[us]"))
    return index.tz_localize(zone, ambiguous=np.full(len(index), is_dst), nonexistent="shift_forward")


def convert_to_local(utc: np.ndarray, zone: tzinfo | str) -> np.ndarray:
    return pd.DatetimeIndex(utc.view("datetime64[us]"), tz="UTC").tz_convert(zone).tz_localize(None).asi8


def _is_naive(timestamps: Timestamps) -> bool:
    """Return whether the times are wall-clock times with no zone. Epoch numbers are UTC instants."""
    return timestamps.zone is None and timestamps.format.kind != "epoch"


def apply_zone(timestamps: Timestamps, zone: tzinfo | None) -> Timestamps:
    """Localize naive times to `zone`, and convert others. Times with explicit offsets keep their wall clocks."""
    if zone is None or all(isinstance(each, timezone) and each != UTC for each in (zone, timestamps.zone)):
        return timestamps
    if _is_naive(timestamps):
        return replace(timestamps, utc=localize_times(timestamps.local, zone).asi8, zone=zone)
    return replace(timestamps, local=convert_to_local(timestamps.utc, zone), zone=zone)


def infer_zone(timestamps: Timestamps) -> tzinfo | None:
    """Return the times' zone. For several UTC offsets in text, return a zone whose rules reproduce them all."""
    if not isinstance(timestamps.zone, timezone) or np.ptp(timestamps.local - timestamps.utc) == 0:
        return timestamps.zone
    matches = (name for name in _DST_ZONES if (convert_to_local(timestamps.utc, name) == timestamps.local).all())
    zone = next(map(ZoneInfo, matches), timestamps.zone)
    warn_user(f"The times have several UTC offsets, and forecasts continue in {zone}. Set timezone to override it.")
    return zone


def has_clock_change(starts: np.ndarray, ends: np.ndarray, shift: int) -> np.ndarray:
    """Return in which UTC intervals the clocks of a common zone move by `shift` microseconds."""
    changes = [convert_to_local(ends, zone) - convert_to_local(starts, zone) - (ends - starts) for zone in _DST_ZONES]
    return (np.array(changes) == shift).any(axis=0)


def validate_session_clock(timestamps: Timestamps) -> None:
    """Refuse working hours that move by an hour at a clock change, as local sessions do when saved in UTC."""
    times = timestamps.local
    gaps = np.diff(times)
    breaks = np.flatnonzero(gaps >= 2 * HOUR + np.median(gaps))
    starts, ends = times[np.append(0, breaks + 1)], times[np.append(breaks, -1)]
    shifts, is_same_length = (np.diff(starts) + HOUR) % DAY - HOUR, (np.diff(ends - starts) == 0) & (ends > starts)[1:]
    if len(breaks) < 2 or np.mean(shifts == 0) < 0.5:
        return
    for shift in (-HOUR, HOUR):
        moved = np.flatnonzero(is_same_length & (shifts == shift))
        if len(moved := moved[has_clock_change(starts[moved], starts[moved + 1], -shift)]):
            advice = "Append Z to each time if it is in UTC, and set" if _is_naive(timestamps) else "Set"
            raise ValueError(
                f"The working hours move by an hour at {pd.Timestamp(starts[moved[0] + 1], unit='us')}, after a clock "
                f"change. {advice} timezone (--timezone) to the zone of those hours, such as America/New_York."
            )
