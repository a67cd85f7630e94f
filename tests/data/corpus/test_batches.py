import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from hf_tsfm import VariateRole
from hf_tsfm.data import variates
from hf_tsfm.data.corpus.batches import MAX_POOLED_BATCHES
from hf_tsfm.data.corpus.blocks import ShardSlice, read_block
from hf_tsfm.data.corpus.catalog import open_corpus
from hf_tsfm.data.corpus.mixture import Mixture, plan_mixture
from hf_tsfm.data.corpus.settings import BatchShape, DataSettings
from hf_tsfm.data.corpus.validation_windows import build_validation_sources
from hf_tsfm.data.synthetic.generators import GENERATORS
from hf_tsfm.data.windows import Window
from tests.corpora import create_loader, make_labeled_rows, waves, write_subset

WINDOW = Window(8, 4)
REAL_ONLY = {"synthetic_share": 0, "mixup_share": 0}


def mix_equally(root, **settings):
    """Equal shares, with nothing held out."""
    subsets = open_corpus(str(root)).subsets
    return Mixture(DataSettings(**REAL_ONLY | settings), dict.fromkeys(subsets, 1 / len(subsets)))


def get_rows(batch):
    return np.hstack([batch["past_values"], batch["future_values"]])[..., 0]


def get_origins(batches, indices, rank=0):
    return {int(value) for index in indices for value in batches(index, rank)["future_values"][:, 0, 0]}


def test_a_window_is_a_run_of_one_series_padded_with_nan(tmp_path):
    lengths = {1: 2, 2: 20, 3: 900, 4: 1, 5: 0}
    write_subset(tmp_path, "ragged", [make_labeled_rows([item], length)[0] for item, length in lengths.items()])
    rows = get_rows(create_loader(mix_equally(tmp_path), WINDOW, 20_000)(0))
    item, step = np.divmod(rows[:, 8:9].astype(int), 1000)
    steps = step + np.arange(-8, 4)
    inside = (steps >= 0) & (steps < np.vectorize(lengths.get)(item))
    np.testing.assert_array_equal(rows, np.where(inside, 1000 * item + steps, np.nan))
    assert set(rows[:, 8]) == {1001, *range(2001, 2020), *range(3001, 3900)}


def test_a_share_of_real_windows_is_resampled_at_a_constant_random_rate(tmp_path):
    write_subset(tmp_path, "ramps", make_labeled_rows([1, 2], 900))
    rows = get_rows(create_loader(mix_equally(tmp_path, resample_share=0.5), WINDOW, 4096)(0))
    assert not (np.abs(np.diff(rows, axis=1)) > 3.01).any()
    steps = np.diff(rows[~np.isnan(rows).any(axis=1)], axis=1)
    assert np.ptp(steps, axis=1).max() < 1e-2
    assert (steps[:, 0] == 1).mean() == pytest.approx(0.5, abs=0.05)
    assert (steps.min(), steps.max()) == pytest.approx((1 / 3, 3), abs=0.03)


def test_variates_are_separate_series(tmp_path):
    write_subset(tmp_path, "multi", [make_labeled_rows([1, 2, 3]), make_labeled_rows([4, 5, 6], 9)])
    write_subset(tmp_path, "single", make_labeled_rows([7]))
    items = get_rows(create_loader(mix_equally(tmp_path), WINDOW, 1000)(0)) // 1000
    np.testing.assert_array_equal(np.nanmin(items, axis=1), np.nanmax(items, axis=1))
    assert set(items[:, 8]) == set(range(1, 8))


def test_nan_null_and_infinity_are_missing_and_never_an_origin(tmp_path):
    write_subset(tmp_path, "gappy", [[1, None, np.inf, np.nan, 5], [np.nan] * 5000, None])
    rows = get_rows(create_loader(mix_equally(tmp_path), Window(4, 1), 50)(0))
    np.testing.assert_array_equal(rows, np.tile([1, np.nan, np.nan, np.nan, 5], (50, 1)))


def test_a_high_level_keeps_its_detail(tmp_path):
    write_subset(tmp_path, "meter", [1e12 + np.arange(50)], value_type=pa.float64())
    steps = np.diff(get_rows(create_loader(mix_equally(tmp_path), WINDOW, 50)(0)))
    assert set(steps[~np.isnan(steps)]) == {1}


