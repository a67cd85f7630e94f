"""The configuration of CATS."""

from typing import Any

from .configuration_base import TsfmTransformerConfig


class TsfmCATSConfig(TsfmTransformerConfig):
    """The defaults are the paper's for ETTh1 at horizon 96.

    Args:
        patch_stride: By default, the patch length.
        shared_queries: Use one set of queries for all channels, instead of one set for each channel.
        query_mask_start: The probability that training skips a sublayer for the first query.
        query_mask_end: The same for the last query. It is linear between the two.
    """

    model_type = "tsfm_cats"

    context_length: int = 96
    hidden_size: int = 256
    intermediate_size: int = 512
    num_attention_heads: int = 32
    dropout: float = 0.2
    patch_length: int = 48
    patch_stride: int | None = None
    shared_queries: bool = False
    query_mask_start: float = 0.1
    query_mask_end: float = 0.2

    def __post_init__(self, **kwargs: Any) -> None:
        if self.patch_stride is None:
            self.patch_stride = self.patch_length
        super().__post_init__(**kwargs)

    def check_settings(self) -> None:
        super().check_settings()
        if not (0 <= self.query_mask_start <= 1 and 0 <= self.query_mask_end <= 1):
            raise ValueError(
                f"query_mask_start ({self.query_mask_start}) and query_mask_end ({self.query_mask_end}) must be "
                "probabilities from 0 to 1."
            )
        if self.intermediate_size % 2:
            raise ValueError(
                f"intermediate_size must be even, since half of it is the gate, not {self.intermediate_size}."
            )
