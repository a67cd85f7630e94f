"""`TableSchema`: everything that is inferred about a table, so that each of its partitions is read alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import tzinfo

from ..frequency.frequency import Frequency
from ..options import Names
from ..parsing.dates import TimeFormat
from ..parsing.values import (
    ValueFormat,
)


@dataclass(frozen=True)
class ColumnSchema:
    """The role and the format of each column that is used. `covariates` are the known ones."""

    time_columns: Names
    time_format: TimeFormat
    zone: tzinfo | None
    id_columns: Names
    targets: Names
    covariates: Names
    formats: Mapping[str, ValueFormat]


@dataclass(frozen=True)
class TableSchema:
    """A step index is a calendar period divided by the stride, so it is comparable across ids."""

    columns: ColumnSchema
    frequency: Frequency
    # The first and last UTC time that is not a distant outlier, or None if the table has no outlier.
    plausible_range: tuple[int, int] | None
    # The last time with a value, on the frequency's clock.
    last_time: int
    # The first and last step index with a value. Periods that the table covers only in part are excluded.
    first_step: int
    last_step: int
    # Whether `aggregate` moves rows into periods, and the frequency of those rows if they have one.
    is_aggregated: bool = False
    source_frequency: Frequency | None = None