@pytest.mark.parametrize("block_values", [2**23, 100], ids=["resident", "rotating"])
@pytest.mark.parametrize("cuts", [[], [20], [3, 33], [10, 20, 30]], ids=["one", "two", "uneven", "four"])
def test_ranks_and_workers_share_out_the_data_exactly_once(tmp_path, cuts, block_values):
    write_subset(tmp_path, "items", *(make_labeled_rows(items, 6) for items in np.split(np.arange(40), cuts)))
    batches = create_loader(
        mix_equally(tmp_path, block_values=block_values, windows_per_block=512), WINDOW, 1024, ranks=2, workers=2
    )
    seen = [get_origins(batches, range(worker, 16, 2), rank) for rank in (0, 1) for worker in (0, 1)]
    assert all(seen)
    assert sorted(origin for part in seen for origin in part) == [1000 * i + k for i in range(40) for k in range(1, 6)]


def test_one_series_feeds_every_rank_without_end(tmp_path):
    write_subset(tmp_path, "solar_power", make_labeled_rows([0], 101))
    batches = create_loader(mix_equally(tmp_path), WINDOW, 1024, ranks=2)
    assert [get_origins(batches, [10**9], rank) for rank in (0, 1)] == [set(range(1, 51)), set(range(51, 101))]


def test_synthetic_windows_differ_by_rank_worker_seed_and_step():
    mixture = Mixture(DataSettings(generators={"seasonal": 1}))
    loaders = [create_loader(mixture, WINDOW, 20, seed, ranks=2, workers=2) for seed in (0, 1)]
    indices = [0, 1, 2, MAX_POOLED_BATCHES]
    rows = [get_rows(loader(index, rank)) for loader in loaders for rank in (0, 1) for index in indices]
    assert len(np.unique(np.vstack(rows), axis=0)) > 0.97 * 16 * 20


def test_a_batch_does_not_depend_on_those_read_before(tmp_path):
    write_subset(tmp_path, "large", waves(6), waves(3, seed=1))
    write_subset(tmp_path, "small", waves(1, 30))
    mixture = mix_equally(tmp_path, synthetic_share=0.3, mixup_share=0.2, block_values=500, windows_per_block=1024)

    def create_fresh_loader():
        return create_loader(mixture, WINDOW, 700, seed=3, max_masked_prefix=3, negated_fraction=0.5)

    uninterrupted = create_fresh_loader()
    expected = [uninterrupted(index) for index in range(10)]
    resumed = create_fresh_loader()
    for index in (5, 6, 7, 8, 9, 2):
        np.testing.assert_equal(resumed(index), expected[index])


@pytest.mark.parametrize("block_values", [2**23, 50], ids=["resident", "rotating"])
def test_sources_come_in_their_shares_and_are_counted_truly(tmp_path, block_values):
    for item, name in enumerate(["m5", "hog", "elf"], start=1):
        write_subset(tmp_path, name, make_labeled_rows([item]))
    settings = {"synthetic_share": 0.2, "mixup_share": 0, "generators": {"white_noise": 1}, "held_out": "tails"}
    settings |= {"weights": {"m5": 5, "hog": 2}, "block_values": block_values, "windows_per_block": 1024}
    load_batch = create_loader(plan_mixture(DataSettings(data_root=tmp_path, **settings)), WINDOW, 1024)
    batches = [load_batch(index) for index in range(20)]
    names = ["synthetic/white_noise", "m5", "hog", "elf"]
    counts = Counter(names[int(value / 1000)] for batch in batches for value in batch["future_values"][:, 0, 0])
    assert sum((Counter(batch["sources"]) for batch in batches), Counter()) == counts
    np.testing.assert_allclose([counts[name] / 20_480 for name in names], [0.2, 0.5, 0.2, 0.1], atol=0.04)


def test_first_points_are_hidden_and_signs_flipped(tmp_path):
    write_subset(tmp_path, "ones", [np.ones(50_000)])
    rows = get_rows(create_loader(mix_equally(tmp_path), WINDOW, 1000, max_masked_prefix=3, negated_fraction=0.5)(0))
    hidden = np.bincount(np.isnan(rows[:, :8]).sum(axis=1))
    np.testing.assert_allclose(hidden[:4] / 1000, 0.25, atol=0.05)
    assert abs(rows[:, 8].mean()) < 0.1 and set(rows[:, 8]) == {-1, 1}


