"""The configuration of DLinear."""

from .configuration_base import TsfmConfig


class TsfmDLinearConfig(TsfmConfig):
    """The defaults are the paper's sizes. The paper itself has `scaling="none"`.

    Args:
        moving_average: The window length of the moving average that gives the trend.
    """

    model_type = "tsfm_dlinear"

    context_length: int = 336
    moving_average: int = 25
