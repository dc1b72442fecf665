"""Keeps an object's encoding from call to call while nothing in it changes: a cache has hundreds of parts."""

import contextlib
import itertools
import operator
import weakref
from typing import Any

import torch

from kernelwright import _core
from kernelwright.plain_values import PlainValues

_KNOWN: dict[int, "Encoding"] = {}  # by the object's id, while it lives


def _is_simple_record(value: Any) -> bool:
    if type(getattr(value, "__dict__", None)) is not dict or callable(value) or isinstance(value, dict | list):
        return False
    return not any(vars(it).get("__slots__") for it in type(value).__mro__)  # an abstract class has empty ones


class Encoding:
    """What encoding one argument added to a call's values. It does not keep the argument alive."""

    def __init__(self, values: PlainValues, value: Any) -> None:
        self.device, self.first, start = values.device, len(values.met), len(values.form)
        self.plain = values.encoded(value)
        self.form, self.inner = values.form[start:], values.met[self.first + 1 :]
        self.whole_form = frozenset([tuple(self.form)])  # which keeps its hash
        values.form[start:] = [self.whole_form]

    def keep(self, value: Any) -> None:
        """Before anything in it has changed. Only one of simple objects, lists, dicts and tensors is kept."""
        holders = [value, *(it for it in self.inner if not torch.is_tensor(it))]
        records = list(filter(_is_simple_record, holders))
        lists, dicts = ([it for it in holders if type(it) is kind] for kind in (list, dict))
        markers = [it for it in self.form if type(it) is str]
        has_repeats = any(it.startswith("(same) ") for it in markers)
        are_all_opened = sum(it.startswith("(object) ") for it in markers) == len(records)
        if len(records) + len(lists) + len(dicts) < len(holders) or has_repeats or not are_all_opened:
            return
        self.kind, self.records, self.lists = type(value), records[1:], lists
        self.held = self._held(value)
        tables = [*map(vars, records), *dicts]
        slots = [(table, name) for table in tables for name in table]
        self.snapshot = _core.Snapshot([it[0] for it in slots], [it[1] for it in slots], tables + lists, self.records)
        self.numbers = {id(it): number for number, it in enumerate([value, *self.inner], self.first)}
        key = id(value)
        with contextlib.suppress(TypeError):
            self.reference = weakref.ref(value, lambda _: _KNOWN.pop(key, None))
            _KNOWN[key] = self

    def _held(self, value: Any) -> list[Any]:
        return [vars(value), *map(vars, self.records), *itertools.chain(*self.lists)]

    def serves(self, values: PlainValues, value: Any) -> bool:
        is_in_place = (values.device, len(values.met), type(value)) == (self.device, self.first, self.kind)
        is_same = is_in_place and self.snapshot.holds() and all(map(operator.is_, self._held(value), self.held))
        return is_same and self.numbers.keys().isdisjoint(values.numbers)


def encoded(values: PlainValues, value: Any, fresh: list[tuple[Encoding, Any]]) -> Any:
    """As `values.encoded`. `fresh` gets each object that was encoded anew, which may be kept."""
    if (known := _KNOWN.get(id(value))) is not None:
        if known.serves(values, value):
            values.met += (value, *known.inner)
            values.numbers.update(known.numbers)
            values.form.append(known.whole_form)
            values.has_markers = True
            return known.plain
        _KNOWN.pop(id(value), None)
    if isinstance(value, torch.Tensor) or not _is_simple_record(value):
        return values.encoded(value)
    fresh.append((Encoding(values, value), value))
    return fresh[-1][0].plain
