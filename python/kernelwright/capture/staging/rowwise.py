"""Applies any function that treats each position of an axis of unknown length alone.

It is first run on meta tensors in which that axis has an extent that no other has. That shows where the axis goes, and
each ATen operator on the way is checked not to mix positions.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelwright.capture.geometry import storage_of
from kernelwright.capture.staging import terms
from kernelwright.capture.staging.axes import Axis
from kernelwright.capture.staging.terms import Unstageable, elementwise, workspace
from kernelwright.capture.staging.values import Number, Staged, staged
from kernelwright.compat.torch.modes import TorchDispatchMode, untraced
from kernelwright.compat.torch.operators import is_mutable
from kernelwright.compat.torch.trees import tree_leaves, tree_map_only
from kernelwright.worker.tensors.operators import ALLOCATORS, FILLED_ALLOCATORS, by_name, name_of

_MARKS = (1009 * 1013, 1019 * 1021)
_SIZED = {"view", "reshape", "expand", "broadcast_to", *ALLOCATORS, *FILLED_ALLOCATORS, "new_ones"}
_ALIKE = {"_to_copy", "clone", "permute", "t", "transpose", "expand", "unsqueeze", "alias", "detach"}
_ALIKE |= {"stack", "floor_divide", "masked_fill", "where", "softplus", "hardswish", *ALLOCATORS, *FILLED_ALLOCATORS}
_KEEPING_DIM = {"renorm", "_weight_norm_interface"}  # and running along all the others
_CHECKING = ("index", "gather", "scatter", "embedding", "take", "put", "one_hot", "loss", "entropy", "assert")


def may_fail(operator: Any) -> bool:
    """Whether it must not run where eager would not run it: it draws random numbers, or checks its operands' values."""
    is_random = torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name_of(operator)
    return is_random or operator.namespace not in ("aten", "prims") or any(it in name_of(operator) for it in _CHECKING)


def _marked(shape: Sequence[int]) -> list[int]:
    return [dim for dim, extent in enumerate(shape) if extent in _MARKS]


def _before_marks(shape: Sequence[int]) -> list[tuple[int, int]]:
    return [(shape[dim], math.prod(shape[:dim])) for dim in _marked(shape)]


def _keeps_positions(operator: Any, args: Any, kwargs: Any, marked: list[torch.Tensor], result: Any) -> bool:
    name, given = name_of(operator), by_name(operator, args, kwargs)
    if name in _KEEPING_DIM:
        return False
    if torch.Tag.pointwise in operator.tags or name in _ALIKE:
        return True
    if name in ("view", "_unsafe_view"):
        return _before_marks(marked[0].shape) == _before_marks(result.shape)
    if name == "slice" and result.shape == marked[0].shape:
        return True
    if "normalized_shape" in given:
        return not _marked(given["normalized_shape"])
    dims = [given["dim"]] if isinstance(given.get("dim"), int) else given.get("dim")
    return bool(dims) and all(tensor.shape[dim] not in _MARKS for tensor in marked for dim in dims or ())


class _Probe(TorchDispatchMode):
    """Only elementwise operators may take a number from the device."""

    def __init__(self, has_numbers: bool) -> None:
        super().__init__()
        self.has_numbers = has_numbers

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_elementwise = torch.Tag.pointwise in func.tags or name_of(func) in (
            "scalar_tensor",
            "_to_copy",
            "masked_fill",
            "where",
            "floor_divide",
        )
        if is_mutable(func) or may_fail(func) or (self.has_numbers and not is_elementwise):
            raise Unstageable(f"{name_of(func)} meets a size or a condition that depends on data")
        result = func(*args, **(kwargs or {}))
        marked = [it for it in tree_leaves([args, kwargs]) if isinstance(it, torch.Tensor) and _marked(it.shape)]
        if marked and not _keeps_positions(func, args, kwargs or {}, marked, result):
            raise Unstageable(f"{name_of(func)} runs along an axis whose length depends on data")
        return result


def on_axes(value: Staged, axes: dict[int, Axis]) -> Staged:
    """Each must be as long as the one that it replaces, or the device stops."""
    positions: dict[terms.Term, terms.Term] = {}
    for dim, old in value.axes.items():
        position: terms.Term = axes[dim].position
        if old.count is not axes[dim].count:
            excess = terms.where(workspace().guard, elementwise(torch.sub, old.count, axes[dim].count), 0)
            position = terms.checked(position, elementwise(torch.eq, excess, 0))
        positions.update({} if old is axes[dim] else {old.position: position})
    return Staged.over(terms.substitute(value.term, positions), axes) if positions else value


def on_axis(value: Staged, axis: Axis | None) -> Staged:
    return value if axis is None or value.axis is None else on_axes(value, {value.at: axis})


