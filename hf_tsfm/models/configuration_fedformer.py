"""The configuration of FEDformer."""

from collections.abc import Sequence

from .configuration_decomposition import TsfmDecompositionConfig


class TsfmFEDformerConfig(TsfmDecompositionConfig):
    """The defaults are the paper's sizes, for its Fourier variant.

    Args:
        num_modes: The maximum number of frequencies that a block keeps.
        mode_seed: The seed for sampling those frequencies.
    """

    model_type = "tsfm_fedformer"

    num_attention_heads: int = 8
    moving_averages: Sequence[int] = (24,)
    num_modes: int = 64
    mode_seed: int = 0
