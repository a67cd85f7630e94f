import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hf_tsfm.data.windows import Window, WindowSampler


def create_sampler(totals, lengths, window, **options):
    """Step k of series i holds 1000 i + k."""
    values = np.concatenate([1000.0 * number + np.arange(total) for number, total in enumerate(totals)])[:, None]
    return WindowSampler(values, np.cumsum([0, *totals[:-1]]), np.array(lengths), window, 64, **options)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 9)), max_size=5), st.integers(1, 40), st.integers(1, 20))
def test_a_window_is_consecutive_steps_of_one_series_training_rows(sizes, context, horizon):
    lengths = np.array([30, *(length for length, _ in sizes)])
    batch = create_sampler([35, *map(sum, sizes)], lengths, Window(context, horizon)).sample_batch(0)
    assert batch.values.shape == (64, context + horizon, 1)
    rows = batch.values[..., 0]
    series, origins = np.divmod(rows[:, context].astype(int), 1000)
    steps = origins[:, None] + np.arange(-context, horizon)
    inside = (steps >= 0) & (steps < lengths[series, None])
    np.testing.assert_array_equal(rows, np.where(inside, 1000 * series[:, None] + steps, np.nan))
    assert (origins > 0).all()
    np.testing.assert_array_equal([batch.series, batch.cutoffs], [series, origins])


def test_a_batch_depends_on_its_seed_and_index_alone():
    first, again, other = (create_sampler([500], [500], Window(8, 4), seed=seed) for seed in (1, 1, 2))
    again.sample_batch(0)
    expected = first.sample_batch(3).values
    np.testing.assert_array_equal(again.sample_batch(3).values, expected)
    assert not np.array_equal(first.sample_batch(4).values, expected, equal_nan=True)
    assert not np.array_equal(other.sample_batch(3).values, expected, equal_nan=True)


def test_gaps_do_not_use_up_a_batch():
    windows = create_sampler([900], [900], Window(8, 4))
    windows.values[200:650] = np.nan
    assert not np.isnan(windows.sample_batch(0).values[:, 8]).any()


def test_recent_rows_get_a_quarter_of_a_batch():
    origins = create_sampler([900], [900], Window(8, 4), recent_starts=np.array([890])).sample_batch(0).values[:, 8, 0]
    assert 16 <= (origins >= 890).sum() < 24


def test_negated_windows_are_whole_and_never_the_recent_ones():
    plain, negated = (
        create_sampler(
            [900], [900], Window(8, 4), recent_starts=np.array([890]), negated_fraction=fraction
        ).sample_batch(0)
        for fraction in (0, 0.5)
    )
    np.testing.assert_array_equal(negated.values, np.concatenate([-plain.values[:32], plain.values[32:]]))
    assert (negated.values[48:, 8] >= 890).all()


def test_memory_does_not_grow_with_the_data():
    values = np.zeros((5_000_000, 1))
    tracemalloc.start()
    WindowSampler(values, np.array([0]), np.array([len(values)]), Window(100, 20), 32).sample_batch(0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < values.nbytes / 50
