"""The shared layers, and the restriction of the models' code to plain torch."""

import re
from pathlib import Path

import pytest
import torch

from hf_tsfm import models
from hf_tsfm.models.layers import FastDropout, ResidualAttention


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.9])
def test_dropout_masks_are_independent_and_preserve_the_mean(rate):
    torch.manual_seed(0)
    first, second = (FastDropout(rate)(torch.ones(999, 1001)) for _ in range(2))
    assert (first == 0).double().mean() == pytest.approx(rate, abs=0.002)
    assert ((first == 0) & (second == 0)).double().mean() == pytest.approx(rate**2, abs=0.002)
    assert first.double().mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("residual_scores", [False, True])
def test_attention_equals_torch_multihead_attention(residual_scores):
    torch.manual_seed(0)
    attention, reference = (
        ResidualAttention(8, 2, residual_scores),
        torch.nn.MultiheadAttention(8, 2, batch_first=True),
    )
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    reference.in_proj_weight.data = torch.cat([layer.weight for layer in projections])
    reference.in_proj_bias.data = torch.cat([layer.bias for layer in projections])
    reference.out_proj.load_state_dict(attention.o_proj.state_dict())
    queries, memory = torch.randn(3, 1, 4, 8), torch.randn(3, 1, 5, 8)
    previous_scores = torch.randn(3, 1, 2, 4, 5) if residual_scores else None
    mask = previous_scores.flatten(0, 2) if residual_scores else None
    expected, _ = reference(queries[:, 0], memory[:, 0], memory[:, 0], attn_mask=mask)
    torch.testing.assert_close(attention(queries, memory, previous_scores)[0][:, 0], expected)


def test_the_code_in_checkpoints_uses_no_private_operator_or_custom_backward():
    pattern = re.compile(r"torch\.ops\b|torch\.(\w+\.)*_[A-Za-z]|autograd\.Function")
    assert [path.name for path in Path(models.__file__).parent.glob("*.py") if pattern.search(path.read_text())] == []
