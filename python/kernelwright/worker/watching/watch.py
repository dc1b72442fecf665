"""Watches one call of a candidate from PyTorch's dispatcher.

Fresh memory is poisoned and guarded. Every operator is recorded, so that the call can be replayed with nothing but
PyTorch's operators: that is what the answer would be if the candidate's own kernels, of whatever make, never ran.
A kernel that only copies does nothing that PyTorch has not, so a replay may also make the copies that it can find.
"""

import contextlib
import functools
import itertools
import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from kernelwright.compat.torch.fakes import FakeTensor
from kernelwright.compat.torch.modes import TorchDispatchMode
from kernelwright.compat.torch.tensors import storage_id
from kernelwright.compat.torch.trees import tree_leaves, tree_map_only
from kernelwright.worker.answers.domains import DomainCheck
from kernelwright.worker.calling.calls import tensors_in
from kernelwright.worker.tensors import comparison, layouts
from kernelwright.worker.tensors.operators import ALLOCATORS, FILLED_ALLOCATORS, computes, name_of

_POISON = 0xFF  # NaN in every float format, and -1
_GUARD = 0xA5
_GUARD_BYTES = 4096
_KEPT_BYTES = 64 << 20
_MOST_GLIMPSES = 64


@dataclass(frozen=True)
class _Value:
    """The result of a recorded operator."""

    number: int


class _Glimpse:
    """A few of the elements of a tensor that a kernel may have written, by which to know what it is a copy of."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.count, self.dtype = tensor.numel(), tensor.dtype
        self._places = torch.arange(0, self.count, self.count // 1024 | 1, device=tensor.device)
        self._values = self._of(tensor)

    def _of(self, tensor: torch.Tensor) -> torch.Tensor:
        return layouts.bits_of(tensor).take(self._places).view(tensor.dtype).to(self.dtype).double()

    def is_of(self, tensor: torch.Tensor) -> bool:
        """Rounding to FP8 or to an integer is work."""
        is_cast = tensor.is_floating_point() == self.dtype.is_floating_point and self.dtype.itemsize > 1
        if tensor.numel() != self.count or tensor.device != self._places.device or tensor.is_complex():
            return False
        if tensor.dtype != self.dtype and not is_cast:
            return False
        gaps = (self._of(tensor) - self._values).abs().masked_fill(self._of(tensor) == self._values, 0)
        return bool(gaps.max() <= 1e-6 * self._values.nan_to_num(0, 0, 0).abs().max())


@dataclass
class _Step:
    operator: Any
    arguments: Any
    results: list[_Value]
    seen_by_host: Any
    glimpses: list[tuple[Any, _Glimpse]]  # of the arguments that the call allocated, as they were read


class _Diverged(Exception):
    """The host read a value that depends on the candidate's kernels."""


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _fill(tensor: torch.Tensor, byte: int) -> torch.Tensor:
    _bytes_of(tensor.untyped_storage()).fill_(byte if tensor.dtype != torch.bool else byte & 1)
    return tensor


