"""Fixtures that select a matmul kernel, whatever this processor would choose."""

import pytest

from hf_tsfm.backends import matmul


@pytest.fixture
def force_onednn(monkeypatch):
    """Use oneDNN and packed weights for every layer, whatever its size and whatever this processor would choose."""
    if not matmul.has_onednn():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(matmul, "_beats_default", lambda *arguments: True)
    monkeypatch.setattr(matmul, "MIN_ONEDNN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(matmul, "MAX_FEW_ROWS", 0)
    monkeypatch.setattr(matmul, "MIN_PACKED_WEIGHT_COUNT", 0)
    monkeypatch.setattr(matmul, "MIN_REDUCED_PRECISION_SIZE", 32)
