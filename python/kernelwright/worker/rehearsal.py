"""Compiles the kernels that code would launch, without the GPU's memory or time."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from cuda.bindings import driver as cuda
from torch._subclasses import FakeTensor
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime._async_compile import active_mode
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, MockTensor

_MOST_BUILDERS = 16


class _Address(MockTensor):
    """Triton specialises a kernel on its tensors' types and alignment."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor.dtype)
        self.offset = int(tensor.storage_offset()) * tensor.element_size()

    def data_ptr(self) -> int:
        return self.offset


def _mocked(value: Any) -> Any:
    return _Address(value) if isinstance(value, torch.Tensor) else value


def build_launcher(source: Any) -> None:
    """Caches a kernel's launcher. Triton would run gcc for it after compiling the kernel, which takes about as long."""
    scratch = ("global_scratch_size", "global_scratch_align", "profile_scratch_size", "profile_scratch_align")
    plain = SimpleNamespace(launch_cooperative_grid=False, launch_pdl=False, **dict.fromkeys(scratch, 0))
    driver.active.launcher_cls(source, plain)


def _cache_launcher(kernel: Any) -> None:
    if torch.cuda.is_available():
        driver.active.launcher_cls(kernel.src, kernel.metadata)


@contextlib.contextmanager
def without_native_launches(names: dict[str, Any]) -> Iterator[None]:
    """A fake tensor's address is null, and a kernel that got it would ruin the context.

    Launches through `cuda.bindings.driver` are skipped. Code whose global `names` lack that module gets no address.
    """
    with contextlib.ExitStack() as patches:
        for name in ("cuLaunchKernel", "cuLaunchKernelEx", "cuLaunchCooperativeKernel"):
            patches.enter_context(mock.patch.object(cuda, name, return_value=(cuda.CUresult.CUDA_SUCCESS,)))
        if not any(value is cuda for value in names.values()):
            patches.enter_context(mock.patch.object(FakeTensor, "data_ptr", side_effect=RuntimeError("no address")))
        yield


@contextlib.contextmanager
def compiling_only() -> Iterator[list[Any]]:
    """Inside, a Triton launch on fake or meta tensors builds the kernel and its launcher, and runs nothing."""
    kernels: list[Any] = []
    run, bench = JITFunction.run, Autotuner._bench

    def build(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        options = {name: _mocked(value) for name, value in kwargs.items()}
        compiled = run(kernel, *map(_mocked, args), grid=grid, warmup=True, **options)
        if isinstance(compiled, CompiledKernel):
            kernels.append(compiled)
            _cache_launcher(compiled)
        return compiled

    def build_config(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        with contextlib.suppress(Exception):  # the real run meets the same error, and decides what it means
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        return [0.0] * 3

    JITFunction.run, Autotuner._bench = build, build_config
    try:
        yield kernels
    finally:
        JITFunction.run, Autotuner._bench = run, bench


class _Deferred:
    """As Triton's mode for compiling in the background, but it only notes what there is to compile."""

    def __init__(self) -> None:
        self.jobs: dict[str, Callable[[], Any]] = {}

    def submit(self, key: str, job: Callable[[], Any], finalize: Any) -> None:
        self.jobs[key] = job


def _start_building(jobs: list[Callable[[], Any]]) -> int:
    """In a child process: much of Triton's compiler holds Python's lock."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the child uses no other thread
        if child := os.fork():
            return child
    try:
        for job in jobs:
            with contextlib.suppress(Exception):  # the real run meets the same error, and decides what it means
                _cache_launcher(job())
    finally:
        os._exit(0)


@contextlib.contextmanager
def compiling_on_all_cores(meanwhile: Callable[[], Any] = lambda: None) -> Iterator[None]:
    """As `compiling_only`, but the kernels are built at the end, side by side, and only into the cache on disk."""
    deferred = _Deferred()
    mode = active_mode.set(deferred)
    try:
        with compiling_only():
            yield
    finally:
        active_mode.reset(mode)
    jobs = list(deferred.jobs.values())
    count = min(len(os.sched_getaffinity(0)), len(jobs), _MOST_BUILDERS)
    children = [_start_building(jobs[first::count]) for first in range(count)]
    try:
        meanwhile()
    finally:
        for child in children:
            os.waitpid(child, 0)
