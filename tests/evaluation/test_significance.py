import numpy as np
import pytest
from pytest import approx

from hf_tsfm.evaluation.significance import Blocks


def resample_losses(blocks, losses):
    return blocks.resample({"absolute": losses, "points": np.ones(len(losses))})


@pytest.mark.parametrize(
    ("positions", "span", "count", "method"),
    [
        (np.arange(4) * 24, 24, 4, "too few"),
        (np.arange(5) * 24, 24, 5, "t"),
        (np.arange(29) * 24, 24, 29, "t"),
        (np.arange(30) * 24, 24, 30, "bootstrap"),
        (np.arange(100), 24, 4, "too few"),
        (np.arange(20) * 12, 24, 10, "t"),
        ([0, 1, 100], 24, 2, "too few"),
    ],
)
def test_overlapping_windows_share_a_block(positions, span, count, method):
    blocks = Blocks(positions, span)
    assert (blocks.count, blocks.method) == (count, method)


@pytest.mark.parametrize(("count", "t"), [(5, 2.776445), (10, 2.262157), (29, 2.048407)])
def test_separate_windows_get_the_textbook_t_interval(count, t):
    losses, blocks = np.random.default_rng(0).uniform(5, 6, count), Blocks(np.arange(count), 1)
    half = t * losses.std(ddof=1) / np.sqrt(count)
    assert blocks.compute_interval(resample_losses(blocks, losses), "mae") == approx(
        losses.mean() + np.array([0, -half, half])
    )


def test_pairing_detects_a_small_difference_under_shared_noise():
    losses, blocks = np.random.default_rng(0).uniform(1, 9, 40), Blocks(np.arange(40), 1)
    model, other = resample_losses(blocks, losses), resample_losses(blocks, losses * 1.01)
    assert blocks.compute_interval(model, "mae").high > blocks.compute_interval(other, "mae").value
    assert blocks.classify_difference(blocks.compute_difference(model, other, "mae")) == "better"
    assert blocks.classify_difference(blocks.compute_difference(other, model, "mae")) == "worse"
    assert blocks.classify_difference(blocks.compute_difference(model, model, "mae")) == "unclear"


@pytest.mark.parametrize(("cutoffs", "step"), [(5, 24), (10, 24), (20, 12), (14, 20), (150, 1), (30, 24), (140, 6)])
def test_intervals_have_nominal_coverage(cutoffs, step):
    """Each row has one loss for each of two equally good models, and overlapping windows share those rows."""
    random, trials, horizon = np.random.default_rng(cutoffs), 1_000, 24
    blocks = Blocks(np.arange(cutoffs) * step, horizon)
    rows = np.abs(random.normal(size=(2, trials, cutoffs * step + horizon))).cumsum(axis=-1)
    losses = (rows[..., blocks.positions + horizon] - rows[..., blocks.positions]) / horizon
    covered_count = false_alarms = 0
    for first, second in losses.swapaxes(0, 1):
        model, other = resample_losses(blocks, first), resample_losses(blocks, second)
        _, low, high = blocks.compute_interval(model, "mae")
        covered_count += low <= np.sqrt(2 / np.pi) <= high
        false_alarms += blocks.classify_difference(blocks.compute_difference(model, other, "mae")) != "unclear"
    assert 0.93 <= covered_count / trials <= 0.97 and 0.03 <= false_alarms / trials <= 0.07
