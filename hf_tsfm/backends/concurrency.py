"""Run two batches of a narrow network at once on a CPU, since its operations are too small to share among threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from threading import Barrier
from typing import TypeVar

import numpy as np
import torch

from ..models.backend import Backend
from .cuda_graphs import get_model_state

Result = TypeVar("Result")

# More workers would mostly wait for the interpreter lock.
WORKER_COUNT = 2
MAX_HIDDEN_SIZE = 256


class ConcurrentBackend(Backend):
    """Yields the same batches in the same order as `Backend`."""

    def map_batches(
        self, function: Callable[[np.ndarray], Result], batches: Iterable[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, Result]]:
        batches = list(batches)
        is_concurrent = len(batches) >= WORKER_COUNT and self._supports_concurrency()
        # The batches that would leave a worker idle run on the calling thread.
        serial_count = len(batches) % WORKER_COUNT if is_concurrent else len(batches)
        yield from super().map_batches(function, batches[:serial_count])
        if is_concurrent:
            yield from _map_concurrently(torch.inference_mode()(function), batches[serial_count:])

    def _supports_concurrency(self) -> bool:
        """Autocast and dispatch modes apply to one thread, and hooks may depend on the order of the batches."""
        return (
            self.model.device.type == "cpu"
            and torch.get_num_threads() % WORKER_COUNT == 0
            and getattr(self.model.config, "hidden_size", np.inf) <= MAX_HIDDEN_SIZE
            and torch.is_inference_mode_enabled()
            and not (torch.is_autocast_enabled("cpu") or torch._C._len_torch_dispatch_stack())
            and get_model_state(self.model) is not None
        )


def _map_concurrently(
    function: Callable[[np.ndarray], Result], batches: list[np.ndarray]
) -> Iterator[tuple[np.ndarray, Result]]:
    """Yield results in order, with at most one batch waiting for a worker."""
    executor = _get_executor(os.getpid(), torch.get_num_threads())
    pending = deque(executor.submit(function, indices) for indices in batches[:WORKER_COUNT])
    try:
        for next_index, indices in enumerate(batches, WORKER_COUNT):
            if next_index < len(batches):
                pending.append(executor.submit(function, batches[next_index]))
            yield indices, pending[0].result()
            pending.popleft()
    finally:
        # After an error, the caller may switch the model back to training mode.
        wait(pending)


@cache
def _get_executor(process_id: int, thread_count: int) -> ThreadPoolExecutor:
    """Return workers that share `thread_count` torch threads. A forked process needs its own."""
    executor, barrier = ThreadPoolExecutor(WORKER_COUNT, "hf_tsfm"), Barrier(WORKER_COUNT)

    def initialize_worker(_: int) -> None:
        # A thread's first query adopts the process's default, which must not happen later.
        torch.get_num_threads()
        torch.set_num_threads(thread_count // WORKER_COUNT)
        barrier.wait()

    list(executor.map(initialize_worker, range(WORKER_COUNT)))
    # Each call also sets the default for new threads, so this restores it.
    torch.set_num_threads(thread_count)
    return executor
