"""A Python loop whose body is run just once, for all its iterations."""

from collections.abc import Callable
from typing import Any

import torch

from kernelwright.capture import geometry
from kernelwright.capture.staging import bounds, carrying, rules, terms
from kernelwright.capture.staging.axes import Axis, Runs, are_consecutive, in_tiles, multiplies
from kernelwright.capture.staging.choosing import Unknown
from kernelwright.capture.staging.terms import Carried, Given, Term, Unstageable, Var, where, workspace
from kernelwright.capture.staging.values import Items, Listed, Number, Staged, length_of, number, staged, term_of
from kernelwright.capture.staging.writes import Write
from kernelwright.compat.torch.modes import no_function_modes


def items_of(iterable: Any) -> Items | None:
    if isinstance(iterable, range):
        return items_between(iterable.start, iterable.stop, iterable.step)
    if isinstance(iterable, Listed):
        return Items(iterable.size(), iterable.__getitem__)
    if isinstance(iterable, Staged | torch.Tensor) and iterable.ndim:
        return Items(iterable.shape[0], lambda i: iterable[i])
    return iterable if isinstance(iterable, Items) else None


def items_between(start: Any, stop: Any, step: Any) -> Items:
    step, length = step.__index__(), stop if isinstance(start, int) and start == 0 else stop - start
    count = length if step == 1 else (length + (step - 1 if step > 0 else step + 1)) // step
    scaled = (lambda i: i) if step == 1 else (lambda i: i * step)
    return Items(count, scaled if isinstance(start, int) and start == 0 else lambda i: scaled(i) + start)


class Collector:
    """Stands for a list while a loop appends to it. Each piece has items, or a tensor's rows, along its first axis."""

    def __init__(self) -> None:
        self.pieces: list[Listed] = []

    def append(self, item: Any) -> None:
        value = staged(item)
        value.is_shared = True
        if value.axis is None:
            self.add(
                Listed(
                    Staged(terms.reshaped(value.term, [1, *value.term.shape])), isinstance(item, Number | int | float)
                )
            )
        elif value.at == 0:
            self.add(Listed(value, False, terms.constant(1)))
        else:
            raise Unstageable("a list holds tensors whose later axes depend on data")

    def extend(self, items: Any) -> None:
        if isinstance(items, Listed):
            return self.add(items)
        for item in items:
            self.append(item)

    def add(self, piece: Listed) -> None:
        guard, rows = workspace().guard, piece.rows
        if guard is not None:
            most = rows.axis.position.extent if rows.axis else rows.term.shape[0]
            axis = Axis(where(guard, length_of(rows), 0), most)
            workspace().most[axis.count], axis.ends = most, rows.axis.ends if rows.axis else None
            rows = Staged(rules.row_of(rows, axis.position), axis)
        self.pieces.append(Listed(rows, piece.has_numbers, piece.length and where(guard, piece.length, 0)))

    def __iadd__(self, items: Any) -> "Collector":
        self.extend(items)
        return self

    def __bool__(self) -> bool:
        raise Unstageable("a loop reads a list that it appends to")

    def gathered(self, counter: Var, consecutive: set[tuple[Term, Term]]) -> Listed:
        """The pieces of all iterations. The second of each `consecutive` pair is the next iteration's first."""
        first = self.pieces[0]
        if any(
            (it.has_numbers, it.length is None, it.rows.dtype)
            != (first.has_numbers, first.length is None, first.rows.dtype)
            for it in self.pieces
        ):
            raise Unstageable("a list holds values of several kinds")
        rows = rules.joined([it.rows for it in self.pieces])
        lengths = [terms.table(it.length, counter) for it in self.pieces if it.length]
        length = terms.call(torch.sum, terms.call(torch.cat, lengths)) if lengths else None
        if rows.axis is None:
            return Listed(Staged(terms.call(torch.flatten, terms.table(rows.term, counter), 0, 1)), first.has_numbers)
        runs, ends = Runs(counter, rows.axis.count), rows.axis.ends
        are_apart = ends is not None and are_consecutive(ends, counter, consecutive)
        most = bounds.total_of(rows.axis.count, counter.extent) or counter.extent * rows.axis.position.extent
        most, count = (rows.axis.position.extent if are_apart else most), runs.total
        axis = Axis(terms.checked(count, terms.elementwise(torch.le, count, most)) if are_apart else count, most)
        workspace().most[axis.count] = most
        owner, place = runs.place_of(axis.position)
        if not multiplies(rows.term):
            return Listed(Staged(runs.at(rows.term, owner, rows.axis.position, place), axis), first.has_numbers, length)
        term, (tile, lane), _, layout = in_tiles(rows.term, rows.axis, counter, None, are_apart)
        padded = terms.call(torch.flatten, terms.table(terms.table(term, lane), tile), 0, 1)
        start = terms.elementwise(torch.mul, terms.pick(layout.starts, 0, [owner]), lane.extent)
        row = terms.pick(padded, 0, [terms.elementwise(torch.add, start, place)])
        return Listed(Staged(row, axis), first.has_numbers, length)


