"""Checks of a JAX function's arguments."""

from typing import Any

import numpy


def check_array(name: str, array: Any, shape: tuple[int, ...], dtype: Any) -> None:
    if array.shape != shape or array.dtype != dtype:
        raise ValueError(
            f"these kernels were built for {name} of shape {shape} and {numpy.dtype(dtype)}, "
            f"not {array.shape} and {array.dtype}: compile them again"
        )
