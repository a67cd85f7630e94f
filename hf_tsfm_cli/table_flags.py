"""A flag for each field of `hf_tsfm.data.tables.TableOptions`, which validates the values."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Annotated, Any

import typer

from .arguments import split_at_commas

# The metavar determines the type. Flags with any other metavar take text.
LIST, INTEGER, SWITCH = "A,B", "N", ""
FLAG_TYPES: dict[str, Any] = {LIST: list[str], INTEGER: int, SWITCH: bool}
SHORT_FLAGS = {"quantile_levels": ["--quantiles"]}
READING_FLAGS = {
    "time_column": (LIST, "The time column, or the columns that times are split over. Inferred."),
    "freq": ("ALIAS", "The step, as a pandas alias: h, D, B, W-MON, MS, QE, 15min. Inferred."),
    "date_format": ("FORMAT", "The format of the times, such as %d/%m/%Y. Inferred."),
    "timezone": ("NAME", "An IANA time zone, such as Europe/Berlin. Localizes naive times and converts others."),
    "id_column": (LIST, 'The columns that identify a series; "" for none. Inferred.'),
    "target": (LIST, "The columns to forecast. Default: y or target, else every numeric column."),
    "encoding": ("NAME", "The encoding of a text file, such as utf-8 or cp1250. Inferred."),
    "delimiter": ("CHAR", "The field delimiter of a text file, such as ; or \\t. Inferred."),
    "na_values": (LIST, "Additional markers of a missing value, such as -200."),
    "decimal": ("CHAR", "The decimal mark, a point or a comma, where 1,234 is ambiguous. Inferred."),
    "fill": ("CHOICE", "What an absent row means: missing (default) or zero."),
    "aggregate": ("CHOICE", "How to combine the rows of one period: sum, mean or last."),
    "on_error": ("CHOICE", "What to do with an invalid series: raise (default) or skip."),
}
TABLE_FLAGS = READING_FLAGS | {
    "covariates": (LIST, "Columns known ahead, such as a price. Default: the future table's."),
    "past_covariates": (LIST, "Columns known only up to the present."),
    "static_covariates": (LIST, "Columns that describe a whole series."),
    "holidays": ("CODE", "A country whose public holidays are a covariate, such as US or DE-BY."),
    "multivariate": (SWITCH, "Forecast the targets of each id jointly."),
    "quantile_levels": ("P,P", "The quantile levels. Default: 0.1,0.5,0.9."),
    "season_length": (INTEGER, "The number of steps in a season. Default: from the frequency."),
    "point": ("CHOICE", "The point forecast: median, mean, or auto (default), the mean for intermittent series."),
    "non_negative": ("CHOICE", "Clamp forecasts at zero: yes, no, or auto (default), if no value is negative."),
    "context_length": (INTEGER, "The maximum history. Default: the model's limit."),
    "precision": ("CHOICE", "fp32, bf16, int8, or auto (default), which is bf16 on CUDA and fp32 elsewhere."),
    "device": ("NAME", "auto (default), cpu, cuda or mps."),
    "batch_size": (INTEGER, "The number of series in a forward pass. Default: from the device."),
}

Command = Callable[..., None]


def add_flags(command: Command, flags: Mapping[str, tuple[str, str]]) -> Command:
    """Add those of `flags` that `command` does not declare. It receives the provided ones as `**options`."""
    declared = inspect.signature(command).parameters
    options = {name: _define_flag(name, *definition) for name, definition in flags.items() if name not in declared}
    if "horizon" in declared:
        flag = typer.Option("--prediction-length", "--prediction_length", hidden=True, callback=_suggest_horizon)
        options["prediction_length"] = Annotated[str | None, flag]

    @wraps(command)
    def run_with_flags(**arguments: Any) -> None:
        for name in options:
            if (value := arguments.pop(name)) is not None:
                arguments[name] = split_at_commas(value) if flags[name][0] == LIST else value
        command(**arguments)

    parameters = [parameter for parameter in declared.values() if parameter.kind is not parameter.VAR_KEYWORD] + [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in options.items()
    ]
    run_with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_with_flags


add_table_flags = partial(add_flags, flags=TABLE_FLAGS)


def _define_flag(name: str, metavar: str, description: str) -> object:
    names = [*SHORT_FLAGS.get(name, []), f"--{name.replace('_', '-')}"]
    flag = typer.Option(*names, help=description, metavar=metavar or None, rich_help_panel="Table options")
    return Annotated[FLAG_TYPES.get(metavar, str) | None, flag]


def _suggest_horizon(value: str | None) -> None:
    if value is not None:
        raise ValueError(f"There is no option --prediction-length. Did you mean --horizon {value}?")
