"""Turns the objects in a call into the tuples, lists, dicts, tensors and numbers that an emitted file takes and gives.

An object becomes a dict of its attributes under a marker, a key such as "(object) package.module:Class". What `forward`
changes in its arguments, as a language model does in its cache, comes back beside the result and is written to the
caller's own objects. Both sides number the things that they meet in the same order, and refer to them by that.

This module needs only torch, since a saved file may hold a copy of it.
"""

import collections
import enum
import functools
import itertools
import pkgutil
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

KNOWN_BY_NAME: dict[str, Any] = {}  # also those that cannot be imported
SIZE_OFFSET = 2  # tracing has rules of its own for extents of zero and one
_RECORD_BASES = (object, dict, collections.OrderedDict, types.SimpleNamespace)
_IMMUTABLE_TYPE = 1 << 8
_AS_THEY_ARE = frozenset([types.NoneType, int, float, bool, str, torch.dtype, torch.Size])
_MARKERS = ("(object) ", "(tuple) ", "(same) ", "(named) ", "(text) ", "(device)", "(size)", "(result)")


@functools.cache
def _known_name(value: Any) -> str:
    if isinstance(value, torch.dtype):
        name = str(value).replace(".", ":")
    elif isinstance(value, enum.Enum):
        name = f"{_known_name(type(value))}.{value.name}"
    else:
        name = f"{value.__module__}:{value.__qualname__}"
    known = [key for key, other in KNOWN_BY_NAME.items() if other is value]
    while not known and KNOWN_BY_NAME.setdefault(name, value) is not value:
        name += "+"
    return known[0] if known else name


def _by_known_name(name: str) -> Any:
    return KNOWN_BY_NAME[name] if name in KNOWN_BY_NAME else KNOWN_BY_NAME.setdefault(name, pkgutil.resolve_name(name))


@functools.cache
def _is_record_class(kind: type) -> bool:
    """Whether its attributes and items are all that there is to an instance."""
    own = [it for it in kind.__mro__ if it not in _RECORD_BASES]
    is_python = all(not it.__flags__ & _IMMUTABLE_TYPE and "__new__" not in vars(it) for it in own)
    return is_python and kind is not object and not issubclass(kind, torch.nn.Module | functools.partial)


@functools.lru_cache(1024)
def _roles_of(kinds: tuple[type, ...], is_result: bool) -> tuple[tuple[Any, ...], list[bool], list[bool]]:
    """For items of these classes: what that says of a form, whose values are part of it, and which need encoding."""
    settings = (types.NoneType, bool) if is_result else (types.NoneType, bool, str, torch.dtype, torch.Size)
    roles = tuple(kind if kind in (int, float, torch.SymInt) else kind in settings for kind in kinds)
    return roles, [role is True for role in roles], [role is False for role in roles]


def _attributes_in(record: Any) -> dict[str, Any]:
    if not getattr(type(record), "__slots__", None):
        return getattr(record, "__dict__", {})
    state: Any = object.__getstate__(record)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}


def _parts_of(holder: Any) -> list[Any]:
    """Its attributes, items or both."""
    if type(holder) in (list, dict):
        return [holder]
    return [_attributes_in(holder), *([dict(holder.items())] if isinstance(holder, dict) else [])]


def _refill(holder: Any, parts: list[Any]) -> None:
    if type(holder) is list:
        holder[:] = parts[0]
        return
    if type(holder) is not dict:
        for name in _attributes_in(holder).keys() - parts[0].keys():
            object.__delattr__(holder, name)
        for name, value in parts[0].items():
            object.__setattr__(holder, name, value)
    if isinstance(holder, dict):
        base: Any = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
        base.clear(holder)
        for key, value in parts[-1].items():
            base.__setitem__(holder, key, value)


