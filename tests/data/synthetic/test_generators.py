import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_tsfm.data.synthetic import kernel_synth
from hf_tsfm.data.synthetic.augmentation import apply_mixup
from hf_tsfm.data.synthetic.generators import GENERATORS, generate_windows
from hf_tsfm.data.synthetic.sampler import Sampler, create_generator


def draw(name, count=400, length=640, seed=0):
    return generate_windows({name: 1}, (count, 1, length), [seed])[0].values[:, 0].numpy()


def compute_autocorrelation(rows, lag):
    centered = rows - rows.mean(axis=1, keepdims=True)
    return (centered[:, lag:] * centered[:, :-lag]).mean(axis=1) / centered.var(axis=1)


@pytest.mark.parametrize("name", GENERATORS)
@settings(max_examples=6)
@given(count=st.integers(1, 9), length=st.sampled_from([2, 7, 33, 1500]), seed=st.integers(0, 2**32))
def test_series_are_finite_and_fixed_by_their_seed(name, count, length, seed):
    rows = draw(name, count, length, seed)
    assert rows.shape == (count, length) and rows.dtype == np.float32
    assert np.isfinite(rows).all()
    np.testing.assert_array_equal(rows, draw(name, count, length, seed))


@pytest.mark.parametrize("name", GENERATORS)
def test_rows_and_seeds_differ(name):
    rows = np.vstack([draw(name, 50, seed=seed) for seed in (0, 1)])
    assert len(np.unique(rows, axis=0)) >= 97


def test_a_random_walk_has_white_steps():
    assert np.abs(compute_autocorrelation(np.diff(draw("random_walk"), axis=1), 1)).max() < 0.2
    assert np.median(compute_autocorrelation(draw("random_walk"), 1)) > 0.98


def test_sines_obey_a_recurrence_of_order_five():
    for row in draw("sines", 20).astype(float):
        strengths = np.linalg.svd(np.lib.stride_tricks.sliding_window_view(row, 64), compute_uv=False)
        assert strengths[5] < 1e-3 * strengths[0]


def test_seasons_favour_the_calendar():
    changes = np.diff(draw("seasonal", 800), axis=1)
    assert compute_autocorrelation(changes, 24).mean() > compute_autocorrelation(changes, 19).mean() + 0.15


def test_readings_repeat_daily():
    changes = np.diff(draw("readings", 800), axis=1)
    assert compute_autocorrelation(changes, 288).mean() > compute_autocorrelation(changes, 281).mean() + 0.1


def test_growth_has_persistent_trends_and_prices_do_not():
    def measure_persistence(name):
        first, second = np.sign(np.diff(draw(name, 4000, 41)[:, ::20], axis=1)).T
        return (first == second).mean()

    assert measure_persistence("growth") > 0.6
    assert measure_persistence("prices") == pytest.approx(0.5, abs=0.03)


def test_counts_are_whole_and_often_intermittent():
    rows = draw("counts")
    assert (rows >= 0).all() and (rows == rows.round()).all()
    assert 0.25 < ((rows == 0).mean(axis=1) > 0.5).mean() < 0.75


@pytest.mark.parametrize("name", ["spikes", "level_shifts"])
def test_spikes_and_shifts_stand_out(name):
    steps = np.abs(np.diff(draw(name), axis=1))
    assert np.median(steps.max(axis=1) / steps.mean(axis=1)) > 10


