"""What a loop's variables carry from one iteration to the next.

A running sum or a value from the iteration before has a closed form, so the iterations stay independent. Any other
makes the loop sequential: its body is traced once, between marks that the compiler makes a loop of.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelwright.capture.staging import terms
from kernelwright.capture.staging.terms import Carried, Term, Unstageable, Var, call, elementwise, pick, table, where
from kernelwright.compat.torch.modes import no_function_modes

terms.LIBRARY.define("loop_state(Tensor of, int number) -> Tensor")
terms.LIBRARY.define("loop_item(Tensor of, int number) -> Tensor")
terms.LIBRARY.define(
    "loop_end(Tensor[] states, Tensor[] following, Tensor[] items, Tensor[] outputs, int steps) -> Tensor[]"
)
terms.LIBRARY.impl("loop_state", lambda of, number: of.new_empty(of.shape), "Meta")
terms.LIBRARY.impl("loop_item", lambda of, number: of.new_empty(of.shape[1:]), "Meta")
terms.LIBRARY.impl(
    "loop_end",
    lambda states, following, items, outputs, steps: [
        *(it.new_empty(it.shape) for it in states),
        *(it.new_empty([steps, *it.shape]) for it in outputs),
    ],
    "Meta",
)


def _increment(state: Carried, following: Term) -> Term | None:
    name, args = terms.applied(following)
    if following is state:
        return terms.constant(0, state.dtype, state.shape)
    if name == "where" and isinstance(args[1], Term) and isinstance(args[2], Term) and not args[0].is_carried:
        parts = [_increment(state, it) for it in args[1:]]
        return None if any(it is None for it in parts) else where(args[0], *parts)
    if name not in ("add", "iadd", "radd") or len(args) != 2:
        return None
    for old, added in (args, args[::-1]):
        is_free = not (isinstance(added, Term) and added.is_carried)
        if is_free and isinstance(old, Term) and (before := _increment(state, old)) is not None:
            return terms.cast(elementwise(torch.add, before, added), state.dtype)
    return None


def closed_form(state: Carried, following: Term, counter: Var, is_read: bool) -> tuple[Term, Term] | None:
    """Its value at the start of an iteration, and after the last."""
    if not following.is_carried:
        earlier = pick(table(following, counter), 0, [elementwise(torch.sub, counter, 1)])
        last = terms.substitute(following, {counter: terms.constant(counter.extent - 1)})
        return where(elementwise(torch.eq, counter, 0), state.first, earlier), last
    increment = _increment(state, following)
    if increment is None or (is_read and (state.shape or state.dtype.is_floating_point)):
        return None
    increments = table(increment, counter)
    earlier = elementwise(torch.sub, pick(call(torch.cumsum, increments, 0), 0, [counter]), increment)
    before, after = (elementwise(torch.add, state.first, it) for it in (earlier, call(torch.sum, increments, 0)))
    return terms.cast(before, state.dtype), terms.cast(after, state.dtype)


def in_sequence(following: dict[Carried, Term], outputs: Sequence[Term], counter: Var) -> tuple[list[Term], list[Term]]:
    """The last states, and each output as a function of the counter alone."""
    if any(it.free - {counter} for it in (*following.values(), *outputs)):
        raise Unstageable("a loop carries a tensor past a size that depends on data")
    marks, largest = torch.ops.kernelwright, max(math.prod(it.shape) for it in following)
    items: list[torch.Tensor] = []
    expands: dict[Term, bool] = {}

    def is_too_large(term: Term) -> bool:
        """To be computed for all steps beforehand, as an outer product is."""
        if term not in expands:
            moving = [it for it in term.operands if counter in it.free] if not terms.is_pick(term) else []
            size = math.prod(term.shape)
            grows = bool(moving) and size >= largest and size > 4 * max(math.prod(it.shape) for it in moving)
            expands[term] = grows or any(map(is_too_large, moving))
        return expands[term]

    def inside(term: Term, _: Callable[[Term], Term]) -> Term | None:
        if isinstance(term, Carried):
            return terms.given(states[term])
        if term.is_carried or counter not in term.free or is_too_large(term):
            return None if counter in term.free else term
        if term.free != {counter}:
            raise Unstageable("a loop carries a tensor past a size that depends on data")
        items.append(marks.loop_item(terms.evaluate(table(term, counter)), term.number))
        return terms.given(items[-1])

    with no_function_modes():
        states = {it: marks.loop_state(terms.evaluate(it.first), it.number) for it in following}
        ends = list(map(terms.evaluate, terms.rewritten([*following.values(), *outputs], inside)))
        found = marks.loop_end(list(states.values()), ends[: len(states)], items, ends[len(states) :], counter.extent)
    results: list[Any] = list(map(terms.given, found))
    return results[: len(states)], [pick(it, 0, [counter]) for it in results[len(states) :]]
