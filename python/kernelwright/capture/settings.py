"""Writes the table of what a module must stay for its kernels to hold, which `host/watching.py` checks."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from kernelwright.capture.attributes import Key
from kernelwright.capture.owners import Owner
from kernelwright.capture.spelling import Guard, attribute, literal
from kernelwright.capture.tracing import Trace
from kernelwright.compat.torch.modules import CALLERS, LAYERS
from kernelwright.host.watching import parts_at, setting_of

Table = dict[str, dict[str, Any]]

_LONGEST_REPEATED = 80


def _is_setting(owner: Owner, name: str) -> bool:
    """Methods and properties are code, whose own reads count. A layer has its own entry."""
    if not owner.is_state(name):
        return False
    table = owner.table_of(name)
    if name in table:
        return table is vars(owner.value) or not isinstance(table[name], torch.nn.Module)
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
    for position, node in enumerate(traced.program.graph.find_nodes(op="placeholder")):
        for number, name in _keys(traced, [position] if node.users or position in traced.updated else []):
            names[number] += [] if (number, name) in (traced.assigned.keys() | traced.filled) else [name]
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
        is_container = isinstance(owner.value, torch.nn.Sequential | torch.nn.ModuleList)  # which a loop may go through
        wanted = sorted({*names[number], *[LAYERS] * is_container})
        entry = {**_entry(owner, wanted, number == 0), **{mark: it for mark, it in marks.items() if it}}
        is_shared = number in with_tensors
        table.update(dict.fromkeys(owner.paths[:1] if is_shared else owner.paths, entry))
        first, *others = (attribute(held.model, path) for path in owner.paths[: None if is_shared else 1])
        guards += [(f"{other} is {first}", "True") for other in others]
    is_needed = table != {"": {}} or (traced.updated and held.all)
    return _without_repeats(_with_patterns(_with_numbers(table), held.model)) if is_needed else {}, guards


def _with_numbers(table: Table) -> Table:
    """A layer that knows its own place in its container is then like the others."""
    by_pattern = defaultdict(list)
    for path in table:
        if numbers := [int(name) for name in path.split(".") if name.isdigit()]:
            by_pattern[tuple(name.isdigit() or name for name in path.split("."))].append((path, numbers[-1]))
    for layers in by_pattern.values():
        for name in list(table[layers[0][0]]) if len(layers) > 2 else ():
            if all(type(table[path].get(name)) is int and table[path][name] == number for path, number in layers):
                table.update({path: {**table[path], name: "(its number)"} for path, _ in layers})
    return table


def _ranges(numbers: list[int]) -> list[str]:
    """As the table writes them: "3", "0:6" or "1:12:2"."""
    if len(numbers) < 2:
        return list(map(str, numbers))
    first, step = numbers[0], numbers[1] - numbers[0]
    count = next((i for i, number in enumerate(numbers) if number != first + i * step), len(numbers))
    return [f"{first}:{numbers[count - 1] + 1}{f':{step}' * (step > 1)}", *_ranges(numbers[count:])]


def _with_patterns(table: Table, model: torch.nn.Module) -> Table:
    """Repeated layers that are alike share one entry."""
    for depth in range(max((path.count(".") + 1 for path in table), default=0)):
        alike = defaultdict(list)
        for path, entry in table.items():
            names = path.split(".")
            is_number = depth < len(names) and names[depth].isdigit() and names[depth] == str(int(names[depth]))
            alike[(*names[:depth], None, *names[depth + 1 :], repr(entry)) if is_number else (path,)].append(path)
        shortened: Table = {}
        for paths in alike.values():
            patterns = paths
            if len(paths) > 1:
                names = paths[0].split(".")
                spans = ["*", *_ranges(sorted(int(path.split(".")[depth]) for path in paths))]
                whole, *patterns = (".".join([*names[:depth], span, *names[depth + 1 :]]) for span in spans)
                if len(parts_at(whole, model)) == sum(len(parts_at(path, model)) for path in paths):
                    patterns = [whole]
            shortened.update(dict.fromkeys(patterns, table[paths[0]]))
        table = shortened
    return table


def _without_repeats(table: Table) -> Table:
    """A long entry is written once."""
    firsts: dict[str, str] = {}
    for path, entry in table.items():
        if len(repr(entry)) > _LONGEST_REPEATED and (first := firsts.setdefault(repr(entry), path)) != path:
            table[path] = {"(like)": first}
    return table


def spelled_entries(table: Table) -> list[dict[str, Any]]:
    return [
        {"path": repr(path), "settings": [f"{name!r}: {literal(value)}" for name, value in entry.items()]}
        for path, entry in table.items()
    ]
