"""Kernelwright: a PyTorch module in, verified faster GPU kernels out."""

import importlib
from types import ModuleType

from kernelwright._core import UserError
from kernelwright.api import compile, judge, optimize

__all__ = ["UserError", "compile", "judge", "optimize"]


def __getattr__(name: str) -> ModuleType:
    """`ops` imports PyTorch, so it waits until it is used."""
    if name != "ops":
        raise AttributeError(f"module 'kernelwright' has no attribute {name!r}")
    return importlib.import_module("kernelwright.ops")
