"""An emitted file and the signatures of its steps."""

from types import ModuleType
from typing import Any

import torch

from kernelwright.compat.triton.ahead import compiling_only
from kernelwright.compat.triton.kernels import JITFunction, compiled_variants, forget_line
from kernelwright.worker.loading import candidate_file

# "source", and "steps": each a "name", its "arguments", each a "shape" and a "dtype", and its run-time "sizes".
Program = dict[str, Any]


def empty(description: dict[str, Any], device: str) -> torch.Tensor:
    return torch.empty(description["shape"], dtype=getattr(torch, description["dtype"]), device=device)


def _kernels(file: ModuleType) -> list[Any]:
    return [value for value in vars(file).values() if isinstance(value, JITFunction)]


def load_file(program: Program) -> ModuleType:
    file = candidate_file.load(program["source"], "model_new.py")
    for kernel in _kernels(file):
        forget_line(kernel)
    return file


def compile_steps(file: ModuleType, program: Program) -> list[Any]:
    """The compiled kernels that the steps would launch. Nothing is allocated or run."""
    with compiling_only() as compiled:
        for step in program["steps"]:
            getattr(file, step["name"])(*(empty(argument, "meta") for argument in step["arguments"]), *step["sizes"])
    return compiled


def compiled_kernels(file: ModuleType) -> list[Any]:
    return [compiled for kernel in _kernels(file) for compiled in compiled_variants(kernel)]
