"""The data fields of a pretraining recipe."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from ...utils.messages import suggest_name
from ..synthetic.generators import GENERATORS
from .shard_cache import DEFAULT_CACHE_GB

Fraction = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
SPLIT_AT_COMMAS = BeforeValidator(
    lambda value: [item.strip() for item in value.split(",")] if isinstance(value, str) else value
)
Names = Annotated[list[str], SPLIT_AT_COMMAS]

DEFAULT_GENERATORS = {
    "seasonal": 8.0,
    "trend_arma_sines": 3.0,
    "kernel_synth": 2.0,
    "level_shifts": 1.5,
    "counts": 1.5,
    "random_walk": 1.5,
    "arma": 1.0,
    "spikes": 0.75,
    "trend": 0.25,
    "sines": 0.25,
    "white_noise": 0.25,
}


def _validate_generators(weights: dict[str, float]) -> dict[str, float]:
    for name in weights.keys() - GENERATORS:
        raise ValueError(f"there is no generator {name!r}. {suggest_name(name, list(GENERATORS), 'generators')}")
    if not any(weights.values()):
        raise ValueError("at least one weight must be positive. To train without generators, set synthetic_share=0.")
    return weights


GeneratorWeights = Annotated[dict[str, NonNegativeFloat], AfterValidator(_validate_generators)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class BatchShape(Settings):
    """The windows of one batch. `generators` overrides the recipe's."""

    context_length: PositiveInt
    variates: PositiveInt = 1
    generators: GeneratorWeights | None = None


class DataSettings(Settings):
    """Described in docs/pretraining.md."""

    data_root: Annotated[str, BeforeValidator(str)] | None = None
    include: Names = []
    exclude: Names = []
    allow_test_sets: bool = False
    weights: dict[str, NonNegativeFloat] = {}
    max_share: Annotated[float, Field(gt=0, le=1)] | None = None
    held_out: Literal["auto", "tails"] | Names = "auto"
    synthetic_share: Fraction = 0.4
    generators: GeneratorWeights = DEFAULT_GENERATORS
    mixup_share: Fraction = 0.05
    resample_share: Fraction = 0.0
    gap_share: Fraction = 0.0
    negation_share: Fraction | None = None
    shapes: list[BatchShape] = []
    block_values: int = Field(2**23, ge=1)
    windows_per_block: int = Field(2**15, ge=1)
    cache_gb: PositiveFloat = DEFAULT_CACHE_GB
