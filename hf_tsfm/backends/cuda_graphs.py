"""Replay small batches as CUDA graphs, which removes the cost of launching each kernel from Python."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from threading import Lock
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..models.backend import Backend, map_tensors
from .weight_cache import WatchedParameter, get_weight_cache

Result = TypeVar("Result")

# The kernels of a larger batch take longer than their launches, and its graph would retain much memory.
MAX_GRAPH_INPUT_VALUES = 2**17
MAX_GRAPH_COUNT = 8

logger = logging.getLogger(__name__)


class Recording(NamedTuple):
    """A graph with the tensors that it reads and writes, and the state of the model that it was captured in."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any
    model_state: list[object]


class CudaGraphBackend(Backend):
    """Captures a call when it recurs with the same shapes. On other devices it acts as `Backend`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        # None marks a call that has been seen once.
        self.recordings: OrderedDict[Hashable, Recording | None] = OrderedDict()
        self.uncapturable: set[Hashable] = set()
        self.lock = Lock()

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        device = self.model.device
        if device.type != "cuda" or not torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cuda"):
            return super().run(function, *arguments)
        leaves = _flatten(arguments)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        descriptions = (*map(_describe, leaves), _describe(getattr(function, "__self__", None)))
        code = getattr(function, "__func__", function)
        if (
            sum(map(Tensor.numel, tensors)) > MAX_GRAPH_INPUT_VALUES
            or None in descriptions
            or not isinstance(code, FunctionType)
            or (code is function and code.__closure__)
            or code in self.uncapturable
        ):
            return super().run(function, *arguments)
        with self.lock, torch.cuda.device(device):
            recording = self._get_recording((code, descriptions), function, arguments)
            if recording is not None:
                for destination, source in zip(recording.inputs, tensors, strict=True):
                    destination.copy_(source, non_blocking=True)
                recording.graph.replay()
                return map_tensors(torch.clone, recording.outputs)
        return super().run(function, *arguments)

    def _get_recording(
        self, key: tuple[Hashable, ...], function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Recording | None:
        is_repeated, recording = key in self.recordings, self.recordings.pop(key, None)
        if is_repeated and (model_state := get_model_state(self.model)) is not None:
            try:
                if recording is None:
                    recording = self._capture(function, arguments)
                elif recording.model_state != model_state:
                    recording = None
            except torch.OutOfMemoryError:
                self.recordings.clear()
            except RuntimeError as error:
                logger.warning("CUDA graph capture of %s failed, so it runs eagerly: %s", function.__name__, error)
                self.uncapturable.add(key[0])
        else:
            recording = None
        self.recordings[key] = recording
        if len(self.recordings) > MAX_GRAPH_COUNT:
            self.recordings.popitem(last=False)
        return recording

    def _capture(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Recording:
        arguments = map_tensors(lambda tensor: tensor.to(self.model.device, copy=True), arguments)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # The outer context restores the current stream even if the capture fails.
        with torch.cuda.stream(stream):
            # Weights are packed, and the libraries' workspaces allocated, before the capture.
            function(*arguments)
            # A capture allocates random generator state that all graphs share, and that must not be inference tensors.
            capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
            with torch.inference_mode(False), capture, torch.inference_mode():
                outputs = function(*arguments)
        inputs = [leaf for leaf in _flatten(arguments) if isinstance(leaf, Tensor)]
        return Recording(graph, inputs, outputs, get_model_state(self.model) or [])


def _flatten(value: object) -> list[object]:
    """Return the leaves of nested tuples and lists. Each container's length precedes its leaves."""
    if isinstance(value, tuple | list):
        return [len(value), *(leaf for item in value for leaf in _flatten(item))]
    return [value]


def _describe(leaf: object) -> Hashable | None:
    """Return what a graph assumes about an argument, or None if that cannot be determined."""
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    if isinstance(leaf, nn.Module):
        return id(leaf)
    return (type(leaf).__name__, leaf) if leaf is None or isinstance(leaf, int | float | str) else None


def get_model_state(model: nn.Module) -> list[object] | None:
    """Return a value that changes whenever a graph of `model` would be stale, or None if no graph is safe.

    A graph reads most tensors in place, so only their addresses matter. Packed weights are identified by their
    caches. Hooks and modules of other libraries, such as peft's, can change behavior without a visible change.
    """
    state: list[object] = [repr(vars(model.config))]
    for module in model.modules():
        is_known = type(module).__module__.startswith(("torch.nn.modules.", "hf_tsfm."))
        if not is_known or module.training or module._forward_hooks or module._forward_pre_hooks:
            return None
        state.append(id(module))
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if type(tensor) is WatchedParameter and (cache := get_weight_cache(tensor)) is not None:
                state.append(cache.token)
            elif tensor is not None:
                state.append((tensor.data_ptr(), tensor.dtype))
    return state