@pytest.mark.slow
def test_kernel_synth_has_the_covariance_of_its_composed_kernels(monkeypatch):
    # The more draws are averaged, the nearer they come to the Gaussian process itself.
    monkeypatch.setattr(kernel_synth, "AVERAGED_DRAWS", 30)
    length = 48
    s, t = np.meshgrid(np.arange(length) / length, np.arange(length) / length)
    bank = [np.exp(-2 * np.sin(np.pi * (s - t) * length / period) ** 2) for period in kernel_synth.PERIODS]
    bank += [offset**2 + s * t for offset in (0, 1, 10)] + [np.exp(-((s - t) ** 2) / (2 * w**2)) for w in (0.1, 1, 10)]
    bank += [(1 + (s - t) ** 2 / (2 * a)) ** -a for a in (0.1, 1, 10)] + [v * np.eye(length) for v in (0.1, 1)]
    bank += [np.ones_like(s)]
    rng = np.random.default_rng(1)
    exact = []
    for _ in range(5000):
        covariance, *others = (bank[k] for k in rng.integers(33, size=rng.integers(1, 6)))
        for other in others:
            covariance = covariance + other if rng.random() < 0.5 else covariance * other
        exact.append(np.linalg.cholesky(covariance + 1e-6 * np.eye(length)) @ rng.standard_normal((length, 2)))

    def compute_roughness(rows):
        """Medians, since one kernel of variance 100 would swamp a mean."""
        return [np.median(np.mean((rows[:, lag:] - rows[:, :-lag]) ** 2, axis=1)) for lag in (1, 4, 12, 24)]

    np.testing.assert_allclose(
        compute_roughness(
            kernel_synth.generate_kernel_synth(Sampler(create_generator([0], "cpu"), 6000, length), None).numpy()
        ),
        compute_roughness(np.hstack(exact).T),
        rtol=0.15,
    )


def test_every_released_generator_name_exists():
    released = "trend arma sines random_walk white_noise trend_arma_sines kernel_synth seasonal level_shifts spikes"
    assert {*released.split(), "counts", "growth", "prices", "readings"} <= GENERATORS.keys()


def test_trends_are_piecewise_linear():
    knot_counts = (np.abs(np.diff(draw("trend"), 2, axis=1)) > 2e-5).sum(axis=1)
    assert 1 <= np.median(knot_counts) <= 3 and knot_counts.max() < 15


def test_arma_is_stationary_and_autocorrelated():
    rows = draw("arma", 2000)
    np.testing.assert_allclose(np.median(np.abs(rows[:, [0, -1]]), axis=0), np.median(np.abs(rows[:, 320])), rtol=0.1)
    assert np.median(compute_autocorrelation(rows, 1)) > 0.5
    assert abs(np.corrcoef(rows[:, 0], rows[:, -1])[0, 1]) < 0.1


def test_a_gaussian_process_has_the_autocorrelation_of_its_correlation_time():
    rows = Sampler(create_generator([0], "cpu"), 2000, 200).draw_gaussian_process(torch.tensor([[10.0]]))
    covariances = [(rows[:, lag:] * rows[:, : 200 - lag]).mean() for lag in (0, 1, 10, 30)]
    np.testing.assert_allclose(covariances, np.exp(-np.array([0, 1, 10, 30]) / 10), atol=0.03)


def test_load_repeats_weekly_more_than_it_repeats_every_six_days():
    changes = np.diff(draw("load", 200, 1300), axis=1)
    assert compute_autocorrelation(changes, 672).mean() > compute_autocorrelation(changes, 576).mean()


def test_variates_depend_on_their_own_group_only():
    (values, roles, group_ids), _ = generate_windows({"arma": 1}, (400, 8, 200), [0])
    is_first = group_ids == torch.arange(8)
    assert not roles[is_first].any() and set(roles.flatten().tolist()) == {0, 1, 2}
    scores = torch.nn.functional.normalize(values - values.mean(2, keepdim=True), dim=2)
    squared_correlation, same_group = (scores @ scores.mT).square(), group_ids[:, :, None] == group_ids[:, None]
    assert (same_group.sum(2) >= 2).all()
    assert (
        squared_correlation[same_group & ~torch.eye(8, dtype=bool)].mean()
        > 5 * squared_correlation[~same_group].mean()
    )


def test_mixup_weighs_series_of_any_magnitude_equally():
    rows = torch.tensor([[1.0, 2, 3, torch.nan], [3e9, torch.nan, 1e9, 2e9]]).repeat(2000, 1)
    blends = apply_mixup(Sampler(create_generator([0], "cpu"), 4000, 4), rows, 1.0)[::2].numpy()
    weights = 1.5 - blends[:, 0]
    np.testing.assert_allclose(blends[:, 1:3], np.column_stack([np.ones(2000), 0.5 + weights]), atol=1e-5)
    assert np.isnan(blends[:, 3]).all()
    # Half of the blends have a second partner, which here equals the first series.
    assert weights.mean() == pytest.approx((1 / 2 + 2 / 3) / 2, abs=0.02)
