"""Finds out what a file would launch, without launching it."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from triton import JITFunction


class NotedKernel:
    """Stands in for a Triton or CUDA kernel."""

    def __init__(self, kernel: Any, launches: list[Any]) -> None:
        self.kernel, self.launches = kernel, launches

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return lambda *arguments, **options: self.launches.append((self.kernel, grid, arguments, options))

    def __call__(self, blocks: int, *arguments: Any) -> None:
        self[blocks](*arguments)


def noting(launch: Any, launches: list[Any], **replaced: Any) -> FunctionType:
    """`launch` in a copy of its file, whose kernels only add themselves to `launches`."""
    names = dict(launch.__globals__)
    for name, value in launch.__globals__.items():
        if isinstance(value, FunctionType) and value.__globals__ is launch.__globals__:
            names[name] = FunctionType(value.__code__, names, name, value.__defaults__, value.__closure__)
        elif isinstance(value, JITFunction) or type(value).__name__ == "CudaKernel":
            names[name] = NotedKernel(value, launches)
    names.update(replaced)
    return FunctionType(launch.__code__, names)