class PlainValues:
    """One side of one call. `device` is where its tensors are."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.met: list[Any] = []
        self.numbers: dict[int, int] = {}
        self.form: list[Any] = []  # all that was encoded but sizes and numbers
        self.has_markers = False
        self.is_result = False  # then nothing but tensors and numbers may be left as it is

    def _meet(self, value: Any) -> Any:
        self.numbers.setdefault(id(value), len(self.met))
        self.met.append(value)
        return value

    def _marked(self, marker: str, content: Any = None) -> dict[str, Any]:
        self.has_markers = True
        self.form.append(marker)
        return {marker: content}

    def encoded(self, value: Any, is_in_object: bool = False) -> Any:
        kind: Any = type(value)
        if kind is torch.Tensor and id(value) not in self.numbers:
            self.form += (value.dtype, value.dim(), value.device)
            self.numbers[id(value)] = len(self.met)
            self.met.append(value)
            return value
        if kind is torch.device and value == self.device:
            return self._marked("(device)")
        if kind is int or kind is float or kind is torch.SymInt:
            self.form.append(kind)
            return value
        if value is None or kind is bool or (not self.is_result and kind in (str, torch.dtype, torch.Size)):
            self.form.append(value)
            return value
        is_tensor = isinstance(value, torch.Tensor)
        if id(value) in self.numbers and (is_in_object or not is_tensor):
            return self._marked(f"(same) {self.numbers[id(value)]}")
        if is_tensor:
            self.form += (value.dtype, value.dim(), value.device)
            return self._meet(value)
        if isinstance(value, tuple):
            self.form += (tuple, len(value))
            items = tuple(self.encoded(item, is_in_object) for item in value)
            return items if kind is tuple else self._marked(f"(tuple) {_known_name(kind)}", items)
        if kind is list or kind is dict:
            return self._encoded_parts(self._meet(value), is_in_object)[0]
        if _is_record_class(kind):
            return self._marked(f"(object) {_known_name(kind)}", self._encoded_parts(self._meet(value), True))
        return self._encoded_whole(value)

    def _encoded_parts(self, holder: Any, is_in_object: bool) -> list[Any]:
        if type(holder) is list:
            self.form += (list, len(holder))
            return [[self.encoded(item, is_in_object) for item in holder]]
        return [self._encoded_items(part, is_in_object) for part in _parts_of(holder)]

    def _encoded_items(self, part: dict[Any, Any], is_in_object: bool) -> dict[Any, Any]:
        """Most of an object's attributes stay as they are, and a cache has hundreds."""
        plain, values = dict(part), part.values()
        kinds, are_settings, are_nested = _roles_of(tuple(map(type, values)), self.is_result)
        self.form += (*part, kinds, *itertools.compress(values, are_settings))
        for key in itertools.compress(part, are_nested):
            plain[key] = self.encoded(part[key], is_in_object)
        return plain

    def _encoded_whole(self, value: Any) -> Any:
        if isinstance(value, torch.device) and value in (self.device, torch.device(self.device.type)):
            return self._marked("(device)")
        if not self.is_result:
            self.form.append(value if isinstance(value, type | enum.Enum | torch.device) else type(value).__name__)
            return self._meet(value)
        if isinstance(value, str):
            return self._marked(f"(text) {value}")
        if isinstance(value, torch.dtype | enum.Enum | type) or (
            isinstance(value, types.FunctionType) and value.__closure__ is None
        ):
            return self._marked(f"(named) {_known_name(value)}")
        raise TypeError(f"forward hands out a {type(value).__name__}, which is not made of tensors and numbers")

    def decoded(self, plain: Any) -> Any:
        kind = type(plain)
        if kind in _AS_THEY_ARE:
            return plain
        if kind is tuple:
            return tuple(map(self.decoded, plain))
        if kind is dict and isinstance(marker := next(iter(plain), None), str) and marker.startswith(_MARKERS):
            return self._unmarked(marker, plain[marker])
        if kind is list or kind is dict:
            return self._filled(self._meet(kind()), [plain])
        return self._meet(plain)

    def _filled(self, holder: Any, parts: list[Any]) -> Any:
        filling = [
            list(map(self.decoded, part)) if type(part) is list else {key: self.decoded(it) for key, it in part.items()}
            for part in parts
        ]
        _refill(holder, filling)
        return holder

    def _unmarked(self, marker: str, content: Any) -> Any:
        word, _, name = marker.partition(" ")
        if word == "(object)":
            kind = _by_known_name(name)
            return self._filled(self._meet(kind.__new__(kind)), content)
        if word == "(tuple)":
            kind, items = _by_known_name(name), self.decoded(content)
            return kind._make(items) if hasattr(kind, "_make") else kind(items)
        if word == "(result)":
            result = self.decoded(content[0])
            for number, parts in content[1].items():
                self._filled(self.met[number], parts)
            return result
        if word == "(size)":
            assert content.shape[0] >= SIZE_OFFSET
            return content.shape[0] - SIZE_OFFSET
        if word == "(same)":
            return self.met[int(name)]
        return self.device if word == "(device)" else name if word == "(text)" else _by_known_name(name)


