"""The configuration that Autoformer and FEDformer share."""

from collections.abc import Sequence

from .configuration_base import validate_sizes
from .configuration_features import TsfmFeatureConfig


class TsfmDecompositionConfig(TsfmFeatureConfig):
    """
    Args:
        num_hidden_layers: The number of encoder layers.
        label_length: The number of context steps with which the decoder's input starts. By default, half the context.
        moving_averages: The window lengths of the trend's moving averages. Several are mixed by learned weights.
    """

    context_length: int = 96
    hidden_size: int = 512
    intermediate_size: int = 2048
    num_hidden_layers: int = 2
    num_decoder_layers: int = 1
    dropout: float = 0.05
    label_length: int | None = None
    moving_averages: Sequence[int] = (25,)

    @property
    def decoder_length(self) -> int:
        return (self.label_length or self.context_length // 2) + self.prediction_length

    def check_settings(self) -> None:
        super().check_settings()
        self.moving_averages = validate_sizes("moving_averages", self.moving_averages)
        if (self.label_length or 0) > self.context_length:
            raise ValueError(f"label_length ({self.label_length}) exceeds context_length ({self.context_length}).")
