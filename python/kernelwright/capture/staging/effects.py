"""Code that eager may run any number of times is run just once, so it must leave Python's objects as they were."""

import array
import contextlib
import functools
import gc
import io
import itertools
import logging
import operator
import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy
import torch

from kernelwright.capture.frames import MARK, is_library
from kernelwright.capture.staging.terms import Unstageable

# Their state is in no other object.
_OPAQUE = (numpy.ndarray, numpy.random.Generator, numpy.random.RandomState, random.Random, bytearray, array.array)
# A tensor's writes are followed, and what a cache, a log or a stream holds decides no result.
_LEFT = (str, int, float, CodeType, torch.Tensor, type(functools.cache(int)), logging.Filterer, io.IOBase)
# Methods that run without being named, and that may well change something.
_UNNAMED = ("forward", "__call__", "__next__", "__iter__", "__getitem__", "__setitem__", "__enter__", "__exit__")
_HOOKS = [name for name in vars(torch.nn.Module()) if "hook" in name]


def names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for it in code.co_consts if isinstance(it, CodeType) for name in names_in(it))]


def _is_users(module: Any) -> bool:
    return not is_library(module) and str(module).partition(".")[0] not in (*sys.stdlib_module_names, "numpy")


def _state(value: Any) -> Any:
    """Of something opaque, or how far an iterator has got."""
    if isinstance(value, _OPAQUE):
        return pickle.dumps(value)
    if isinstance(value, GeneratorType):
        return value.gi_frame and value.gi_frame.f_lasti
    return repr(value) if isinstance(value, itertools.count) else operator.length_hint(value)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [*dict.keys(value), *value, *dict.values(value), *([] if type(value) is dict else _referents(value))]
    if isinstance(value, FunctionType):
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value)]
    return _referents(value)


def _referents(value: Any) -> list[Any]:
    with contextlib.suppress(AttributeError):
        object.__getattribute__(value, "__dict__")  # which is made when it is first asked for
    return gc.get_referents(value)


class _Reach:
    """What code can get at from some values. Of classes, modules and globals, that is what some of the code names."""

    def __init__(self, values: Iterable[Any], names: Iterable[str]) -> None:
        self.waiting, self.names = list(values), {*names, *_UNNAMED}
        self.seen: dict[int, Any] = {}
        self.parts: list[tuple[Any, list[Any]]] = []
        self.states: list[tuple[Any, Any]] = []
        self.variables: list[tuple[Any, str, Any]] = []
        self.unread: list[tuple[Any, set[str]]] = []
        while self.waiting:
            while self.waiting:
                self.visit(self.waiting.pop())
            for space, unread in self.unread:
                self.read(space, named := unread & self.names)
                unread -= named

    def read(self, space: Any, names: Iterable[str]) -> None:
        found = [(space, name, space.get(name)) for name in names]
        self.waiting += [value for _, _, value in found]
        self.variables += [] if MARK in space else found

    def visit(self, value: Any) -> None:
        kind = type(value)
        if id(value) in self.seen or issubclass(kind, _LEFT) or str(kind.__module__).startswith("kernelwright.capture"):
            return
        self.seen[id(value)] = value
        if issubclass(kind, _OPAQUE):
            self.states.append((value, _state(value)))
        elif kind is itertools.cycle:  # which shows nobody its position
            raise Unstageable("how far an iterator is advanced depends on data")
        elif issubclass(kind, type | ModuleType):
            self.visit_namespace(value)
        elif kind is not FunctionType or _is_users(value.__module__):
            self.states += [(value, _state(value))] if issubclass(kind, Iterator) else []
            self.parts.append((value, parts := _parts(value)))
            self.waiting += parts
            if issubclass(kind, torch.nn.Module):  # most of whose objects would be its empty tables of hooks
                own = object.__getattribute__(value, "__dict__")
                self.seen.update({id(it): it for name in _HOOKS if not (it := own.get(name))})
            if kind is FunctionType:
                self.names.update(names := names_in(value.__code__))
                self.read(value.__globals__, names)
                self.read(value.__builtins__, names if MARK in value.__globals__ else ())

    def visit_namespace(self, value: Any) -> None:
        is_class = isinstance(value, type)
        if _is_users(value.__module__ if is_class else value.__name__):
            space = vars(value)
            self.unread.append((space, set(space)))
            self.waiting += value.__bases__ if is_class else ()

    def is_unchanged(self) -> bool:
        def is_same(old: list[Any], new: list[Any]) -> bool:
            return len(old) == len(new) and all(map(operator.is_, old, new))

        return (
            all(is_same(parts, _parts(value)) for value, parts in self.parts)
            and all(state == _state(value) for value, state in self.states)
            and all(space.get(name) is value for space, name, value in self.variables)
        )


@contextlib.contextmanager
def unchanged(values: Iterable[Any], names: Iterable[str] = ()) -> Iterator[None]:
    """For code that is given those values, and has those names in it."""
    reach = _Reach(values, names)
    yield
    if not reach.is_unchanged():
        raise Unstageable("whether a list, a dict or another object changes depends on data")
