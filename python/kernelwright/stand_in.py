"""Copies a module or its inputs to a worker as text, with large tensors replaced by random ones like them.

A module's large tensors also go into a file, and are its own for as long as that lasts.
"""

import base64
import functools
import importlib
import io
import operator
import os
import pickle
import site
import sys
import sysconfig
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from kernelwright import definitions
from kernelwright.compat.torch.fakes import is_faking
from kernelwright.compat.torch.modes import no_function_modes
from kernelwright.compat.torch.modules import original_of
from kernelwright.compat.torch.tensors import is_wrapper, storage_id, taken_apart, wrapper_of

_MOST_COPIED_ELEMENTS = 4096
_MOST_UNUSED = 64  # times a tensor's size: more memory around it than that is not made again
_BESIDE_TORCH = os.path.dirname(torch.__path__[0])  # which may be borrowed from another environment
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), *site.getsitepackages(), _BESIDE_TORCH)


def is_users(module: ModuleType | None) -> bool:
    """Workers can import only what is installed."""
    path = getattr(module, "__file__", None)
    return path is not None and module is not definitions and not path.startswith(_INSTALLED)


def installed_homes(model: torch.nn.Module) -> list[str]:
    """The modules that a worker imports for its layers' classes."""
    names = {kind.__module__ for own in set(map(type, model.modules())) for kind in own.__mro__}
    return sorted(name for name in names if hasattr(home := sys.modules.get(name), "__file__") and not is_users(home))


def _layout(tensor: torch.Tensor, memories: dict[int, int]) -> tuple[Any, ...] | None:
    """Its memory, which views of one tensor have in common, and where it lies in that."""
    if tensor.layout != torch.strided:
        return None
    storage = tensor.untyped_storage()
    number = memories.setdefault(storage_id(tensor), len(memories))
    return (number, tensor.dtype), storage.nbytes() // tensor.itemsize, tensor.stride(), tensor.storage_offset()


