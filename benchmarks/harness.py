"""Interleaved timing, so that drift in a shared machine's speed affects all implementations alike."""

from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter

Implementations = Mapping[str, Callable[[], object]]


def time_interleaved(
    implementations: Implementations, rounds: int = 3, warm_up: Implementations | None = None
) -> dict[str, float]:
    """Return each implementation's median seconds after one untimed call. `warm_up` can replace that call."""
    for run in {**implementations, **(warm_up or {})}.values():
        run()
    seconds: dict[str, list[float]] = {name: [] for name in implementations}
    for _ in range(rounds):
        for name, run in implementations.items():
            start = perf_counter()
            run()
            seconds[name].append(perf_counter() - start)
    return {name: median(times) for name, times in seconds.items()}
