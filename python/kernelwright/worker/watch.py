"""Watches one call of a candidate from PyTorch's dispatcher.

Fresh memory is poisoned and guarded. Every operator is recorded, so that the call can be replayed with nothing but
PyTorch's operators: that is what the answer would be if the candidate's own kernels, of whatever make, never ran.
"""

import functools
import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from kernelwright.worker import comparison
from kernelwright.worker.calls import tensors_in

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_FILLED_ALLOCATORS = {"zeros", "zeros_like", "new_zeros", "ones", "ones_like", "full", "full_like", "new_full"}
_POISON = 0xFF  # NaN in every float format, and -1
_GUARD = 0xA5
_GUARD_BYTES = 4096
_KEPT_BYTES = 64 << 20


@dataclass(frozen=True)
class _Value:
    """The result of a recorded operator."""

    number: int


@dataclass
class _Step:
    operator: Any
    arguments: Any
    results: list[_Value]
    seen_by_host: Any


class _Diverged(Exception):
    """The host read a value that depends on the candidate's kernels."""


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _fill(tensor: torch.Tensor, byte: int) -> torch.Tensor:
    _bytes_of(tensor.untyped_storage()).fill_(byte if tensor.dtype != torch.bool else byte & 1)
    return tensor


class Watch(TorchDispatchMode):
    """`given` are the inputs and the state: all that a replay may know."""

    def __init__(self, given: list[torch.Tensor], device: str) -> None:
        super().__init__()
        self.operators: dict[str, None] = {}
        self._device = device
        self._given = {tensor.untyped_storage().data_ptr() for tensor in given}
        self._values = WeakIdKeyDictionary()
        self._count = 0
        self._steps: list[_Step] = []
        self._guarded: list[tuple[weakref.ref[torch.UntypedStorage], int]] = []
        self._kept: list[torch.UntypedStorage] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = tree_map_only(torch.Tensor, lambda tensor: self._values.get(tensor, tensor), (args, kwargs or {}))
        name = func.overloadpacket.__name__
        result = func(*args, **(kwargs or {}))
        if self._device == "cuda" and torch.cuda.is_current_stream_capturing():
            return result
        if name in _ALLOCATORS | _FILLED_ALLOCATORS and self._is_plain(result) and "out" not in (kwargs or {}):
            result = self._with_guard(result, poisoned=name in _ALLOCATORS)
        if not func.is_view:
            self.operators[name] = None
        made = tensors_in(result)
        results = [_Value(self._count + index) for index in range(len(made))]
        self._count += len(made)
        for tensor, value in zip(made, results, strict=True):
            self._values[tensor] = value
        to_host = name == "_to_copy" and result.device.type != self._device and args[0].device.type == self._device
        self._steps.append(_Step(func, arguments, results, result if to_host or not made else None))
        return result

    def _is_plain(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._device and tensor.layout == torch.strided and tensor.numel() > 0

    def _with_guard(self, tensor: torch.Tensor, poisoned: bool) -> torch.Tensor:
        size, shape, strides = tensor.untyped_storage().nbytes(), tensor.shape, tensor.stride()
        if poisoned:
            tensor.set_()  # type: ignore[call-overload]
        memory = torch.empty(size + _GUARD_BYTES, dtype=torch.uint8, device=tensor.device)
        if poisoned:
            memory.fill_(1 if tensor.dtype == torch.bool else _POISON)
        else:
            memory[:size] = _bytes_of(tensor.untyped_storage())
        memory[size:] = _GUARD
        storage = memory.untyped_storage()
        self._guarded.append((weakref.ref(storage), size))
        if size < _KEPT_BYTES and len(self._kept) < 64:
            self._kept.append(storage)
        return tensor.set_(storage, 0, shape, strides)

    def overrun_bytes(self) -> int:
        """How much was written past the ends of the tensors that the call allocated."""
        alive = [(storage, size) for link, size in self._guarded if (storage := link()) is not None]
        guards = [_bytes_of(storage)[size:] for storage, size in alive if storage.nbytes() == size + _GUARD_BYTES]
        return int((torch.cat(guards) != _GUARD).sum()) if guards else 0

    def replay_gap(self, outputs: list[torch.Tensor], zeroed: bool) -> float:
        """How far a replay's outputs are from `outputs`, relative to their size. Unwritten memory is NaN or zero."""
        try:
            replayed = self._replay([self._values.get(tensor, tensor) for tensor in outputs], 0 if zeroed else _POISON)
        except (_Diverged, RuntimeError, IndexError):
            return math.inf
        return max(map(relative_gap, replayed, outputs), default=0.0)

    def _replay(self, wanted: list[Any], byte: int) -> list[torch.Tensor]:
        values: dict[_Value, torch.Tensor] = {}
        copies: dict[int, torch.Tensor] = {}
        last_use = {
            leaf: step for step in self._steps for leaf in tree_leaves(step.arguments) if isinstance(leaf, _Value)
        }
        needed = {leaf for leaf in wanted if isinstance(leaf, _Value)}

        def resolve(leaf: Any, is_constant: bool = False) -> torch.Tensor:
            if isinstance(leaf, _Value):
                return values[leaf]
            if is_constant or not self._is_plain(leaf) or leaf.untyped_storage().data_ptr() in self._given:
                return leaf
            # It was there before the call, and a kernel may have written to it since.
            if id(leaf) not in copies:
                copies[id(leaf)] = _fill(torch.empty_like(leaf), byte) if leaf.is_floating_point() else leaf.clone()
            return copies[id(leaf)]

        for step in self._steps:
            name = step.operator.overloadpacket.__name__
            lookup = functools.partial(resolve, is_constant=name == "lift_fresh")
            args, kwargs = tree_map_only((_Value, torch.Tensor), lookup, step.arguments)
            result = step.operator(*args, **kwargs)
            if name in _ALLOCATORS and self._is_plain(result):
                # A poisoned index would fault the device.
                _fill(result, byte if result.is_floating_point() else 0)
            if step.seen_by_host is not None and not _equal(result, step.seen_by_host):
                raise _Diverged
            values.update(zip(step.results, tensors_in(result), strict=True))
            for leaf in tree_leaves(step.arguments):
                if isinstance(leaf, _Value) and last_use[leaf] is step and leaf not in needed:
                    values.pop(leaf, None)
        return [resolve(leaf) for leaf in wanted]


def _equal(first: Any, second: Any) -> bool:
    return torch.equal(first, second) if isinstance(first, torch.Tensor) else bool(first == second)


def relative_gap(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    gap = comparison.excess(ours, theirs, 0)["worst"]
    if gap in (0, math.inf):
        return gap
    scale = comparison.errors(comparison.sample(theirs, 0))[0]["worst"] if theirs.is_floating_point() else 0
    return gap / scale if scale else math.inf
