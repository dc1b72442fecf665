"""Launches a segment's kernels without its file's checks and views, which take the host longer than the launches.

A file must expect any arguments. A graph's are what Dynamo's guards let through, so one call shows what the file does
with them: which it hands to its list of launches, and as which views it returns the results.
"""

import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch

from kernelwright.compat.torch.tensors import is_dense
from kernelwright.host.launch_lists import LaunchLists
from kernelwright.host.replay import is_observed

_MOST_KEYS = 64
_ALIGNMENT = 16
Call = Callable[[Sequence[torch.Tensor]], Any]


class _Misaligned(Exception):
    pass


def _places(tensors: Sequence[torch.Tensor], among: Sequence[torch.Tensor]) -> list[int] | None:
    """For each, the only one that starts where it does."""
    places = [[i for i, other in enumerate(among) if other.data_ptr() == it.data_ptr()] for it in tensors]
    return [found[0] for found in places] if all(len(found) == 1 for found in places) else None


def _shortened(
    record: Any, taken: list[int], written: list[int], results: list[torch.Tensor], returned: list[int]
) -> Call:
    for result, place in zip(results, returned, strict=True):
        record.allocations[place] = tuple(result.shape), result.stride(), result.dtype
    bind = record.bind

    def bind_aligned(stream: int, *starts: int) -> Any:
        if any(start % _ALIGNMENT for start in starts):
            raise _Misaligned
        return bind(stream, *starts)

    def call(arguments: Sequence[torch.Tensor]) -> Any:
        try:
            made = record([arguments[place] for place in taken])
        except _Misaligned:
            return None
        if written and made is not None:
            torch.autograd.graph.increment_version([arguments[place] for place in written])
        return None if made is None else [made[place] for place in returned]

    record.bind = bind_aligned
    return call


def _followed(model: Any, arguments: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Call | None]:
    """Makes the call, and gives a short way for later ones like it, if there is one."""
    forward, seen = inspect.unwrap(type(model).forward), []

    def noted(kind: Any, launch: Any, module: Any, device: Any, given: Any, **options: Any) -> Any:
        made = forward.__globals__["replay"](kind, launch, module, device, given, **options)
        seen.append((kind, launch, device, given, options, made))
        return made

    results = FunctionType(forward.__code__, {**forward.__globals__, "replay": noted})(model, *arguments)
    if len(seen) != 1:
        return results, None
    kind, launch, device, given, options, made = seen[0]
    taken, returned = _places(given, arguments), _places(results, made)
    if kind.__name__ != LaunchLists.__name__ or taken is None or returned is None or len(set(returned)) < len(results):
        return results, None
    is_whole = all(
        is_dense(it) and it.nbytes == made[place].nbytes for it, place in zip(results, returned, strict=True)
    )
    record = kind(device).record(launch, model, list(given), options.get("sizes", ()), []) if is_whole else None
    if record is None or any(given[place] is not arguments[taken[place]] for place in record.targets):
        return results, None
    return results, _shortened(record, taken, taken[: options.get("overwritten", 0)], results, returned)


class Direct:
    """In the place of a file's `forward` on a GPU. The second call with the same layouts finds the short way."""

    def __init__(self, model: Any, has_free_sizes: bool) -> None:
        self.model, self.has_free_sizes = model, has_free_sizes
        self.calls: dict[Any, Call | None] = {}
        self.seen: set[Any] = set()

    def __call__(self, *arguments: torch.Tensor) -> Any:
        key: Any = tuple(map(torch.Tensor.stride, arguments))
        if self.has_free_sizes:
            key = key, tuple(map(torch.Tensor.size, arguments))
        if is_observed():
            return self.model.forward(*arguments)
        if (call := self.calls.get(key)) and (results := call(arguments)) is not None:
            return results
        if key in self.seen and key not in self.calls and len(self.calls) < _MOST_KEYS:
            with torch.cuda.device(arguments[0].device):
                results, self.calls[key] = _followed(self.model, arguments)
            return results
        self.seen = {key} if len(self.seen) > 16 * _MOST_KEYS else self.seen | {key}
        return self.model.forward(*arguments)
