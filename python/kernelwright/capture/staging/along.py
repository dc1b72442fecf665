"""The functions that run along an axis of unknown length: reductions, softmax, products and attention."""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelwright.capture.staging import rowwise, terms
from kernelwright.capture.staging.axes import Axis
from kernelwright.capture.staging.terms import Term, Unstageable, call, elementwise, where, workspace
from kernelwright.capture.staging.values import Staged, staged, term_of


def as_type(value: Staged, dtype: torch.dtype) -> Staged:
    return Staged.over(terms.cast(value.term, dtype), value.axes)


def _laid_out(
    axis: Axis, values: Sequence[tuple[Term, int]], more: Sequence[Term] = ()
) -> tuple[list[Term], Term, list[Term]]:
    """Each term with the axis in full at its dim, which of those elements are real, and `more` at each of them."""
    (moved, extra), variable, is_real = axis.in_place(([term for term, _ in values], list(more)))
    whole = [
        terms.table(terms.reshaped(term, term.shape[:dim] + term.shape[dim + 1 :]), variable, dim)
        for term, (_, dim) in zip(moved, values, strict=True)
    ]
    return whole, terms.table(is_real, variable), [terms.table(it, variable) for it in extra]


def _masked(is_real: Term, whole: Term, dim: int, fill: Any) -> Term:
    return where(terms.reshaped(is_real, [*is_real.shape, *[1] * (len(whole.shape) - 1 - dim)]), whole, fill)


def _identity(name: str, dtype: torch.dtype) -> Any:
    if name in ("sum", "any", "prod", "all"):
        return (bool if dtype == torch.bool else int)(name in ("prod", "all"))
    if dtype.is_floating_point:
        return -math.inf if "max" in name else math.inf
    return torch.iinfo(dtype).min if "max" in name else torch.iinfo(dtype).max


def _dims(x: Staged, dim: Any) -> list[int]:
    return [it % max(x.ndim, 1) for it in ([dim] if isinstance(dim, int) else dim or range(x.ndim))]


