"""Tensors as functions of integer variables: a loop's counter, or the position along an axis of unknown length.

A term is what one iteration computes at one position. It is evaluated for all of them at once, as a tensor with one
leading axis for each of its variables, and those operators are what the trace records.
"""

import itertools
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelwright.compat.torch.functional import has_known_values
from kernelwright.compat.torch.modes import no_function_modes, untraced
from kernelwright.compat.torch.tensors import version_of
from kernelwright.compat.torch.trees import tree_leaves, tree_map_only

aten = torch.ops.aten
_numbers = itertools.count()

# The compiler lowers it, and a file that leaves it to PyTorch has the host's function of that name.
LIBRARY = torch.library.Library("kernelwright", "FRAGMENT")
LIBRARY.define(
    "attention_among(Tensor query, Tensor key, Tensor value, Tensor is_real, Tensor? is_seen, float? scale) -> Tensor"
)
LIBRARY.impl(
    "attention_among", lambda query, key, value, *_: query.new_empty(*query.shape[:-1], value.shape[-1]), "Meta"
)


class Unstageable(Exception):
    """`forward` does something with a size or a condition from data that has no form in a graph."""


class Term:
    """`function` of `args`, which hold other terms. Its shape has extent one where a variable stands for an axis."""

    def __init__(self, function: Any, args: tuple[Any, ...], shape: Sequence[int], dtype: torch.dtype) -> None:
        self.function, self.args, self.shape, self.dtype = function, args, tuple(shape), dtype
        self.operands: list[Term] = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Term)]
        self.free: frozenset[Var] = frozenset().union(*(it.free for it in self.operands))
        self.is_static: bool = all(it.is_static for it in self.operands)  # it reads no tensor
        self.is_carried: bool = any(it.is_carried for it in self.operands)  # it reads an earlier iteration's result
        self.number = next(_numbers)

    def example(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


class Var(Term):
    """It is evaluated at 0 to `bound` - 1. An index that it leads to may be the first to show that bound."""

    def __init__(self, bound: int | None, like: "Var | None" = None) -> None:
        super().__init__(None, (), (), torch.int64)
        self.order: int = like.order if like else self.number  # of its axis among the leading ones
        self.bound, self.free = bound, frozenset({self})

    @property
    def extent(self) -> int:
        if self.bound is None:
            raise Unstageable("nothing bounds a size that depends on data")
        return max(self.bound, 1)


class Given(Term):
    def __init__(self, tensor: torch.Tensor) -> None:
        if not all(isinstance(extent, int) for extent in tensor.shape):
            raise Unstageable("a size has been read on the host")
        super().__init__(None, (), tensor.shape, tensor.dtype)
        self.tensor, self.version, self.is_static = tensor, version_of(tensor), False


class Carried(Term):
    """What a variable holds when an iteration starts."""

    def __init__(self, first: Term, counter: Var) -> None:
        super().__init__(None, (), first.shape, first.dtype)
        self.first, self.free, self.is_static, self.is_carried = first, first.free | {counter}, False, True


@dataclass
class Workspace:
    """The terms of one trace."""

    device: str = "cpu"
    making_on: str = "meta"
    known: dict[Any, Term] = field(default_factory=dict)
    values: dict[tuple[Term, bool], torch.Tensor] = field(default_factory=dict)
    most: dict[Term, int] = field(default_factory=dict)  # of a count
    totals: dict[Term, int] = field(default_factory=dict)  # of a count or a mask's set elements, over a whole loop
    below: dict[Term, int] = field(default_factory=dict)  # of a position, which is not negative either
    ascending: dict[Term, bool] = field(default_factory=dict)  # such positions, and whether they may repeat
    consecutive: set[tuple[Term, Term]] = field(default_factory=set)  # the ends of slices that a split has made
    lengths: dict[Term, Any] = field(default_factory=dict)  # the counts that the host has read
    axes: dict[Any, Any] = field(default_factory=dict)
    guard: Term | None = None  # where the statement that is running would run in eager
    loops: list[Any] = field(default_factory=list)


_workspaces: list[Workspace] = []


def workspace() -> Workspace:
    return _workspaces[-1]


@contextmanager
def new_workspace(device: str) -> Iterator[None]:
    _workspaces.append(Workspace(device))
    try:
        yield
    finally:
        _workspaces.pop()


@contextmanager
def under(guard: Term | None) -> Iterator[None]:
    outer, workspace().guard = workspace().guard, guard
    try:
        yield
    finally:
        workspace().guard = outer


def given(tensor: torch.Tensor) -> Term:
    with no_function_modes():
        key = id(tensor), version_of(tensor)
        return workspace().known.get(key) or workspace().known.setdefault(key, Given(tensor))


def can_follow(tensor: torch.Tensor) -> bool:
    """Whether its shape is known, and its values are not."""
    with no_function_modes():
        return all(isinstance(it, int) for it in tensor.shape) and not has_known_values(tensor)


def known_as(tensor: torch.Tensor) -> Term | None:
    with no_function_modes():
        return workspace().known.get((id(tensor), version_of(tensor)))


def made(function: Any, args: tuple[Any, ...], shape: Sequence[int], dtype: torch.dtype) -> Term:
    """Equal terms are one object."""
    spelled = repr(tree_map_only(Term, lambda term: f"%{term.number}", args))
    key = function, spelled, tuple(shape), dtype
    if key not in workspace().known:
        term = workspace().known[key] = Term(function, args, shape, dtype)
        term.free -= {args[1]} if function is _table else set()
    return workspace().known[key]


def _ordered(variables: frozenset[Var]) -> list[Var]:
    return sorted(variables, key=lambda variable: (variable.order, variable.number))


def _aligned(term: Term, variables: list[Var], rank: int, value: Callable[[Term], torch.Tensor]) -> torch.Tensor:
    leading = [it.extent if it in term.free else 1 for it in variables]
    return value(term).reshape([*leading, *[1] * (rank - len(term.shape)), *term.shape])


def _each(term: Term, value: Callable[[Term], torch.Tensor]) -> torch.Tensor:
    function, args, kwargs, item = term.args
    operands = list(dict.fromkeys(term.operands))

    def once(*tensors: torch.Tensor) -> torch.Tensor:
        given, named = tree_map_only(Term, dict(zip(operands, tensors, strict=True)).get, (args, kwargs))
        result = function(*given, **named)
        return (result if item is None else result[item]).reshape(term.shape)

    for variable in reversed(_ordered(term.free)):
        once = torch.vmap(once, tuple(0 if variable in it.free else None for it in operands))
    return once(*map(value, operands))


def _elementwise(term: Term, value: Callable[[Term], torch.Tensor]) -> torch.Tensor:
    variables = _ordered(term.free)
    operands = tree_map_only(Term, lambda it: _aligned(it, variables, len(term.shape), value), term.args[1:])
    return term.args[0](*operands)


def _table(term: Term, value: Callable[[Term], torch.Tensor]) -> torch.Tensor:
    inner, variable, axis = term.args
    variables = _ordered(inner.free | {variable})
    whole = _aligned(inner, variables, len(inner.shape), value).expand([*(it.extent for it in variables), *inner.shape])
    return whole.movedim(variables.index(variable), len(variables) - 1 + axis)


def _pick(term: Term, value: Callable[[Term], torch.Tensor]) -> torch.Tensor:
    source, axis, indices, is_checked = term.args
    own, varying = _ordered(source.free), _ordered(frozenset().union(*(it.free for it in indices)))
    shared, apart = [it for it in own if it in varying], [it for it in own if it not in varying]
    rank, first = len(term.shape) - len(source.shape) + len(indices), len(own) + axis
    order = [*map(own.index, apart), *range(len(own), first), *map(own.index, shared)]
    arranged = value(source).permute([*order, *range(first, len(own) + len(source.shape))])
    if not is_checked:
        indices = [_inside(it, extent) for it, extent in zip(indices, source.shape[axis:], strict=False)]
    positions = [None] * (len(apart) + axis) + [_aligned(it, varying, rank, value) for it in (*shared, *indices)]
    picked = (aten.index.Tensor if is_checked else aten._unsafe_index.Tensor)(arranged, positions)
    places = {it: apart.index(it) if it in apart else len(apart) + axis + varying.index(it) for it in term.free}
    leading = [places[it] for it in _ordered(term.free)]
    return picked.permute([*leading, *(it for it in range(picked.dim()) if it not in leading)])


def _product(term: Term, value: Callable[[Term], torch.Tensor]) -> torch.Tensor:
    letters = dict(zip(_ordered(term.free), string.ascii_uppercase, strict=False))
    leading = ("".join(letters[it] for it in _ordered(each.free)) for each in (*term.operands, term))
    a, b, result = map(str.__add__, leading, term.args[2].replace("->", ",").split(","))
    return torch.einsum(f"{a},{b}->{result}", *map(value, term.operands))


def _attention(term: Term, value: Callable[[Term], torch.Tensor]) -> torch.Tensor:
    """The last variable that only ragged queries have gives their rows. The others are a batch."""
    _, key, values, _, _, scale, is_ragged = term.args
    variables = _ordered(term.free)
    own = [variables.index(it) for it in variables if is_ragged and it not in key.free | values.free][-1:]

    def arranged(operand: Term) -> torch.Tensor:
        tensor = _aligned(operand, variables, len(term.shape), value)
        return tensor.transpose(own[0], -2) if own and variables[own[0]] in operand.free else tensor

    operands = list(map(arranged, term.operands))
    batch = torch.broadcast_shapes(*(it.shape[:-2] for it in operands), (1,))
    folded = [it.expand(*batch, -1, -1).reshape(-1, batch[-1], *it.shape[-2:]) for it in operands]
    result = torch.ops.kernelwright.attention_among(*[*folded, None][:5], scale)
    result = result.reshape(*batch, *result.shape[-2:])
    result = result.transpose(own[0], -2) if own else result
    return result.reshape(*(it.extent for it in variables), *term.shape)


def _set_positions(term: Term, value: Callable[[Term], torch.Tensor]) -> torch.Tensor:
    mask = value(term.args[0])
    rows = mask.reshape(-1, mask.shape[-1])
    columns = torch.arange(rows.shape[1], device=mask.device)
    places = (
        rows.cumsum(1, dtype=torch.int32) + (torch.arange(len(rows), device=mask.device) * len(columns) - 1)[:, None]
    )
    blank = torch.zeros(rows.numel(), dtype=torch.int32, device=mask.device)
    found = aten._unsafe_masked_index_put_accumulate(blank, rows, [places], columns.int().expand(rows.shape))
    return found.reshape(mask.shape)


def _live(term: Term, value: Callable[[Term], torch.Tensor]) -> torch.Tensor:
    return value(term.args[0])


@contextmanager
def _making_on(device: str) -> Iterator[None]:
    outer, workspace().making_on = workspace().making_on, device
    try:
        yield
    finally:
        workspace().making_on = outer


def factory(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls one, for whichever device a term is being evaluated on."""
    return function(*args, **kwargs, device=workspace().making_on)


def counting(count: int) -> Term:
    return call(factory, torch.arange, count)


def _evaluate(root: Term, on_host: bool) -> torch.Tensor:
    values, device = workspace().values, "cpu" if on_host else workspace().device

    def value(term: Term) -> torch.Tensor:
        if isinstance(term, Given):
            return term.tensor
        if isinstance(term, Carried):
            raise Unstageable("a loop needs the result of its last iteration here")
        if (term, on_host) not in values:
            if isinstance(term, Var):
                found = torch.arange(term.extent, device=device)
            else:
                found = term.function(term, value).to(term.dtype)
            values[term, on_host] = found
        return values[term, on_host]

    with no_function_modes(), _making_on(device):
        return value(root)


def evaluate(term: Term) -> torch.Tensor:
    if term.free:
        raise Unstageable("a value outlives its loop")
    read = [it for it in beneath(term) if isinstance(it, Given)]
    with no_function_modes():
        if any(version_of(it.tensor) != it.version for it in read):
            raise Unstageable("a tensor is overwritten while a selection from it is in use")
    for loop in workspace().loops:
        loop.read += [it.tensor for it in read]
    return _evaluate(term, False)


def static_values(term: Term) -> list[Any] | None:
    """All of them, if it reads no tensor and so is known now."""
    if not term.is_static or any(it.bound is None for it in term.free):
        return None
    with untraced():
        return _evaluate(term, True).flatten().tolist()


def constant(number: Any, dtype: torch.dtype | None = None, shape: Sequence[int] = ()) -> Term:
    natural = {bool: torch.bool, int: torch.int64, float: torch.float64}[type(number)]
    return call_as(shape, dtype or natural, factory, (torch.full, list(shape), number), {"dtype": dtype or natural})


def _typed(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with untraced(), _making_on("meta"):
        given, named = tree_map_only(Term, Term.example, (args, kwargs))
        return function(*given, **named)


def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Term:
    """Any function of tensors, which is applied for each value of the variables."""
    result = _typed(function, args, kwargs)
    return call_as(result.shape, result.dtype, function, args, kwargs)


def call_as(
    shape: Sequence[int], dtype: torch.dtype, function: Any, args: Any, kwargs: Any, item: int | None = None
) -> Term:
    """`item` is which of several results it is."""
    return made(_each, (function, args, kwargs, item), shape, dtype)


def elementwise(function: Callable[..., Any], *args: Any) -> Term:
    result = _typed(function, args, {})
    return made(_elementwise, (function, *args), result.shape, result.dtype)


def cast(term: Term, dtype: torch.dtype) -> Term:
    return term if term.dtype == dtype else elementwise(torch.Tensor.to, term, dtype)


def reshaped(term: Term, shape: Sequence[int]) -> Term:
    return term if term.shape == tuple(shape) else call(torch.reshape, term, list(shape))


def where(condition: Term | None, chosen: Any, other: Any) -> Term:
    return chosen if condition is None or chosen is other else elementwise(torch.where, condition, chosen, other)


def both(*conditions: Term | None) -> Term | None:
    found = None
    for condition in dict.fromkeys(it for it in conditions if it is not None):
        found = condition if found is None else elementwise(torch.logical_and, found, condition)
    return found


def table(term: Term, variable: Var, axis: int = 0) -> Term:
    """At every value of `variable`, along a new axis."""
    own = Var(variable.extent, variable)
    inner = substitute(term, {variable: own})
    return made(_table, (inner, own, axis), [*term.shape[:axis], own.extent, *term.shape[axis:]], term.dtype)


def pick(source: Term, axis: int, indices: Sequence[Term], is_checked: bool = False) -> Term:
    """`source[..., i, j]`, with `i` on `axis`. An index that is not checked is brought into range."""
    with untraced():
        middle = torch.broadcast_shapes(*(it.shape for it in indices))
    shape = [*source.shape[:axis], *middle, *source.shape[axis + len(indices) :]]
    return made(_pick, (source, axis, tuple(cast(it, torch.int64) for it in indices), is_checked), shape, source.dtype)


def _inside(index: Term, extent: int) -> Term:
    return index if lies_in(index, extent) else elementwise(torch.clamp, index, 0, extent - 1)


def lies_in(index: Term, extent: int) -> bool:
    values = static_values(index)
    return values is not None and all(0 <= it < extent for it in values)


def checked(number: Term, holds: Term) -> Term:
    """The same, but the device stops unless `holds`."""
    nothing = pick(counting(2), 0, [where(holds, 0, 2)], is_checked=True)
    return elementwise(torch.add, number, nothing)


def checking(holds: Term) -> Term:
    """True, or the device stops."""
    return elementwise(torch.eq, checked(constant(0), holds), 0)


def product(a: Term, b: Term, equation: str) -> Term:
    """As `einsum`, with labels in lower case."""
    result = _typed(torch.einsum, (equation, a, b), {})
    return made(_product, (a, b, equation), result.shape, result.dtype)


def attention(
    operands: tuple[Term, Term, Term], is_real: Term, is_seen: Term | None, scale: float | None, is_ragged: bool
) -> Term:
    result = _typed(lambda q, k, v: q @ k.mT @ v, operands, {})
    return made(_attention, (*operands, is_real, is_seen, scale, is_ragged), result.shape, result.dtype)


def set_positions(mask: Term) -> Term:
    """Of a flat mask, followed by zeros."""
    return made(_set_positions, (mask,), mask.shape, torch.int32)


def live(term: Term) -> Term:
    """The same, but zero or false in a tile that holds no row. It marks work that is worth skipping there."""
    return made(_live, (term,), term.shape, term.dtype)


def is_live(term: Term) -> bool:
    return term.function is _live


def is_pick(term: Term) -> bool:
    return term.function is _pick


def applied(term: Term) -> tuple[str, Sequence[Any]]:
    """The name of the PyTorch function that it applies, and that function's arguments, unless that has a factor."""
    if term.function not in (_each, _elementwise) or (term.function is _each and "alpha" in term.args[2]):
        return "", ()
    return term.args[0].__name__.strip("_"), term.args[1] if term.function is _each else term.args[1:]


def rebuilt(term: Term, change: Callable[[Term], Term]) -> Term:
    return made(term.function, tree_map_only(Term, change, term.args), term.shape, term.dtype)


def rewritten(roots: Any, rule: Callable[[Term, Callable[[Term], Term]], Term | None]) -> Any:
    """The terms in `roots`, each as `rule` gives it, or else with its operands rewritten. `rule` can rewrite others."""
    done: dict[Term, Term] = {}

    def visit(term: Term) -> Term:
        if term not in done:
            done[term] = rule(term, visit) or (rebuilt(term, visit) if term.operands else term)
        return done[term]

    return tree_map_only(Term, visit, roots)


def substitute(roots: Any, replacements: Mapping[Any, Term]) -> Any:
    def rule(term: Term, _: Any) -> Term | None:
        return replacements.get(term) or (None if any(it.free <= term.free for it in replacements) else term)

    return rewritten(roots, rule)


def beneath(roots: Any) -> list[Term]:
    found = list(dict.fromkeys(leaf for leaf in tree_leaves(roots) if isinstance(leaf, Term)))
    seen = set(found)
    for term in found:
        found += [it for it in dict.fromkeys(term.operands) if it not in seen]
        seen.update(term.operands)
    return found
