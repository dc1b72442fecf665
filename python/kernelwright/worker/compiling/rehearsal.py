"""Compiles the kernels that code would launch, without the GPU's memory or time."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

from cuda.bindings import driver as cuda

from kernelwright.compat.torch.fakes import FakeTensor
from kernelwright.compat.triton import ahead
from kernelwright.worker.compiling.forking import Job, in_other_processes


@contextlib.contextmanager
def without_native_launches(names: dict[str, Any]) -> Iterator[None]:
    """A fake tensor's address is null, and a kernel that got it would ruin the context.

    Launches through `cuda.bindings.driver` are skipped. Code whose global `names` lack that module gets no address.
    """
    with contextlib.ExitStack() as patches:
        for name in ("cuLaunchKernel", "cuLaunchKernelEx", "cuLaunchCooperativeKernel"):
            patches.enter_context(mock.patch.object(cuda, name, return_value=(cuda.CUresult.CUDA_SUCCESS,)))
        refusal = None if any(value is cuda for value in names.values()) else RuntimeError("no address")
        patches.enter_context(mock.patch.object(FakeTensor, "data_ptr", side_effect=refusal, return_value=0))
        yield


def templates_in(names: dict[str, Any]) -> dict[str, Any]:
    """An emitted file's CUDA kernels. Each file has its own copy of their class."""
    return {name: value for name, value in names.items() if type(value).__name__ == "CudaKernel"}


def take_templates(names: dict[str, Any]) -> list[Job]:
    """Makes their launches do nothing, and gives the jobs that build them."""
    templates = templates_in(names)
    names.update(dict.fromkeys(templates, lambda *arguments: None))
    return [functools.partial(getattr, template, "machine_code") for template in templates.values()]


@contextlib.contextmanager
def compiling_on_all_cores() -> Iterator[None]:
    """Inside, a Triton launch runs nothing. The kernels are built at the end, side by side, into the cache on disk."""
    with ahead.deferring() as deferred:
        yield
    with in_other_processes(deferred.in_order()):
        pass
