"""The settings of the naive and seasonal naive models."""

from collections.abc import Sequence
from dataclasses import replace

from .capabilities import ModelCapabilities
from .configuration_base import DECILES, TsfmConfig


class TsfmNaiveConfig(TsfmConfig):
    """Repeat the last `season_length` values: 1 is the naive forecast. With None, it is detected for each history."""

    model_type = "tsfm_naive"

    context_length: int = 4096
    quantile_levels: Sequence[float] | None = DECILES
    season_length: int | None = 1

    @property
    def capabilities(self) -> ModelCapabilities:
        return replace(
            super().capabilities,
            supports_any_quantile_level=True,
            has_mean=False,
            has_fixed_window=False,
            is_trainable=False,
            is_naive=True,
            season_length=self.season_length,
        )
