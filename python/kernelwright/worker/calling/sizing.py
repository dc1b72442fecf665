"""Measures a task on fake tensors, before it is given any memory."""

import contextlib
import math
import weakref
from typing import Any
from unittest import mock

import torch

from kernelwright.compat.torch.fakes import FakeTensorMode, refusing_addresses
from kernelwright.compat.torch.modes import TorchDispatchMode, import_lazy_parts
from kernelwright.worker.calling.calls import named_state, tensors_in
from kernelwright.worker.loading.task import Task
from kernelwright.worker.tensors import layouts

import_lazy_parts()  # once, in the fork server


class _Meter(TorchDispatchMode):
    def __init__(self, existing: list[torch.Tensor]) -> None:
        super().__init__()
        self.seen = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)
        self.live = self.peak = 0
        self.operators: set[str] = set()
        self.smallest_summary = math.inf  # elements in the smallest result that an operator made of many more

    def _release(self, size: int) -> None:
        self.live -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operators.add(func.overloadpacket.__name__)
        most = max((tensor.numel() for tensor in tensors_in(args)), default=0)
        for tensor in tensors_in(result):
            if 0 < 1024 * tensor.numel() <= most:
                self.smallest_summary = min(self.smallest_summary, tensor.numel())
            if (storage := tensor.untyped_storage()) not in self.seen:
                self.seen.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result


def fake_mode() -> FakeTensorMode:
    with refusing_addresses():
        return FakeTensorMode(allow_non_fake_inputs=True)


def _take_data(parameter: torch.Tensor, converted: torch.Tensor) -> None:
    """`Module.to` would swap the two, which fake tensors do not allow."""
    parameter.data = converted.data


def _bytes(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def measure(task: Task, device: str) -> dict[str, Any]:
    """Goes as far as fake tensors allow. `complete` is false when shapes or control flow depend on values."""
    sizes: dict[str, Any] = dict.fromkeys(("input_bytes", "state_bytes", "output_bytes", "peak_bytes"), 0)
    sizes.update(complete=False, keeps_batch=False, operators=[])
    with contextlib.suppress(Exception), fake_mode(), mock.patch.object(torch.utils, "swap_tensors", _take_data):
        inputs = task.draw_inputs(device)
        tensors = tensors_in(inputs)
        sizes["input_bytes"] = _bytes(layouts.storages_in(inputs))
        model = task.build_model(device)
        state = [tensor for _, tensor in named_state(model)]
        sizes["state_bytes"] = _bytes(state)
        with _Meter(tensors + state) as meter:
            outputs = tensors_in(model(*inputs))
        sizes.update(
            output_bytes=_bytes(outputs), peak_bytes=meter.peak, operators=sorted(meter.operators), complete=True
        )
        sizes["keeps_batch"] = (
            all(output.shape[:1] == tensors[0].shape[:1] for output in outputs)
            and layouts.are_separate_and_dense(tensors)
            and meter.smallest_summary >= len(tensors[0])
            and not any("BatchNorm" in type(module).__name__ and module.training for module in model.modules())
        )
    return sizes


def _import_lazy_parts() -> None:
    with fake_mode(), _Meter([]):
        torch.nn.functional.gelu(torch.nn.Linear(2, 2)(torch.rand(2, 2))).sum()


_import_lazy_parts()
