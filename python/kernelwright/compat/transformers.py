"""What Hugging Face's transformers keeps on a model and in a cache. It is not imported."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch

# `generate` keeps `torch.compile(self.__call__)` in these, and makes it again where they are absent.
COMPILED_CALL = ("_compiled_call", "_last_compile_config")


def without_own_compiling(model: type) -> dict[str, Any]:
    """Methods for a subclass whose `forward` has kernels already. Dynamo would only slow each step of `generate`."""
    return {"get_compiled_call": lambda self, *_, **__: self.__call__} if hasattr(model, "get_compiled_call") else {}


def _is_unallocated(layer: Any) -> bool:
    own = getattr(layer, "__dict__", {})
    return own.get("is_initialized") is False and "max_cache_len" in own


def move_counters(objects: Iterable[Any], device: torch.device) -> bool:
    """A new `StaticCache` counts on the CPU, until its first call moves that. Returns whether any count has moved."""
    lazy = [it for it in objects if _is_unallocated(it) and torch.is_tensor(vars(it).get("cumulative_length"))]
    elsewhere = [it for it in lazy if it.cumulative_length.device != device]
    for layer in elsewhere:
        layer.cumulative_length = layer.cumulative_length.to(device, non_blocking=True)
    return bool(elsewhere)


@contextlib.contextmanager
def noting_allocations(objects: Iterable[Any], device: torch.device, allocations: list[Any]) -> Iterator[None]:
    """A `StaticCache`'s layers get their tensors from their first keys and values. For each of these objects that does
    so inside, `allocations` gets a function that does it on the device.
    """
    lazy = list(filter(_is_unallocated, objects))

    def noting(allocate: Callable[..., None]) -> Callable[..., None]:
        def method(layer: Any, *states: torch.Tensor) -> None:
            forms = [(tuple(map(int, it.shape)), it.dtype) for it in states]
            if any(layer is it for it in lazy):
                allocations.append(lambda: allocate(layer, *(torch.empty(s, dtype=t, device=device) for s, t in forms)))
            allocate(layer, *states)

        return method

    methods = {type(it): noting(type(it).lazy_initialization) for it in lazy}
    with contextlib.ExitStack() as patches:
        for kind, method in methods.items():
            patches.enter_context(mock.patch.object(kind, "lazy_initialization", method))
        yield