def _describe(tensor: torch.Tensor, redraw_floats: bool) -> dict[str, Any]:
    values = tensor.detach()
    description: dict[str, Any] = {"shape": tuple(tensor.shape), "dtype": tensor.dtype}
    description["parameter"] = isinstance(tensor, torch.nn.Parameter)
    description["frozen"] = not tensor.requires_grad
    if values.numel() <= (0 if redraw_floats and values.is_floating_point() else _MOST_COPIED_ELEMENTS):
        return {**description, "values": values.tolist()}
    if not values.is_floating_point():
        return {**description, "range": (int(values.min()), int(values.max()))}
    sample = values.flatten()[:: values.numel() // 2**20 | 1].float().nan_to_num(0, 0, 0)
    spread = float(sample.std(correction=0))
    # A constant example, such as torch.zeros, gives only a shape; and a test on constants would prove nothing.
    if spread == 0 and redraw_floats:
        return {**description, "normal": (0.0, 1.0), "range": (None, 4.0)}
    return {
        **description,
        "normal": (float(sample.mean()), spread),
        "range": (float(sample.min()), float(sample.max())),
    }


def _make(description: dict[str, Any], saved: torch.Tensor | None) -> torch.Tensor:
    shape, dtype = description["shape"], description["dtype"]
    if saved is not None:
        tensor = torch.empty(shape, dtype=dtype).copy_(saved)
    elif "values" in description:
        tensor = torch.tensor(description["values"], dtype=dtype).reshape(shape)
    elif "normal" in description:
        mean, spread = description["normal"]
        tensor = torch.randn(shape).mul_(spread).add_(mean).clamp_(*description["range"]).to(dtype)
    else:
        low, high = description["range"]
        tensor = torch.randint(low, high + 1, shape).to(dtype)
    return tensor


def _laid_out(values: torch.Tensor, layout: tuple[Any, ...], memories: dict[Any, torch.Tensor]) -> torch.Tensor:
    memory, length, strides, offset = layout
    if length == values.numel() and values.stride() == strides and memory not in memories:
        memories[memory] = values.view(-1)
        return values
    if length > _MOST_UNUSED * max(values.numel(), _MOST_COPIED_ELEMENTS):  # as a batch of a data set
        tensor = torch.empty_strided(values.shape, strides, dtype=values.dtype)
    else:
        if memory not in memories:
            memories[memory] = values.flatten().repeat(length // max(values.numel(), 1) + 1)[:length].clone()
        tensor = memories[memory].as_strided(values.shape, strides, offset).detach()
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    tensor[once].copy_(values[once])
    return tensor


def _uncompiled(value: Any) -> Any:
    if isinstance(value, torch.nn.Module) and hasattr(type(value), "_kernelwright"):
        return value._kernelwright.module  # type: ignore[union-attr]
    return original_of(value) if isinstance(value, FunctionType) else value


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, redraw_floats: bool) -> None:
        super().__init__(file)
        self.redraw_floats = redraw_floats
        self.found: definitions.Found = {}
        self.by_value: list[ModuleType] = []
        self.memories: dict[int, int] = {}
        self.tensors: dict[int, tuple[torch.Tensor, int]] = {}

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or is_wrapper(value):
            return None
        _, number = self.tensors.setdefault(id(value), (value, len(self.tensors)))
        return number, {**_describe(value, self.redraw_floats), "layout": _layout(value, self.memories)}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return wrapper_of, taken_apart(value)
        # Capture sees through what has been compiled, by us or by `torch.compile`.
        if (original := _uncompiled(value)) is not value:
            return operator.getitem, ((original,), 0)
        # Such as torch.ops, which cloudpickle does not take for a module.
        if isinstance(value, ModuleType) and type(value) is not ModuleType and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,)
        if isinstance(value, FunctionType) and (key := definitions.key_of(value.__code__)) in definitions.FOUND:
            self.found[key] = definitions.FOUND[key]
        if isinstance(value, type | FunctionType | ModuleType):
            home = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
            if home and is_users(home) and home.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(home)
                self.by_value.append(home)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, saved: dict[int, torch.Tensor]) -> None:
        super().__init__(file)
        self.saved = saved
        self.tensors: dict[int, torch.Tensor] = {}
        self.memories: dict[Any, torch.Tensor] = {}

    def persistent_load(self, reference: Any) -> torch.Tensor:
        number, description = reference
        if number not in self.tensors:
            tensor = _make(description, self.saved.get(number))
            if description.get("layout") and tensor.numel():
                tensor = _laid_out(tensor, description["layout"], self.memories)
            trains = tensor.is_floating_point() and not description.get("frozen")
            self.tensors[number] = torch.nn.Parameter(tensor, trains) if description["parameter"] else tensor
        return self.tensors[number]


def dumps(value: Any, redraw_floats: bool = False, weights_path: str = "") -> str:
    """With `redraw_floats` no float tensor is copied, however small, so that each `loads` gives new values."""
    file = io.BytesIO()
    pickler = _Pickler(file, redraw_floats)
    try:
        pickler.dump(definitions.Accompanied(value, pickler.found))
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    if weights_path:
        large = {number: t.detach() for t, number in pickler.tensors.values() if t.numel() > _MOST_COPIED_ELEMENTS}
        torch.save(large, weights_path)
    return base64.b64encode(file.getvalue()).decode()


@functools.cache
def _mapped(path: str) -> dict[int, torch.Tensor]:
    """A judge draws its inputs many times."""
    return dict(torch.load(path, map_location="cpu", mmap=True))


def loads(text: str, weights_path: str = "") -> Any:
    saved = {}
    if os.access(weights_path, os.R_OK) and not is_faking():
        with no_function_modes():  # which would move them to the device, and out of the mapping
            saved = _mapped(weights_path)
    return _Unpickler(io.BytesIO(base64.b64decode(text)), saved).load()
