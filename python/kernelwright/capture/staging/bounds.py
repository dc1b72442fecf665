"""What the host can know of counts that are on the device: how large one may be, and their sum over a loop."""

import math
from typing import Any

import torch

from kernelwright.capture.staging import terms
from kernelwright.capture.staging.terms import Given, Term, Var, workspace

# Their result has no more elements that are not zero than their first argument has.
KEEPING_ZEROS = {"to", "bool", "int", "long", "float", "half", "bfloat16", "type_as", "contiguous", "clone"}
KEEPING_ZEROS |= {"t", "transpose", "permute", "view", "reshape", "flatten", "squeeze", "unsqueeze", "sum", "any"}


def _least_known(*bounds: int | None) -> int | None:
    return min((it for it in bounds if it is not None), default=None)


def most_of(number: Any) -> int | None:
    if not isinstance(number, Term):
        return number if isinstance(number, int) else None
    if (values := terms.static_values(number)) is not None:
        return int(max(values))
    name, args = terms.applied(number)
    if number in workspace().most or not args:
        return workspace().most.get(number)
    if name in ("minimum", "clamp_max"):
        return _least_known(*map(most_of, args))
    if name == "remainder" and isinstance(args[1], int) and args[1] > 0:
        return args[1] - 1
    if name not in ("add", "maximum", "clamp_min", "where", "floor_divide", "to"):
        return None
    bounds: list[Any] = [most_of(it) for it in (args[1:] if name == "where" else args[:1] if name == "to" else args)]
    if None in bounds:
        return None
    if name == "floor_divide":
        return bounds[0] // args[1] if isinstance(args[1], int) and args[1] > 0 else None
    return sum(bounds) if name == "add" else max(bounds)


def least_of(number: Any) -> int:
    """Of a count."""
    name, args = terms.applied(number) if isinstance(number, Term) else ("", ())
    return args[1] if name == "clamp_min" and isinstance(args[1], int) else 0


def total_of(count: Any, runs: int) -> int | None:
    """A bound on its sum over a loop of `runs` iterations."""
    most = most_of(count)
    found = workspace().totals.get(count) if isinstance(count, Term) else None
    name, args = terms.applied(count) if isinstance(count, Term) else ("", ())
    if name in ("add", "where", "floor_divide", "clamp_min"):
        parts: list[Any] = [total_of(it, runs) for it in (args[1:] if name == "where" else args)]
        if name == "floor_divide":
            parts = [parts[0] // args[1] if parts[0] and isinstance(args[1], int) and args[1] > 0 else None]
        found = _least_known(found, None if None in parts else sum(parts))
    return _least_known(found, None if most is None else most * runs)


def _differs_each_time(term: Any) -> bool:
    values = terms.static_values(term) if isinstance(term, Term) and len(term.free) == 1 else None
    return values is not None and len(set(values)) == len(values) == next(iter(term.free)).extent


def sparse(term: Term) -> tuple[Term, int | None]:
    """The term, and a bound on its elements that are not zero in all of a loop's iterations, if they share a few.

    Each element of `experts == e` is set for one `e` alone. A product with such a mask is taken to be zero wherever the
    mask is, even if the other factor is not finite.
    """
    if terms.is_pick(term) and len(term.args[2]) == 1 and _differs_each_time(term.args[2][0]):
        return term, workspace().totals.get(term.args[0]) if isinstance(term.args[0], Given) else None
    name, args = terms.applied(term)
    operands = [it for it in args if isinstance(it, Term)]
    if name == "eq" and len(operands) == 2:
        for values, key in (operands, operands[::-1]):
            if not values.free and _differs_each_time(key) and not values.dtype.is_floating_point:
                return term, math.prod(term.shape)
    if name in KEEPING_ZEROS or (name in ("gt", "ne") and args[1] == 0):
        inner, total = sparse(operands[0])
        return terms.rebuilt(term, lambda it: inner if it is operands[0] else it), total
    for operand in operands if name in ("mul", "and", "logical_and") else ():
        inner, total = sparse(operand)
        if total is not None and operand.shape == term.shape:
            mask = terms.cast(inner, torch.bool)
            return terms.where(mask, term, 0) if term.dtype.is_floating_point else term, total
    return term, None


def limit(index: Term, extent: int) -> None:
    """Takes from an index into an axis of `extent` a bound for the variable that it grows with."""
    name, args = terms.applied(index)
    if isinstance(index, Var) and index.bound is None:
        index.bound = extent
    elif name in ("to", "long", "int", "reshape", "view", "unsqueeze"):
        limit(args[0], extent)
    elif name in ("floordiv", "floor_divide") and isinstance(args[1], int) and args[1] > 0:
        limit(args[0], extent * args[1])
    elif name == "add" and any(isinstance(it, int) and it >= 0 for it in args):
        limit(next(it for it in args if isinstance(it, Term)), extent)
