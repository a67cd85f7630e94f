"""The settings of Chronos-2."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from .capabilities import ModelCapabilities
from .configuration_base import DECILES, TsfmTransformerConfig, validate_rotary_head_size


class TsfmChronos2Config(TsfmTransformerConfig):
    """Amazon's Chronos-2 network at any size. The defaults are a small one, of about 5 million parameters.

    Args:
        prediction_length: The longest horizon of one forward pass. The weights do not depend on it.
        head_dim: The size of an attention head; by default `hidden_size / num_attention_heads`.
        time_encoding_scale: Step indices are divided by this; by default the initial `context_length`.
        use_arcsinh: Apply arcsinh to the standardized values.
    """

    model_type = "tsfm_chronos2"
    choices: ClassVar[dict[str, tuple[str, ...]]] = {**TsfmTransformerConfig.choices, "loss_units": ("scaled",)}

    context_length: int = 2048
    prediction_length: int = 256
    quantile_levels: Sequence[float] | None = DECILES
    hidden_size: int = 256
    intermediate_size: int = 1024
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    dropout: float = 0.1
    head_dim: int | None = None
    time_encoding_scale: int | None = None
    rope_theta: float = 10_000.0
    norm_epsilon: float = 1e-6
    use_arcsinh: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        if self.time_encoding_scale is None:
            self.time_encoding_scale = self.context_length
        super().__post_init__(**kwargs)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def capabilities(self) -> ModelCapabilities:
        return replace(
            super().capabilities,
            variates="any" if self.num_input_channels == 1 else "fixed",
            covariates="in_context",
            has_fixed_window=False,
        )

    def check_settings(self) -> None:
        super().check_settings()
        if self.quantile_levels is None:
            raise ValueError("Chronos-2 predicts only quantiles, so quantile_levels cannot be None.")
        validate_rotary_head_size(self.head_size, "head_dim" if self.head_dim else "hidden_size / num_attention_heads")
