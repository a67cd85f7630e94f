"""The options of every table function and command, defined and validated once."""

import codecs
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import field, fields
from typing import Any, ClassVar, Literal, Self, TypedDict, get_args, get_origin
from zoneinfo import ZoneInfo

from pydantic import ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic.dataclasses import dataclass

from ...utils.messages import suggest_name

Names = tuple[str, ...]
ROLE_OPTIONS = ("time_column", "id_column", "target", "covariates", "past_covariates", "static_covariates")
# What other forecasting libraries call `horizon`.
_HORIZON_SYNONYMS = ("prediction_length", "h", "fh", "periods", "steps", "forecast_horizon")


def _define_option(default: object, description: str, **constraints: int) -> Any:
    return field(default=default, metadata={"help": description, **constraints})


def _convert_to_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid", defer_build=True))
class _Options:
    @classmethod
    def from_keywords(cls, **keywords: object) -> Self:
        """Validate a function's keyword arguments. A value of `None` selects the default."""
        names = [option.name for option in fields(cls)]
        for name in keywords:
            if name not in names:
                hint = "Did you mean 'horizon'?" if name in _HORIZON_SYNONYMS else suggest_name(name, names, "options")
                raise ValueError(f"There is no option {name!r}. {hint}")
        try:
            return cls(**{name: value for name, value in keywords.items() if value is not None})
        except ValidationError as error:
            detail = error.errors()[0]
            reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "it must")
            if detail["loc"]:
                reason = f"{detail['loc'][0]}={keywords[str(detail['loc'][0])]!r:.80} is not valid: {reason}."
            raise ValueError(reason) from None

    @field_validator("*", mode="before")
    @classmethod
    def _normalize(cls, value: Any, info: ValidationInfo) -> object:
        """Convert the other accepted forms of an option to its declared type."""
        match info.field_name, value:
            case _, None:
                return None
            case name, _ if name in (*ROLE_OPTIONS, "na_values"):
                return tuple(dict.fromkeys(map(str, _convert_to_list(value))))
            case "season_length" | "context_length" | "batch_size", bool():
                raise ValueError("it must be a whole number")
            case "non_negative", bool():
                return "yes" if value else "no"
            case "quantile_levels", _:
                return _convert_to_list(value.split(",") if isinstance(value, str) else value)
            case "freq" | "device", _:  # also a pandas offset or a torch.device
                return str(getattr(value, "freqstr", value))
            case "timezone", _:
                with suppress(KeyError, ValueError, OSError):
                    return ZoneInfo(str(value)).key
                raise ValueError("it must be an IANA time zone, such as America/New_York or UTC")
            case "encoding", str():
                with suppress(LookupError, ValueError):
                    return "".encode(value).decode(value) or codecs.lookup(value).name
                raise ValueError("it must be a text encoding that Python knows, such as utf-8 or cp1250")
            case "delimiter", "\\t":
                return "\t"
            case "delimiter", str() if len(value) != 1 or not value.isascii() or value in '\r\n"\0':
                raise ValueError("it must be one ASCII character, and not a quote or a line break")
        return value


