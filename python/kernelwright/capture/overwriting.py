"""A tensor keeps its strides when it is overwritten. Tracing gives it its new value's, which later views show."""

from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from kernelwright.capture import geometry
from kernelwright.capture.spelling import CaptureError
from kernelwright.compat.torch.functional import FunctionalTensor, disable_functional_mode, replace_value
from kernelwright.compat.torch.modes import no_function_modes
from kernelwright.compat.torch.tensors import base_of, version_of

_AS_STRIDED = (torch.as_strided, torch.Tensor.as_strided)


def _place_of(tensor: torch.Tensor) -> list[Any]:
    shape, strides = geometry.at_example(tensor.shape), geometry.at_example(tensor.stride())
    offset = geometry.at_example([tensor.storage_offset()])
    return [*offset, *(stride for stride, extent in zip(strides, shape, strict=True) if extent > 1)]


def _version_of(tensor: torch.Tensor) -> int:
    with no_function_modes():
        return version_of(tensor)


def _has_moved(tensor: Any) -> bool:
    value = tensor.from_functional()
    return geometry.at_example(value.shape) == geometry.at_example(tensor.shape) and _place_of(value) != _place_of(
        tensor
    )


class KeepingStrides(TorchFunctionMode):
    """`tracked` are the inputs as `forward` sees them, and `given` as the graph does."""

    def __init__(self, tracked: Sequence[torch.Tensor], given: Sequence[torch.Tensor | None]) -> None:
        super().__init__()
        pairs = zip(tracked, given, strict=True)
        self._inputs = {geometry.storage_of(tensor): (tensor, fake) for tensor, fake in pairs if fake is not None}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = kwargs.get("out", args[0] if args else None)
        if not isinstance(target, FunctionalTensor):
            return func(*args, **kwargs)
        if func in _AS_STRIDED and args and (base := base_of(target)) is not None and base.dtype == target.dtype:
            # Tracing can write through such a view only if it is taken of the base, which addresses the same memory.
            given = {**dict(zip(("size", "stride", "storage_offset"), args[1:], strict=False)), **kwargs}
            offset = target.storage_offset() if given.get("storage_offset") is None else given["storage_offset"]
            return base.as_strided(given["size"], given["stride"], offset)
        version = _version_of(target)
        result = func(*args, **kwargs)
        if _version_of(target) != version and geometry.has_strides(target):
            self._restride(target)
        return result

    def _restride(self, target: torch.Tensor) -> None:
        if geometry.is_expanded(target):
            raise CaptureError("forward overwrites a tensor that is expanded, and so shares its memory with itself")
        whole: Any
        base = base_of(target)
        whole, like = self._inputs.get(geometry.storage_of(target), (target if base is None else base, None))
        if not (_has_moved(target) or _has_moved(whole)) or geometry.is_expanded(whole):
            return
        value = whole.from_functional()
        if like is None and (not geometry.is_dense(whole) or whole.storage_offset() != 0):
            return
        shape, strides = whole.shape, whole.stride()
        # A result that comes from the cache of fake tensors loses its offset.
        with disable_functional_mode(), mock.patch.object(value.fake_mode, "cache_enabled", False):
            like = value.new_empty_strided(shape, strides) if like is None else like
            # It is the one operator that keeps gaps and offsets, and its lowering is just the new value.
            kept = torch.slice_scatter(like, value) if value.dim() else torch.slice_scatter(like[None], value[None])[0]
            replace_value(whole, kept)
