"""Limits on the horizon and on the size of a result."""

from ..models import MAX_HORIZON, validate_count

MAX_RESULT_VALUES = 1_000_000_000


def validate_horizon(horizon: int) -> None:
    validate_count("horizon", horizon, MAX_HORIZON)


def validate_result_size(forecast_count: int, horizon: int, level_count: int) -> None:
    """Refuse a result that would not fit in memory. Each step holds a median, a mean and the quantiles."""
    value_count = forecast_count * int(horizon) * (level_count + 2)
    if value_count > MAX_RESULT_VALUES:
        raise ValueError(
            f"{forecast_count:,} forecasts with horizon={horizon:,} would hold {value_count:,} numbers, and the limit "
            f"is {MAX_RESULT_VALUES:,}. Shorten the horizon, request fewer quantile_levels, or split the table."
        )
