"""Compiles a file's kernels side by side before its first call, which would compile them one after the other."""

import _thread
import contextlib
import os
from typing import Any

import torch
from triton import JITFunction

from kernelwright.host.frozen import Shelf
from kernelwright.host.noting import noting
from kernelwright.host.quick_launches import is_observed


class WithoutMemory(torch.overrides.TorchFunctionMode):
    """PyTorch's operators get and give only shapes, so they compute and change nothing."""

    def emptied(self, it: Any) -> Any:
        if isinstance(it, torch.Tensor) and not it.is_meta:
            return torch.empty_strided(it.shape, it.stride(), dtype=it.dtype, device="meta")
        return type(it)(map(self.emptied, it)) if type(it) in (list, tuple) else it

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ == "data_ptr":
            raise RuntimeError("a kernel that was not noted would run on tensors without memory")
        named = {name: "meta" if name == "device" else self.emptied(it) for name, it in (kwargs or {}).items()}
        return function(*self.emptied(args), **named)


def distinct_launches(launch: Any, module: Any, arguments: list[Any]) -> list[Any]:
    """As far as the call can be followed without values."""

    def prepared(prepare: Any, module: Any, device: torch.device) -> Shelf:
        prepare(module, device, frozen := Shelf())
        return frozen

    launches: list[Any] = []
    noted = noting(launch, launches, prepared=prepared, cuda_aligned=lambda *tensors: tensors)
    with contextlib.suppress(Exception), WithoutMemory():
        noted(module, torch.device("meta"), *arguments)
    return list({id(it[0]): it for it in launches}.values())


def build_each(launches: list[Any], device: torch.device, done: Any) -> None:
    while launches:
        with contextlib.suppress(Exception), torch.cuda.device(device):  # the call itself reports what fails
            kernel, grid, arguments, options = launches.pop()
            if isinstance(kernel, JITFunction):
                kernel.run(*arguments, grid=grid, warmup=True, **options).run  # noqa: B018
            else:
                kernel.machine_code  # noqa: B018
    done.release()


BUILT: set[Any] = set()


def build_kernels(launch: Any, module: Any, device: torch.device, arguments: list[Any]) -> None:
    if (launch, device) in BUILT:
        return
    BUILT.add((launch, device))
    if device.type != "cuda" or is_observed():
        return
    launches = distinct_launches(launch, module, arguments)
    locks = [_thread.allocate_lock() for _ in zip(launches, os.sched_getaffinity(0), strict=False)]
    for done in locks:
        done.acquire()
        _thread.start_new_thread(build_each, (launches, device, done))
    for done in locks:
        done.acquire()
