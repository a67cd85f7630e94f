"""The configuration of Autoformer."""

from dataclasses import replace

from .capabilities import ModelCapabilities
from .configuration_decomposition import TsfmDecompositionConfig


class TsfmAutoformerConfig(TsfmDecompositionConfig):
    """The defaults are the paper's sizes. Correlations are averaged over heads, so there is no head count.

    Args:
        lag_factor: A sequence of n steps is summed at its `lag_factor` · ln n most correlated lags.
    """

    model_type = "tsfm_autoformer"

    lag_factor: int = 3

    @property
    def capabilities(self) -> ModelCapabilities:
        return replace(super().capabilities, is_precision_sensitive=True)
