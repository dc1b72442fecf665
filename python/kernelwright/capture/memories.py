"""Inputs that are traced as views of one flat tensor, so that a write through one of them shows through the others."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from kernelwright.capture import geometry
from kernelwright.capture.spelling import CaptureError


class Memory(NamedTuple):
    members: list[int]  # positions among the inputs
    first: int  # in the example's storage, in elements
    length: int
    name: str  # for messages
    expression: str  # Python that yields it, and raises unless its members lie in it as the example's did


def _memory(members: list[int], span: range, tensors: Sequence[torch.Tensor], names: Sequence[str]) -> Memory:
    name = " and ".join(names[i] for i in members)
    if len({tensors[i].dtype for i in members}) > 1:
        raise CaptureError(f"forward overwrites the memory that {name} share, and they differ in dtype")
    width = tensors[members[0]].itemsize
    first, length = span.start // width, len(span) // width
    places = "".join(f", ({names[i]}, {tensors[i].stride()}, {tensors[i].storage_offset() - first})" for i in members)
    return Memory(members, first, length, name, f"memory_under({name!r}, {length}{places})")


def memories_of(
    spans: Iterable[tuple[int, range]], tensors: Sequence[torch.Tensor], names: Sequence[str]
) -> list[Memory]:
    """Each of `spans` is an input and bytes of its storage. These grow until they meet no further input."""
    found: list[Memory] = []
    for position, span in sorted(spans, key=lambda it: -len(it[1])):
        if any(position in memory.members for memory in found):
            continue
        storage = geometry.storage_of(tensors[position])
        near = {i: geometry.span_of(it) for i, it in enumerate(tensors) if geometry.storage_of(it) == storage}
        members: list[int] = []
        while more := [i for i, it in near.items() if i not in members and geometry.meet(it, span)]:
            members += more
            span = range(min(span.start, *(near[i].start for i in more)), max(span.stop, *(near[i].stop for i in more)))
        found.append(_memory(sorted(members), span, tensors, names))
    return found
