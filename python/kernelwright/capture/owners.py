"""The objects whose attributes make up a module's state: its layers, and plain objects such as a configuration."""

import enum
import functools
import logging
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from kernelwright.capture.spelling import CaptureError, attribute
from kernelwright.compat.torch.modules import BUILT_IN, DERIVED_IN_RNNS, REGISTRIES

_DEEPEST_OBJECT = 3
_LONGEST_LIST = 1024  # of objects, as the layers of a cache are


@dataclass
class Owner:
    value: Any
    paths: list[str] = field(default_factory=list)  # dotted, and empty for the module itself

    def attributes(self) -> dict[str, Any]:
        """Its own, with a layer's parameters, buffers and layers among them."""
        own = {name: item for name, item in vars(self.value).items() if self.is_state(name)}
        registries = [own.pop(name) for name in REGISTRIES if isinstance(self.value, torch.nn.Module)]
        return functools.reduce(lambda joined, table: {**joined, **table}, registries, own)

    def is_state(self, name: str) -> bool:
        if isinstance(self.value, torch.nn.RNNBase) and name in DERIVED_IN_RNNS:
            return False
        return not (isinstance(self.value, torch.nn.Module) and name in BUILT_IN) and not name.startswith("__")

    def table_of(self, name: str) -> dict[str, Any]:
        """Where the attribute is kept."""
        own = vars(self.value)
        return next((own[table] for table in REGISTRIES if name in own.get(table, ())), own)


def _is_plain_object(value: Any) -> bool:
    others = torch.Tensor | torch.nn.Module | ModuleType | enum.Enum | logging.Logger | dict | list | tuple
    return (
        isinstance(getattr(value, "__dict__", None), dict)
        and not isinstance(value, others | type)
        and not hasattr(value, "__code__")
        and not isinstance(value, functools.partial)
        and not type(value).__module__.startswith("torch")
    )


def owners_of(model: torch.nn.Module) -> list[Owner]:
    """Each once, with all the paths that lead to it from `model`."""
    found: dict[int, Owner] = {}

    def add(path: str, value: Any, depth: int) -> None:
        owner = found.setdefault(id(value), Owner(value))
        owner.paths.append(path)
        for name, item in vars(value).items() if depth < _DEEPEST_OBJECT else ():
            listed = enumerate(item) if type(item) is list and len(item) <= _LONGEST_LIST else ()
            for key, part in [(name, item), *((f"{name}.{i}", it) for i, it in listed)] if owner.is_state(name) else ():
                if _is_plain_object(part):
                    add(f"{path}.{key}".removeprefix("."), part, depth + 1)

    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.jit.ScriptModule):
            raise CaptureError(f"{attribute(model, path)} is TorchScript; use the module that it was made from")
        add(path, module, 0)
    return list(found.values())
