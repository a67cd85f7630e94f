"""The configuration of the Temporal Fusion Transformer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .capabilities import ModelCapabilities
from .configuration_base import validate_sizes
from .configuration_features import TsfmFeatureConfig


class TsfmTFTConfig(TsfmFeatureConfig):
    """
    Args:
        num_hidden_layers: The number of layers in each LSTM.
        num_past_features: The number of past covariates. They are the last columns of `past_features`.
        num_static_features: The number of static covariates.
        num_categories: For each covariate (known, past, then static), its number of categories, or 0 if it is numeric.
            A category is given by its index. By default all covariates are numeric.
        table_columns: Set by `fit`: for each covariate after the calendar, a hash of its column's name and then one of
            each of its categories.
    """

    model_type = "tsfm_tft"

    context_length: int = 192
    quantile_levels: Sequence[float] | None = (0.1, 0.5, 0.9)
    hidden_size: int = 128
    num_hidden_layers: int = 1
    num_attention_heads: int = 4
    dropout: float = 0.1
    num_past_features: int = 0
    num_static_features: int = 0
    num_categories: Sequence[int] | None = None
    table_columns: list[Any] | None = None

    @property
    def capabilities(self) -> ModelCapabilities:
        covariate_kinds = "calendar", "known", "past", "static"
        return replace(super().capabilities, fittable_covariates=covariate_kinds, has_variable_weights=True)

    @property
    def feature_counts(self) -> tuple[int, int, int]:
        return self.num_features, self.num_past_features, self.num_static_features

    def check_settings(self) -> None:
        super().check_settings()
        if self.num_categories is not None:
            self.num_categories = validate_sizes("num_categories", self.num_categories, minimum=0)
            if len(self.num_categories) != (count := sum(self.feature_counts)):
                raise ValueError(
                    f"num_categories needs an entry for each of the {count} covariates, not {self.num_categories}."
                )
