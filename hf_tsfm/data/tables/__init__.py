"""Read tables of any common layout as a `Panel` of regular series."""

from ..panel import Covariates, Panel
from .frequency.frequency import get_season_length
from .options import ReadingOptions, RuntimeOptions, TableKeywords, TableOptions
from .reader import read_panel
from .resample.grid import NoValidSeriesError

__all__ = [
    "Covariates",
    "NoValidSeriesError",
    "Panel",
    "ReadingOptions",
    "RuntimeOptions",
    "TableKeywords",
    "TableOptions",
    "get_season_length",
    "read_panel",
]