def test_held_out_tails_are_never_trained_on(tmp_path):
    write_subset(tmp_path, "only", make_labeled_rows([1, 2], 200), freq="30T")
    mixture = plan_mixture(DataSettings(data_root=tmp_path, **REAL_ONLY))
    assert np.nanmax(get_rows(create_loader(mixture, WINDOW, 4096)(0)) % 1000) == 179
    (held_out,) = build_validation_sources(mixture, WINDOW, 500)
    assert (
        np.nanmin(held_out.windows.values[..., 8:] % 1000) == 180
        and np.nanmax(held_out.windows.values[..., 8:] % 1000) == 199
    )
    assert held_out.season_length == 48


@pytest.mark.parametrize(
    ("freq", "season"),
    [("H", 24), ("6H", 4), ("5T", 288), ("D", 7), ("W-SUN", 52), ("M", 12), ("MS", 12), ("Q-DEC", 4), ("A-DEC", 1)],
)
def test_old_frequency_aliases_give_their_seasons(tmp_path, freq, season):
    write_subset(tmp_path, "only", make_labeled_rows([1]), freq=freq)
    assert (
        build_validation_sources(plan_mixture(DataSettings(data_root=tmp_path)), WINDOW, 4)[0].season_length == season
    )


def test_a_truncated_shard_is_named(tmp_path):
    (shard,) = write_subset(tmp_path, "torn", waves(5)).iterdir()
    shard.write_bytes(shard.read_bytes()[:3000])
    with pytest.raises(ValueError, match=r"Cannot read the shard .*torn/data-00000"):
        create_loader(mix_equally(tmp_path), WINDOW, 4)(0)


def test_a_shard_without_numbers_is_named(tmp_path):
    write_subset(tmp_path, "words", [["a", "b"]], value_type=pa.string())
    with pytest.raises(ValueError, match=r"words/data-00000.* needs a column 'target'"):
        create_loader(mix_equally(tmp_path), WINDOW, 4)(0)


def test_a_corpus_without_values_is_refused(tmp_path):
    write_subset(tmp_path, "blank", [[np.nan] * 9, [1.0]])
    with pytest.raises(ValueError, match="too few values"):
        create_loader(mix_equally(tmp_path), WINDOW, 4)(0)


def test_a_directory_may_have_any_name(tmp_path):
    root = tmp_path / ".cache" / "__my [1] data*"
    write_subset(root, "items", make_labeled_rows([1]))
    assert get_origins(create_loader(mix_equally(root), WINDOW, 500), [0]) == set(range(1001, 1020))


def test_the_real_corpus_gives_every_subset_that_is_not_held_out(data_root):
    mixture = plan_mixture(DataSettings(data_root=data_root / "corpus"))
    batch = create_loader(mixture, Window(512, 128), 8192)(0)
    everything = {directory.name for directory in (data_root / "corpus").iterdir() if directory.is_dir()}
    unseen = {"traffic_weekly", *(subset.name for subset in mixture.held_out)}
    assert {name for name in batch["sources"] if "/" not in name} == everything - unseen
    assert not np.isinf(get_rows(batch)).any()


def test_a_large_shard_is_sampled_uniformly_in_bounded_memory(tmp_path):
    (tmp_path / "large").mkdir()
    target = pa.ListArray.from_arrays(np.arange(0, 10**7 + 1, 100, dtype=np.int32), np.arange(10**7, dtype=np.float32))
    with pa.ipc.new_stream(tmp_path / "large" / "data.arrow", pa.schema({"target": target.type})) as writer:
        writer.write_table(pa.table({"target": target}), max_chunksize=1000)
    (shard,) = open_corpus(str(tmp_path)).subsets[0].shards
    tracemalloc.start()
    block = read_block(ShardSlice(shard), WINDOW, "whole", 100_000, seed=[0])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8e6
    assert len(block.values) == pytest.approx(100_000, rel=0.01)
    np.testing.assert_allclose(np.histogram(block.values, 4, (0, 10**7))[0], 25_000, rtol=0.2)


