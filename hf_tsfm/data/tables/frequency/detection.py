"""Detect the frequency from consecutive times within each series, and dates that break it by being mistyped."""

from dataclasses import replace
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from ....utils.parallel import parallel_take
from ..parsing.dates import compute_regularity
from ..schema.times import RowTimes
from . import calendars
from .calendars import DAY, HOUR, MINUTE, MONTH_END, MONTHS, SECOND, WEEK, WEEKS, YEAR
from .frequency import Frequency, count_steps, make_fixed_frequency, parse_frequency
from .timeline import validate_session_clock

MAX_SAMPLED_ROWS = 200_000
# A weekday or a time slot with less than this fraction of the busiest one's rows is not part of the calendar.
MAX_OFF_CALENDAR_FRACTION = 0.15
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_ROUND_STEPS = np.outer([SECOND, MINUTE], [1, 2, 5, 10, 15, 20, 30])
_ROUND_STEPS = np.append(_ROUND_STEPS, np.array([1, 2, 3, 4, 6, 8, 12, 24, 168]) * HOUR)


def detect_frequency(times: RowTimes, groups: np.ndarray, freq: str | None, is_valid: np.ndarray) -> Frequency:
    """Parse `freq`, or detect the frequency of the distinct times that `is_valid` marks."""
    before, after, groups = find_consecutive_times(groups, times.ranks)
    if not is_valid.all():
        before, after, groups = np.array([before, after, groups])[:, is_valid[before] & is_valid[after]]
    distinct, name = times.distinct, times.columns[0].name if times.columns else ""
    local_gaps, utc_gaps = (clock[after] - clock[before] for clock in (distinct.local, distinct.utc))
    if not times.is_dated:
        if freq:
            raise ValueError(f"freq={freq!r} needs dates, but column {name!r} holds step numbers. Omit freq.")
        return Frequency(calendars.FixedIntervalCalendar(int(np.gcd.reduce(utc_gaps)) or 1))

    # Hours advance in absolute time and days by the calendar, unless the rows show otherwise.
    local_advantage = _find_mode(local_gaps)[1] - _find_mode(utc_gaps)[1] if (local_gaps != utc_gaps).any() else 0
    if alias := freq or (None if len(before) else distinct.period):
        midnight = int(distinct.local[0] // DAY * DAY)
        frequency = parse_frequency(alias, midnight)
        if frequency.is_intraday and local_advantage <= 0:
            return replace(parse_frequency(alias, midnight + int(distinct.utc[0] - distinct.local[0])), is_local=False)
        return frequency
    if not len(before):
        raise ValueError("No series has two times, so the frequency is unknown. Set freq (--freq), such as D or MS.")

    if not isinstance(distinct.zone, ZoneInfo) or distinct.zone.key == "UTC":
        validate_session_clock(distinct)
    is_local = local_advantage > 0 or (local_advantage == 0 and np.mean(utc_gaps >= DAY - HOUR) >= 0.5)
    clock = distinct.local if is_local else distinct.utc
    earlier, later = distinct.local[before], distinct.local[after]
    monthly = _detect_monthly(earlier, later) or _detect_days_of_month(earlier, later)
    if detected := monthly or _detect_working_hours(earlier, later, groups):
        return detected
    if detected := _detect_fixed_step(clock[before], clock[after], groups):
        return replace(detected, is_local=is_local)
    raise ValueError(
        f"The times in column {name!r} have no regular step: {times.format_time(before[0])} is followed by "
        f"{times.format_time(after[0])}. To aggregate events, set freq and aggregate (--freq D --aggregate sum)."
    )


def find_consecutive_times(groups: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the earlier rank, later rank and group of consecutive distinct times. A large table is sampled by id."""
    if len(groups) > MAX_SAMPLED_ROWS:
        count = int(groups.max()) + 1
        is_sampled = np.random.default_rng(0).random(count) < max(MAX_SAMPLED_ROWS / len(groups), 20 / count)
        rows = np.flatnonzero(parallel_take(is_sampled, groups))
        groups, ranks = groups[rows], ranks[rows]
    order = np.argsort(groups.astype(np.int64) << 32 | ranks, kind="stable")
    groups, ranks = groups[order], ranks[order]
    is_pair = (groups[1:] == groups[:-1]) & (ranks[1:] != ranks[:-1])
    return ranks[:-1][is_pair], ranks[1:][is_pair], groups[1:][is_pair]


def _find_mode(values: np.ndarray) -> tuple[int, float]:
    """Return the most frequent value, and its fraction."""
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()]), float(counts.max() / len(values))


def _find_regular_slots(slots: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the distinct `slots` that are frequent in the table, or that one series uses in most weeks."""
    codes, distinct = pd.factorize(slots, sort=True)
    totals = np.bincount(codes)
    if not (is_regular := totals >= MAX_OFF_CALENDAR_FRACTION * totals.max()).all():
        pairs, counts = np.unique(groups.astype(np.int64) * len(distinct) + codes, return_counts=True)
        max_counts = pd.Series(counts).groupby(pairs // len(distinct)).transform("max").to_numpy()
        is_regular[pairs[(counts >= 4) & (2 * counts >= max_counts)] % len(distinct)] = True
    return distinct[is_regular]


def _detect_monthly(earlier: np.ndarray, later: np.ndarray) -> Frequency | None:
    gaps = later - earlier
    if np.mean(gaps < 25 * DAY) > 0.5:
        return None
    first, second = MONTHS.get_period(earlier), MONTHS.get_period(later)
    stride = max(1, int(np.gcd.reduce(second - first)))

    def compute_agreement(calendar: calendars.MonthlyCalendar) -> float:
        phase = np.minimum(calendar.get_phase(earlier), calendar.get_phase(later))
        is_exact = (calendar.get_time(first, phase) == earlier) & (calendar.get_time(second, phase) == later)
        return float(is_exact.mean())

    weekday = _WEEKDAYS[_find_mode(WEEKS.get_phase(later) // DAY)[0]]
    week = min(_find_mode((later - MONTHS.get_start(second)) // WEEK)[0], 3)
    candidates: dict[calendars.MonthlyCalendar, str] = {MONTHS: ""}
    candidates |= {calendars.WeekdayOfMonthCalendar(roll): "B" for roll in ("backward", "forward")}
    if len(gaps) >= 4 and np.ptp(gaps):
        candidates[calendars.WeekdayOfMonthCalendar("forward", weekday, week)] = f"WOM-{week + 1}{weekday.upper()}"
        candidates[calendars.WeekdayOfMonthCalendar("backward", weekday)] = f"LWOM-{weekday.upper()}"
    calendar = max(candidates, key=compute_agreement)
    if (agreement := compute_agreement(calendar)) < 1:
        if (gaps % gaps.min() == 0).all() and gaps.min() > WEEK:
            return None
        if len(gaps) >= 4 and (gaps % WEEK == 0).all() and np.mean(abs(gaps - np.median(gaps)) <= WEEK) >= 0.8:
            raise ValueError(
                f"The times are {' or '.join(map(str, np.unique(gaps // WEEK)[:3]))} weeks apart, as in a retail "
                "(4-4-5) or fiscal calendar, whose future dates are unknown. Number the periods 1, 2, 3, ... in a "
                "column, name it in time_column (--time-column), and set season_length to the periods in a year."
            )
        # Billing dates and last trading days drift within their months.
        if max(np.mean(np.abs(gaps / DAY - 30.4 * stride) < 7), agreement) < 0.7:
            return None
        calendar = MONTHS if agreement < 0.5 else calendar
    phase, month = int(np.quantile(calendar.get_phase(later), 0.5, method="lower")), _find_mode(second % stride)[0]
    if "WOM" in (prefix := candidates[calendar]):
        alias = f"{stride if stride > 1 else ''}{prefix}"
        return Frequency(calendar, stride, alias, count_steps(12, stride), phase, month, is_tolerant=True)
    is_end = phase >= MONTH_END or calendar == calendars.WeekdayOfMonthCalendar("backward")
    unit, size = ("Y", 12) if stride % 12 == 0 else ("Q", 3) if stride % 3 == 0 else ("M", 1)
    month = month % size + (12 - size if is_end else 0)
    anchor = "" if unit == "M" else "-" + pd.offsets.YearEnd(month=month + 1).rule_code[-3:]
    alias = f"{stride // size}{prefix}{unit}{'E' if is_end else 'S'}{anchor}"
    return replace(parse_frequency(alias), label_phase=phase)


def _detect_days_of_month(earlier: np.ndarray, later: np.ndarray) -> Frequency | None:
    """Detect the same few days in every month, such as the 1st, 11th and 21st."""
    gaps = later - earlier
    if np.mean(gaps < 3 * DAY) > 0.5 or (gaps % gaps.min() == 0).all():
        return None
    times = np.union1d(earlier, later)
    days = np.unique(MONTHS.get_phase(times) // DAY)
    calendar = calendars.ScheduleCalendar(days * DAY, MONTHS)
    is_adjacent = calendar.get_period(later) - calendar.get_period(earlier) == 1
    if not 1 < len(days) <= len(times) / 2 or np.diff(days).min() < 3 or is_adjacent.mean() < 0.7:
        return None
    aliases = {(0, 14): "SMS", (14, 30): "SME"}
    return Frequency(calendar, 1, aliases.get(tuple(days), f"days {'/'.join(map(str, days + 1))}"), 12 * len(days))


def _detect_working_hours(earlier: np.ndarray, later: np.ndarray, groups: np.ndarray) -> Frequency | None:
    """Detect several rows a day, with the same hours absent every day or every week."""
    gaps = later - earlier
    step = _find_mode(gaps[gaps > 0])[0] if (gaps > 0).any() else DAY
    if (gaps <= step).all() or np.mean(earlier // DAY == later // DAY) < 0.3:
        return None
    pair_times, groups = np.append(earlier, later), np.tile(groups, 2)
    times = pd.unique(pair_times)
    if len(times) < 2 * len(pd.unique(times % DAY)):
        return None
    hours = _find_regular_slots(pair_times % DAY, groups)
    slots = _find_regular_slots(WEEKS.get_phase(pair_times), groups)
    if len(times) < 2.5 * len(slots):
        slots = (_find_open_days(pair_times // DAY * DAY, groups)[:, None] + hours).ravel()
    calendar = calendars.ScheduleCalendar(slots)
    # A series on a local clock lacks one hour each spring, and still runs around the clock.
    is_continuous = len(slots) * step > 0.95 * WEEK and np.mean(gaps % step == 0) > 0.9
    if is_continuous or not _explains_gaps(calendar, earlier, later, step):
        return None
    season = len(hours) if len(slots) == len(hours) * len(np.unique(slots // DAY)) else len(slots)
    return Frequency(calendar, 1, make_fixed_frequency(step).alias, season)


def _find_open_days(midnights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the offsets from Monday of the weekdays that have rows, or that the table is too short to judge."""
    regular, week = _find_regular_slots(WEEKS.get_phase(midnights), groups), np.arange(7) * DAY
    spanned = np.arange(midnights.min(), min(midnights.max(), midnights.min() + 2 * WEEK), DAY)
    occurrences = (WEEKS.get_phase(spanned[:, None]) == week).sum(axis=0)
    is_closed = ~np.isin(week, regular) & (occurrences >= 2)
    is_closed[5:] |= regular.max() < 5 * DAY and occurrences[5:].all()
    return week[~is_closed]


def _explains_gaps(calendar: calendars.Calendar, earlier: np.ndarray, later: np.ndarray, step: int) -> bool:
    """Return whether most gaps vanish on `calendar`, which random gaps would not."""
    is_adjacent = calendar.get_period(later) - calendar.get_period(earlier) == 1
    is_gap = (later - earlier != step) & (later - earlier <= WEEK)
    return bool(is_gap.any() and is_adjacent[is_gap].mean() >= 0.5 and is_adjacent.mean() >= 0.6)


def _detect_fixed_step(earlier: np.ndarray, later: np.ndarray, groups: np.ndarray) -> Frequency | None:
    gaps, day_gaps = later - earlier, later // DAY - earlier // DAY
    step, (mode, fraction) = int(np.gcd.reduce(gaps)), _find_mode(gaps)
    if step % DAY and np.mean(gaps == step) >= 0.2:
        return make_fixed_frequency(step)
    if step % DAY == 0 and step > DAY:
        return _make_multiday_frequency(step, later)
    if (np.mean(day_gaps > 0) < 0.98 or _find_mode(day_gaps)[0] == 7) and (jittered := _detect_jitter(later, gaps)):
        return jittered
    if np.mean(day_gaps > 0) < 0.9:
        # Rows off the modal step are refused by row number when the grid is built.
        return make_fixed_frequency(mode) if fraction >= 0.3 and np.mean(gaps % mode == 0) >= 0.6 else None

    # Local midnights that were saved in UTC move by an hour at a clock change, and continue at the latest hour.
    has_moved = np.array_equal(np.diff(np.unique(later % DAY)), [HOUR])
    phase = int(later.max() % DAY if has_moved else np.quantile(later % DAY, 0.5, method="lower"))
    earlier, later = earlier // DAY * DAY, later // DAY * DAY
    days, (mode, fraction) = np.arange(7), _find_mode(later - earlier)
    if fraction < 1:
        days = _find_open_days(np.append(earlier, later), np.tile(groups, 2))
    if 1 < len(days) < 7 and _explains_gaps(calendar := calendars.ScheduleCalendar(days), earlier, later, DAY):
        alias = "B" if np.array_equal(days, np.arange(5) * DAY) else "C"
        return Frequency(calendar, 1, alias, len(days), phase, is_tolerant=True)
    if mode > DAY and fraction >= 0.6 and len(later) > 5:
        return _make_multiday_frequency(mode, later)
    return replace(make_fixed_frequency(DAY), label_phase=phase)


def _make_multiday_frequency(step: int, times: np.ndarray) -> Frequency:
    if step % WEEK:
        return make_fixed_frequency(step)
    weekday = _find_mode(WEEKS.get_phase(times) // DAY)[0]
    return parse_frequency(pd.offsets.Week(step // WEEK, weekday=weekday).freqstr)


def _detect_jitter(times: np.ndarray, gaps: np.ndarray) -> Frequency | None:
    """Detect times slightly before or after a round step: a logger's, or weeks that holidays move by a day."""
    step = int(_ROUND_STEPS[np.abs(np.log(_ROUND_STEPS / np.median(gaps))).argmin()])
    drift = (times - times[0] + step // 2) % step - step // 2
    median_drift = int(np.quantile(drift, 0.5, method="lower"))
    if np.abs(drift - median_drift).max() > step / 5 or np.mean(np.rint(gaps / step) == 1) < 0.7:
        return None
    phase = (int(times[0]) + median_drift) % step
    if step < DAY and _find_mode(drift)[1] < 0.5 and min(phase, step - phase) < step / 10:
        phase = 0
    exact, calendar = _make_multiday_frequency(step, times), calendars.FixedIntervalCalendar(step, phase - step // 2)
    return Frequency(calendar, 1, exact.alias, exact.season, step // 2, is_tolerant=True)


def has_swapped_day_and_month(local: np.ndarray) -> bool:
    """A spreadsheet with another locale swaps day and month wherever it can: up to the 12th."""
    calendar, dates = MONTHS, np.unique(local // DAY) * DAY
    periods = calendar.get_period(dates)
    month, day = periods % 12, (dates - calendar.get_start(periods)) // DAY
    swapped = np.where(day < 12, calendar.get_time(periods - month + day, month * DAY), dates)
    if (day < 12).all() or np.count_nonzero(swapped != dates) < 3 or swapped.max() >= dates[-1]:
        return False
    return compute_regularity(swapped) > max(0.6, 1.05 * compute_regularity(dates))


def find_plausible_range(times: np.ndarray, is_strict: bool) -> tuple[int, int] | None:
    """Return the first and last of sorted `times` without a few distant outliers, or None if there is no outlier.

    Unless `is_strict`, only a gap that cannot be real separates an outlier.
    """
    if len(times) < 5:
        return None
    gaps = np.diff(times)
    widest, max_outliers = int(gaps.argmax()), max(1, min(3, len(times) // 20))
    if len(gaps) - widest <= max_outliers:
        rest = times[: widest + 1]
        max_gap = max(np.clip(np.ptp(rest), 0.8 * YEAR, 5 * YEAR), 20 * np.median(gaps))
        if is_strict:
            # The last date determines the forecast's, so one year too many is refused unless such gaps are common.
            max_gap = min(max_gap, max(0.8 * YEAR, 10 * np.median(gaps), 3 * np.partition(gaps, -2)[-2]))
    elif widest < max_outliers:
        rest = times[widest + 1 :]
        max_gap = max(np.ptp(rest), 5 * YEAR, 20 * np.median(gaps))
    else:
        return None
    return None if gaps[widest] <= max_gap else find_plausible_range(rest, is_strict) or (int(rest[0]), int(rest[-1]))
