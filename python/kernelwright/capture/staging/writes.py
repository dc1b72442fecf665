"""Assignments and sums into a tensor, at positions that depend on data. A loop's are made together when it ends."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from kernelwright.capture.staging import indexing, rowwise, terms
from kernelwright.capture.staging.axes import Axis, are_consecutive, in_tiles, multiplies
from kernelwright.capture.staging.terms import Term, Unstageable, Var, call, elementwise, workspace
from kernelwright.capture.staging.values import Staged, staged

aten = torch.ops.aten


@dataclass
class Write:
    """`values` [n, ...] go to the `rows` [n] of `target`, whose first `rank` axes count as one."""

    target: torch.Tensor
    rank: int
    rows: Term
    values: Term
    axis: Axis | None
    guard: Term | None
    adds: bool

    def make(self, counter: Var, consecutive: Collection[tuple[Term, Term]] = ()) -> None:
        roots: Any = self.rows, self.values, self.guard or terms.constant(True)
        variables, is_real = [counter], None
        if self.axis is not None:
            if counter.extent > 1 or (self.axis.is_from_mask and multiplies(self.values)):
                are_apart = self.axis.ends is not None and self._fill_apart(self.axis.ends, counter, consecutive)
                roots, variables, is_real, _ = in_tiles(roots, self.axis, counter, self.guard, are_apart)
            else:
                roots, variable, is_real = self.axis.in_place(roots)
                variables.append(variable)
        rows, values, guard = roots
        is_real = call(torch.broadcast_to, terms.both(guard, is_real), list(rows.shape))
        for variable in reversed(variables):
            rows, values, is_real = (terms.table(it, variable) for it in (rows, values, is_real))
        with terms.under(None):
            self._store(rows, terms.evaluate(values).flatten(0, len(variables)), is_real)

    def _fill_apart(self, ends: tuple[Term, Term], counter: Var, consecutive: Collection[tuple[Term, Term]]) -> bool:
        """Slices that are assigned are taken to, if both their ends move. Sums often overlap."""
        is_moving = all(counter in it.free for it in ends)
        return are_consecutive(ends, counter, consecutive) or (is_moving and not self.adds)

    def _store(self, rows: Term, values: torch.Tensor, is_real: Term) -> None:
        target, known = self.target, terms.static_values(rows)
        is_run = known is not None and known == list(range(known[0], known[0] + len(known)))
        if known and is_run and self.rank == 1:
            target = target[known[0] : known[-1] + 1]
        old = target.flatten(0, self.rank - 1)
        count, trailing = len(old), [1] * (old.dim() - 1)
        real = terms.evaluate(is_real).flatten()
        if is_run and math.prod(rows.shape) == count:
            new = old + values if self.adds else values
            new = (
                new if all(terms.static_values(is_real) or [False]) else torch.where(real.view(-1, *trailing), new, old)
            )
        elif self.adds and count == 1:
            new = old + torch.where(real.view(-1, *trailing), values, 0).sum(0, keepdim=True)
        elif self.adds:
            places = terms.evaluate(rows).flatten()
            new = aten._unsafe_masked_index_put_accumulate(old, real.view(-1, *trailing), [places], values)
        else:
            # The last to write a row wins, as in eager. Those that are not real are spread out, and lose.
            numbers = torch.arange(len(real), device=old.device)
            places = torch.where(real, terms.evaluate(rows).flatten(), numbers % count)
            nobody = torch.full([count], -1, dtype=torch.int32, device=old.device)
            writers = nobody.scatter_reduce(0, places, torch.where(real, numbers, -1).int(), "amax")
            written = aten._unsafe_index.Tensor(values, [writers.clamp_min(0).long()])
            new = torch.where((writers >= 0).view(-1, *trailing), written, old)
        target.copy_(new.view(target.shape))


def write(target: Any, index: Any, value: Any, adds: bool = False) -> None:
    if not isinstance(target, torch.Tensor):
        raise Unstageable("part of a tensor that depends on data is overwritten")
    view, selections = indexing.selections(target, index)
    if not selections:
        view, selections = view[None], [indexing.Selection(0, [terms.constant(0)], False, None, 0)]
    selection, *others = sorted(selections, key=lambda it: not it.positions[0].shape)
    if any(it.positions[0].shape for it in others):
        raise Unstageable("a write has several slices or positions that depend on data")
    indexed = sorted((it.dim + i, term, it.is_checked) for it in selections for i, term in enumerate(it.positions))
    dims, axis = [dim for dim, _, _ in indexed], selection.axis
    dim, rest = selection.dim - dims.index(selection.dim), [it for i, it in enumerate(view.shape) if i not in dims]
    rows: Any = 0
    for at, position, is_checked in indexed:
        extent = view.shape[at]
        if is_checked:
            position = terms.pick(terms.counting(extent), 0, [position], is_checked=True)
        position = terms.cast(position, torch.int64)
        rows = (
            position
            if isinstance(rows, int)
            else elementwise(torch.add, elementwise(torch.mul, rows, extent), position)
        )
    shape = [*rest[:dim], *rows.shape, *rest[dim:]]
    given = rowwise.on_axis(staged(value), axis)
    if given.axis is not None and axis is None and given.ndim <= len(shape):
        given = indexing.with_length(given, shape[given.at - given.ndim])
    if given.axis is not None and (axis is None or given.at + len(shape) - given.ndim != dim + selection.at):
        raise Unstageable("values of unknown length are written to a place of another")
    trimmed = terms.reshaped(given.term, given.term.shape[max(given.ndim - len(shape), 0) :])
    if (
        axis
        and not given.axis
        and len(shape) - len(trimmed.shape) <= dim + selection.at
        and trimmed.shape[dim + selection.at - len(shape)] != 1
    ):
        raise Unstageable("values of known length are written to a place whose length depends on data")
    values = call(torch.broadcast_to, terms.cast(trimmed, target.dtype), shape)
    count = math.prod(rows.shape)
    values = call(torch.movedim, terms.reshaped(values, [*rest[:dim], count, *rest[dim:]]), dim, 0)
    moved = view.movedim(dims, list(range(len(dims))))
    made = Write(moved, len(dims), terms.reshaped(rows, [count]), values, axis, workspace().guard, adds)
    if workspace().loops:
        workspace().loops[-1].writes.append(made)
    else:
        made.make(Var(1))


def _index_write(adds: bool) -> Any:
    def rule(target: Any, dim: int, index: Any, source: Any, alpha: Any = 1) -> Any:
        values = source if alpha == 1 else rowwise.apply(torch.mul, source, alpha)
        write(target, (*[slice(None)] * (dim % target.ndim), index), values, adds)
        return target

    return rule


def _index_put(target: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    write(target, tuple(indices), values, accumulate)
    return target


def _whole(adds: bool) -> Any:
    def rule(target: Any, value: Any) -> Any:
        write(target, ..., value, adds)
        return target

    return rule


def add_to_item(target: Any, index: Any, value: Any) -> None:
    """`target[index] += value`, in which a row that is named twice gets just one of its values."""
    items = index if isinstance(index, tuple) else (index,)
    for item in items:
        is_tensor = isinstance(item, Staged | torch.Tensor) and item.ndim and not indexing.is_mask(item)
        if is_tensor and not (isinstance(item, Staged) and item.term in workspace().ascending):
            raise Unstageable("a sum goes to positions that may repeat")
    repeats = [it for it in items if isinstance(it, Staged) and workspace().ascending.get(it.term)]
    for item in repeats:
        assert item.axis is not None
        following = elementwise(torch.add, item.axis.position, 1)
        differs = elementwise(torch.ne, terms.substitute(item.term, {item.axis.position: following}), item.term)
        is_last = elementwise(torch.logical_or, differs, elementwise(torch.eq, following, item.axis.count))
        value = rowwise.apply(
            torch.where, Staged(terms.reshaped(is_last, [1] * value.ndim), item.axis, value.at), value, 0
        )
    write(target, index, value, adds=True)


RULES = {
    "__setitem__": write,
    "index_add_": _index_write(adds=True),
    "index_copy_": _index_write(adds=False),
    "index_put_": _index_put,
    "copy_": _whole(adds=False),
    **dict.fromkeys(("add_", "__iadd__"), _whole(adds=True)),
}
