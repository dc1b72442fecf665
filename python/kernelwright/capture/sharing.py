"""Inputs that share memory, and the checks that a call's inputs lie as the example's did where that matters."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from kernelwright.capture import geometry
from kernelwright.capture.memories import Memory, memories_of
from kernelwright.capture.spelling import CaptureError
from kernelwright.capture.tracing import Subject, Trace, trace
from kernelwright.compat.torch.trees import tree_map_only
from kernelwright.host.memory import is_same_view, memory_overlaps


def _work(traced: Trace) -> list[Any]:
    calls = [node for node in traced.program.graph.nodes if node.op == "call_function"]
    return [(node.target, repr(tree_map_only(Node, lambda _: None, (node.args, node.kwargs)))) for node in calls]


def _memories(subject: Subject, tensors: Sequence[torch.Tensor], names: Sequence[str], traced: Trace) -> list[Memory]:
    """For each overwritten input that partly overlaps another, or whose surroundings `as_strided` may reach."""
    by_storage = defaultdict(list)
    for tensor in tensors:
        by_storage[geometry.storage_of(tensor)].append(tensor)
    spans = []
    for position in traced.updated:
        tensor = tensors[position]
        whole = range(tensor.untyped_storage().nbytes() // tensor.itemsize * tensor.itemsize)
        others = [it for it in by_storage[geometry.storage_of(tensor)] if not _is_repeat(tensor, it)]
        if any(subject.free_axes):
            if any(memory_overlaps(tensor, other) for other in others):
                raise CaptureError(
                    f"forward overwrites {names[position]}, which shares its memory: sizes must be fixed"
                )
        elif position in traced.layouts.addressed and tensor.nbytes < len(whole):
            spans.append((position, whole))
        elif any(memory_overlaps(tensor, other) for other in others):
            spans.append((position, geometry.span_of(tensor)))
    return memories_of(spans, tensors, names)


def _is_repeat(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and is_same_view(a, b)


def _repeated(tensors: Sequence[torch.Tensor], traced: Trace) -> tuple[dict[int, int], dict[int, int]]:
    """The inputs that are an earlier one again: those that are overwritten, and the other arguments."""
    by_storage: dict[int, list[int]] = defaultdict(list)
    firsts = []
    for position, tensor in enumerate(tensors):
        near = by_storage[geometry.storage_of(tensor)]
        near.append(position)
        firsts.append(next(i for i in near if _is_repeat(tensors[i], tensor)))
    written = {firsts[position] for position in traced.updated}
    repeats = {position: first for position, first in enumerate(firsts) if first != position}
    others = {a: b for a, b in repeats.items() if b not in written and a < len(traced.arguments)}
    return {a: b for a, b in repeats.items() if b in written}, others


def trace_as_shared(subject: Subject, arguments: Sequence[str]) -> Trace:
    """One tensor in two places is traced as two, which serves more calls, unless `forward` can tell."""
    traced = trace(subject, {})
    tensors = [*subject.tensors, *(held.tensor for held in traced.held.all)]
    overwritten, others = _repeated(tensors, traced)
    memories = _memories(subject, tensors, [*arguments, *(held.expression for held in traced.held.all)], traced)
    subject = replace(subject, memories=memories)
    if overwritten or memories:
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


def _by_name(expressions: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{name!r}: {expression}" for name, expression in expressions.items()) + "}"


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
    given = [i for i in (*range(len(arguments)), *state) if i not in traced.same and i not in traced.members]
    overwritten = {names[i]: names[i] for i in given if i in traced.updated}
    overwritten.update({memory.name: memory.expression for memory in traced.memories})
    others = {names[i]: names[i] for i in given if i not in traced.updated}
    groups = f"{_by_name(overwritten)}, {_by_name(others)}"
    if overwritten and len(overwritten) + len(others) > 1:
        checks.append(f"check_apart({groups})")
    if traced.updated and traced.held.all:
        checks.append(f"check_apart_from(self, {groups})")
    return checks
