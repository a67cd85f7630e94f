"""The validated arguments of `fit` that are not table options."""

import math
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

DEFAULT_TIME_LIMIT = 300.0
MAX_HORIZON = 10_000
MAX_BATCH_SIZE = 65_536


class FitArguments(BaseModel):
    """Described in docs/fitting.md."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    horizon: Annotated[int, Field(ge=1, le=MAX_HORIZON)]
    max_steps: PositiveInt | None = None
    time_limit: PositiveFloat | None = None
    lora: bool = False
    head_only: bool = False
    refit: bool = False
    learning_rate: PositiveFloat | None = None
    batch_size: Annotated[int, Field(ge=1, le=MAX_BATCH_SIZE)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @classmethod
    def from_keywords(cls, **keywords: object) -> Self:
        values = {name: value.item() if isinstance(value, np.generic) else value for name, value in keywords.items()}
        try:
            arguments = cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            requirement = problem["msg"].removeprefix("Input should be ")
            raise ValueError(f"{problem['loc'][0]} must be {requirement}, not {problem['input']!r}.") from None
        if arguments.lora and arguments.head_only:
            raise ValueError("lora=True and head_only=True are two ways to fine-tune. Choose one.")
        return arguments

    @property
    def allowed_seconds(self) -> float:
        """The time limit. There is none if only `max_steps` is given."""
        return self.time_limit or (math.inf if self.max_steps else DEFAULT_TIME_LIMIT)

    @property
    def fine_tuning_method(self) -> str:
        return "lora" if self.lora else "head_only" if self.head_only else "full"
