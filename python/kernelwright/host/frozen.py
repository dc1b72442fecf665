"""Keeps what follows from frozen weights."""

from collections.abc import Callable
from typing import Any

import torch

from kernelwright.host.watching import MODULE_WATCHES


class Shelf(dict[Any, "Shelf"]):
    """Its attributes are tensors, and its items the shelves of the module's containers and layers."""

    def __missing__(self, key: Any) -> "Shelf":
        return self.setdefault(key, Shelf())

    def keep(self, /, **tensors: torch.Tensor) -> None:
        vars(self).update(tensors)


def prepared(prepare: Callable[..., None], module: Any, device: torch.device) -> Shelf:
    """What `prepare` has kept, until the module, one of its tensors or the device changes."""
    watch = MODULE_WATCHES[module]
    if watch.prepared[0] != device:
        prepare(module, device, frozen := Shelf())
        watch.prepared = device, frozen
        watch.frozen = [tensor for name, tensor in watch.tensors.items() if name not in watch.overwritten]
        watch.versioned = [tensor for tensor in watch.frozen if not tensor.is_inference()]
        watch.versions = watch.current_versions()
    return watch.prepared[1]
