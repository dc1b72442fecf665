"""Sees which weights a candidate's constructor bakes into other tensors, as by transposing or folding them."""

import weakref
from typing import Any

import torch

from kernelwright.compat.torch.modes import TorchDispatchMode
from kernelwright.worker.calling.calls import tensors_in
from kernelwright.worker.loading import sources
from kernelwright.worker.tensors import layouts
from kernelwright.worker.tensors.operators import ALLOCATORS, FILLED_ALLOCATORS, name_of


def _head(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1)[:256]


class Baking(TorchDispatchMode):
    """A tensor is taken for one of the reference's `state` if it has those values, as the same seed makes it have."""

    def __init__(self, state: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self._state = state
        self._sizes = {tensor.numel() for tensor in state.values()} - {0}
        self._lines: dict[str, int] = {}
        self._copied: list[tuple[str, int, weakref.ref[torch.UntypedStorage]]] = []

    def _names_of(self, tensor: torch.Tensor, is_cast: bool = True) -> list[str]:
        if tensor.layout != torch.strided or tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            return []
        whole = layouts.whole_storage(tensor)
        if len(whole) not in self._sizes:
            return []
        return [
            name
            for name, it in self._state.items()
            if it.numel() == len(whole)
            and it.is_complex() == whole.is_complex()
            and (is_cast or it.dtype == whole.dtype)
            and layouts.have_same_bits(_head(whole).to(it.device, it.dtype), _head(it))
        ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        fills = name in ("fill_", "zero_") or torch.Tag.nondeterministic_seeded in func.tags
        reads = not (func.is_view or fills or name in ALLOCATORS | FILLED_ALLOCATORS)
        read = tensors_in(args[1:] if name == "copy_" else args) if reads else []
        found = [(weight, tensor) for tensor in read for weight in self._names_of(tensor)]
        result = func(*args, **(kwargs or {}))
        for weight, tensor in found:
            line = (sources.running_line() or ("", 0))[1]
            is_plain = isinstance(result, torch.Tensor) and result.shape == self._state[weight].shape
            if not (is_plain and result.is_contiguous() and weight in self._names_of(result, is_cast=False)):
                self._lines.setdefault(weight, line)
            elif result is not tensor:  # a copy is the weight itself, if the original does not outlive it
                self._copied.append((weight, line, weakref.ref(tensor.untyped_storage())))
        return result

    def baked(self) -> dict[str, int]:
        """With the line that read each."""
        return {**{weight: line for weight, line, original in self._copied if original() is not None}, **self._lines}
