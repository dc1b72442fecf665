"""Keeps repeated calls from advancing a counter, such as a cache's position, past the end of what it indexes."""

import contextlib
import operator
from collections.abc import Iterable
from typing import Any

import torch

_MOST_ELEMENTS = 4096  # a position for each row of a batch


def _is_counter(value: Any) -> bool:
    is_integer = isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64)
    return is_integer and value.layout == torch.strided and value.numel() <= _MOST_ELEMENTS


class Counters:
    """The small integer tensors among `storages` and the model's buffers of these `names`, with their values now."""

    def __init__(self, model: Any, names: Iterable[str], storages: Iterable[torch.Tensor] = ()) -> None:
        self._model = model
        self._storages = [(it, it.clone()) for it in storages if _is_counter(it)]
        self._buffers = []  # by name, since a forward may put a new tensor in a buffer's place
        for find in map(operator.attrgetter, names):
            with contextlib.suppress(AttributeError):
                self._buffers += [(find, it.clone())] if _is_counter(it := find(model)) else []

    def rewind(self) -> None:
        """Through `data`, so that the next call has no change of a weight to look into."""
        for tensor, start in [*self._storages, *((find(self._model), start) for find, start in self._buffers)]:
            if tensor.shape == start.shape:
                tensor.data.copy_(start)
