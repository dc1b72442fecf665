"""The variables outside a live module that its own code can read: globals, closures, and what those hold.

An emitted file has their values in it and cannot see them, so whoever calls the file must look whether they still hold.
"""

import functools
import hashlib
import inspect
import io
import operator
import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from kernelwright import _core
from kernelwright.capture.frames import is_library
from kernelwright.live_function import Function, instructions_in
from kernelwright.stand_in import is_users

_SCALARS = (bool, int, float, complex, str, bytes, type(None), torch.dtype)
_ABSENT = object()


class _Variable(NamedTuple):
    name: str
    read: Callable[[], Any]
    restore: Callable[[], Any] = lambda: None
    is_of_class: bool = False


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, _SCALARS) and old == new)


def _is_own(home: Any) -> bool:
    """Whether the user has written the Python module of that name."""
    return not is_library(home) and (home == "__main__" or home not in sys.modules or is_users(sys.modules[home]))


def _is_fixed(value: Any) -> bool:
    """A library's code, which nobody is expected to replace."""
    if isinstance(value, FunctionType):
        return not _is_own(getattr(inspect.unwrap(value), "__module__", value.__module__))
    if isinstance(value, type | ModuleType):
        return not _is_own(value.__module__ if isinstance(value, type) else value.__name__)
    return inspect.isbuiltin(value)


def _cell_value(cell: CellType) -> Any:
    return _ABSENT if cell == CellType() else cell.cell_contents


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(items)


