"""Attention with small heads and residual scores on a CPU."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .linear import validate_first_order

# Softmax denominators within this factor of 1 can be multiplied and inverted in float32 without overflow.
MAX_DENOMINATOR = 2.0**60
# torch multiplies batches of matrices in a scalar loop if each takes fewer multiplications than this.
MIN_BLAS_MULTIPLICATIONS = 400
# With fewer heads, vectorizing across them is no faster than that loop.
MIN_VECTORIZED_HEAD_COUNT = 16


def is_elementwise_faster(query: Tensor, key: Tensor) -> bool:
    head_count, query_count, head_size = query.shape[-3:]
    return (
        head_count >= MIN_VECTORIZED_HEAD_COUNT and query_count * head_size * key.shape[-2] < MIN_BLAS_MULTIPLICATIONS
    )


def attend_elementwise(query: Tensor, key: Tensor, value: Tensor, previous: Tensor | None) -> tuple[Tensor, Tensor]:
    """Attend among a few tokens without matmuls. Inputs are (..., heads, tokens, head size), and scaled.

    With the heads last in memory, every operation is vectorized across them.
    """
    query, key, value = (part.movedim(-3, -1).contiguous() for part in (query, key, value))
    scores = (query.unsqueeze(-3) * key.unsqueeze(-4)).sum(-2)
    scores = scores if previous is None else scores + previous.movedim(-3, -1)
    attended = (scores.softmax(-2).unsqueeze(-2) * value.unsqueeze(-4)).sum(-3)
    return attended.movedim(-1, -3), scores.movedim(-1, -3)


class SmallHeadAttentionFunction(torch.autograd.Function):
    """Maps query, key and value (tokens, sequences, hidden_size) to the output (sequences, tokens, hidden_size).

    With tokens first, all heads of all sequences form one strided batch of matrices, so no input is copied. The
    softmax is a power of two, without subtracting the maximum unless it overflows, and is normalized after the second
    matmul. So the scores (sequences * heads, keys, queries), which are also returned, are in base 2.
    """

    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, previous_scores: Tensor | None, head_count: int
    ) -> tuple[Tensor, Tensor]:
        length, sequence_count, hidden_size = query.shape
        head_size = hidden_size // head_count
        query, key, value = (part.reshape(length, -1, head_size).permute(1, 2, 0) for part in (query, key, value))
        alpha = head_size**-0.5 / math.log(2)
        if previous_scores is None:
            scores = query.new_empty(len(query), length, length).baddbmm_(key.mT, query, beta=0, alpha=alpha)
        elif previous_scores.is_inference():
            scores = previous_scores.baddbmm_(key.mT, query, alpha=alpha)
        else:
            scores = torch.baddbmm(previous_scores, key.mT, query, alpha=alpha)
        weights = scores.exp2()
        denominator = weights.sum(1, keepdim=True)
        smallest, largest = denominator.aminmax()
        if not 1 / MAX_DENOMINATOR < smallest.item() <= largest.item() < MAX_DENOMINATOR:
            weights = (scores - scores.amax(1, keepdim=True)).exp2_()
            denominator = weights.sum(1, keepdim=True)
        attended = torch.bmm(value, weights).div_(denominator)
        context.save_for_backward(query, key, value, weights, attended, denominator)
        context.set_materialize_grads(False)
        return _transpose(attended.view(sequence_count, hidden_size, length)), scores

    @staticmethod
    def backward(context: Any, gradient: Tensor, later_gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        """Gradients of the scores pass between layers in base e."""
        validate_first_order()
        query, key, value, weights, attended, denominator = context.saved_tensors
        (sequence_count, length, _), scale = gradient.shape, query.shape[1] ** -0.5
        gradient = _transpose(gradient).view_as(attended) / denominator
        scores_gradient = torch.baddbmm((gradient * attended).sum(1, keepdim=True), value.mT, gradient, beta=-1)
        if later_gradient is None:
            scores_gradient.mul_(weights)
        else:
            torch.addcmul(later_gradient, scores_gradient, weights, out=scores_gradient)
        gradients = (
            torch.empty_like(attended).baddbmm_(key, scores_gradient, beta=0, alpha=scale),
            torch.empty_like(attended).baddbmm_(query, scores_gradient.mT, beta=0, alpha=scale),
            torch.bmm(gradient, weights.mT),
        )
        return (
            *(_transpose(part.view(1, -1, length)).view(length, sequence_count, -1) for part in gradients),
            scores_gradient if context.needs_input_grad[3] else None,
            None,
        )


def _transpose(matrices: Tensor) -> Tensor:
    """Map (batch, rows, columns) to its transpose. A channel shuffle is 3 times as fast as `.mT.contiguous()`."""
    count, row_count, column_count = matrices.shape
    pixels = matrices.reshape(1, count, 1, -1).permute(0, 3, 1, 2)
    shuffled = functional.channel_shuffle(pixels, row_count).permute(0, 2, 3, 1)
    return shuffled.reshape(count, column_count, row_count)