class Loop:
    """`assigned` are the names that its body binds, and `lists` those that it appends to."""

    def __init__(self, counter: Var, names: dict[str, Any], assigned: set[str], lists: set[str]) -> None:
        self.counter, self.names, self.assigned, self.lists = counter, names, assigned, lists
        self.before = dict(names)
        self.writes: list[Write] = []
        self.read: list[torch.Tensor] = []  # at once, by work that does not vary with the counter
        self.collectors: dict[str, Collector] = {}
        self.states = {name: Carried(term_of(it), counter) for name in assigned if _can_carry(it := names.get(name))}
        self.solved: dict[str, tuple[Term, Term]] = {}

    def run(self, body: Callable[[], None]) -> None:
        """Again whenever a variable turns out to have a closed form, which slices and sizes may then use."""
        workspace().loops.append(self)
        while True:
            self._start()
            body()
            following = self._following()
            read = set(terms.beneath(self._roots()))
            solved = {}
            for name, after in following.items():
                state = self.states[name]
                others = [it for other, it in following.items() if other != name]
                is_read = state in read or state in terms.beneath(others)
                if form := carrying.closed_form(state, after, self.counter, is_read):
                    solved[name] = form
            self.solved |= solved
            if not solved or not (
                read | set(terms.beneath([following[it] for it in following if it not in solved]))
            ) & {self.states[it] for it in solved}:
                break
        workspace().loops.pop()
        self._finish({name: it for name, it in following.items() if name not in self.solved})

    def _holding(self, name: str, term: Term) -> Any:
        return number(term) if isinstance(self.before[name], Number | int | float) else Staged(term)

    def _start(self) -> None:
        self.names.clear()
        self.names.update({name: it for name, it in self.before.items() if name not in self.assigned})
        self.writes, self.collectors = [], {name: Collector() for name in self.lists}
        self.names.update(self.collectors)
        for name, state in self.states.items():
            self.names[name] = self._holding(name, self.solved[name][0] if name in self.solved else state)
            if isinstance(self.names[name], Staged):
                self.names[name].is_shared = True

    def check(self, axis: Axis) -> None:
        """For a loop whose length depends on data, once its body has shown a bound for that."""
        for write in self.writes:
            write.guard = terms.both(write.guard, axis.is_inside)
        for piece in (piece for collector in self.collectors.values() for piece in collector.pieces):
            assert piece.rows.axis is not None
            piece.rows.axis.count = where(axis.is_inside, piece.rows.axis.count, 0)
        for name in self.states:
            value = self.names.get(name)
            if name not in self.solved and _can_carry(value) and term_of(value).shape == self.states[name].shape:
                self.names[name] = self._holding(name, where(axis.is_inside, term_of(value), self.states[name]))

    def _following(self) -> dict[str, Term]:
        """Of the variables that keep their form. The others are left out, and no iteration may read them."""
        found = {}
        for name, state in self.states.items():
            value = self.names.get(name)
            if name not in self.solved and _can_carry(value):
                term = term_of(value)
                if (term.shape, term.dtype) == (state.shape, state.dtype):
                    found[name] = term
        return found

    def _roots(self) -> list[Any]:
        pieces = [piece for collector in self.collectors.values() for piece in collector.pieces]
        return [
            [(it.rows, it.values, it.guard, it.axis and it.axis.count) for it in self.writes],
            [(it.rows.term, it.length, length_of(it.rows)) for it in pieces],
        ]

    def _check_apart(self, following: dict[str, Term]) -> None:
        with no_function_modes():
            roots = [self._roots(), list(following.values()), list(self.solved.values())]
            roots.append([it.first for it in terms.beneath(roots) if isinstance(it, Carried)])
            read = {geometry.storage_of(it.tensor) for it in terms.beneath(roots) if isinstance(it, Given)}
            read |= set(map(geometry.storage_of, self.read))
            written = [geometry.storage_of(it.target) for it in self.writes]
        if read & set(written) or any(
            not it.adds and written.count(at) > 1 for it, at in zip(self.writes, written, strict=True)
        ):
            raise Unstageable("a loop reads a tensor that it writes to, or writes to one twice")

    def _finish(self, following: dict[str, Term]) -> None:
        self._check_apart(following)
        consecutive = {
            (first, it) for name, (first, _) in self.solved.items() for it in _outcomes(self.names.get(name))
        }
        lasts = {name: last for name, (_, last) in self.solved.items()}
        if following:
            pieces = [piece.rows for collector in self.collectors.values() for piece in collector.pieces]
            writes, pieces = (
                [it for it in self.writes if it.values.is_carried],
                [it for it in pieces if it.term.is_carried],
            )
            outputs = [*(it.values for it in writes), *(it.term for it in pieces)]
            states, outputs = carrying.in_sequence(
                {self.states[name]: it for name, it in following.items()}, outputs, self.counter
            )
            lasts.update(zip(following, states, strict=True))
            for write, output in zip(writes, outputs, strict=False):
                write.values = output
            for piece, output in zip(pieces, outputs[len(writes) :], strict=True):
                piece.term = output
        if self.writes and workspace().loops:
            raise Unstageable("a loop in a loop writes to a tensor")
        for write in self.writes:
            write.make(self.counter, consecutive)
        self.names.clear()
        self.names.update(self.before, **{name: Unknown() for name in self.assigned})
        self.names.update({name: self._holding(name, last) for name, last in lasts.items()})
        for name, collector in self.collectors.items():
            if not collector.pieces:
                continue
            if isinstance(outer := self.before[name], Collector):
                outer.pieces.append(collector.gathered(self.counter, consecutive))
            else:
                self.names[name] = collector.gathered(self.counter, consecutive)


def _outcomes(value: Any) -> list[Term]:
    """What a number is on each side of the branches that chose it."""
    term = value.term if isinstance(value, Number) else value
    name, args = terms.applied(term) if isinstance(term, Term) else ("", ())
    return [it for side in args[1:] for it in _outcomes(side)] if name == "where" else [term]


def _can_carry(value: Any) -> bool:
    return isinstance(value, torch.Tensor | int | float) or (isinstance(value, Staged) and value.axis is None)