def test_roles_have_the_values_that_models_expect():
    assert list(VariateRole) == [variates.TARGET, variates.PAST_COVARIATE, variates.KNOWN_COVARIATE]


def write_parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pa.table(columns), path)


@pytest.mark.parametrize("variate_count", [4, 9])
def test_a_group_holds_simultaneous_variates_of_one_row_with_their_roles(tmp_path, variate_count):
    rows = [np.array(make_labeled_rows(range(first, first + 4), 30), float).tolist() for first in (10, 20)]
    columns = {"target": slice(2), "past_feat_dynamic_real": 2, "feat_dynamic_real": slice(3, 4)}
    write_parquet(
        tmp_path / "shops" / "0.parquet", **{name: [row[part] for row in rows] for name, part in columns.items()}
    )
    shapes = [BatchShape(context_length=8, variates=variate_count), BatchShape(context_length=4)]
    load_batch = create_loader(mix_equally(tmp_path), WINDOW, 900, shapes=shapes)
    batch = load_batch(0)
    items, steps = np.divmod(batch["future_values"][:, 0], 1000)
    is_present = ~np.isnan(items)
    assert set(items[is_present]) == {*range(10, 14), *range(20, 24)}
    expected_roles = np.array([0, 0, 1, 2])[items[is_present].astype(int) % 10]
    np.testing.assert_array_equal(batch["variate_roles"][is_present], expected_roles)
    same_group = batch["group_ids"][:, :, None] == batch["group_ids"][:, None]
    for label in (items // 10, steps):
        assert not np.nan_to_num(label[:, :, None] - label[:, None])[same_group].any()
    assert same_group.sum(2).max() == min(variate_count, 4)

    univariate = load_batch(1)
    assert univariate["past_values"].shape == (1800, 4, 1)
    assert set(univariate["future_values"][:, 0, 0] // 1000) == {10, 11, 20, 21}


def test_parquet_nested_subsets_and_arrow_files_are_all_read(tmp_path):
    times = np.arange("2024-01", "2025-09", dtype="M8[M]").astype("M8[ms]").tolist()
    write_parquet(tmp_path / "m1" / "train-0.parquet", id=["a"], timestamp=[times], target=make_labeled_rows([1]))
    write_parquet(tmp_path / "m1" / "test-0.parquet", target=make_labeled_rows([9]))
    write_parquet(tmp_path / "wide" / "train-0.parquet", rain=make_labeled_rows([2]), wind=make_labeled_rows([3]))
    write_subset(tmp_path, "loop/H", make_labeled_rows([4]))
    write_subset(tmp_path, "electricity/H", make_labeled_rows([8]))
    (tmp_path / "loop" / "D").mkdir()
    table = pa.table({"target": make_labeled_rows([5])})
    with pa.ipc.new_file(tmp_path / "loop" / "D" / "data.arrow", table.schema) as writer:
        writer.write_table(table)
    (tmp_path / "notes.csv").write_text("y\n1\n")
    with pytest.warns(UserWarning) as caught:
        mixture = plan_mixture(DataSettings(data_root=tmp_path, held_out="tails", **REAL_ONLY))
    assert "m1/test-0.parquet, notes.csv" in str(caught[0].message) and "electricity/H" in str(caught[1].message)
    assert {origin // 1000 for origin in get_origins(create_loader(mixture, WINDOW, 500), [0])} == {1, 2, 3, 4, 5}
    assert [source.season_length for source in build_validation_sources(mixture, WINDOW, 30)] == [1, 12, 1]


def test_a_batch_is_generated_without_reading_a_tensor_on_the_host():
    reads = []

    class RecordReads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "__bool__", "__int__", "__float__", "tolist", "nonzero", "cpu"):
                reads.append(function.__name__)
            return function(*args, **kwargs or {})

    settings = DataSettings(generators=dict.fromkeys(GENERATORS, 1), gap_share=0.2)
    shapes = [BatchShape(context_length=8, variates=count) for count in (1, 4)]
    load_batch = create_loader(Mixture(settings), WINDOW, 8, shapes=shapes)
    with RecordReads():
        assert [load_batch(index)["past_values"].shape for index in (0, 1)] == [(8, 8, 1), (2, 8, 4)]
    assert not reads
