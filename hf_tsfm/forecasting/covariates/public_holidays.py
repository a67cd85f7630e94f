"""A country's public holidays, as known covariates."""

from dataclasses import replace
from datetime import date
from functools import cache

import numpy as np
import pandas as pd

from ...data.panel import Covariates, Panel
from ...utils.arrays import compute_offsets, concatenate_ranges
from ...utils.messages import format_list

HOLIDAY_COLUMN = "(holidays)"
ONE_DAY = np.timedelta64(1, "D")


def add_holiday_covariates(panel: Panel, country: str | None, horizon: int) -> Panel:
    """Append each step's holiday count and first holiday name to the known covariates, through `horizon` more steps.

    A week or a month may be labelled with its first day or its last, so it gets a pair of columns for each reading.
    Both are 0 where there is no holiday. A panel that already has these columns is returned unchanged.
    """
    if country is None or (panel.covariates and HOLIDAY_COLUMN in panel.covariates.names):
        return panel
    if panel.freq is None:
        raise ValueError(f"holidays={country!r} needs dates, and this table has none. Name its time_column.")
    lengths = panel.lengths + horizon
    series, steps = np.arange(len(panel)).repeat(lengths), concatenate_ranges(np.zeros_like(lengths), lengths)

    def get_days(steps: np.ndarray) -> np.ndarray:
        return (
            pd.DatetimeIndex(panel.get_timestamps(series, steps)).tz_localize(None).to_numpy().astype("datetime64[D]")
        )

    days, first_times = get_days(steps), panel.get_timestamps(0, np.arange(8))
    periods = [(days, days + ONE_DAY)]
    if (first_times[1:] - first_times[:-1]).min() > pd.Timedelta(hours=36):
        periods = [(days, get_days(steps + 1)), (get_days(np.maximum(steps - 1, 0)) + ONE_DAY, days + ONE_DAY)]

    years = range(int(pd.Timestamp(days.min()).year), int(pd.Timestamp(periods[0][1].max()).year) + 1)
    holidays = [holiday for year in years for holiday in _list_holidays(country, year)]
    dates = np.array([day for day, _ in holidays], dtype="datetime64[D]")
    names, codes = np.unique([*(name for _, name in holidays), ""], return_inverse=True)
    columns = [] if panel.covariates is None else [panel.covariates.get_values(series, steps)]
    for starts, stops in periods:
        first = np.searchsorted(dates, starts)
        counts = np.searchsorted(dates, stops) - first
        columns += [counts, np.where(counts > 0, codes[first], 0)]

    known_names, categories = (known.names, known.categories) if (known := panel.covariates) else ((), ())
    covariates = Covariates(
        names=known_names + (HOLIDAY_COLUMN,) * 2 * len(periods),
        categories=categories + (None, tuple(names.tolist())) * len(periods),
        values=np.column_stack(columns).astype(np.float64),
        starts=compute_offsets(lengths)[:-1],
        lengths=lengths,
    )
    return replace(panel, covariates=covariates)


@cache
def _list_holidays(country: str, year: int) -> list[tuple[date, str]]:
    import holidays

    code, _, region = country.upper().partition("-")
    try:
        calendar = holidays.country_holidays(code)
    except NotImplementedError:
        raise ValueError(
            f"There is no holiday calendar for {country!r}. Set holidays to an ISO 3166 code, such as US, GB or DE-BY."
        ) from None
    subdivisions = {name.upper(): name for name in (*calendar.subdivisions, *calendar.subdivisions_aliases)}
    if region and region not in subdivisions:
        raise ValueError(
            f"There is no holiday calendar for {country!r}. The subdivisions of {code} are: "
            f"{format_list(calendar.subdivisions, limit=60) or 'none'}."
        )
    return sorted(holidays.country_holidays(code, subdiv=subdivisions.get(region), years=year).items())
