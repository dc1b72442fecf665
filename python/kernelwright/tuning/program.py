"""An emitted file and the signatures of its steps."""

from types import ModuleType
from typing import Any

import torch
from triton.runtime.jit import JITFunction

from kernelwright.worker.rehearsal import compiling_only

Program = dict[str, Any]  # "source", and "steps": each a "name" and its "arguments", each a "shape" and a "dtype"


def empty(description: dict[str, Any], device: str) -> torch.Tensor:
    return torch.empty(description["shape"], dtype=getattr(torch, description["dtype"]), device=device)


def compile_steps(file: ModuleType, program: Program) -> list[Any]:
    """The compiled kernels that the steps would launch. Nothing is allocated or run."""
    with compiling_only():
        for step in program["steps"]:
            getattr(file, step["name"])(*(empty(argument, "meta") for argument in step["arguments"]))
    kernels = [value for value in vars(file).values() if isinstance(value, JITFunction)]
    return [built for kernel in kernels for cache, *_ in kernel.device_caches.values() for built in cache.values()]
