"""Compiles the kernels that code would launch, without the GPU's memory or time."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from triton.compiler import CompiledKernel
from triton.runtime._async_compile import active_mode
from triton.runtime.jit import MockTensor

from kernelwright.compat.torch.fakes import FakeTensor
from kernelwright.compat.triton.kernels import around_launches, around_trials
from kernelwright.compat.triton.launchers import build_launcher, build_launcher_of

Job = Callable[[], Any]


class _Address(MockTensor):
    """Triton specialises a kernel on its tensors' types and alignment."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor.dtype)
        self.offset = int(tensor.storage_offset()) * tensor.element_size()

    def data_ptr(self) -> int:
        return self.offset


def _mocked(value: Any) -> Any:
    return _Address(value) if isinstance(value, torch.Tensor) else value


@contextlib.contextmanager
def compiling_only() -> Iterator[list[Any]]:
    """Inside, a Triton launch on fake or meta tensors builds the kernel and its launcher, and runs nothing."""
    kernels: list[Any] = []
    thread = threading.get_ident()

    def is_anothers(*args: Any) -> bool:
        """Other threads go on with their real work. Autograd's is given this one's fake tensors."""
        return threading.get_ident() != thread and not any(isinstance(it, FakeTensor) for it in args)

    def build(run: Any, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if is_anothers(*args, *kwargs.values()):
            return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        options = {name: _mocked(value) for name, value in kwargs.items()}
        compiled = run(kernel, *map(_mocked, args), grid=grid, warmup=True, **options)
        if isinstance(compiled, CompiledKernel):
            kernels.append(compiled)
            build_launcher_of(compiled)
        return compiled

    def build_config(trial: Any, tuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> Any:
        if is_anothers(*args, *kwargs.values()):
            return trial(tuner, *args, config=config, **kwargs)
        with contextlib.suppress(Exception):  # the real run meets the same error, and decides what it means
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        return [0.0] * 3

    with around_launches(build), around_trials(build_config):
        yield kernels


class Deferred:
    """As Triton's mode for compiling in the background, but it only notes what there is to compile."""

    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}

    def submit(self, key: str, job: Job, *callbacks: Any) -> None:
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
def deferring() -> Iterator[Deferred]:
    """As `compiling_only`, but nothing is built."""
    deferred = Deferred()
    mode = active_mode.set(deferred)
    try:
        with compiling_only():
            yield deferred
    finally:
        active_mode.reset(mode)
