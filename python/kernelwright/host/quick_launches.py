"""Launches a compiled kernel without Triton's Python, which takes the host twice as long as the launch itself."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from triton import JITFunction, knobs

from kernelwright.host.launching import is_triton_patched, launched
from kernelwright.host.noting import with_stand_ins


def is_observed() -> bool:
    """Whether a tool would miss launches or allocations that did not go through Triton and PyTorch."""
    hook = knobs.runtime.launch_enter_hook
    return bool(is_triton_patched() or getattr(hook, "calls", hook) or torch._C._len_torch_dispatch_stack())


def bound_launch(compiled: Any, grid: tuple[int, ...], stream: int, values: list[Any]) -> Callable[[], None]:
    """A launch that can be made many times. Among the values, tensors are addresses."""
    run = compiled.run  # which loads the kernel's function
    given = *(*grid, 1, 1)[:3], stream, compiled.function, compiled.packed_metadata, None, None, None, *values
    if "launch" not in vars(run) or run.global_scratch_size or run.profile_scratch_size:
        return functools.partial(run, *given)
    # Without scratch memory, it passes the same on to its native function every time.
    noted, passed = object.__new__(type(run)), list[Any]()
    vars(noted).update(vars(run), launch=lambda *arguments: passed.extend(arguments))
    noted(*given)
    return functools.partial(run.launch, *passed)


class QuickKernel:
    """Stands in for a Triton kernel. PyTorch hands out the same addresses again and again, so most launches repeat."""

    def __init__(self, kernel: Any, device: int) -> None:
        self.kernel, self.device = kernel, device
        self.bound: dict[Any, Callable[[], None]] = {}

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return functools.partial(self.launch, grid) if type(grid) is tuple else self.kernel[grid]

    def launch(self, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self.device)
        places = [(it.data_ptr(), it.dtype) if isinstance(it, torch.Tensor) else it for it in arguments]
        if launch := self.bound.get(key := (grid, stream, *places, *options.items())):
            return launch()
        compiled = self.kernel[grid](*arguments, **options)
        given = [*arguments, *(options.get(name) for name in self.kernel.arg_names[len(arguments) :])]
        if all(isinstance(it, (torch.Tensor, int, float)) for it in given):
            if len(self.bound) >= 1024:
                self.bound.clear()
            values = [it.data_ptr() if isinstance(it, torch.Tensor) else it for it in given]
            self.bound[key] = bound_launch(compiled, grid, stream, values)
        return None


@functools.cache
def with_quick_kernels(launch: Any, device: int) -> Any:
    return with_stand_ins(launch, lambda it: QuickKernel(it, device) if isinstance(it, JITFunction) else it)


def launched_quickly(launch: Callable[..., Any], module: Any, device: torch.device, arguments: list[Any]) -> Any:
    if not torch.cuda.is_initialized() or device.index != torch._C._cuda_getDevice() or is_observed():
        return launched(launch, module, device, arguments)
    return with_quick_kernels(launch, device.index)(module, device, *arguments)
