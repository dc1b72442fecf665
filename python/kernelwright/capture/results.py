"""What `forward` hands out, and how the host makes it from the kernels' contiguous tensors and from the inputs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from kernelwright.capture import geometry
from kernelwright.capture.layouts import FollowingLayouts
from kernelwright.capture.spelling import CaptureError, ControlFlowError, literal, sequence
from kernelwright.compat.torch.tensors import base_of, contiguous_strides


class Strided(NamedTuple):
    shape: list[Any]
    strides: list[Any]
    skipped: Any  # elements after the start of what it is a view of; bytes, if it has another dtype
    dtype: torch.dtype | None

    def spell(self, base: str, number: Callable[[Any], str]) -> str:
        layout = ", ".join(sequence(list(map(number, numbers)), True) for numbers in (self.shape, self.strides))
        skipped = number(self.skipped)
        if self.dtype is not None:
            return f"strided_view({base}, {layout}, {skipped}, {self.dtype})"
        return f"{base}.as_strided({layout}{'' if skipped == '0' else f', {base}.storage_offset() + {skipped}'})"


@dataclass
class Placement:
    """One tensor that is handed out: an output of the graph or an input, or a view of either."""

    output: int | None = None
    input: int | None = None
    axes: list[int] = field(default_factory=list)  # to permute it by
    strided: Strided | None = None
    follows: int | None = None  # the argument whose order it takes, whatever that is at the call
    uses: int = 0

    def spell(self, inputs: Sequence[str], number: Callable[[Any], str]) -> str:
        text = f"{{{self.output}}}" if self.input is None else escaped(inputs[self.input])
        if self.strided:
            text = self.strided.spell(text, number)
        elif not geometry.is_in_order(self.axes):
            text += f".permute({', '.join(map(str, self.axes))})"
        if self.follows is None:
            return text
        return f"laid_out_like({escaped(inputs[self.follows])}, {text})"


def escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def mapped(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """The tuples, lists and dicts of `value`, with `change` of each tensor."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(mapped(item, change) for item in value)
    if isinstance(value, dict):
        return {mapped(key, change): mapped(item, change) for key, item in value.items()}
    if literal(value) is None and not isinstance(value, torch.SymInt):
        raise CaptureError(f"forward returns a {type(value).__name__}: return tensors, numbers, tuples, lists or dicts")
    return value


class Speller:
    """Writes what `place` gave as Python, with {0}, {1}, ... for the graph's outputs, in the order that it will run."""

    def __init__(self, inputs: Sequence[str], number: Callable[[Any], str], fresh: Callable[[str], str]) -> None:
        self.inputs, self.number, self.fresh = inputs, number, fresh
        self.names: dict[int, str] = {}

    def spell(self, value: Any) -> str:
        if isinstance(value, Placement):
            return self._tensor(value)
        if isinstance(value, list | tuple):
            return sequence(list(map(self.spell, value)), isinstance(value, tuple))
        if isinstance(value, dict):
            return "{{" + ", ".join(f"{self.spell(key)}: {self.spell(item)}" for key, item in value.items()) + "}}"
        return self.number(value) if isinstance(value, torch.SymInt) else escaped(str(literal(value)))

    def _tensor(self, placement: Placement) -> str:
        if id(placement) in self.names:
            return self.names[id(placement)]
        text = placement.spell(self.inputs, self.number)
        if placement.uses == 1 or not text.endswith(")"):
            return text
        self.names[id(placement)] = self.fresh("shared")
        return f"({self.names[id(placement)]} := {text})"


def _as_view(tensor: torch.Tensor, base: torch.Tensor) -> Strided:
    if tensor.is_conj() != base.is_conj() or tensor.is_neg() != base.is_neg() or not geometry.has_strides(tensor):
        raise ControlFlowError("forward returns a view that is conjugated, or whose size depends on data")
    shape, strides = list(tensor.shape), list(tensor.stride())
    if tensor.dtype == base.dtype:
        return Strided(shape, strides, tensor.storage_offset() - base.storage_offset(), None)
    skipped = tensor.storage_offset() * tensor.itemsize - base.storage_offset() * base.itemsize
    return Strided(shape, strides, skipped, tensor.dtype)


def _whole(output: int, tensor: torch.Tensor) -> Placement:
    """From the output that holds it with its axes in their order in memory."""
    order = geometry.stride_order(tensor)
    if geometry.is_fixed(tensor) and tensor.numel() > 1:
        strides = contiguous_strides([tensor.shape[axis] for axis in order])
        if [strides[axis] for axis in geometry.inverse(order)] != list(tensor.stride()):  # along an axis of one
            return Placement(output, strided=_as_view(tensor, tensor))
    return Placement(output, axes=geometry.inverse(order))


def _holder_of(tensors: list[torch.Tensor], detached: list[torch.Tensor]) -> torch.Tensor | None:
    """A tensor without gaps that holds all of these."""
    views = [*tensors, *(it for it in detached if geometry.storage_of(it) == geometry.storage_of(tensors[0]))]
    for base in (*tensors, *(it for it in map(base_of, views) if it is not None)):
        if geometry.is_dense(base) and all(
            geometry.covers(geometry.span_of(base), geometry.span_of(tensor)) for tensor in tensors
        ):
            return base
    return None


def place(
    value: Any, inputs: Sequence[torch.Tensor], arguments: int, layouts: FollowingLayouts
) -> tuple[Any, list[torch.Tensor]]:
    """`value` with a Placement for each tensor, and the graph's outputs. Pins the inputs that these depend on."""
    tensors: dict[int, torch.Tensor] = {}
    mapped(value, lambda tensor: tensors.setdefault(id(tensor), tensor))
    layouts.finish(inputs, list(tensors.values()))
    positions = {geometry.storage_of(tensor): i for i, tensor in reversed(list(enumerate(inputs)))}
    by_storage = defaultdict(list)
    for tensor in tensors.values():
        by_storage[geometry.storage_of(tensor)].append(tensor)

    outputs: list[torch.Tensor] = []
    placements: dict[int, Placement] = {}
    for storage, group in by_storage.items():
        if (position := positions.get(storage)) is not None:
            for tensor in group:
                own = next((i for i, it in enumerate(inputs) if it is tensor), None)
                view = _as_view(tensor, inputs[position]) if own is None else None
                placements[id(tensor)] = Placement(input=position if own is None else own, strided=view)
                layouts.pinned |= {position} if view else set()
            continue
        base = _holder_of(group, layouts.detached) if all(map(geometry.has_strides, group)) else None
        if base is None and len(group) > 1:
            raise ControlFlowError("forward returns several views of a tensor that has gaps or no fixed size")
        outputs.append(group[0] if base is None else geometry.permuted(base, geometry.stride_order(base)))
        for tensor in group:
            sources, follows = layouts.dependence(tensor)
            if tensor is base:
                placements[id(tensor)] = _whole(len(outputs) - 1, base)
            else:
                placements[id(tensor)] = Placement(
                    len(outputs) - 1, strided=None if base is None else _as_view(tensor, base)
                )
            if follows is not None and follows < arguments and tensor is base and len(group) == 1:
                placements[id(tensor)].follows = follows
                layouts.followed.add(follows)
            else:
                layouts.keep_order(sources)

    layouts.detached.clear()

    def use(tensor: torch.Tensor) -> Placement:
        placements[id(tensor)].uses += 1
        return placements[id(tensor)]

    return mapped(value, use), outputs
