"""Where tensors lie in memory: their strides, and what they share."""

import functools
import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch


class LayoutError(ValueError):
    """Tensors lie in memory in another way than the example's did, and the caller would see the difference."""


def check_layout(name: str, tensor: torch.Tensor, holds: bool, built_for: str) -> None:
    if not holds:
        raise LayoutError(
            f"these kernels were built for {name} {built_for}, and it has strides {tensor.stride()} and offset "
            f"{tensor.storage_offset()}. The results or their strides depend on that: compile them for such an example"
        )


def check_order(name: str, tensor: torch.Tensor, order: list[int]) -> None:
    """It may have gaps, as a slice does."""
    if not tensor.is_contiguous() or order != sorted(order):
        strides = [tensor.stride(axis) for axis in order if tensor.shape[axis] > 1]
        is_ordered = all(outer > inner for outer, inner in zip(strides, [*strides[1:], 0], strict=False))
        check_layout(name, tensor, is_ordered, f"with its axes in the order {order} in memory")


def laid_out(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """The tensor without gaps, at the start of its memory, and with its axes in this order there."""
    if tensor.is_contiguous() and not tensor.storage_offset() and order == sorted(order):
        return tensor
    ordered = tensor.permute(order).contiguous()
    return (ordered.clone() if ordered.storage_offset() else ordered).movedim(list(range(len(order))), order)


def check_unexpanded(name: str, tensor: torch.Tensor) -> None:
    if 0 in tensor.stride():
        repeats = any(stride == 0 and extent > 1 for stride, extent in zip(tensor.stride(), tensor.shape, strict=True))
        check_layout(name, tensor, not repeats, "that is not expanded")


def laid_out_like(argument: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """An elementwise result, with the strides that eager takes from its first operand."""
    if result.stride() == argument.stride():
        return result
    wanted = torch.empty_like(argument, dtype=result.dtype)
    return result if result.stride() == wanted.stride() else wanted.copy_(result)


def strided_view(tensor: torch.Tensor, shape: Any, strides: Any, skipped: int, dtype: Any = None) -> torch.Tensor:
    """Of its memory, from `skipped` bytes after its own start, which may lie outside it."""
    view = tensor.new_empty(0, dtype=dtype)
    offset = (tensor.storage_offset() * tensor.itemsize + skipped) // view.itemsize
    return view.set_(tensor.untyped_storage(), offset, shape, strides)


def memory_under(names: str, length: int, *members: tuple[torch.Tensor, tuple[int, ...], int]) -> torch.Tensor:
    """The flat memory that holds these tensors, each of which must have the given strides and offset in it."""
    first, _, skipped = members[0]
    start, storage = first.storage_offset() - skipped, first.untyped_storage()
    is_held = all(
        tensor.untyped_storage() is storage and tensor.stride() == strides and tensor.storage_offset() == start + offset
        for tensor, strides, offset in members
    )
    if not is_held or start < 0 or (start + length) * first.itemsize > storage.nbytes():
        raise LayoutError(f"these kernels were built for {names} lying as the example did: compile them for this one")
    return first.as_strided((length,), (1,), start)


def check_order_is_free() -> None:
    """Like PyTorch's own operators that have no deterministic form."""
    if torch.are_deterministic_algorithms_enabled():
        message = "these kernels scatter in no fixed order: compile them with deterministic algorithms turned on"
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise LayoutError(message)
        warnings.warn(message, stacklevel=2)


def byte_layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Its offset, shape and strides as an array of bytes."""
    width = tensor.itemsize
    return tensor.storage_offset() * width, (*tensor.shape, width), (*(s * width for s in tensor.stride()), 1)


def is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or (a.untyped_storage() is b.untyped_storage() and byte_layout(a) == byte_layout(b))


def check_same(names: str, a: torch.Tensor, b: torch.Tensor) -> None:
    if not is_same_view(a, b):
        raise LayoutError(f"these kernels were built for {names} being one tensor: compile them for such an example")


@functools.lru_cache(256)
def layouts_meet(*layouts: tuple[Any, ...]) -> bool:
    """NumPy tells this exactly, also of interleaved slices, and reads no memory for it."""
    import numpy

    interfaces = (
        {"data": (offset + 1, True), "shape": shape, "strides": strides, "typestr": "|u1", "version": 3}
        for offset, shape, strides in layouts
    )
    first, second = (numpy.asarray(SimpleNamespace(__array_interface__=it)) for it in interfaces)
    return numpy.shares_memory(first, second)


def memory_overlaps(a: torch.Tensor, b: torch.Tensor) -> bool:
    is_dense = a.layout == b.layout == torch.strided
    return is_dense and a.untyped_storage() is b.untyped_storage() and layouts_meet(byte_layout(a), byte_layout(b))


def check_apart(overwritten: Mapping[str, torch.Tensor], others: Mapping[str, torch.Tensor]) -> None:
    """Kernels read all their inputs before any is overwritten, which only tensors that lie apart cannot tell."""
    by_storage: dict[Any, list[tuple[str, torch.Tensor]]] = {}
    for name, tensor in (*overwritten.items(), *others.items()):
        if tensor.layout == torch.strided:
            by_storage.setdefault(tensor.untyped_storage(), []).append((name, tensor))
    if len(by_storage) == len(overwritten) + len(others):
        return
    for name, tensor in overwritten.items():
        for other_name, other in by_storage.get(tensor.untyped_storage(), ()):
            if other_name != name and memory_overlaps(tensor, other):
                raise LayoutError(
                    f"forward overwrites {name}, which shares its memory with {other_name}, "
                    "and these kernels were built for tensors that lie apart"
                )
