"""Kernelwright: a PyTorch module in, verified faster GPU kernels out."""

import importlib
from types import ModuleType

from kernelwright._core import UserError
from kernelwright.api import compile, judge, optimize

__all__ = ["UserError", "compile", "judge", "optimize"]


def __getattr__(name: str) -> ModuleType:
    """`ops` and `backend` import PyTorch, so they wait until they are used."""
    if name not in ("backend", "ops"):
        raise AttributeError(f"module 'kernelwright' has no attribute {name!r}")
    return importlib.import_module(f"kernelwright.{name}")
