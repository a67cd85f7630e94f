"""Optimized subclasses of the norms and attention layers, and the table of all replacements."""

import math

import torch
from torch import Tensor, nn

from ..models.layers import LinearChain, ParallelLinear, ResidualAttention, ResidualBlock
from ..models.rotary import RotaryTable
from ..models.timesfm_layers import NORM_EPSILON, TimesFmAttention
from .attention import SmallHeadAttentionFunction, attend_elementwise, is_elementwise_faster
from .linear import OptimizedLinear, OptimizedModule, apply_linear_chain, apply_linear_layers, is_eager_fp32


def _is_cpu_inference(inputs: Tensor) -> bool:
    return inputs.is_cpu and not torch.is_grad_enabled() and is_eager_fp32(inputs)


def _compute_inverse_rms(inputs: Tensor, epsilon: float) -> Tensor:
    """Map (..., size) to (..., 1) in one read. On a CPU, `rms_norm` reads and writes once for each operation."""
    norm = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
    return torch.full_like(norm, epsilon).addcmul_(norm, norm, value=1 / inputs.shape[-1]).rsqrt_()


class OptimizedRMSNorm(OptimizedModule, nn.RMSNorm):
    plain_class = nn.RMSNorm

    def forward(self, inputs: Tensor) -> Tensor:
        if not _is_cpu_inference(inputs) or self.eps is None or self.weight is None or self.weight.ndim > 1:
            return super().forward(inputs)
        return (inputs * _compute_inverse_rms(inputs, self.eps)).mul_(self.weight)


class OptimizedLinearChain(OptimizedModule, LinearChain):
    plain_class = LinearChain

    def forward(self, inputs: Tensor, first: nn.Module, second: nn.Module) -> Tensor:
        return apply_linear_chain(inputs, first, second)


class OptimizedParallelLinear(OptimizedModule, ParallelLinear):
    plain_class = ParallelLinear

    def forward(self, inputs: Tensor, *layers: nn.Module) -> list[Tensor]:
        return apply_linear_layers(inputs, layers, allows_bf16=self.allows_bf16)


class OptimizedResidualBlock(OptimizedModule, ResidualBlock):
    plain_class = ResidualBlock

    def _project(self, layer: nn.Module, inputs: Tensor, output_count: int | None) -> Tensor:
        return apply_linear_layers(inputs, [layer], output_count)[0]


class OptimizedResidualAttention(OptimizedModule, ResidualAttention):
    plain_class = ResidualAttention

    def forward(self, queries: Tensor, memory: Tensor, previous_scores: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Scores with three dimensions come from `SmallHeadAttentionFunction`, and others from the plain layer."""
        is_base_2 = previous_scores is not None and previous_scores.ndim == 3
        is_supported = (
            queries is memory and is_eager_fp32(queries) and queries.is_cpu and torch.backends.mkldnn.enabled
        )
        if is_supported and (previous_scores is None or is_base_2):
            tokens = queries.flatten(0, 1).transpose(0, 1).contiguous()
            projections = apply_linear_layers(tokens, (self.q_proj, self.k_proj, self.v_proj))
            attended, scores = SmallHeadAttentionFunction.apply(*projections, previous_scores, self.head_count)
            return self.o_proj(attended).view_as(queries), scores if self.residual_scores else None
        if previous_scores is not None and is_base_2:
            # The value changes to base e, which its gradient already has.
            previous_scores = previous_scores + previous_scores.detach() * (math.log(2) - 1)
            previous_scores = previous_scores.unflatten(0, (*queries.shape[:2], self.head_count)).mT
        return super().forward(queries, memory, previous_scores)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, previous: Tensor | None) -> tuple[Tensor, Tensor]:
        if is_eager_fp32(query) and query.is_cpu and is_elementwise_faster(query, key):
            return attend_elementwise(query, key, value, previous)
        return super()._attend(query, key, value, previous)


class OptimizedTimesFmAttention(OptimizedModule, TimesFmAttention):
    plain_class = TimesFmAttention

    def _rotate_and_normalize(self, tokens: Tensor, rotary: RotaryTable) -> Tensor:
        if not _is_cpu_inference(tokens):
            return super()._rotate_and_normalize(tokens, rotary)
        return rotary.rotate(tokens).mul_(_compute_inverse_rms(tokens, NORM_EPSILON))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None or not (query.is_cpu and query.requires_grad and torch.is_autocast_enabled("cpu")):
            return super()._attend(query, key, value, mask)
        # On a CPU, the fused kernel's bfloat16 backward pass is several times slower than separate matmuls.
        is_later = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).triu(1)
        return (query @ key.mT).masked_fill(is_later, -torch.inf).softmax(-1) @ value


OPTIMIZED_CLASSES: dict[type[nn.Module], type[OptimizedModule]] = {
    optimized_class.plain_class: optimized_class
    for optimized_class in (
        OptimizedLinear,
        OptimizedLinearChain,
        OptimizedParallelLinear,
        OptimizedRMSNorm,
        OptimizedResidualBlock,
        OptimizedResidualAttention,
        OptimizedTimesFmAttention,
    )
}
