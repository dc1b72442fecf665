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


def with_stand_ins(launch: Any, stand_in_for: Callable[[Any], Any], **replaced: Any) -> FunctionType:
    """`launch` in a copy of its file, with something else in the place of each kernel."""
    names = dict(launch.__globals__)
    for name, value in launch.__globals__.items():
        if isinstance(value, FunctionType) and value.__globals__ is launch.__globals__:
            names[name] = FunctionType(value.__code__, names, name, value.__defaults__, value.__closure__)
            names[name].__kwdefaults__ = value.__kwdefaults__
        elif isinstance(value, JITFunction) or type(value).__name__ == "CudaKernel":
            names[name] = stand_in_for(value)
    names.update(replaced)
    return FunctionType(launch.__code__, names)


def noting(launch: Any, launches: list[Any], **replaced: Any) -> FunctionType:
    """`launch`, whose kernels only add themselves to `launches`."""
    return with_stand_ins(launch, lambda kernel: NotedKernel(kernel, launches), **replaced)
