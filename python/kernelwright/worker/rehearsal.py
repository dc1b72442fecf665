"""Compiles the kernels that code would launch, without the GPU's memory or time."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from cuda.bindings import driver as cuda
from torch._subclasses import FakeTensor
from triton.compiler import CompiledKernel, make_backend
from triton.runtime import driver
from triton.runtime._async_compile import active_mode
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import triton_key
from triton.runtime.jit import JITFunction, MockTensor

from kernelwright.worker.forking import Job, in_other_processes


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


@contextlib.contextmanager
def starting_triton() -> Iterator[None]:
    """Meanwhile, threads do what Triton does before its first kernel: it builds its driver, and hashes itself."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)  # the hash waits for Python's lock twice for each megabyte
    try:
        with ThreadPoolExecutor() as threads:
            threads.submit(triton_key)
            threads.submit(lambda: make_backend(driver.active.get_current_target()).hash())
            yield
    finally:
        sys.setswitchinterval(interval)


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
        self.jobs: dict[str, Job] = {}

    def submit(self, key: str, job: Job, finalize: Any) -> None:
        self.jobs[key] = job

    def in_order(self) -> list[Job]:
        """The kernels, those likely to be slowest first, and then one launcher for each kind of signature."""
        sources = {job: inspect.getclosurevars(job).nonlocals["src"] for job in self.jobs.values()}

        def effort(job: Job) -> tuple[bool, int]:
            return "tl.dot" in sources[job].fn.src, len(sources[job].fn.src)

        launchers = {
            tuple(str(kind).startswith("*") or kind for kind in source.signature.values()): source
            for source in (sources.values() if torch.cuda.is_available() else ())
        }
        kernels = sorted(sources, key=effort, reverse=True)
        return kernels + [functools.partial(build_launcher, source) for source in launchers.values()]


@contextlib.contextmanager
def compiling_on_all_cores() -> Iterator[None]:
    """As `compiling_only`, but the kernels are built at the end, side by side, and only into the cache on disk."""
    deferred = _Deferred()
    mode = active_mode.set(deferred)
    try:
        with compiling_only():
            yield
    finally:
        active_mode.reset(mode)
    with in_other_processes(deferred.in_order()):
        pass
