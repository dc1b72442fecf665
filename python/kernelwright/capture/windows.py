"""Tracing undoes a write through `unfold` with that operator's gradient, which zeroes what no window covers."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from kernelwright.capture import geometry
from kernelwright.capture.spelling import CaptureError
from kernelwright.compat.torch.modes import no_function_modes
from kernelwright.compat.torch.tensors import version_of
from kernelwright.compat.torch.trees import tree_leaves


def _strided_in(values: Any) -> list[torch.Tensor]:
    return [it for it in tree_leaves(values) if isinstance(it, torch.Tensor) and geometry.has_strides(it)]


def may_skip_elements(windows: torch.Tensor, tensor: torch.Tensor) -> bool:
    covered, elements = windows.numel(), tensor.numel()
    return not (isinstance(covered, int) and isinstance(elements, int)) or covered < elements


class WatchingWindows(TorchFunctionMode):
    """Refuses a write through such windows, or through any view of them."""

    def __init__(self) -> None:
        super().__init__()
        self._partial = WeakTensorKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        unfolds = getattr(func, "__name__", "").partition(".")[0] == "unfold"
        if not unfolds and not self._partial:
            return func(*args, **kwargs)
        with no_function_modes():
            targets = _strided_in(kwargs.get("out", args[0] if args else kwargs.get("input")))
            versions = [(it, version_of(it)) for it in targets if it in self._partial]
        result = func(*args, **kwargs)
        with no_function_modes():
            if any(version_of(it) != version for it, version in versions):
                raise CaptureError("forward writes through unfold, whose windows skip elements; assign to a slice")
            for target in targets:
                for view in _strided_in(result):
                    is_view = geometry.storage_of(view) == geometry.storage_of(target)
                    if is_view and (target in self._partial or (unfolds and may_skip_elements(view, target))):
                        self._partial[view] = True
        return result
