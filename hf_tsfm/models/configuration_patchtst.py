"""The configuration of PatchTST."""

from collections.abc import Sequence
from typing import ClassVar

from .configuration_base import TsfmTransformerConfig, validate_sizes


class TsfmPatchTSTConfig(TsfmTransformerConfig):
    """The defaults are the paper's PatchTST/42 for ETTh1.

    Args:
        repeat_end: Add a last patch by repeating the last value. Without it, the oldest values may go unused.
        residual_scores: Add each layer's attention scores to the next one's.
        head_dropout: The dropout before the heads.
        mask_ratio: If set, training masks this fraction of the patches and reconstructs them. The forecasting
            head then passes no gradient to the encoder.
        cross_channel: Encode the patches of all `num_input_channels` channels as one sequence.
        patch_lengths: Several lengths, such as (8, 16, 32), in place of `patch_length`. One encoder processes each
            scale separately, and the head reads all of them.
    """

    model_type = "tsfm_patchtst"
    choices: ClassVar[dict[str, tuple[str, ...]]] = {**TsfmTransformerConfig.choices, "activation": ("gelu", "relu")}

    context_length: int = 336
    hidden_size: int = 16
    intermediate_size: int = 128
    num_attention_heads: int = 4
    dropout: float = 0.3
    patch_stride: int = 8
    repeat_end: bool = True
    residual_scores: bool = True
    activation: str = "gelu"
    head_dropout: float = 0.0
    mask_ratio: float | None = None
    cross_channel: bool = False
    patch_lengths: Sequence[int] | None = None

    @property
    def is_extended(self) -> bool:
        return self.cross_channel or self.patch_lengths is not None

    def check_settings(self) -> None:
        super().check_settings()
        if self.patch_lengths is not None:
            self.patch_lengths = validate_sizes("patch_lengths", self.patch_lengths)
            if max(self.patch_lengths) > self.context_length:
                raise ValueError(f"patch_lengths {self.patch_lengths} exceed context_length ({self.context_length}).")
        if self.cross_channel and self.num_input_channels == 1:
            raise ValueError("cross_channel needs num_input_channels above 1: the number of channels to join.")
        if self.is_extended and self.mask_ratio is not None:
            raise ValueError("mask_ratio does not work with cross_channel or patch_lengths. Set only one of them.")
        if self.mask_ratio is not None and not 0 < self.mask_ratio < 1:
            raise ValueError(f"mask_ratio must lie between 0 and 1, not {self.mask_ratio!r}.")
        if self.mask_ratio is not None and self.patch_stride < self.patch_length:
            raise ValueError(
                f"With mask_ratio, patch_stride ({self.patch_stride}) must be at least patch_length "
                f"({self.patch_length}): overlapping patches would reveal the masked values."
            )
