"""Which rule each function follows, and those that make an axis of unknown length."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelwright.capture.staging import along, bounds, indexing, rowwise, terms
from kernelwright.capture.staging.axes import Axis
from kernelwright.capture.staging.terms import Unstageable, call, elementwise, where, workspace
from kernelwright.capture.staging.values import (
    Items,
    Listed,
    Number,
    Staged,
    length_of,
    number,
    row_of,
    staged,
    term_of,
)
from kernelwright.compat.torch.trees import tree_leaves


def _is_ragged_at(value: Staged, dim: int) -> bool:
    return dim % value.ndim in value.axes


def joined(pieces: Sequence[Staged]) -> Staged:
    """End to end along their first axes."""
    if len(pieces) == 1 or all(it.axis is None for it in pieces):
        return pieces[0] if len(pieces) == 1 else Staged(call(torch.cat, [it.term for it in pieces]))
    first, rest = pieces[0], joined(pieces[1:])
    most = [it.axis.position.extent if it.axis else it.term.shape[0] for it in (first, rest)]
    axis = Axis(elementwise(torch.add, length_of(first), length_of(rest)), sum(most))
    workspace().most[axis.count] = sum(most)
    later = row_of(rest, elementwise(torch.sub, axis.position, length_of(first)))
    return Staged(
        where(elementwise(torch.lt, axis.position, length_of(first)), row_of(first, axis.position), later), axis
    )


def _cat(tensors: Any, dim: int = 0) -> Any:
    if isinstance(tensors, Listed):
        rows = tensors.rows
        if tensors.length is None and rows.axis is None:
            dim %= rows.ndim - 1
            return rowwise.apply(torch.flatten, rowwise.apply(torch.movedim, rows, 0, dim), dim, dim + 1)
        if tensors.length is None or dim % rows.ndim:
            raise Unstageable("tensors are joined whose number depends on data")
        return Staged.over(rows.term, rows.axes)
    pieces = list(map(staged, tensors))
    if len(pieces) == 1:
        return Staged.over(pieces[0].term, pieces[0].axes)
    if not any(_is_ragged_at(it, dim) for it in pieces):
        return rowwise.apply(torch.cat, pieces, dim)
    moved = joined([rowwise.apply(torch.transpose, it, 0, dim) if dim else it for it in pieces])
    return rowwise.apply(torch.transpose, moved, 0, dim) if dim else moved


def _stack(tensors: Any, dim: int = 0) -> Any:
    if not isinstance(tensors, Listed):
        return rowwise.apply(torch.stack, tensors, dim)
    if tensors.length is not None:
        raise Unstageable("tensors are stacked whose sizes depend on data")
    return rowwise.apply(torch.movedim, tensors.rows, 0, dim)


def _tensor(data: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    if isinstance(data, Listed):
        data = data.rows
    elif isinstance(data, list | tuple):
        items = [staged(_tensor(it)) if isinstance(it, list | tuple) else staged(it) for it in data]
        common = functools.reduce(torch.promote_types, (it.dtype for it in items))
        data = Staged(call(torch.stack, [terms.cast(term_of(it), common) for it in items]))
    elif not isinstance(data, Number):
        dtype = dtype or data.dtype
    natural = (
        torch.get_default_dtype()
        if data.dtype.is_floating_point
        else torch.promote_types(data.dtype, data.dtype if data.dtype == torch.bool else torch.int64)
    )
    return Staged(terms.cast(data.term, dtype or natural), data.axis, data.at)


def _as_tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Any:
    return data if type(data) is Staged and dtype in (None, data.dtype) else _tensor(data, dtype)


def _moved(x: Staged) -> Staged:
    x.is_shared = True  # whether eager makes a copy depends on the device
    return x


def _arange(*ends: Any, dtype: torch.dtype | None = None, device: Any = None) -> Staged:
    ends = tuple(number(term_of(it)) if isinstance(it, Staged | torch.Tensor) else it for it in ends)
    start, end = ends if len(ends) > 1 else (0, ends[0])
    if any(term_of(it).dtype.is_floating_point for it in ends):
        raise Unstageable("a range of floats depends on data")
    count = end - start if len(ends) > 1 else end
    axis = None if isinstance(count, int) else Axis.of_range(number(term_of(count)).term)
    steps = terms.reshaped(axis.position, [1]) if axis else terms.counting(count)
    return Staged(
        terms.cast(elementwise(torch.add, steps, term_of(start)) if len(ends) > 1 else steps, dtype or torch.int64),
        axis,
    )


def _nonzero(x: Any, as_tuple: bool = False) -> Any:
    found = indexing.coordinates(x)
    return found if as_tuple else rowwise.apply(torch.stack, found, 1)


def _where(condition: Any, *args: Any, **kwargs: Any) -> Any:
    return rowwise.apply(torch.where, condition, *args, **kwargs) if args or kwargs else indexing.coordinates(condition)


def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Staged:
    ids = term_of(x)
    if weights is not None or 0 in ids.shape:
        raise Unstageable("bincount has weights or no element")
    if workspace().below.get(ids, minlength + 1) <= minlength:
        bins = terms.reshaped(terms.counting(minlength), [minlength, 1])
        return Staged(call(torch.sum, elementwise(torch.eq, bins, ids), 1))
    most = terms.cast(elementwise(torch.add, call(torch.amax, ids, 0), 1), torch.int64)
    axis = Axis(elementwise(torch.clamp_min, most, minlength))
    count = call(torch.sum, elementwise(torch.eq, ids, axis.position), 0, True)
    least = where(workspace().guard, call(torch.amin, ids, 0), 0)
    return Staged(terms.checked(count, elementwise(torch.ge, least, 0)), axis)


def _to_list(x: Any) -> Any:
    return Listed(staged(x), True) if x.ndim else number(term_of(x))


def _equal(input: Any, other: Any) -> Any:
    if term_of(input).shape != term_of(other).shape:
        return False
    return number(call(torch.all, elementwise(torch.eq, term_of(input), term_of(other))))


def _allclose(input: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
    return number(call(torch.all, call(torch.isclose, term_of(input), term_of(other), *args, **kwargs)))


def _embedding(input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any) -> Any:
    if max_norm is not None:
        raise Unstageable("an embedding changes its weights")
    return indexing.get_item(weight, input)


def _narrow(x: Any, dim: int, start: Any, length: Any) -> Any:
    start = number(term_of(start))
    if (is_negative := start < 0) is not False:
        start = start + is_negative * x.shape[dim]
    return indexing.get_item(x, (*[slice(None)] * (dim % x.ndim), slice(start, start + length)))


def _split(function: Any, x: Any, sizes: Any = None, dim: int = 0, **named: Any) -> Any:
    sizes = next(iter(named.values()), sizes)
    if not isinstance(sizes, Listed):
        return rowwise.apply(function, x, sizes, dim)
    lengths = terms.cast(term_of(sizes.rows), torch.int64)
    excess = elementwise(torch.sub, call(torch.sum, lengths), term_of(x.shape[dim]))
    ends = terms.checked(call(torch.cumsum, lengths, 0), elementwise(torch.eq, where(workspace().guard, excess, 0), 0))

    def piece(index: Any) -> Any:
        end = terms.pick(ends, 0, [term_of(index)])
        start = elementwise(torch.sub, end, terms.pick(lengths, 0, [term_of(index)]))
        workspace().consecutive.add((start, end))
        return indexing.get_item(x, (*[slice(None)] * (dim % x.ndim), slice(Number(start), Number(end))))

    return Items(lengths.shape[0], piece)


def _masked_select(x: Any, mask: Any) -> Any:
    return indexing.get_item(*rowwise.apply(torch.broadcast_tensors, x, mask))


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm", "mv"), along.matmul),
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    "tensor": _tensor,
    "as_tensor": _as_tensor,
    **dict.fromkeys(("nonzero", "argwhere"), _nonzero),
    "__getitem__": indexing.get_item,
    "index_select": indexing.index_select,
    "select": lambda x, dim, index: indexing.get_item(x, (*[slice(None)] * (dim % x.ndim), index)),
    "narrow": _narrow,
    "masked_select": _masked_select,
    "embedding": _embedding,
    "einsum": along.einsum,
    "linear": along.linear,
    "scaled_dot_product_attention": along.attention,
    "stack": _stack,
    "arange": _arange,
    "bincount": _bincount,
    "item": lambda x: number(term_of(x)),
    "tolist": _to_list,
    "equal": _equal,
    "allclose": _allclose,
    **dict.fromkeys(("cpu", "cuda"), _moved),
}
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "any", "all", "prod"}
_FAMILIES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(("softmax", "log_softmax"), along.softmax),
    **dict.fromkeys(("var", "std"), along.variance),
    **dict.fromkeys(("tril", "triu"), along.triangle),
    **dict.fromkeys(("mse_loss", "l1_loss", "cross_entropy"), along.loss),
}


def apply(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = function.__name__
    kwargs = {_NUMPY_NAMES.get(key, key): value for key, value in kwargs.items()}
    if name in RULES:
        return RULES[name](*args, **kwargs)
    if function is torch.where:
        return _where(*args, **kwargs)
    if name in _REDUCTIONS and sum(isinstance(it, Staged | torch.Tensor) for it in tree_leaves([args, kwargs])) == 1:
        return along.reduce(function, *args, **kwargs)
    if name in _FAMILIES:
        return _FAMILIES[name](function, *args, **kwargs)
    return rowwise.apply(function, *args, **kwargs)


def note_result(function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
    """Follows, through views and casts, how few elements of a one-hot tensor are set, and how large positions are."""
    space, name = workspace(), getattr(function, "__name__", "")
    if not (args and isinstance(args[0], torch.Tensor)) or name not in {
        "one_hot",
        "topk",
        "argmax",
        *bounds.KEEPING_ZEROS,
    }:
        return
    made = result[1] if name == "topk" else result
    if not isinstance(made, torch.Tensor) or not all(isinstance(it, int) for it in (*made.shape, *args[0].shape)):
        return
    if name == "one_hot":
        space.totals[terms.given(made)] = args[0].numel()
    elif name in ("topk", "argmax"):
        dim = kwargs.get("dim", next(iter(args[1 + (name == "topk") :]), -1 if name == "topk" else None))
        space.below[terms.given(made)] = args[0].numel() if dim is None or not args[0].dim() else args[0].shape[dim]
    elif known := terms.known_as(args[0]):
        keeps_values = name != "sum" and made.dtype in (torch.int32, torch.int64)
        for facts in (space.totals, *[space.below] * keeps_values):
            facts.update({terms.given(made): facts[known]} if known in facts else {})
