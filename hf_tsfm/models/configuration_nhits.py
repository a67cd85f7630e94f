"""The configuration of N-HiTS."""

from collections.abc import Sequence
from typing import ClassVar

from .configuration_base import TsfmConfig, validate_sizes


class TsfmNHiTSConfig(TsfmConfig):
    """The defaults are the paper's at horizon 96, with one of the pairs of rates that its authors search.

    Args:
        num_hidden_layers: The number of ReLU layers in each block.
        pooling_sizes: For each block, the kernel size of its max pooling.
        downsampling: For each block, the number of forecast steps for each interpolation knot.
        point_loss: The loss of a point model: `mae`, as in the paper, or `mse`.
    """

    model_type = "tsfm_nhits"
    choices: ClassVar[dict[str, tuple[str, ...]]] = {**TsfmConfig.choices, "point_loss": ("mae", "mse")}

    context_length: int = 480
    hidden_size: int = 512
    num_hidden_layers: int = 2
    dropout: float = 0.0
    pooling_sizes: Sequence[int] = (8, 4, 1)
    downsampling: Sequence[int] = (24, 12, 1)
    point_loss: str = "mae"

    def check_settings(self) -> None:
        super().check_settings()
        self.pooling_sizes = validate_sizes("pooling_sizes", self.pooling_sizes)
        self.downsampling = validate_sizes("downsampling", self.downsampling)
        if len(self.pooling_sizes) != len(self.downsampling):
            raise ValueError(
                f"pooling_sizes {self.pooling_sizes} and downsampling {self.downsampling} must be equally long, "
                "with one entry for each block."
            )
