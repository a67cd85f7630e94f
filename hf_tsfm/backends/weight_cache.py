"""A cache of values derived from a parameter, which is discarded before the parameter can change.

Version counters miss writes through `.data`, NumPy views and fused optimizers. So while a parameter has a cache, its
class is `WatchedParameter`, and any access to its values discards the cache and restores the class. A view that
already exists could bypass that, so a parameter whose storage is shared has no cache.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from threading import RLock
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

Value = TypeVar("Value")

# Attributes and methods that neither read nor expose the values.
METADATA_NAMES = (
    {"device", "dtype", "layout", "element_size", "is_complex", "is_floating_point", "is_cpu", "is_cuda", "is_meta"}
    | {"dim", "ndim", "numel", "shape", "size", "__len__"}
    | {"grad", "grad_fn", "is_inference", "is_leaf", "requires_grad", "requires_grad_"}
)
# Inside this context, trusted code reads a `WatchedParameter` without discarding its cache.
suspend_watching = torch._C.DisableTorchFunctionSubclass
# While one thread packs a weight, its views would make the storage look shared to another.
_LOCK = RLock()


@dataclass
class WeightCache:
    """`state` is the parameter's address and version. `token` identifies this cache, and so the values."""

    state: tuple[int, int]
    token: object = field(default_factory=object)
    entries: dict[Hashable, tuple[list[object], Any]] = field(default_factory=dict)


class WatchedParameter(nn.Parameter):
    """A parameter that has a cache. It reverts to `nn.Parameter` when anything but its metadata is accessed."""

    weight_cache: WeightCache

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        # Compiled code counts its writes in the version.
        if not torch.compiler.is_compiling():
            name = getattr(function, "__name__", "")
            if (function.__self__.__name__ if name in ("__get__", "__set__") else name) not in METADATA_NAMES:
                for argument in tree_leaves((args, kwargs)):
                    clear_weight_cache(argument)
        with suspend_watching():
            return function(*args, **(kwargs or {}))

    def detach(self) -> Tensor:
        """Return an `nn.Parameter`, since `nn.Parameter(self)` requires the result to have the class of `self`."""
        return nn.Parameter(super().detach(), requires_grad=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        clear_weight_cache(self)
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        clear_weight_cache(self)
        return self.__reduce_ex__(protocol)


def clear_weight_cache(weight: object) -> None:
    if type(weight) is WatchedParameter:
        weight.__class__ = nn.Parameter  # type: ignore[assignment]
        vars(weight).pop("weight_cache", None)


def get_weight_cache(weight: Tensor) -> WeightCache | None:
    """Return the valid cache of the parameter `weight`, which may be new, or None if its storage is shared."""
    with _LOCK:
        with suspend_watching():
            # The parameter and the Python storage object hold one reference each.
            is_shared = torch._C._storage_Use_Count(weight.untyped_storage()._cdata) > 2
            state = weight.data_ptr(), 0 if weight.is_inference() else weight._version
        if is_shared:
            clear_weight_cache(weight)
            return None
        cache = vars(weight).get("weight_cache")
        if cache is None or cache.state != state:
            cache = vars(weight)["weight_cache"] = WeightCache(state)
            weight.__class__ = WatchedParameter
        return cache


def get_cached(weights: Sequence[Tensor], key: Hashable, compute: Callable[[], Value]) -> Value | None:
    """Return `compute()`, reusing its result until one of `weights` changes, or None if they cannot be watched.

    The result must not be a view of a weight.
    """
    with _LOCK:
        caches = [cache for weight in weights if (cache := get_weight_cache(weight)) is not None]
        if len(caches) < len(weights):
            return None
        key, tokens = (key, len(weights)), [cache.token for cache in caches]
        entry = caches[0].entries.get(key)
        if entry is None or entry[0] != tokens:
            with suspend_watching(), torch.no_grad():
                entry = caches[0].entries[key] = tokens, compute()
        return entry[1]
