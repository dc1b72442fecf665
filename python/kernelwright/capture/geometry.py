"""Reads a traced tensor's strides at the example's sizes, which records no condition on run-time ones."""

from collections.abc import Sequence
from typing import Any

import torch

from kernelwright.compat.torch.symbols import example_of
from kernelwright.compat.torch.tensors import storage_id


def at_example(numbers: Sequence[Any]) -> list[Any]:
    """None for one that depends on data."""
    return [number if isinstance(number, int) else example_of(number) for number in numbers]


def has_strides(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and None not in at_example([*tensor.shape, *tensor.stride()])


def is_fixed(tensor: torch.Tensor) -> bool:
    return all(isinstance(number, int) for number in (*tensor.shape, *tensor.stride()))


def _is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    count = 1
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent != 1 and stride != count:
            return 0 in shape
        count *= extent
    return True


def stride_order(tensor: torch.Tensor) -> list[int]:
    """Its axes as they lie in memory, the outermost first."""
    shape, strides = at_example(tensor.shape), at_example(tensor.stride())
    axes = list(range(len(shape)))
    return axes if _is_row_major(shape, strides) else sorted(axes, key=lambda axis: -strides[axis])


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is contiguous with its axes in some order."""
    shape, strides, order = at_example(tensor.shape), at_example(tensor.stride()), stride_order(tensor)
    return _is_row_major([shape[axis] for axis in order], [strides[axis] for axis in order])


def is_expanded(tensor: torch.Tensor) -> bool:
    return any(s == 0 and e > 1 for s, e in zip(at_example(tensor.stride()), at_example(tensor.shape), strict=True))


def is_in_order(order: Sequence[int]) -> bool:
    return list(order) == sorted(order)


def inverse(order: Sequence[int]) -> list[int]:
    return [list(order).index(axis) for axis in range(len(order))]


def permuted(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return tensor if is_in_order(order) else tensor.permute(list(order))


def span_of(tensor: torch.Tensor) -> range:
    """The bytes of its memory from its first element to its last."""
    (first,), shape = at_example([tensor.storage_offset()]), at_example(tensor.shape)
    reach = sum((extent - 1) * stride for extent, stride in zip(shape, at_example(tensor.stride()), strict=True))
    return range(first * tensor.itemsize, (first if 0 in shape else first + reach + 1) * tensor.itemsize)


def covers(outer: range, inner: range) -> bool:
    return not inner or (outer.start <= inner.start and inner.stop <= outer.stop)


def meet(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that share their memory, while they live."""
    return storage_id(tensor) if tensor.layout == torch.strided else id(tensor)