def distinct(axes: Sequence[Axis], taken: Sequence[Axis]) -> Axis:
    """One to stand for all these, and that is not taken. A selection is best, as it can be read where it lies."""
    ranked = sorted(axes, key=lambda axis: (axis.extent is None, axis.position.bound is None))
    found = next((it for axis in ranked for it in (axis, axis.twin) if it not in taken), None)
    if found is None:
        raise Unstageable("a tensor has three axes whose lengths depend on data")
    return found


def shared_axis(values: Sequence[Staged]) -> Axis | None:
    axes = [it.axis for it in values if it.axis is not None]
    return distinct(axes, []) if axes else None


def _slots(values: Sequence[Staged], sizes: Sequence[Number]) -> dict[int, Axis]:
    """By their place from the last axis, as tensors broadcast. New tensors have theirs by the order of their sizes."""
    places = [(dim - it.ndim, axis) for it in values for dim, axis in it.axes.items()]
    places = places or [(i, Axis.of_range(it.term)) for i, it in enumerate(sizes)]
    slots: dict[int, Axis] = {}
    for place in sorted({place for place, _ in places}):
        slots[place] = distinct([axis for at, axis in places if at == place], list(slots.values()))
    if len(slots) > len(_MARKS):
        raise Unstageable("a tensor has three axes whose lengths depend on data")
    return slots


def _without_devices(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    is_device = [isinstance(it, torch.device) or (isinstance(it, str) and it[:4] in ("cpu", "cuda")) for it in args]
    kept = [it for it, skipped in zip(args, is_device, strict=True) if not skipped]
    return kept, {name: value for name, value in kwargs.items() if name != "device"}


def apply(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    name = function.__name__
    if torch.is_autocast_enabled(workspace().device):
        raise Unstageable("a size that depends on data is used under autocast")
    args, kwargs = tree_map_only(torch.Tensor, staged, _without_devices(args, kwargs))
    leaves = [it for it in tree_leaves([args, kwargs]) if isinstance(it, Staged)]
    sizes = [it for it in leaves if isinstance(it, Number) and name in _SIZED]
    slots = _slots(leaves, sizes)
    marks = dict(zip(slots, _MARKS, strict=False))
    is_new = len(sizes) == len(leaves) > 0
    counts = [it.term for it in sizes if Axis.of_range(it.term).count not in (axis.count for axis in slots.values())]
    fills = "full" in name and isinstance(kwargs.get("fill_value", args[-1]), Number)
    is_ambiguous = bool(sizes) and len(slots) > 1 and any(it.axes for it in leaves)
    if fills or is_ambiguous or (counts and name not in ("expand", "broadcast_to")):
        raise Unstageable(f"{name} is given a size that depends on data")
    for count in counts:
        next(iter(slots.values())).must_equal(count)
    if is_new:
        function, args = terms.factory, (function, *args)

    size_marks = itertools.cycle(marks.values())
    examples: dict[int, Any] = {}

    def example(value: Staged) -> Any:
        if isinstance(value, Number):
            return next(size_marks) if sizes else {torch.bool: True, torch.int64: 1}.get(value.dtype, 1.0)
        shape = [marks[i - value.ndim] if i in value.axes else it for i, it in enumerate(value.term.shape)]
        return examples.setdefault(id(value), torch.empty(shape, dtype=value.dtype, device="meta"))

    with untraced():
        given, named = tree_map_only(Staged, example, (args, kwargs))
        with _Probe(not sizes and any(isinstance(it, Number) for it in leaves)):
            found = function(*given, **named)

    def operand(value: Staged) -> Any:
        if not isinstance(value, Number):
            return on_axes(value, {dim: slots[dim - value.ndim] for dim in value.axes}).term
        is_narrow = value.dtype == torch.float64 and all(it.dtype != torch.float64 for it in examples.values())
        return 1 if sizes else terms.cast(value.term, torch.float32) if is_narrow else value.term

    def result(tensor: Any, item: int | None = None) -> Staged:
        if not isinstance(tensor, torch.Tensor) or sorted(tensor.shape[i] for i in _marked(tensor.shape)) != [
            *marks.values()
        ]:
            raise Unstageable(f"{name} does not keep an axis whose length depends on data")
        if same := [it for it in leaves if examples.get(id(it)) is tensor]:
            same[0].is_shared |= isinstance(same[0].term, terms.Given)
            return same[0]
        shape = [1 if it in _MARKS else it for it in tensor.shape]
        operands, options = tree_map_only(Staged, operand, (args, kwargs))
        term = terms.call_as(shape, tensor.dtype, function, operands, options, item)
        made = Staged.over(term, {list(tensor.shape).index(marks[place]): axis for place, axis in slots.items()})
        for leaf in leaves:
            if id(leaf) in examples and storage_of(examples[id(leaf)]) == storage_of(tensor):
                made.is_shared = leaf.is_shared = True
        return made

    if isinstance(found, tuple | list):
        return type(found)([result(it, i) for i, it in enumerate(found)])
    return result(found)
