"""The interface through which a model runs inference, and its plain torch implementation."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

Result = TypeVar("Result")


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to every tensor in `value`, which may nest tuples, named tuples and lists."""
    if isinstance(value, Tensor):
        return function(value)
    if not isinstance(value, tuple | list):
        return value
    items = [map_tensors(function, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


class Backend:
    """Runs a model's batches on its device. `hf_tsfm.backends` provides an optimized subclass."""

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = weakref.proxy(model)

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Copy the tensors in `arguments` to the model's device and call `function`.

        `function` must depend only on its arguments and the model, and must neither read tensor values on the host
        nor copy tensors to the device, since a subclass may record its kernels and replay them.
        """
        device = self.model.device
        return function(*map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), arguments))

    def map_batches(
        self, function: Callable[[np.ndarray], Result], batches: Iterable[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, Result]]:
        """Yield each array of indices with `function(indices)`. An out-of-memory error halves the batch size."""
        max_size = sys.maxsize
        for remaining in batches:
            while len(remaining):
                indices = remaining[:max_size]
                try:
                    result = function(indices)
                except torch.OutOfMemoryError:
                    if len(indices) == 1:
                        raise
                    max_size = (len(indices) + 1) // 2
                else:
                    remaining = remaining[len(indices) :]
                    yield indices, result


class BackendMixin(nn.Module):
    """Gives a model its `backend`. Copies and pickles leave the backend out, and apply a new one on first use."""

    precision = "fp32"
    _backend: Backend | None = None

    @property
    def backend(self) -> Backend:
        return self._backend or self.set_precision(self.precision).backend

    def set_precision(self, precision: str) -> Self:
        """Set the precision of the layers' matmuls in inference: auto, fp32, bf16 or int8."""
        # Checkpoints carry this file without the package, so the backends are imported by name.
        if precision == "fp32" and not sys.modules.get("hf_tsfm"):
            self._backend = Backend(self)
            return self
        if not sys.modules.get("hf_tsfm") and find_spec("hf_tsfm") is None:
            raise ValueError(f"precision={precision!r} requires the hf_tsfm package. Without it, use 'fp32'.")
        import_module("hf_tsfm.backends").apply_inference_backend(self, precision)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_backend"}
