"""Writes the table of what a module must stay for its kernels to hold, which `host/watching.py` checks."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from kernelwright.capture.attributes import Key
from kernelwright.capture.owners import Owner
from kernelwright.capture.spelling import Guard, attribute, literal
from kernelwright.capture.tracing import Trace
from kernelwright.compat.torch.modules import CALLERS
from kernelwright.host.watching import parts_at, setting_of

Table = dict[str, dict[str, Any]]


def _is_setting(owner: Owner, name: str) -> bool:
    """Methods and properties are code, whose own reads count. A layer has its own entry, and a weight its own check."""
    if not owner.is_state(name):
        return False
    table = owner.table_of(name)
    if name in table:
        return table is vars(owner.value) or table[name] is None
    inherited = next((vars(kind)[name] for kind in type(owner.value).__mro__ if name in vars(kind)), None)
    return not callable(inherited) and not hasattr(inherited, "__get__")


def _entry(owner: Owner, names: list[str], is_root: bool) -> dict[str, Any]:
    entry = {name: setting_of(owner.value, name, []) for name in names if _is_setting(owner, name)}
    if is_root:
        return entry
    kinds = ["(class)", "(overrides)"] + ["(hooks)"] * bool(CALLERS.intersection(names))
    return {**{kind: value for kind in kinds if (value := setting_of(owner.value, kind, []))}, **entry}


def _keys(traced: Trace, positions: Iterable[int]) -> set[Key]:
    count = len(traced.arguments)
    return {
        traced.held.all[position - count].key for position in positions if 0 <= position - count < len(traced.held.all)
    }


def table_of(traced: Trace) -> tuple[Table, list[Guard]]:
    """The table, and a guard for each layer with weights that is used in several places."""
    held, read = traced.held, traced.read
    ignored = {*traced.assigned, *traced.filled, *traced.dropped, *_keys(traced, [*traced.same, *traced.members])}
    overwritten = _keys(traced, traced.updated) - ignored
    direct = {it.key for it in held.all if getattr(held.owners[it.key[0]].value, it.key[1]) is it.tensor}
    strided = (_keys(traced, traced.layouts.pinned | traced.layouts.ordered) & direct) - ignored
    names: dict[int, list[str]] = defaultdict(list)
    for number, name in sorted(read):
        names[number] += [] if (number, name) in ignored else [name]
    with_tensors = {tensor.key[0] for tensor in held.all}
    table: Table = {}
    guards: list[Guard] = []
    for number, owner in enumerate(held.owners):
        if number not in names:
            continue
        marks = {
            "(ignores)": sorted(
                name for at, name in ignored if at == number and owner.table_of(name) is not vars(owner.value)
            ),
            "(overwrites)": sorted(name for at, name in overwritten if at == number),
            "(strides)": {name: getattr(owner.value, name).stride() for at, name in sorted(strided) if at == number},
        }
        entry = {**_entry(owner, names[number], number == 0), **{mark: it for mark, it in marks.items() if it}}
        is_shared = number in with_tensors
        table.update(dict.fromkeys(owner.paths[:1] if is_shared else owner.paths, entry))
        first, *others = (attribute(held.model, path) for path in owner.paths[: None if is_shared else 1])
        guards += [(f"{other} is {first}", "True") for other in others]
    is_needed = table != {"": {}} or (traced.updated and held.all)
    return _with_patterns(table, held.model) if is_needed else {}, guards


def _with_patterns(table: Table, model: torch.nn.Module) -> Table:
    """Repeated layers that are alike share one entry."""
    for depth in range(max((path.count(".") + 1 for path in table), default=0)):
        by_pattern = defaultdict(list)
        for path in table:
            names = path.split(".")
            by_pattern[".".join("*" if i == depth and it.isdigit() else it for i, it in enumerate(names))].append(path)
        shortened: Table = {}
        for pattern, paths in by_pattern.items():
            is_uniform = len(paths) > 1 and all(table[path] == table[paths[0]] for path in paths)
            if is_uniform and len(parts_at(pattern, model)) == sum(len(parts_at(path, model)) for path in paths):
                shortened[pattern] = table[paths[0]]
            else:
                shortened.update({path: table[path] for path in paths})
        table = shortened
    return table


def spelled_entries(table: Table) -> list[dict[str, Any]]:
    return [
        {"path": repr(path), "settings": [f"{name!r}: {literal(value)}" for name, value in entry.items()]}
        for path, entry in table.items()
    ]