def reduce(function: Any, x: Any, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    name, x = function.__name__, staged(x)
    dims = _dims(x, dim)
    if x.axes.keys().isdisjoint(dims):
        return rowwise.apply(function, x, *(() if dim is None else (dim, keepdim)), **options)
    if name in ("max", "min") and dim is not None:
        raise Unstageable(f"{name} gives positions along an axis whose length depends on data")
    if name == "mean":
        total = reduce(torch.sum, x, dims, keepdim, dtype=torch.promote_types(x.dtype, torch.float32))
        count = math.prod(x.shape[it] for it in dims)
        return as_type(rowwise.apply(torch.div, total, count), options.get("dtype") or x.dtype)
    term = x.term
    for at, axis in (it for it in x.axes.items() if it[0] in dims):
        (whole,), is_real, _ = _laid_out(axis, [(term, at)])
        if "max" in name or "min" in name:
            is_filled = elementwise(torch.gt, where(workspace().guard, axis.count, 1), 0)
            is_real = elementwise(torch.logical_and, is_real, terms.checking(is_filled))
            function = torch.amax if "max" in name else torch.amin
        term = _masked(is_real, whole, at, _identity(name, x.dtype))
    left = {at - (not keepdim) * sum(it < at for it in dims): axis for at, axis in x.axes.items() if at not in dims}
    return Staged.over(call(function, term, dims[0] if len(dims) == 1 else dims, keepdim, **options), left)


def variance(function: Any, x: Any, dim: Any = None, *args: Any, keepdim: bool = False, **options: Any) -> Any:
    x = staged(x)
    if isinstance(dim, bool) or args or x.axes.keys().isdisjoint(dims := _dims(x, dim)):
        return rowwise.apply(function, x, dim, *args, keepdim=keepdim, **options)
    wide = as_type(x, torch.promote_types(x.dtype, torch.float32))
    squares = rowwise.apply(torch.square, rowwise.apply(torch.sub, wide, reduce(torch.mean, wide, dims, True)))
    freedom = math.prod(x.shape[it] for it in dims) - next((it for it in options.values() if it is not None), 1)
    found = rowwise.apply(torch.div, reduce(torch.sum, squares, dims, keepdim), freedom * (freedom > 0))
    return as_type(rowwise.apply(torch.sqrt, found) if function.__name__ == "std" else found, x.dtype)


def softmax(function: Any, x: Any, dim: int, dtype: Any = None, **_: Any) -> Any:
    x, function = staged(x), getattr(torch, function.__name__)
    if (axis := x.axes.get(dim := dim % x.ndim)) is None:
        return rowwise.apply(function, x, dim, dtype)
    (whole,), is_real, _ = _laid_out(axis, [(x.term, dim)])  # type: ignore[assignment]
    weights = call(function, _masked(terms.live(is_real), whole, dim, -math.inf), dim, dtype)
    return Staged.over(terms.pick(weights, dim, [terms.reshaped(axis.source, [1])]), x.axes)


def _is_softmax(term: Term) -> bool:
    """Then its padding is zero already, and attention is found only if nothing else comes before the product."""
    name, args = terms.applied(term)
    if terms.is_pick(term):
        return terms.applied(term.args[0])[0] == "softmax" and term.args[1] == len(term.shape) - 1
    return name in ("to", "type_as", "float", "half", "bfloat16") and _is_softmax(args[0])


def _product(operands: Sequence[Staged], labels: Sequence[str], result: str) -> Staged:
    sides = list(zip(operands, labels, strict=True))
    axes: dict[str, Axis] = {}
    for label in dict.fromkeys(own[at] for it, own in sides for at in it.axes):
        places = [(it, own.index(label)) for it, own in sides if label in own]
        if any(at not in it.axes and it.term.shape[at] != 1 for it, at in places):
            raise Unstageable("a product has an axis whose length is known on one side only")
        axes[label] = rowwise.distinct([it.axes[at] for it, at in places if at in it.axes], list(axes.values()))
    factors = [rowwise.on_axes(it, {at: axes[own[at]] for at in it.axes}).term for it, own in sides]
    for label in (it for it in axes if it not in result):
        moving = [i for i, (it, own) in enumerate(sides) if own.find(label) in it.axes]
        whole, is_real, _ = _laid_out(axes[label], [(factors[i], labels[i].index(label)) for i in moving])
        for i, term in zip(moving, whole, strict=True):
            dim = labels[i].index(label)
            is_zero = _is_softmax(factors[i]) and dim == len(term.shape) - 1
            factors[i] = term if is_zero else _masked(is_real, term, dim, 0)
    term = terms.product(factors[0], factors[1], f"{labels[0]},{labels[1]}->{result}")
    kept = {result.index(label): axis for label, axis in axes.items() if label in result}
    return Staged.over(terms.live(term) if len(kept) == len(axes) == 1 else term, kept)


def matmul(a: Any, b: Any) -> Staged:
    a, b = staged(a), staged(b)
    batch = string.ascii_lowercase[: max(a.ndim, b.ndim, 2) - 2]
    left, right = (batch + "xy")[-a.ndim :], (batch + "yz")[-b.ndim :] if b.ndim > 1 else "y"
    return _product((a, b), (left, right), batch + "x" * (a.ndim > 1) + "z" * (b.ndim > 1))


def einsum(equation: str, *operands: Any) -> Any:
    given = [staged(it) for it in (operands[0] if isinstance(operands[0], list | tuple) else operands)]
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    labels = inputs.split(",")
    is_plain = all(it.isalpha() and it.islower() and len(set(it)) == len(it) for it in labels)
    if len(given) != 2 or not arrow or not is_plain:
        return rowwise.apply(torch.einsum, equation, *given)
    return _product(given, labels, result)


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    result = matmul(input, weight.t() if isinstance(weight, torch.Tensor) else rowwise.apply(torch.t, weight))
    return result if bias is None else rowwise.apply(torch.add, result, bias)


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Staged:
    q, k, v = map(staged, (query, key, value))
    if dropout_p or attn_mask is not None or any(it.axis and it.at != it.ndim - 2 for it in (q, k, v)):
        raise Unstageable("attention has dropout, a mask or a batch beside a size that depends on data")
    if enable_gqa:
        k, v = (rowwise.apply(torch.repeat_interleave, it, q.term.shape[-3] // it.term.shape[-3], -3) for it in (k, v))
    if k.axis is not None and v.axis is not None:
        axis = rowwise.distinct([k.axis, v.axis], [])
        rows = [(rowwise.on_axis(it, axis).term, it.at) for it in (k, v)]
        (keys, values), is_real, (positions,) = _laid_out(axis, rows, [axis.position])
        is_real = terms.live(is_real)
    else:
        keys, values, positions = term_of(k), term_of(v), terms.counting(k.term.shape[-2])
        is_real = terms.constant(True, shape=positions.shape)
    is_seen = None
    if is_causal is not False:
        is_before = elementwise(torch.le, positions, positions_of(q, -2).term)
        is_seen = where(None if is_causal is True else term_of(is_causal), is_before, True)
    result = terms.attention((q.term, keys, values), is_real, is_seen, scale, q.axis is not None)
    return Staged(result, q.axis, len(result.shape) - 2)


def positions_of(x: Staged, dim: int) -> Staged:
    """0, 1, ... along an axis that is counted from the last, in a shape that broadcasts against `x`."""
    axis = x.axes.get(x.ndim + dim)
    steps = axis.position if axis else terms.counting(x.term.shape[dim])
    return Staged(terms.reshaped(steps, [x.term.shape[dim], *[1] * (-1 - dim)]), axis)


def triangle(function: Any, x: Any, diagonal: Any = 0) -> Any:
    x = staged(x)
    above = rowwise.apply(torch.sub, positions_of(x, -1), positions_of(x, -2))
    is_kept = rowwise.apply(torch.le if function.__name__ == "tril" else torch.ge, above, diagonal)
    return rowwise.apply(torch.where, is_kept, x, False if x.dtype == torch.bool else 0)


def loss(function: Callable[..., Any], *args: Any, reduction: str = "mean", **options: Any) -> Any:
    if any(options.get(it) is not None for it in ("weight", "size_average", "reduce")):
        raise Unstageable("a loss has weights beside a size that depends on data")
    if function.__name__ == "cross_entropy":
        each, counted = _cross_entropy(*args, **options)
    else:
        each, counted = rowwise.apply(_ELEMENTS[function.__name__], *args), None
    if reduction == "mean" and counted is not None:
        return rowwise.apply(torch.div, reduce(torch.sum, each), reduce(torch.sum, counted))
    return each if reduction == "none" else reduce(getattr(torch, reduction), each)


_ELEMENTS: dict[str, Callable[..., Any]] = {
    "mse_loss": lambda a, b: (a - b).square(),
    "l1_loss": lambda a, b: (a - b).abs(),
}


def _cross_entropy(x: Any, labels: Any, ignore_index: int = -100, **options: Any) -> tuple[Staged, Staged]:
    x, labels = staged(x), staged(labels)
    if options.get("label_smoothing") or x.ndim != 2 or labels.ndim != 1 or x.axis is None or x.at:
        raise Unstageable("cross entropy is not of rows and their labels")
    counted = rowwise.apply(torch.ne, labels := rowwise.on_axis(labels, x.axis), ignore_index)
    label = where(terms.both(workspace().guard, x.axis.is_inside, counted.term), labels.term, 0)
    label = where(elementwise(torch.lt, label, 0), x.term.shape[1], label)
    logs = terms.reshaped(call(torch.log_softmax, x.term, 1), x.term.shape[1:])
    each = elementwise(torch.neg, terms.pick(logs, 0, [label], is_checked=True))
    return Staged(where(counted.term, each, 0), x.axis), counted