def _flat_parts(holder: Any) -> list[Any]:
    return [it for part in _parts_of(holder) for it in ([*part, *part.values()] if type(part) is dict else part)]


def _tensors_in(plain: Any) -> Iterator[torch.Tensor]:
    if isinstance(plain, torch.Tensor):
        yield plain
    for item in plain.values() if type(plain) is dict else plain if type(plain) in (list, tuple) else ():
        yield from _tensors_in(item)


def call_with_objects(function: Callable[..., Any], plain: Sequence[Any], findings: set[str]) -> Any:
    """The other side of a call that has been encoded.

    `findings` gets "markers" if the result has any, "growth" if a tensor in an argument has given way to one of
    another shape, and "filling" if an argument has got a tensor where it had none.
    """
    values = PlainValues(next((tensor.device for tensor in _tensors_in(plain)), torch.device("cpu")))
    arguments = list(map(values.decoded, plain))
    holders = {
        number: (it, _flat_parts(it))
        for number, it in enumerate(values.met)
        if type(it) in (list, dict) or _is_record_class(it.__class__)
    }
    result = function(*arguments)
    values.is_result = True
    encoded, changes = values.encoded(result), {}
    for number, (holder, before) in holders.items():
        after = _flat_parts(holder)
        changed = [(old, new) for old, new in zip(before, after, strict=False) if old is not new]
        if changed or len(before) != len(after):
            changes[number] = values._encoded_parts(holder, True)
        if any(all(map(torch.is_tensor, pair)) and str(pair[0].shape) != str(pair[1].shape) for pair in changed):
            findings.add("growth")
        if any(torch.is_tensor(new) and not torch.is_tensor(old) for old, new in changed):
            findings.add("filling")
    findings.update(["markers"] if values.has_markers or changes else [])
    return {"(result)": (encoded, changes)} if changes else encoded


def size_marker(number: int, device: torch.device) -> dict[str, torch.Tensor]:
    """A whole number that varies from call to call, as the length of an empty tensor."""
    return {"(size)": torch.empty((max(number + SIZE_OFFSET, 0), 0), dtype=torch.bool, device=device)}


def with_size_markers(plain: Any, paths: Sequence[Sequence[Any]], device: torch.device) -> Any:
    """A copy with a `size_marker` for the number at the end of each path of keys."""
    if not paths:
        return plain
    if not paths[0]:
        return size_marker(plain, device)
    by_key = collections.defaultdict(list)
    for key, *rest in paths:
        by_key[key].append(rest)
    if type(plain) is dict:
        return {**plain, **{key: with_size_markers(plain[key], rest, device) for key, rest in by_key.items()}}
    return type(plain)(with_size_markers(item, by_key.get(i, ()), device) for i, item in enumerate(plain))