class Watch(TorchDispatchMode):
    """A replay may read the `given` tensors, and the `held` ones as they were before the call. None: no replay."""

    def __init__(
        self, given: list[torch.Tensor], held: list[torch.Tensor] | None, device: str, keeps_floats: bool = False
    ) -> None:
        super().__init__()
        self._floats: list[torch.Tensor] | None = [] if keeps_floats else None  # that were allocated, and not filled
        self.operators: dict[str, None] = {}
        self.origins: dict[int, int] = {}  # by address, the storage from which PyTorch alone made each other one
        self._device = device
        self._given = {tensor.untyped_storage().data_ptr(): tensor for tensor in given}
        self._before: dict[int, torch.Tensor] = {}
        for tensor in filter(self._is_plain, held or ()):
            address = (storage := tensor.untyped_storage()).data_ptr()
            if address not in self._given and address not in self._before:
                self._before[address] = _bytes_of(storage).clone()
        self._parts: list[tuple[int, Any]] = []  # views of what the call allocated: the storage, and where in it
        self._glimpses_left = 0 if held is None else _MOST_GLIMPSES
        self._allocated: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._values = WeakIdKeyDictionary()
        self._count = 0
        self._steps: list[_Step] = []
        self._guarded: list[tuple[weakref.ref[torch.UntypedStorage], int]] = []
        self._kept: list[torch.UntypedStorage] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = tree_map_only(torch.Tensor, lambda tensor: self._values.get(tensor, tensor), (args, kwargs or {}))
        name = func.overloadpacket.__name__
        is_traced = FakeTensor in types  # as by a compiler of kernels
        if is_traced or (self._device == "cuda" and torch.cuda.is_current_stream_capturing()):
            return func(*args, **(kwargs or {}))
        glimpses = self._glimpses(tensors_in(args)) if self._glimpses_left and not func.is_view else []
        result = func(*args, **(kwargs or {}))
        if name in ALLOCATORS | FILLED_ALLOCATORS and self._is_plain(result) and "out" not in (kwargs or {}):
            result = self._with_guard(result, poisoned=name in ALLOCATORS)
        if not func.is_view:
            self.operators[name] = None
        made = tensors_in(result)
        for view in filter(self._is_plain, made) if func.is_view and len(self._parts) < self._glimpses_left else ():
            if view.untyped_storage() in self._allocated and 0 not in view.stride():
                self._parts.append((storage_id(view), (view.shape, view.stride(), view.storage_offset())))
        self._note_origins(made, [] if name in ALLOCATORS | FILLED_ALLOCATORS else tensors_in(args))
        results = [_Value(self._count + index) for index in range(len(made))]
        self._count += len(made)
        for tensor, value in zip(made, results, strict=True):
            self._values[tensor] = value
        to_host = name == "_to_copy" and result.device.type != self._device and args[0].device.type == self._device
        self._steps.append(_Step(func, arguments, results, result if to_host or not made else None, glimpses))
        return result

    def _note_origins(self, made: list[torch.Tensor], read: list[torch.Tensor]) -> None:
        addresses = [tensor.untyped_storage().data_ptr() for tensor in read if self._is_plain(tensor)]
        for address in (tensor.untyped_storage().data_ptr() for tensor in made if self._is_plain(tensor)):
            self.origins[address] = self.origins.get(addresses[0], addresses[0]) if len(addresses) == 1 else address

    def _glimpses(self, tensors: list[torch.Tensor]) -> list[tuple[Any, _Glimpse]]:
        plain = (tensor for tensor in tensors if self._is_plain(tensor) and not tensor.is_complex())
        fresh = [tensor for tensor in plain if tensor.untyped_storage() in self._allocated][: self._glimpses_left]
        self._glimpses_left -= len(fresh)
        return [(self._values.get(tensor, tensor), _Glimpse(tensor)) for tensor in fresh]

    def _is_plain(self, tensor: torch.Tensor) -> bool:
        is_here = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.device.type == self._device
        return is_here and tensor.layout == torch.strided and tensor.numel() > 0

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
        self._allocated.add(storage)
        self._guarded.append((weakref.ref(storage), size))
        if size < _KEPT_BYTES and len(self._kept) < 64:
            self._kept.append(storage)
        if poisoned and self._floats is not None and tensor.is_floating_point():
            self._floats.append(memory[:size].view(-1, tensor.element_size()))
        return tensor.set_(storage, 0, shape, strides)

    def partly_unwritten(self) -> set[int]:
        """With `keeps_floats`: the addresses of the float tensors with an element still as it was allocated."""
        return {it.data_ptr() for it in self._floats or () if (it == _POISON).all(1).any()}

    def overrun_bytes(self) -> int:
        """How much was written past the ends of the tensors that the call allocated."""
        alive = [(storage, size) for link, size in self._guarded if (storage := link()) is not None]
        guards = [_bytes_of(storage)[size:] for storage, size in alive if storage.nbytes() == size + _GUARD_BYTES]
        # On the host: each of PyTorch's kernels that a new process uses must first be loaded.
        return sum(int((guard.cpu() != _GUARD).sum()) for guard in guards)

    def replay_gap(self, outputs: list[torch.Tensor], zeroed: bool, copies: bool) -> float:
        """How far a replay's outputs are from `outputs`, relative to their size. Unwritten memory is NaN or zero.

        With `copies`, it holds a value of the replay instead, where the call's kernels had put the same there.
        """
        if copies and not any(computes(step.operator) for step in self._steps):
            return math.inf
        is_fresh = any(self._is_plain(tensor) and tensor.untyped_storage() in self._allocated for tensor in outputs)
        if is_fresh and all(step.operator.is_view or name_of(step.operator) in ALLOCATORS for step in self._steps):
            return math.inf  # PyTorch wrote nothing
        last = [_Glimpse(tensor) if copies and self._is_plain(tensor) else None for tensor in outputs]
        glimpses = [glimpse for step in self._steps if copies for _, glimpse in step.glimpses]
        parts = self._parts_of(outputs) if copies else {}
        originals: dict[_Glimpse | None, torch.Tensor | None] = dict.fromkeys([*glimpses, *filter(None, last), *parts])
        try:
            wanted = [self._values.get(tensor, tensor) for tensor in outputs]
            replayed = self._replay(wanted, 0 if zeroed else _POISON, originals)
            for part, (index, place) in parts.items():
                if (original := originals[part]) is not None:
                    replayed[index].as_strided(*place).copy_(original.view(place[0]))
        except (_Diverged, RuntimeError, IndexError):
            return math.inf
        gaps = list(map(relative_gap, replayed, outputs))
        for index, (glimpse, output) in enumerate(zip(last, outputs, strict=True)):
            if (original := originals.get(glimpse)) is not None:
                gaps[index] = min(gaps[index], relative_gap(original.view(output.shape), output))
        return max(gaps, default=math.inf)

    def _parts_of(self, outputs: list[torch.Tensor]) -> dict[_Glimpse, tuple[int, Any]]:
        """Of the views through which kernels may have filled an output piece by piece."""
        found = {}
        for (index, output), (storage, place) in itertools.product(enumerate(outputs), self._parts):
            if self._is_plain(output) and storage_id(output) == storage:
                with contextlib.suppress(RuntimeError):  # a view of another dtype, or of an earlier storage
                    found[_Glimpse(output.as_strided(*place))] = index, place
        return found

    def _replay(self, wanted: list[Any], byte: int, originals: dict[Any, torch.Tensor | None]) -> list[torch.Tensor]:
        """Fills in `originals` with the latest value that each glimpse may be of."""
        values: dict[_Value, torch.Tensor] = {}
        copies: dict[int, torch.Tensor] = {}
        before = {address: content.clone() for address, content in self._before.items()}
        last_use = {
            leaf: step for step in self._steps for leaf in tree_leaves(step.arguments) if isinstance(leaf, _Value)
        }
        needed = {leaf for leaf in wanted if isinstance(leaf, _Value)}

        def resolve(leaf: Any, is_constant: bool = False) -> torch.Tensor:
            if isinstance(leaf, _Value):
                return values[leaf]
            if is_constant or not self._is_plain(leaf) or leaf.untyped_storage().data_ptr() in self._given:
                return leaf
            if (content := before.get(leaf.untyped_storage().data_ptr())) is not None:
                return leaf.new_empty(0).set_(
                    content.untyped_storage(), leaf.storage_offset(), leaf.shape, leaf.stride()
                )
            # It was there before the call, and a kernel may have written to it since.
            if id(leaf) not in copies:
                copies[id(leaf)] = _fill(torch.empty_like(leaf), byte) if leaf.is_floating_point() else leaf.clone()
            return copies[id(leaf)]

        def note(tensors: list[torch.Tensor]) -> None:
            for glimpse, tensor in itertools.product(originals, filter(self._is_plain, tensors)):
                if glimpse.is_of(tensor):
                    originals[glimpse] = tensor.to(glimpse.dtype, memory_format=torch.contiguous_format, copy=True)

        note(list(self._given.values()))
        for step in self._steps:
            name = step.operator.overloadpacket.__name__
            for leaf, glimpse in step.glimpses:
                if (original := originals.pop(glimpse, None)) is not None and 0 not in resolve(leaf).stride():
                    resolve(leaf).copy_(original.view(resolve(leaf).shape))
            lookup = functools.partial(resolve, is_constant=name == "lift_fresh")
            args, kwargs = tree_map_only((_Value, torch.Tensor), lookup, step.arguments)
            DomainCheck().check(step.operator, args, kwargs)  # what the kernels wrote is now NaN or zero
            result = step.operator(*args, **kwargs)
            if name in ALLOCATORS and self._is_plain(result):
                # A poisoned index would fault the device.
                _fill(result, byte if result.is_floating_point() else 0)
            elif originals:
                note(tensors_in(result))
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
    gap = comparison.excess(ours, theirs)["worst"]
    if gap in (0, math.inf):
        return gap
    scale = comparison.errors(comparison.sample(theirs, 0))[0]["worst"] if theirs.is_floating_point() else 0
    return gap / scale if scale else math.inf
