"""Tracing does not see a tensor's `.data`: it misses changes made through it, or crashes on them."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelwright.capture.spelling import CaptureError

_DATA: Any = torch.Tensor.data


class FollowingData(TorchFunctionMode):
    """Reads `.data` as `detach()`, and refuses to give a tensor other memory."""

    def __init__(self) -> None:
        super().__init__()
        self._read: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _DATA.__get__:
            self._read.append((args[0], args[0].detach()))
            return self._read[-1][1]
        if func != _DATA.__set__:
            return func(*args, **(kwargs or {}))
        # `x.data += y` ends by assigning what it read.
        tensor, data = args
        is_own = any(owner is tensor and alias is data for owner, alias in self._read)
        if not is_own or (data.shape, data.stride()) != (tensor.shape, tensor.stride()):
            raise CaptureError("forward assigns a tensor's .data; use the new tensor itself, or copy_ it in")
        return None
