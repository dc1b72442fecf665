"""Learns from one call of the reference what it changes, and which of its outputs it leaves unwritten."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from kernelwright.compat.torch.modes import TorchDispatchMode, set_deterministic
from kernelwright.compat.torch.tensors import storage_id
from kernelwright.worker.answers import choices
from kernelwright.worker.calling.calls import tensors_in
from kernelwright.worker.tensors.layouts import bits_of
from kernelwright.worker.tensors.operators import name_of, written_by

_ACTIVATIONS = {"relu_", "leaky_relu_", "elu_", "celu_", "selu_", "hardtanh_", "hardswish_", "hardsigmoid_", "silu_"}
_ACTIVATIONS |= {"mish_", "threshold_"}


class Survey(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators: set[str] = set()
        self._writers: defaultdict[int, set[str]] = defaultdict(set)
        self._indices: dict[int, torch.UntypedStorage] = {}
        self._uses_indices = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.add(name_of(func))
        if torch.Tag.inplace_view not in func.tags:
            for tensor in written_by(func, args, kwargs or {}):
                self._writers[storage_id(tensor)].add(name_of(func))
        if self._indices and not func.is_view:
            self._uses_indices = self.uses_choices(tensors_in(args))
        result = func(*args, **(kwargs or {}))
        if func in choices.SELECTORS and not self._uses_indices:
            indices = tensors_in(result)[-1]
            self._indices[storage_id(indices)] = indices.untyped_storage()
        return result

    def writes(self, tensor: torch.Tensor) -> bool:
        return storage_id(tensor) in self._writers

    def only_activates(self, tensor: torch.Tensor) -> bool:
        """Whether all that writes to it is a layer with `inplace=True`."""
        return self.writes(tensor) and self._writers[storage_id(tensor)] <= _ACTIVATIONS

    def uses_choices(self, outputs: list[torch.Tensor]) -> bool:
        """Whether the indices of an argmax, top-k or sort are among `outputs`, or have been used."""
        strided = (tensor for tensor in outputs if tensor.layout == torch.strided)
        return self._uses_indices or any(storage_id(tensor) in self._indices for tensor in strided)


@contextlib.contextmanager
def marking_fresh_memory() -> Iterator[None]:
    """PyTorch's deterministic mode fills what it allocates, inside operators too."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    set_deterministic(True, warn_only=True)
    try:
        yield
    finally:
        set_deterministic(before[0], warn_only=before[1])


def is_marked(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.bool:
        return torch.zeros_like(tensor)
    if tensor.is_floating_point():
        return tensor.float().isnan()
    return bits_of(tensor) == (torch.iinfo(tensor.dtype).max if tensor.is_signed() else -1)
