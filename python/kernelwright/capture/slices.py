"""The length of a slice along a run-time size.

Where a bound may lie past the end, PyTorch gives the slice an unknown length, as if it came from data. All that follows
from it is then left to the library, and an operator that tests the length cannot be traced at all.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from kernelwright.capture.spelling import CaptureError
from kernelwright.compat.torch.decompositions import around_fake_rule
from kernelwright.compat.torch.symbols import has_met_a_known_size, is_from_data


def _is_open(end: Any) -> bool:
    return end is None or (isinstance(end, int) and end == sys.maxsize)


def _only_trims(start: Any, end: Any) -> bool:
    """As `x[2:-1]` does, whose bounds lie past the ends only if it is empty."""
    skips = start is None or (isinstance(start, int) and start >= 0)
    return skips and (_is_open(end) or (isinstance(end, int) and end < 0))


def _position(bound: Any, extent: Any) -> Any:
    """By Python's rules. Tracing records each comparison as a condition on the sizes."""
    if bound < 0:
        return bound + extent if bound + extent >= 0 else 0
    return bound if bound <= extent else extent


def _sliced(x: torch.Tensor, dim: int, start: Any, end: Any, step: int) -> torch.Tensor:
    shape, strides = list(x.shape), list(x.stride())
    first = 0 if start is None else _position(start, shape[dim])
    last = shape[dim] if _is_open(end) else _position(end, shape[dim])
    offset = x.storage_offset() + first * strides[dim]
    shape[dim] = (last - first + step - 1) // step if last >= first else 0
    strides[dim] *= step
    return x.as_strided(shape, strides, offset)


@contextlib.contextmanager
def known_lengths(of_all: bool) -> Iterator[None]:
    """Inside, the bounds of a slice that only trims, or `of_all`, must stay on the example's side of the ends.

    Raises CaptureError if another slice's length is compared with a known size, as when it is broadcast.
    """
    unknown: list[Any] = []

    def sliced(rule: Any, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
        is_unknown = any(is_from_data(it) for it in (x.size(dim), start, end) if it is not None)
        if step > 0 and not is_unknown and (of_all or _only_trims(start, end)):
            return _sliced(x, dim, start, end, step)
        result = rule(x, dim, start, end, step)
        if not is_unknown and is_from_data(result.size(dim)):
            unknown.append(result.size(dim))
        return result

    with around_fake_rule(torch.ops.aten.slice.Tensor, sliced):
        yield
    if any(map(has_met_a_known_size, unknown)):
        raise CaptureError("the length of a slice must be known")
