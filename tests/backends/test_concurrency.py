"""Concurrent batches on a CPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from hf_tsfm.models import ARCHITECTURES
from tests.tiny import assert_close, tiny_model, wave


@pytest.fixture(autouse=True)
def use_two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_concurrent_batches_equal_serial_ones(name, precision):
    model = tiny_model(name, num_hidden_layers=1).set_precision(precision)
    series = [wave(30 + 5 * seed, seed) for seed in range(9)]
    actual = model.forecast(series, 5, batch_size=2).quantiles
    torch.set_num_threads(1)
    assert_close(actual, model.forecast(series, 5, batch_size=2).quantiles)


def test_workers_share_the_threads_and_leave_the_default_unchanged():
    model, batches = tiny_model("patchtst"), np.arange(5)[:, None]
    with torch.inference_mode():
        results = list(model.backend.map_batches(lambda _: torch.get_num_threads(), batches))
    assert [(int(indices[0]), count) for indices, count in results] == [(0, 2), (1, 1), (2, 1), (3, 1), (4, 1)]
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2


def test_hooks_run_on_the_calling_thread():
    model, threads = tiny_model("patchtst"), []
    model.head.register_forward_hook(lambda *_: threads.append(threading.current_thread()))
    model.forecast([wave(30)] * 4, 5, batch_size=1)
    assert threads == [threading.current_thread()] * 4
