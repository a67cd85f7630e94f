"""TimesFM-X's configuration."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from .capabilities import ModelCapabilities
from .configuration_base import DECILES, TsfmTransformerConfig, validate_rotary_head_size


class TsfmTimesFmXConfig(TsfmTransformerConfig):
    """A causal decoder over groups of targets and covariates.

    Args:
        patch_length: The steps between consecutive tokens.
        input_patch_length: The past steps that each token reads.
        output_patch_length: The steps that each token predicts, and the longest look-ahead into known covariates.
        max_direct_horizon: The longest horizon that masked tokens predict. Longer ones are rolled out.
        variate_attention_interval: Attention across variates precedes every this many layers.
        mask_probability: In training, the fraction of rows with masked spans, and that with a masked tail.
    """

    model_type = "tsfm_timesfmx"
    choices: ClassVar[dict[str, tuple[str, ...]]] = {"scaling": ("standard",), "loss_units": ("scaled",)}

    context_length: int = 2048
    prediction_length: int = 64
    quantile_levels: Sequence[float] | None = (0.01, 0.025, 0.05, *DECILES, 0.95, 0.975, 0.99)
    mean_loss_weight: float = 0.05
    hidden_size: int = 128
    intermediate_size: int = 256
    num_hidden_layers: int = 3
    num_attention_heads: int = 2
    input_patch_length: int = 64
    output_patch_length: int = 64
    max_direct_horizon: int = 1024
    variate_attention_interval: int = 2
    mask_probability: float = 0.5

    @property
    def window_length(self) -> int:
        return self.input_patch_length + self.output_patch_length

    @property
    def capabilities(self) -> ModelCapabilities:
        return replace(
            super().capabilities,
            max_direct_horizon=self.max_direct_horizon,
            variates="any",
            covariates="in_context",
            prefix_stride=self.patch_length,
            has_fixed_window=False,
        )

    def count_masked_tokens(self, horizon: int) -> int:
        """Beyond the first output patch, each step is averaged over every masked token that predicts it."""
        return 0 if horizon <= self.output_patch_length else (horizon - 1) // self.patch_length

    def check_settings(self) -> None:
        super().check_settings()
        validate_rotary_head_size(self.hidden_size // self.num_attention_heads)
        for name in ("input_patch_length", "output_patch_length"):
            if getattr(self, name) % self.patch_length:
                raise ValueError(
                    f"{name}={getattr(self, name)} must be a multiple of patch_length={self.patch_length}."
                )
        if not 0 <= self.mask_probability <= 1:
            raise ValueError(f"mask_probability must be between 0 and 1, not {self.mask_probability!r}.")
        if self.quantile_levels is None:
            raise ValueError("timesfmx needs quantile_levels: it has no point loss.")
        if self.num_input_channels != 1:
            raise ValueError(
                f"timesfmx takes any number of channels: num_input_channels must be 1, not {self.num_input_channels}."
            )
