"""Kernelwright: a PyTorch module in, verified faster GPU kernels out."""

from kernelwright._core import UserError
from kernelwright.api import judge, optimize

__all__ = ["UserError", "judge", "optimize"]
