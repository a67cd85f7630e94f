"""The pydantic schema of a forecast request, which the endpoint and the server share."""

from dataclasses import fields
from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    GetPydanticSchema,
    InstanceOf,
    Tag,
    ValidationError,
    create_model,
    model_validator,
)
from pydantic_core import core_schema

from ..data.tables import RuntimeOptions, TableOptions
from ..utils.messages import suggest_name
from .limits import MAX_CELLS, MAX_STEPS, validate_limit

INPUT_SHAPES = (
    'a list of numbers, a list of such lists, or a list of records, such as [{"date": "2024-01-31", "y": 5}]'
)


def _set_error_message(message: str) -> GetPydanticSchema:
    """Return an annotation that replaces the errors of a union's members by one `message`."""
    return GetPydanticSchema(
        lambda source, handler: core_schema.custom_error_schema(handler(source), "type", custom_error_message=message)
    )


def _get_nesting_tag(inputs: object) -> str:
    depth = 0
    while isinstance(inputs, list) and depth < 3:
        inputs, depth = inputs[0] if inputs else None, depth + 1
    return f"<{max(depth, 1)}>"


NON_EMPTY = Field(min_length=1, fail_fast=True)
# A strict `float` would also accept a longer integer, and round an id.
Scalar = str | Annotated[int, Field(ge=-(2**63), lt=2**63)] | InstanceOf[float] | bool | None
Cell = Annotated[
    Scalar, _set_error_message("Input should be a string, a float, an integer of at most 64 bits, a boolean or null")
]
Records = Annotated[list[dict[str, Cell]], NON_EMPTY]
Values = Annotated[list[float | None], Field(fail_fast=True)]
SeriesInputs = Annotated[
    Annotated[Values, NON_EMPTY, Tag("<1>")]
    | Annotated[list[Values], NON_EMPTY, Tag("<2>")]
    | Annotated[list[Annotated[list[Values], Field(fail_fast=True)]], NON_EMPTY, Tag("<3>")],
    Discriminator(_get_nesting_tag),
]
OptionValue = Annotated[
    Scalar | list[Scalar],
    _set_error_message("Input should be a string, a number of at most 64 bits, a boolean or a list of those"),
]


class _Schema(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, data: object) -> object:
        """Reject an unknown key with a suggestion, and let null select the default."""
        if not isinstance(data, dict):
            return data
        for name in data.keys() - {*cls.model_fields, "instances"}:
            if cls is SeriesParameters and name in TableParameters.model_fields:
                raise ValueError(f'parameters.{name} applies only to a table. Send "inputs" as a list of records.')
            name = str(name)[:40]
            synonym = "horizon" if name in ("prediction_length", "h") else name
            raise ValueError(f"There is no field {name!r}. {suggest_name(synonym, list(cls.model_fields), 'fields')}")
        return {name: value for name, value in data.items() if value is not None}


class _Parameters(_Schema):
    horizon: int = Field(default=24, ge=1, le=MAX_STEPS, description="The number of steps to forecast.")


class SeriesParameters(_Parameters):
    """The arguments of `model.forecast`."""

    quantile_levels: list[float] | None = None
    context_length: int | None = Field(default=None, ge=1, lt=2**63)
    non_negative: Literal["auto", "yes", "no"] = "auto"


class ForecastParameters(_Parameters):
    future: Records | None = Field(default=None, description="The covariates' values over the horizon.")
    calibrate: bool = Field(default=False, description="Set the prediction intervals from the errors on earlier rows.")
    cumulative: bool = Field(default=False, description="Forecast the running total through each step.")
    hierarchy: list[list[str]] | None = Field(
        default=None, description="The id columns of each level of totals to add."
    )


# `TableOptions` validates these. Where and how the model runs is the server's choice, not a request's.
TABLE_OPTION_FIELDS: dict[str, Any] = {
    option.name: (OptionValue, Field(None, description=option.metadata["help"]))
    for option in fields(TableOptions)
    if option.name not in {runtime_option.name for runtime_option in fields(RuntimeOptions)}
}
TableParameters = create_model(
    "TableParameters", __base__=ForecastParameters, __doc__="The arguments of `forecast`.", **TABLE_OPTION_FIELDS
)


class _Request(_Schema):
    options: object = Field(default=None, description="Ignored. Hugging Face clients send it.")


class SeriesRequest(_Request):
    """One series (time), a batch (series, time), or a batch (series, time, channels). null is a missing value."""

    inputs: SeriesInputs = Field(validation_alias=AliasChoices("inputs", "instances"))
    parameters: SeriesParameters = SeriesParameters()


class TableRequest(_Request):
    """A table, as one record for each row."""

    inputs: Records = Field(validation_alias=AliasChoices("inputs", "instances"))
    parameters: TableParameters = TableParameters()  # type: ignore[valid-type]


def parse_request(body: object) -> SeriesRequest | TableRequest:
    """Validate a decoded JSON body. The `ValueError` names the first invalid field and its value."""
    inputs = body.get("inputs", body.get("instances")) if isinstance(body, dict) else None
    if not isinstance(inputs, list) or not inputs:
        raise ValueError(f'The body must be a JSON object, and its "inputs" must be {INPUT_SHAPES}.')
    _validate_value_count(body)
    try:
        return (TableRequest if isinstance(inputs[0], dict) else SeriesRequest).model_validate(body)
    except ValidationError as error:
        detail = error.errors()[0]
        if detail["type"] == "value_error":
            raise ValueError(str(detail["ctx"]["error"])) from None
        keys = (key for key in detail["loc"] if key not in ("<1>", "<2>", "<3>"))
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.40}" for key in keys).lstrip(".")
        value = detail["input"]
        # Python refuses to format an integer of thousands of digits.
        is_long = isinstance(value, list | dict) or (isinstance(value, int) and value.bit_length() > 128)
        formatted_value = f"this {type(value).__name__}" if is_long else f"{value!r:.40}"
        raise ValueError(f"{path} {detail['msg'].replace('Input should', 'must')}, not {formatted_value}.") from None


def _validate_value_count(body: object) -> None:
    """Count the values breadth first, so that a long list is rejected by its length before it is traversed."""
    containers: list[Any] = [body]
    value_count = 0
    while containers:
        value_count += sum(map(len, containers))
        validate_limit(value_count, MAX_CELLS, "values counted so far in the request body")
        items = list(chain.from_iterable(item.values() if isinstance(item, dict) else item for item in containers))
        container_types = {list, dict}.intersection(map(type, items))
        containers = [item for item in items if type(item) in container_types] if container_types else []