@dataclass(frozen=True, kw_only=True)
class ReadingOptions(_Options):
    """The options that determine which values a table holds. One that takes several values also takes one."""

    # The maximum number of values in a panel, gaps included. A server lowers it in a subclass.
    max_values: ClassVar[int] = 1_000_000_000

    time_column: Names = _define_option((), "The time column, or the columns that times are split over. Inferred.")
    freq: str | None = _define_option(None, "The step, as a pandas alias: h, D, B, W-MON, MS, QE, 15min. Inferred.")
    date_format: str | None = _define_option(None, "The format of the times, such as %d/%m/%Y. Inferred.")
    timezone: str | None = _define_option(
        None, "An IANA zone, such as Europe/Berlin, to localize or convert times to."
    )
    # `None` is "infer", and `()` is "no id column".
    id_column: Names | None = _define_option(
        None, "The columns that identify a series; empty for none. Default: the fewest that make times unique."
    )
    target: Names = _define_option((), "The columns to forecast. Default: y or target, else every numeric column.")
    encoding: str | None = _define_option(None, "The encoding of a text file, such as utf-8 or cp1250. Inferred.")
    delimiter: str | None = _define_option(None, "The field delimiter of a text file, such as ; or \\t. Inferred.")
    na_values: Names = _define_option((), "Additional markers of a missing value, such as -200.")
    decimal: Literal[".", ","] | None = _define_option(None, "The decimal mark, where 1,234 is ambiguous. Inferred.")
    fill: Literal["missing", "zero"] = _define_option("missing", "What an absent row means.")
    aggregate: Literal["sum", "mean", "last"] | None = _define_option(None, "How to combine the rows of one period.")
    on_error: Literal["raise", "skip"] = _define_option("raise", "Stop at an invalid series, or skip it.")

    def __post_init__(self) -> None:
        roles: dict[str, str] = {}
        for role in ROLE_OPTIONS:
            for column in getattr(self, role, None) or ():
                previous = roles.setdefault(column, role)
                if previous != role and (previous, role) != ("id_column", "static_covariates"):
                    raise ValueError(f"Column {column!r} is named in both {previous} and {role}. Keep one.")


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(_Options):
    """The options that determine where and how a model runs. A server does not take them from a request."""

    precision: Literal["auto", "fp32", "bf16", "int8"] = _define_option(
        "auto", "The model's arithmetic. With auto, bf16 on CUDA and fp32 elsewhere."
    )
    device: str | None = _define_option(None, "Where the model runs: auto, cpu, cuda or mps. Default: auto.")
    batch_size: int | None = _define_option(None, "The series in one forward pass. Default: from the device.", ge=1)


@dataclass(frozen=True, kw_only=True)
class TableOptions(RuntimeOptions, ReadingOptions):
    """How to read a table, forecast it, and run the model."""

    covariates: Names = _define_option((), "Columns known ahead, such as a price. Default: the future table's.")
    past_covariates: Names = _define_option((), "Columns known only up to the present.")
    static_covariates: Names = _define_option((), "Columns that describe a whole series.")
    holidays: str | None = _define_option(None, "A country whose public holidays are a covariate: US, DE-BY.")
    multivariate: bool = _define_option(False, "Forecast the targets of each id jointly.")
    quantile_levels: tuple[float, ...] | None = _define_option(None, "The quantiles. Default: 0.1, 0.5, 0.9.")
    season_length: int | None = _define_option(None, "The steps in one season. Default: from the frequency.", ge=1)
    point: Literal["auto", "median", "mean"] = _define_option(
        "auto", "The point forecast. With auto, the mean if the context is at least half zeros, else the median."
    )
    non_negative: Literal["auto", "yes", "no"] = _define_option(
        "auto", "Whether forecasts are clamped at zero. With auto, those of a series with no negative value are."
    )
    context_length: int | None = _define_option(None, "The maximum history. Default: the model's limit.", ge=1)

    @field_validator("quantile_levels")
    @classmethod
    def _sort_levels(cls, levels: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if levels and not all(0 < round(level, 7) < 1 for level in levels):
            raise ValueError("each level must be between 0 and 1, such as 0.1, 0.5, 0.9")
        return levels and tuple(sorted({round(level, 7) for level in levels}))


class TableKeywords(TypedDict, total=False):
    """The keyword arguments of `TableOptions`, for `**options: Unpack[TableKeywords]`."""

    time_column: str | Iterable[str] | None
    freq: str | None
    date_format: str | None
    timezone: str | None
    id_column: str | Iterable[str] | None
    target: str | Iterable[str] | None
    encoding: str | None
    delimiter: str | None
    na_values: str | float | Iterable[str | float] | None
    decimal: Literal[".", ","] | None
    fill: Literal["missing", "zero"]
    aggregate: Literal["sum", "mean", "last"] | None
    on_error: Literal["raise", "skip"]
    precision: Literal["auto", "fp32", "bf16", "int8"]
    device: str | None
    batch_size: int | None
    covariates: str | Iterable[str] | None
    past_covariates: str | Iterable[str] | None
    static_covariates: str | Iterable[str] | None
    holidays: str | None
    multivariate: bool
    quantile_levels: float | Iterable[float] | None
    season_length: int | None
    point: Literal["auto", "median", "mean"]
    non_negative: Literal["auto", "yes", "no"] | bool
    context_length: int | None


def get_choices(annotation: object) -> Names:
    """Return the values of the `Literal` in an option's type, or `()`."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(choice for part in get_args(annotation) for choice in get_choices(part))
