"""Checks of what capture took as fixed."""

from typing import Any

import torch


def expect(name: str, value: Any, built_for: Any) -> None:
    if value != built_for:
        raise ValueError(f"these kernels were built for {name} = {built_for!r}, not {value!r}: compile them again")


def checked(name: str, tensor: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    if not isinstance(tensor, torch.Tensor) or tensor.shape != shape or tensor.dtype != dtype:
        given = f"{tuple(tensor.shape)} and {tensor.dtype}" if isinstance(tensor, torch.Tensor) else repr(tensor)
        raise ValueError(
            f"these kernels were built for {name} of shape {shape} and {dtype}, not {given}: compile them again"
        )
    return tensor


def size_of(name: str, tensor: torch.Tensor, axis: int) -> int:
    if tensor.dim() <= axis or tensor.shape[axis] == 0:
        raise ValueError(f"these kernels need an axis {axis} of {name} that is not empty: got {tuple(tensor.shape)}")
    return tensor.shape[axis]


def require(holds: bool, condition: str) -> None:
    if not holds:
        raise ValueError(f"these kernels were built for sizes with {condition}: compile them again")
