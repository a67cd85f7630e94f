"""The settings of models that are fitted with covariates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .capabilities import ModelCapabilities
from .configuration_base import TsfmConfig


class CalendarPart(NamedTuple):
    """A field of a date. It has `size` values from `first` on, each of which lasts about `seconds`."""

    first: int
    size: int
    seconds: int


DAY = 86_400
CALENDAR_PARTS = {
    "second": CalendarPart(0, 60, 1),
    "minute": CalendarPart(0, 60, 60),
    "hour": CalendarPart(0, 24, 3_600),
    "day_of_week": CalendarPart(0, 7, DAY),
    "day": CalendarPart(1, 31, DAY),
    "day_of_year": CalendarPart(1, 366, DAY),
}


class TsfmFeatureConfig(TsfmConfig):
    """
    Args:
        num_features: The number of known covariates. They are in both `past_features` and `future_features`.
        calendar: The parts of the date that are the first of those covariates, each ranging from −0.5 to 0.5. Tables
            supply them. With None, `fit` chooses them.
    """

    num_features: int = 0
    calendar: Sequence[str] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        self.num_features = self.num_features or len(self.calendar or ())
        super().__post_init__(**kwargs)

    @property
    def capabilities(self) -> ModelCapabilities:
        return replace(super().capabilities, fittable_covariates=("calendar",))

    @property
    def feature_counts(self) -> tuple[int, int, int]:
        return self.num_features, 0, 0

    def check_settings(self) -> None:
        super().check_settings()
        if self.calendar is None:
            return
        if not isinstance(self.calendar, list | tuple) or any(
            str(part) not in CALENDAR_PARTS for part in self.calendar
        ):
            raise ValueError(f"calendar must be a list out of {', '.join(CALENDAR_PARTS)}, not {self.calendar!r}.")
        self.calendar = list(self.calendar)
        if len(self.calendar) > self.num_features:
            raise ValueError(
                f"num_features ({self.num_features}) must count the calendar's {len(self.calendar)} parts."
            )
