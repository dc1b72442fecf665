"""Hands a file's recorded list of launches to the native launcher, which calls the driver with no Python in between."""

import ctypes
import functools
import struct
from typing import Any

import torch

from kernelwright import _core
from kernelwright.compat.torch.cuda import launch_functions
from kernelwright.compat.triton.launch_form import launch_form

_DRIVER = ("cuLaunchKernelEx", "cuTensorMapReplaceAddress", "cuCtxGetCurrent", "cuCtxSetCurrent")
_ANY_ADDRESS = 1 << 20  # for a tensor map, until a call gives it the real one
_FORMATS = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q"}
Argument = tuple[bytes, int, int]  # and which of the call's tensors it points into, if any, and how far


@functools.cache
def driver_for(device: int) -> tuple[list[int], int]:
    """The addresses of its functions, and PyTorch's context."""
    from cuda.bindings import driver

    from kernelwright.cuda_launch import cuda_result

    library = ctypes.CDLL("libcuda.so.1")
    addresses = [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _DRIVER]
    return addresses, int(cuda_result(driver.cuDevicePrimaryCtxRetain(device)))


def _pointer(record: Any, tensor: torch.Tensor) -> Argument:
    number, offset = record.addresses[id(tensor)]
    return (struct.pack("Q", offset), -1, 0) if number is None else (b"", number, offset)


def _of_template(record: Any, argument: Any) -> Argument:
    from kernelwright.cuda_launch import CudaTiles, argument_bytes

    if isinstance(argument, torch.Tensor):
        return _pointer(record, argument)
    if not isinstance(argument, tuple):
        return argument_bytes(argument), -1, 0
    tiles = CudaTiles(*argument)  # the file has a class of its own
    number, offset = record.addresses[id(tiles.tensor)]
    if number is None:
        return argument_bytes(tiles, lambda _: offset), -1, 0
    return argument_bytes(tiles, lambda _: _ANY_ADDRESS), number, offset + tiles.start * tiles.tensor.itemsize


def _packed(record: Any, kernel: Any, grid: Any, arguments: Any) -> tuple[Any, ...] | None:
    if hasattr(kernel, "bound"):
        _, function = kernel.loaded[record.device]
        values = [_of_template(record, it) for it in arguments]
        return int(function), (grid, 1, 1), kernel.threads, kernel.shared_bytes, False, values
    if (form := launch_form(kernel)) is None:
        return None
    given = [(kind, it) for kind, it in zip(form.types, arguments, strict=True) if kind != "constexpr"]
    if not all(kind in _FORMATS or isinstance(it, torch.Tensor) for kind, it in given):
        return None
    values = [
        (struct.pack(_FORMATS[kind], it), -1, 0) if kind in _FORMATS else _pointer(record, it) for kind, it in given
    ]
    values += [(b"", -1, 0)] * form.null_pointers
    return kernel.function, grid, form.threads, form.shared_bytes, form.overlaps, values


def launcher_for(record: Any, allocations: list[Any]) -> _core.Launcher | None:
    """Of a `LaunchList` that has run. None if a kernel needs Triton's own launcher."""
    launches = [_packed(record, *launch) for launch in record.launches]
    if None in launches:
        return None
    return _core.Launcher(*driver_for(record.device), launches, launch_functions(), record, tuple(allocations))
