"""An emitted file and the signatures of its steps."""

from types import ModuleType
from typing import Any

import torch
from triton.runtime.jit import JITFunction

from kernelwright.worker import candidate_file
from kernelwright.worker.rehearsal import compiling_only

# "source", and "steps": each a "name", its "arguments", each a "shape" and a "dtype", and its run-time "sizes".
Program = dict[str, Any]


def empty(description: dict[str, Any], device: str) -> torch.Tensor:
    return torch.empty(description["shape"], dtype=getattr(torch, description["dtype"]), device=device)


def _kernels(file: ModuleType) -> list[Any]:
    return [value for value in vars(file).values() if isinstance(value, JITFunction)]


def load_file(program: Program) -> ModuleType:
    file = candidate_file.load(program["source"], "model_new.py")
    # Triton's cache key holds a kernel's line. Without it, a kernel compiled as a trial serves every file that has it.
    for kernel in _kernels(file):
        kernel.starting_line_number = 1
    return file


def compile_steps(file: ModuleType, program: Program) -> list[Any]:
    """The compiled kernels that the steps would launch. Nothing is allocated or run."""
    with compiling_only() as compiled:
        for step in program["steps"]:
            getattr(file, step["name"])(*(empty(argument, "meta") for argument in step["arguments"]), *step["sizes"])
    return compiled


def compiled_kernels(file: ModuleType) -> list[Any]:
    caches = [cache for kernel in _kernels(file) for cache, *_ in kernel.device_caches.values()]
    return [compiled for cache in caches for compiled in cache.values()]
