"""Running work on the main process of a launch, or dividing it among all processes."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

Item = TypeVar("Item")
Result = TypeVar("Result")


def run_on_main_process(action: Callable[[], Result]) -> Result:
    """Call `action` on the main process. Every process returns its result, or raises its `ValueError` or `OSError`."""
    outcome: object = None
    if PartialState().is_main_process:
        try:
            outcome = action()
        except (ValueError, OSError) as error:
            outcome = error
    result = broadcast_object_list([outcome])[0]
    if isinstance(result, Exception):
        raise result
    return result


def map_across_processes(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `[function(item) for item in items]` on every process, with the calls divided among the processes.

    Results must be picklable and on the CPU. Every process makes the same number of calls, since a forward pass under
    FSDP is a collective operation; the surplus calls repeat the last item.
    """
    state = PartialState()
    call_count = -(-len(items) // state.num_processes)
    indices = range(state.process_index * call_count, (state.process_index + 1) * call_count)
    return gather_object([function(items[min(index, len(items) - 1)]) for index in indices])[: len(items)]
