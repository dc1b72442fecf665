"""Axes whose length is on the device, with a bound that the host knows, and the ways to lay them out."""

import copy
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kernelwright.capture.staging import terms
from kernelwright.capture.staging.bounds import most_of, sparse, total_of
from kernelwright.capture.staging.terms import Term, Var, call, elementwise, pick, table, where, workspace

_MOST_COMPARED = 512  # more ends than this are searched


class Axis:
    """A slice or a mask selects its elements from a tensor's axis of `extent`, at `source`."""

    def __init__(self, count: Term, bound: int | None = None) -> None:
        self.count, self.guard = count, workspace().guard
        self._proven = most_of(count) if bound is None else bound
        self.position = Var(self._proven)
        self.source: Term = self.position
        self.extent: int | None = None
        self.is_from_mask = False
        self.ends: tuple[Term, Term] | None = None  # of a slice, as they were written
        self._checks: list[Term] = []
        self.from_source: Callable[[Var], tuple[Term, Term]] | None = None

    @property
    def is_inside(self) -> Term:
        """Where only an index has shown the bound, a longer axis is an error, as that index would be."""
        count = self.count
        if self.position.bound is not None and self.position.bound != self._proven:
            count = terms.checked(count, elementwise(torch.le, where(self.guard, count, 0), self.position.bound))
        return elementwise(torch.lt, self.position, count)

    @functools.cached_property
    def twin(self) -> "Axis":
        """The same selection with a position of its own, as keys need beside the queries of one sequence."""
        other = copy.copy(self)
        other.position = Var(self.position.bound)
        other.source = terms.substitute(self.source, {self.position: other.position})
        vars(other)["twin"] = self
        return other

    def must_equal(self, count: Term) -> None:
        holds = elementwise(torch.eq, where(workspace().guard, elementwise(torch.sub, count, self.count), 0), 0)
        self._checks.append(terms.checking(holds))

    def with_checks(self, is_real: Term) -> Term:
        return terms.both(is_real, *self._checks) or is_real

    def in_place(self, roots: Any) -> tuple[Any, Var, Term]:
        """`roots` at each element of what it selects from, with the variable for that and whether it is selected."""
        if self.from_source is None:
            return roots, self.position, self.with_checks(self.is_inside)
        source = Var(self.extent)
        position, is_selected = self.from_source(source)
        replacements = {self.position: position, self.source: source, self.is_inside: is_selected}
        return terms.substitute(roots, replacements), source, self.with_checks(is_selected)

    @staticmethod
    def of_range(count: Term) -> "Axis":
        counted = next((axis for axis in workspace().axes.values() if axis.count is count), None)
        return counted or _once(("range", count), lambda: Axis(_at_least_zero(count)))

    @staticmethod
    def of_slice(start: Term, end: Term, extent: int) -> "Axis":
        """Its ends lie inside the tensor."""

        def make() -> Axis:
            axis = Axis(_at_least_zero(elementwise(torch.sub, end, start)), extent)
            axis.source, axis.extent = elementwise(torch.add, start, axis.position), extent
            axis.from_source = lambda at: (
                elementwise(torch.sub, at, start),
                elementwise(torch.logical_and, elementwise(torch.le, start, at), elementwise(torch.lt, at, end)),
            )
            workspace().most[axis.count] = extent
            return axis

        return _once(("slice", start, end, extent), make)

    @staticmethod
    def of_mask(values: Term) -> "Axis":
        """The elements that are not zero, in row-major order."""

        def make() -> Axis:
            supported, total = sparse(values)
            mask = call(torch.flatten, terms.cast(supported, torch.bool))
            axis = Axis(call(torch.sum, mask), mask.shape[0])
            axis.source = terms.cast(pick(terms.set_positions(mask), 0, [axis.position]), torch.int64)
            axis.extent, axis.is_from_mask = mask.shape[0], True
            axis.from_source = lambda at: (
                elementwise(torch.sub, pick(call(torch.cumsum, mask, 0), 0, [at]), 1),
                pick(mask, 0, [at]),
            )
            workspace().most[axis.count] = mask.shape[0]
            workspace().totals.update({} if total is None else {axis.count: total})
            return axis

        return _once(("mask", values), make)


def _once(key: Any, make: Callable[[], Axis]) -> Axis:
    if key not in workspace().axes:
        workspace().axes[key] = make()
    return workspace().axes[key]


