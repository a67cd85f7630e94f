"""The configuration of TimesFM, and its size presets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from .capabilities import ModelCapabilities
from .configuration_base import DECILES, TsfmTransformerConfig, validate_rotary_head_size

PRESETS = {
    "tiny": {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 10},
    "small": {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 10},
    "base": {"hidden_size": 1280, "intermediate_size": 1280, "num_hidden_layers": 20},
}


class TsfmTimesFmConfig(TsfmTransformerConfig):
    """Google's TimesFM 2.5 network at any size. The defaults are the preset `tiny`.

    Args:
        quantile_horizon: The length of a second head, which then gives the quantiles; None for no such head.
        missing: `mask` passes gaps to the network. `interpolate` fills them, for weights trained only on left padding.
        flip_invariance: Outside training, average the forecast of x with the mirrored forecast of -x.
    """

    model_type = "tsfm_timesfm"
    choices: ClassVar[dict[str, tuple[str, ...]]] = {
        **TsfmTransformerConfig.choices,
        "missing": ("mask", "interpolate"),
    }

    prediction_length: int = 128
    quantile_levels: Sequence[float] | None = DECILES
    hidden_size: int = 512
    intermediate_size: int = 512
    num_hidden_layers: int = 10
    patch_length: int = 32
    quantile_horizon: int | None = None
    missing: str = "mask"
    flip_invariance: bool = True

    @property
    def capabilities(self) -> ModelCapabilities:
        return replace(
            super().capabilities,
            max_direct_horizon=self.quantile_horizon or self.prediction_length,
            prefix_stride=self.patch_length,
            has_fixed_window=False,
        )

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> Self:
        if name not in PRESETS:
            raise ValueError(f"The preset must be one of {', '.join(PRESETS)}, not {name!r}.")
        return cls(**{**PRESETS[name], **overrides})

    def check_settings(self) -> None:
        super().check_settings()
        validate_rotary_head_size(self.hidden_size // self.num_attention_heads)
        levels = list(self.quantile_levels or ())
        if self.quantile_horizon is not None and (not levels or self.quantile_horizon < self.prediction_length):
            raise ValueError(
                f"quantile_horizon ({self.quantile_horizon}) needs quantile_levels, and must be at least "
                f"prediction_length ({self.prediction_length})."
            )
        if self.flip_invariance and levels != [round(1 - level, 7) for level in reversed(levels)]:
            raise ValueError(
                f"quantile_levels must be symmetric about 0.5 unless flip_invariance=False, not {levels}."
            )
