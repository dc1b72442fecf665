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


def numbers_in(model: Any) -> list[tuple[dict[str, Any], str, int]]:
    """Each attribute that is a Python integer: its module's attributes, its name and its value."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else []
    return [(vars(it), name, value) for it in modules for name, value in vars(it).items() if type(value) is int]


class Counters:
    """The small integer tensors among `storages` and the model's buffers of these `names`, with their values now.

    With `counts`, which is for a task that changes a Python integer, all such attributes and buffers of the model.
    """

    def __init__(
        self, model: Any, names: Iterable[str], storages: Iterable[torch.Tensor] = (), counts: bool = False
    ) -> None:
        self._model = model
        self._storages = [(it, it.clone()) for it in storages if _is_counter(it)]
        self._numbers = numbers_in(model) if counts else []
        self._buffers = []  # by name, since a forward may put a new tensor in a buffer's place
        every = dict(model.named_buffers()) if counts and isinstance(model, torch.nn.Module) else {}
        for find in map(operator.attrgetter, {*names, *every}):
            with contextlib.suppress(AttributeError):
                self._buffers += [(find, it.clone())] if _is_counter(it := find(model)) else []

    def rewind(self) -> None:
        """Through `data`, so that the next call has no change of a weight to look into."""
        for attributes, name, value in self._numbers:
            if attributes.get(name) is not value:
                attributes[name] = value
        for tensor, start in [*self._storages, *((find(self._model), start) for find, start in self._buffers)]:
            if tensor.shape == start.shape:
                tensor.data.copy_(start)
