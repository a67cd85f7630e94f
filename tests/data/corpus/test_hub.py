import time
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from hf_tsfm.data.corpus import pool
from hf_tsfm.data.corpus.mixture import plan_mixture
from hf_tsfm.data.corpus.settings import DataSettings
from hf_tsfm.data.windows import Window
from tests.corpora import create_loader, waves, write_subset
from tests.fake_hub import COMMIT, serve_fake_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    readers = []
    monkeypatch.setattr(pool, "ThreadPool", lambda size: readers.append(ThreadPool(size)) or readers[-1])
    write_subset(tmp_path, "m5", waves(2500, 30), waves(10, seed=1))
    write_subset(tmp_path, "hog", [waves(3)])
    with serve_fake_hub() as hub:
        hub.datasets["lab/corpus"] = tmp_path
        yield hub
        # A prefetch must not outlive the fake Hub.
        for reader in readers:
            reader.close()
            reader.join()


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    return waits


def plan_tails(root):
    return plan_mixture(DataSettings(data_root=root, held_out="tails", synthetic_share=0))


def load_first_batch(root):
    return create_loader(plan_tails(root), Window(16, 8), 64)(0)


def test_the_hub_gives_what_a_local_copy_gives_with_few_requests(hub, tmp_path):
    np.testing.assert_equal(load_first_batch("lab/corpus"), load_first_batch(tmp_path))
    assert len([path for path, _ in hub.requests if path.startswith("/api/datasets")]) <= 3 + 2
    assert len([path for path, _ in hub.requests if f"/resolve/{COMMIT}/" in path]) <= 2 * 3


def test_an_interrupted_download_resumes_where_it_stopped(hub, tmp_path, waits, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 4096)
    hub.faults["m5/data-00000"] = [None, "cut"]
    np.testing.assert_equal(load_first_batch("lab/corpus"), load_first_batch(tmp_path))
    assert [first_byte > 100_000 for path, first_byte in hub.requests if "m5/data-00000" in path] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("path", "replies"),
    [
        ("m5/data-00000", [500, 502] * 10),
        ("m5/data-00000", ["cut"] * 5),
        ("m5/data-00000", [None, "cut", *["hang up"] * 20]),
        ("/api/", [429, 503]),
        ("/tree/", [504] * 9),
        ("/tree/", ["hang up"] * 9),
    ],
)
def test_a_long_outage_is_retried(hub, tmp_path, waits, path, replies):
    hub.faults[path] = replies
    np.testing.assert_equal(load_first_batch("lab/corpus"), load_first_batch(tmp_path))
    assert not hub.faults[path] and waits


def test_an_outage_without_end_stops_with_a_message(hub, waits):
    hub.faults["hog/data"] = [503] * 1000
    with pytest.raises(ConnectionError, match=r"The Hub answered 503. Run the same command later"):
        load_first_batch("lab/corpus")
    assert sum(waits) > 15 * 60


@pytest.mark.parametrize("offline", [False, True])
def test_a_mistyped_directory_is_not_waited_for_when_the_hub_is_out_of_reach(hub, waits, monkeypatch, offline):
    hub.faults["/api/"] = ["hang up"] * 50
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(ValueError, match="dat/corpus' is not a directory, and the Hub could not be reached"):
        plan_tails("dat/corpus")
    assert not waits


def test_a_refusal_is_not_tried_again(hub, waits):
    hub.faults["hog/data"] = [403] * 50
    with pytest.raises(ValueError, match=r"Cannot read the shard .*hog/data"):
        load_first_batch("lab/corpus")
    assert not waits


def test_an_unknown_dataset_is_refused(hub):
    with pytest.raises(ValueError, match="lab/corpos' is neither a directory nor a Hub dataset"):
        plan_tails("lab/corpos")


def test_a_private_dataset_leaves_no_name(hub):
    assert plan_tails("lab/corpus").origin == f"lab/corpus@{COMMIT}"
    hub.private.add("lab/corpus")
    private = plan_tails("lab/corpus")
    assert private.origin is None and all(subset.label.startswith("sha256:") for subset in private.probabilities)


def count_downloads(hub):
    return len({path for path, _ in hub.requests if "/resolve/" in path})


def test_eight_ranks_download_the_same_few_shards_once(hub, tmp_path):
    write_subset(tmp_path, "m5", *(waves(40, seed=seed) for seed in range(60)))
    mixture = plan_mixture(DataSettings(data_root="lab/corpus", include="m5", synthetic_share=0, block_values=1000))
    hub.requests.clear()
    for rank in range(8):
        create_loader(mixture, Window(16, 8), 64, ranks=8)(0, rank)
    assert 4 <= count_downloads(hub) <= 5
    assert len(hub.requests) <= 2 * 5


def test_the_cache_stays_within_cache_gb(hub, tmp_path):
    shards = write_subset(tmp_path, "elf", *(waves(40, seed=seed) for seed in range(12))).iterdir()
    max_bytes = 3.5 * next(shards).stat().st_size
    settings = {
        "include": "elf",
        "synthetic_share": 0,
        "block_values": 1000,
        "windows_per_block": 64,
        "cache_gb": max_bytes / 1e9,
    }
    load_batch = create_loader(plan_mixture(DataSettings(data_root="lab/corpus", **settings)), Window(16, 8), 64)
    for index in range(10):
        load_batch(index)
    assert count_downloads(hub) >= 10
    assert 2 <= len([*Path(constants.HF_ASSETS_CACHE).rglob("data-*.arrow")]) <= 3