class _Search:
    """From `forward`. Of an object's attributes, it takes those that some code which it has met names."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.variables: list[_Variable] = []
        self.iterators: list[str] = []
        self.contents: list[tuple[str, str]] = []  # by which another process can tell whether it has the same
        self.assigned: set[str] = set()
        self.names = {"forward", "__call__"}
        self.entries: set[tuple[int, str]] = set()
        self.owners: list[tuple[str, Any]] = []
        self.attributes, layers = vars(module), list(module.modules())
        self.seen: dict[int, Any] = {id(it): it for it in layers}
        self.layer_classes = {base for kind in set(map(type, layers)) for base in kind.__mro__}
        # A Function has its variables for attributes.
        held = [it for layer in layers if not isinstance(layer, Function) for it in vars(layer).values()]
        starts: list[Any] = [*dict.fromkeys(map(type, layers)), *(it for it in held if isinstance(it, FunctionType))]
        self.waiting: list[tuple[str, Any]] = [(it.__name__, it) for it in starts]
        while self.waiting:
            while self.waiting:
                self.visit(*self.waiting.pop())
            for label, owner in self.owners:
                for name in sorted(self.names & vars(owner).keys()):
                    self.add_entry(f"{label}.{name}", vars(owner), name, owner)

    def add_entry(self, label: str, table: Any, key: str, owner: Any = None) -> None:
        """A class's `table` can be changed only through the class, its `owner`."""
        if (place := (id(table if owner is None else owner), key)) in self.entries:
            return
        self.entries.add(place)
        value = table.get(key, _ABSENT)

        def restore() -> None:
            if isinstance(owner, type):
                setattr(owner, key, value)
            elif value is _ABSENT:
                del table[key]
            else:
                table[key] = value

        self.waiting.append((label, value))
        is_of_class = isinstance(owner, type)
        # Left out, so that a call to most modules has nothing to look at.
        is_layers_method = is_of_class and owner in self.layer_classes and hasattr(value, "__get__")
        if not _is_fixed(value) and not is_layers_method:
            self.variables.append(_Variable(label, functools.partial(table.get, key, _ABSENT), restore, is_of_class))

    def visit(self, label: str, value: Any) -> None:
        if isinstance(value, _SCALARS):
            return self.contents.append((label, repr(value)))
        if id(value) in self.seen or _is_fixed(value):
            return
        self.seen[id(value)] = value
        if isinstance(value, FunctionType):
            self.visit_function(value)
        elif isinstance(value, staticmethod | classmethod | MethodType):
            self.waiting += [(label, value.__func__), (label, getattr(value, "__self__", None))]
        elif isinstance(value, property):
            self.waiting.append((label, value.fget))
        elif isinstance(value, functools.partial):
            self.waiting += [(label, it) for it in (value.func, *value.args, *value.keywords.values())]
        elif isinstance(value, torch.Tensor | np.ndarray | np.generic):
            self.visit_array(label, value)
        elif isinstance(value, list | dict | set | deque | tuple):
            self.visit_container(label, value)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterators.append(label)
        elif isinstance(value, type | ModuleType):
            self.owners.append((value.__name__, value))
            self.waiting += [(label, it) for it in getattr(value, "__bases__", ())]
        else:
            self.owners += [(label, value)] if hasattr(value, "__dict__") else []
            self.waiting.append((label, type(value)))
            # What `compile` returns has the module's own attributes, whose tensors are the file's inputs.
            if isinstance(value, torch.nn.Module) and vars(value) is not self.attributes:
                parts = (*value.children(), *value.parameters(recurse=False), *value.buffers(recurse=False))
                self.waiting += [(label, it) for it in parts]

    def visit_function(self, function: FunctionType) -> None:
        if function is not (inner := inspect.unwrap(function)) and not _is_own(function.__globals__.get("__name__")):
            return self.waiting.append((function.__name__, inner))
        for it in instructions_in(function.__code__):
            if it.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "LOAD_SUPER_ATTR"):
                self.names.add(it.argval)
                self.assigned.update([it.argval] if it.opname == "STORE_ATTR" else [])
            elif it.opname == "STORE_GLOBAL" or (it.opname == "LOAD_GLOBAL" and it.argval in function.__globals__):
                self.add_entry(it.argval, function.__globals__, it.argval)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self.waiting.append((name, value := _cell_value(cell)))
            if name != "__class__" and value is not _ABSENT and not _is_fixed(value):
                restore = functools.partial(setattr, cell, "cell_contents", value)
                self.variables.append(_Variable(name, functools.partial(getattr, cell, "cell_contents", None), restore))

    def visit_array(self, label: str, array: Any) -> None:
        if not torch.is_tensor(array):
            restore = functools.partial(np.copyto, array, array.copy())
            variable = _Variable(label, array.tobytes, restore)
        elif array.is_inference():  # which counts no versions
            variable = _Variable(label, lambda: pickle.dumps(array.tolist()))
        else:
            variable = _Variable(label, functools.partial(getattr, array, "_version"))
        self.variables.append(variable)
        self.contents.append((label, repr((os.getpid(), id(array), hash(variable.read())))))

    def visit_container(self, label: str, container: Any) -> None:
        def items() -> list[Any]:
            return [*container, *container.values()] if isinstance(container, dict) else list(container)

        def is_as_it_was() -> bool:
            now = items()
            return len(now) == len(held) and (all(map(operator.is_, held, now)) or all(map(_is_same, held, now)))

        held = items()
        self.waiting += [(label, it) for it in held]
        if not isinstance(container, tuple):
            restore = functools.partial(_refill, container, dict(container) if isinstance(container, dict) else held)
            self.variables.append(_Variable(label, is_as_it_was, restore))


class OuterVariables:
    """As they are when it is made."""

    def __init__(self, module: torch.nn.Module) -> None:
        search = _Search(module)
        self._variables, self.iterators = search.variables, search.iterators
        self.digest = hashlib.sha256(repr(search.contents).encode()).hexdigest()
        of_classes = {it.name.rpartition(".")[2] for it in self._variables if it.is_of_class}
        self.may_assign_to_a_class = not of_classes.isdisjoint(search.assigned)
        self.any = bool(self._variables)
        self._reads = [it.read for it in self._variables]
        self._values = [read() for read in self._reads]

    def _changed(self) -> list[_Variable]:
        return [it for it, value in zip(self._variables, self._values, strict=True) if not _is_same(value, it.read())]

    def hold(self) -> bool:
        return all(map(operator.is_, map(operator.call, self._reads), self._values)) or not self._changed()

    def undo_changes(self) -> list[str]:
        """Gives the names of those that had changed. Dynamo follows such a change, unless it is to a class."""
        changed = self._changed()
        for variable in changed:
            variable.restore()
        if name := next((it.name for it in changed if it.is_of_class), None):
            raise _core.UserError(f"forward assigns to {name}; keep such state in a module's buffer")
        return [it.name for it in changed]