def _at_least_zero(number: Term) -> Term:
    return elementwise(torch.clamp_min, number, 0)


def _ends_before(ends: Term, position: Term) -> Term:
    """How many of the ascending `ends` are at or before it, but for the last."""
    (count,) = ends.shape
    if count <= _MOST_COMPARED:
        return elementwise(torch.clamp_max, call(torch.sum, elementwise(torch.le, ends, position)), count - 1)
    found = terms.constant(0)
    for bit in reversed(range(count.bit_length())):
        tried = elementwise(torch.clamp_max, elementwise(torch.add, found, 1 << bit), count - 1)
        found = where(elementwise(torch.le, pick(ends, 0, [elementwise(torch.sub, tried, 1)]), position), tried, found)
    return found


@dataclass
class Runs:
    """One run of elements for each value of a counter, end to end."""

    counter: Var
    lengths: Term

    def __post_init__(self) -> None:
        lengths = table(self.lengths, self.counter)
        self.ends = call(torch.cumsum, lengths, 0)
        self.starts = elementwise(torch.sub, self.ends, lengths)
        self.total = call(torch.select, self.ends, 0, -1)

    def place_of(self, position: Term) -> tuple[Term, Term]:
        """The run that a position lies in, and how far."""
        owner = _ends_before(self.ends, position) if self.counter.extent > 1 else terms.constant(0)
        return owner, elementwise(torch.sub, position, pick(self.starts, 0, [owner]))

    def at(self, roots: Any, owner: Term, inner: Var, position: Term, is_used: Term | None = None) -> Any:
        """What follows from the counter alone is computed once for each run, and then looked up."""

        def rule(term: Term, visit: Callable[[Term], Term]) -> Term | None:
            if term is inner or term is self.counter:
                return position if term is inner else owner
            if terms.is_live(term) and is_used is not None and (inner in term.free or term.dtype == torch.bool):
                kept = visit(term.operands[0])
                return terms.both(is_used, kept) if term.dtype == torch.bool else where(is_used, kept, 0)
            if inner not in term.free:
                return pick(table(term, self.counter), 0, [owner]) if self.counter in term.free else term
            return None

        return terms.rewritten(roots, rule)


def _tile_rows(total: int, runs: int) -> int:
    return 128 if total >= 96 * runs else 64 if total >= 24 * runs else 16


class Tiles(NamedTuple):
    roots: Any
    variables: list[Var]  # the tile, and the row in it
    is_real: Term
    layout: Runs  # of each iteration's tiles


def multiplies(roots: Any) -> bool:
    return any(terms.is_live(it) for it in terms.beneath(roots))


def are_consecutive(ends: tuple[Term, Term], counter: Var, known: Collection[tuple[Term, Term]]) -> bool:
    """Whether each iteration's slice starts where the last one ended."""
    following = terms.substitute(ends[0], {counter: elementwise(torch.add, counter, 1)})
    return ends in known or ends in workspace().consecutive or following is ends[1]


def in_tiles(roots: Any, axis: Axis, counter: Var, guard: Term | None, are_apart: bool) -> Tiles:
    """`roots` at each row of some tiles. Slices that `are_apart` are no longer in all than their tensor.

    A tile holds rows of one iteration, so that a matmul by that iteration's weights stays a matmul.
    """
    is_inside, runs = axis.with_checks(axis.is_inside), counter.extent
    total = axis.position.extent if are_apart else total_of(axis.count, runs) or runs * axis.position.extent
    size = _tile_rows(total, runs)
    tile, lane = Var(min(runs, total) + (total - min(runs, total)) // size), Var(size)
    needed = elementwise(torch.floor_divide, elementwise(torch.add, where(guard, axis.count, 0), size - 1), size)
    layout = Runs(counter, needed)
    used = terms.checked(layout.total, elementwise(torch.le, layout.total, tile.extent)) if are_apart else layout.total
    owner, place = layout.place_of(tile)
    position = elementwise(torch.add, elementwise(torch.mul, place, size), lane)
    is_used = elementwise(torch.lt, tile, used)
    roots, is_inside = layout.at((roots, is_inside), owner, axis.position, position, is_used)
    return Tiles(roots, [tile, lane], elementwise(torch.logical_and, is_used, is_inside), layout)
