"""Inputs that share memory, and the checks that a call's inputs lie as the example's did where that matters."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from kernelwright.capture import geometry
from kernelwright.capture.spelling import CaptureError
from kernelwright.capture.tracing import Subject, Trace, trace
from kernelwright.compat.torch.trees import tree_map_only
from kernelwright.host.memory import is_same_view, memory_overlaps


def _work(traced: Trace) -> list[Any]:
    calls = [node for node in traced.program.graph.nodes if node.op == "call_function"]
    return [(node.target, repr(tree_map_only(Node, lambda _: None, (node.args, node.kwargs)))) for node in calls]


def _repeated(
    tensors: Sequence[torch.Tensor], names: Sequence[str], traced: Trace
) -> tuple[dict[int, int], dict[int, int]]:
    """The inputs that are an earlier one again: those that are overwritten, and the other arguments."""
    by_storage = defaultdict(list)
    for position, tensor in enumerate(tensors):
        by_storage[geometry.storage_of(tensor)].append(position)

    def first_like(position: int) -> int:
        tensor = tensors[position]
        near = by_storage[geometry.storage_of(tensor)]
        return next(i for i in near if tensors[i].dtype == tensor.dtype and is_same_view(tensors[i], tensor))

    overwritten = {}
    for position in traced.updated:
        for other in by_storage[geometry.storage_of(tensors[position])]:
            if first_like(other) == first_like(position):
                overwritten[other] = first_like(position)
            elif memory_overlaps(tensors[position], tensors[other]):
                raise CaptureError(f"forward overwrites {names[position]}, which shares its memory with {names[other]}")
    others = {
        position: first_like(position) for position in range(len(traced.arguments)) if position not in overwritten
    }
    return {a: b for a, b in overwritten.items() if a != b}, {a: b for a, b in others.items() if a != b}


def trace_as_shared(subject: Subject, arguments: Sequence[str]) -> Trace:
    """One tensor in two places is traced as two, which serves more calls, unless `forward` can tell."""
    traced = trace(subject, {})
    tensors = [*subject.tensors, *(held.tensor for held in traced.held.all)]
    overwritten, others = _repeated(tensors, [*arguments, *(held.expression for held in traced.held.all)], traced)
    if overwritten:
        traced = trace(subject, overwritten)
    if others and _work(as_one := trace(subject, overwritten | others)) != _work(traced):
        return as_one
    return traced


def _layout_check(name: str, tensor: torch.Tensor, order: list[int], is_fixed: bool) -> str:
    if geometry.is_dense(tensor):
        is_plain = geometry.is_in_order(order)
        holds = f"{name}{'' if is_plain else f'.permute({order})'}.is_contiguous()"
        built_for = "that is contiguous" if is_plain else f"that is contiguous in the order {order}"
    elif is_fixed:
        holds, built_for = f"{name}.stride() == {tensor.stride()}", f"with strides {tensor.stride()}"
    else:
        raise CaptureError(f"forward depends on the strides of {name}, which has gaps; run-time sizes need one without")
    return f"check_layout({name!r}, {name}, {holds}, {built_for!r})"


def _by_name(names: Sequence[str]) -> str:
    return "{" + ", ".join(f"{name!r}: {name}" for name in names) + "}"


def layout_checks(subject: Subject, traced: Trace, arguments: Sequence[str]) -> list[str]:
    """Python statements, which follow the checks of the arguments' shapes and of the module."""
    layouts, checks = traced.layouts, []
    for position, (name, tensor) in enumerate(zip(arguments, subject.tensors, strict=True)):
        if tensor.layout != torch.strided or position in traced.same:
            continue
        is_fixed = not subject.free_axes[position]
        if position in layouts.pinned or (position in layouts.ordered and geometry.is_expanded(tensor) and is_fixed):
            checks.append(_layout_check(name, tensor, traced.orders[position], is_fixed))
        elif position in layouts.ordered and tensor.dim() > 1 and not geometry.is_expanded(tensor):
            checks.append(f"check_order({name!r}, {name}, {traced.orders[position]})")
        elif position in layouts.followed or position in traced.updated:
            checks.append(f"check_unexpanded({name!r}, {name})")
        if position in layouts.pinned and layouts.pins_offsets:
            offset = traced.arguments[position].storage_offset()
            checks.append(f"check_layout({name!r}, {name}, {name}.storage_offset() == {offset}, 'at offset {offset}')")

    names = [*arguments, *(held.expression for held in traced.held.all)]
    checks += [f"check_same({f'{names[b]} and {names[a]}'!r}, {names[b]}, {names[a]})" for a, b in traced.same.items()]
    state = [
        i
        for i, held in enumerate(traced.held.all, len(arguments))
        if held.key in traced.assigned and held.key in traced.read
    ]
    given = [i for i in (*range(len(arguments)), *state) if i not in traced.same]
    overwritten = [names[i] for i in given if i in traced.updated]
    groups = f"{_by_name(overwritten)}, {_by_name([names[i] for i in given if i not in traced.updated])}"
    if overwritten and len(given) > 1:
        checks.append(f"check_apart({groups})")
    if traced.updated and traced.held.all:
        checks.append(f"check_apart_from(self, {groups})")
    return checks
