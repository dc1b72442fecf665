"""Finds and replaces the arrays in arguments, and in a model's attributes."""

import copy
import types
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import torch

_CODE = (type, types.FunctionType, types.MethodType, types.ModuleType)
_OPAQUE_PACKAGES = {"functools", "jax", "jaxlib", "numpy", "torch", "enum"}


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | torch.Tensor | jax.ShapeDtypeStruct)


def mapped(value: Any, path: str, change: Callable[[str, Any], Any], parents: tuple[int, ...] = ()) -> Any:
    """A copy with `change(path, leaf)` for each leaf. A leaf's path is Python for it: `self.layers[0]["w"]`."""
    if id(value) in parents:
        return value
    parents = (*parents, id(value))
    if isinstance(value, dict):
        twin = copy.copy(value)
        twin.update({key: mapped(item, f"{path}[{key!r}]", change, parents) for key, item in value.items()})
        return twin
    if isinstance(value, list | tuple):
        items = [mapped(item, f"{path}[{index}]", change, parents) for index, item in enumerate(value)]
        return getattr(type(value), "_make", type(value))(items)
    is_opaque = isinstance(value, _CODE) or type(value).__module__.partition(".")[0] in _OPAQUE_PACKAGES
    if is_array(value) or is_opaque or not hasattr(value, "__dict__"):
        return change(path, value)
    twin = copy.copy(value)
    if twin is not value:
        vars(twin).update({name: mapped(item, f"{path}.{name}", change, parents) for name, item in vars(value).items()})
    return twin


def leaves_of(value: Any, path: str = "") -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    mapped(value, path, lambda *leaf: found.append(leaf))
    return found


def arrays_in(value: Any) -> list[Any]:
    return [leaf for _, leaf in leaves_of(value) if is_array(leaf)]


def with_arrays(value: Any, arrays: Iterable[Any]) -> Any:
    remaining = iter(arrays)
    return mapped(value, "", lambda _, leaf: next(remaining) if is_array(leaf) else leaf)
