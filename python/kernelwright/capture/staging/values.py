"""What `forward` is handed for tensors, numbers and lists that follow from data or from a loop's counter."""

import dataclasses
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelwright.capture import frames
from kernelwright.capture.staging import terms
from kernelwright.capture.staging.axes import Axis
from kernelwright.capture.staging.terms import Term, Unstageable, elementwise, workspace
from kernelwright.compat.torch.modes import no_function_modes


def _to_the_mode(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return torch.overrides.handle_torch_function(function, args[:1], *args, **kwargs)


class Staged:
    """A tensor. Along each of its `axes` of unknown length, the term has one element. Few rules take more than one."""

    def __init__(self, term: Term, axis: Axis | None = None, dim: int = 0) -> None:
        self.term, self.axes = term, {dim: axis} if axis else {}
        self.is_shared = False  # in eager, a write to it would show elsewhere
        self._made_under = workspace().guard, len(workspace().loops)

    @staticmethod
    def over(term: Term, axes: dict[int, Axis]) -> "Staged":
        made = Staged(term)
        made.axes = axes
        return made

    @property
    def axis(self) -> Axis | None:
        if len(self.axes) > 1:
            raise Unstageable("a tensor has two axes whose lengths depend on data")
        return self.axes.get(self.at)

    @property
    def at(self) -> int:
        return min(self.axes, default=0)

    @property
    def may_change(self) -> bool:
        return not self.is_shared and self._made_under == (workspace().guard, len(workspace().loops))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise Unstageable("a value that depends on data outlives the call")

    @property
    def kind(self) -> type:
        """Of what eager has in its place."""
        return torch.Tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # which `isinstance` tries second
        return self.kind if frames.tests_class(sys._getframe(1)) else type(self)

    @property
    def shape(self) -> Any:
        if not self.axes:
            return torch.Size(self.term.shape)
        return tuple(number(self.axes[i].count) if i in self.axes else it for i, it in enumerate(self.term.shape))

    dtype = property(lambda self: self.term.dtype)
    device = property(lambda self: torch.empty(0, device=workspace().device).device)
    is_cuda = property(lambda self: workspace().device == "cuda")
    ndim = property(lambda self: len(self.term.shape))
    requires_grad = False
    T = property(lambda self: self.permute(*reversed(range(self.ndim))))
    mT = property(lambda self: self.transpose(-2, -1))

    def dim(self) -> int:
        return len(self.term.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> Any:
        others = math.prod(self.term.shape)
        return others if self.axis is None else self.shape[self.at] if others == 1 else self.shape[self.at] * others

    def is_floating_point(self) -> bool:
        return self.term.dtype.is_floating_point

    def __getattr__(self, name: str) -> Any:
        method = getattr(torch.Tensor, name, None) if not name.startswith("_") else None
        if not callable(method):
            raise (AttributeError if method is None else Unstageable)(f"a value that depends on data has no {name}")
        return functools.partial(_to_the_mode, method, self)

    def __getitem__(self, index: Any) -> Any:
        return _to_the_mode(torch.Tensor.__getitem__, self, index)

    def __len__(self) -> int:
        return self.shape[0].__index__()

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __hash__(self) -> int:
        raise Unstageable("a key depends on data")

    def _on_the_host(self, convert: Callable[[Any], Any], *_: Any) -> Any:
        values = terms.static_values(self.term) if self.axis is None and not self.term.free else None
        return convert(values[0]) if values and len(values) == 1 else _to_the_mode(torch.Tensor.__bool__, self)

    __bool__, __index__ = (
        functools.partialmethod(_on_the_host, bool),
        functools.partialmethod(_on_the_host, operator.index),
    )
    __int__, __float__ = functools.partialmethod(_on_the_host, int), functools.partialmethod(_on_the_host, float)

    def __repr__(self) -> str:
        raise Unstageable("a text depends on data")


_BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift"]
for _name in (
    *(prefix + it for it in _BINARY for prefix in ("", "r", "i")),
    *["eq", "ne", "lt", "le", "gt", "ge", "neg", "invert", "abs", "setitem"],
):
    if hasattr(torch.Tensor, f"__{_name}__"):
        setattr(Staged, f"__{_name}__", functools.partialmethod(
            lambda self, method, *args: _to_the_mode(method, self, *args), getattr(torch.Tensor, f"__{_name}__")
        ))  # fmt: skip


def _arithmetic(function: Callable[..., Any], name: str, is_reflected: bool = False) -> Callable[..., Any]:
    def apply(self: "Number", other: Any) -> Any:
        if isinstance(other, list) and function is torch.mul:
            return Listed.repeating(other, self)
        if isinstance(other, torch.Tensor) or (isinstance(other, Staged) and not isinstance(other, Number)):
            return _to_the_mode(getattr(torch.Tensor, f"__{name}__"), Staged(self.term), other)
        if not isinstance(other, Number | int | float):
            return NotImplemented
        is_real = (
            function is torch.div or isinstance(other, float) or torch.float64 in (self.dtype, term_of(other).dtype)
        )
        if function is torch.pow and not is_real:
            # Python's integers have no largest, and a negative power of one is a float.
            if is_reflected or isinstance(other, Number) or other > 2:
                raise Unstageable("a power of integers depends on data")
            is_real = other < 0
        is_logic = name.removeprefix("r") in ("and", "or", "xor") or name == "or"
        dtype = torch.float64 if is_real else None if is_logic else torch.int64
        a, b = (terms.cast(term_of(it), dtype) if dtype else term_of(it) for it in (self, other))
        if is_reflected and function not in (torch.add, torch.mul):
            return number(elementwise(function, b, a))
        return number(elementwise(function, a, b if isinstance(other, Number) else other))

    return apply


class Number(Staged):
    """A Python number: a 0-d term that is int64, float64 or bool."""

    @property
    def kind(self) -> type:
        return {torch.bool: bool, torch.int64: int}.get(self.dtype, float)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return self.kind if frames.tests_class(sys._getframe(1)) else Number
        if not name.startswith("_") and frames.is_users(sys._getframe(1)):
            raise AttributeError(name)
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not frames.is_users(sys._getframe(1)):
            return super().__getattr__(name)
        raise (Unstageable if hasattr(self.kind, name) else AttributeError)(f"a number from data has no {name}")

    def __neg__(self) -> Any:
        return 0 - self  # type: ignore[operator]

    def __abs__(self) -> Any:
        return number(elementwise(torch.abs, self.term))

    def _refuse(self, *_: Any) -> Any:
        raise Unstageable("a number that depends on data meets an operator that has no rule")

    __lshift__ = __rshift__ = __rlshift__ = __rrshift__ = __ilshift__ = __irshift__ = __invert__ = __pos__ = _refuse
    __round__ = __divmod__ = __rdivmod__ = __format__ = _refuse


_function: Any
for _name, _function in {
    **{"add": torch.add, "sub": torch.sub, "mul": torch.mul, "truediv": torch.div, "floordiv": torch.floor_divide},
    **{"mod": torch.remainder, "and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor},
    **{
        "pow": torch.pow,
        "eq": torch.eq,
        "ne": torch.ne,
        "lt": torch.lt,
        "le": torch.le,
        "gt": torch.gt,
        "ge": torch.ge,
    },
}.items():
    setattr(Number, f"__{_name}__", _arithmetic(_function, _name))
    if _name in _BINARY:
        setattr(Number, f"__i{_name}__", _arithmetic(_function, _name))
        setattr(Number, f"__r{_name}__", _arithmetic(_function, f"r{_name}", is_reflected=True))


def number(term: Term) -> Any:
    """As `item` gives it. One that is the same in all iterations is a plain number."""
    if math.prod(term.shape) != 1:
        raise Unstageable("a tensor of several elements is taken as a number")
    dtype = torch.float64 if term.dtype.is_floating_point else torch.bool if term.dtype == torch.bool else torch.int64
    term = terms.cast(terms.reshaped(term, ()), dtype)
    values = terms.static_values(term)
    return values[0] if values is not None and len(set(values)) == 1 else Number(term)


def term_of(value: Any) -> Term:
    """Of a tensor or a number of known size."""
    if isinstance(value, Staged):
        if value.axis is not None:
            raise Unstageable("a tensor whose size depends on data is used where the size must be known")
        return value.term
    if not isinstance(value, torch.Tensor | int | float):
        raise Unstageable(f"a {type(value).__name__} would depend on data")
    return terms.given(value) if isinstance(value, torch.Tensor) else terms.constant(value)


def staged(value: Any) -> Staged:
    return value if isinstance(value, Staged) else Staged(term_of(value))


def row_of(rows: Staged, position: Term) -> Term:
    """With the first axis kept, of extent one."""
    if rows.axis is not None and rows.at == 0:
        return terms.substitute(rows.term, {rows.axis.position: position})
    if rows.term.shape[0] == 0:
        return terms.constant(0, rows.dtype, [1, *rows.term.shape[1:]])
    return terms.pick(term_of(rows), 0, [terms.reshaped(position, [1])])


def length_of(rows: Staged) -> Term:
    return rows.axis.count if rows.axis is not None and rows.at == 0 else terms.constant(term_of(rows).shape[0])


def settled(value: Staged) -> Any:
    """As a tensor or a number of the trace. A size that depends on data is read on the host for that."""
    with no_function_modes():
        if value.axis is None:
            tensor = terms.evaluate(value.term)
            return tensor.item() if isinstance(value, Number) else tensor.clone(memory_format=torch.contiguous_format)
        row = terms.reshaped(value.term, value.term.shape[: value.at] + value.term.shape[value.at + 1 :])
        padded = terms.evaluate(terms.table(row, value.axis.position, value.at))
        if value.axis.count not in workspace().lengths:
            workspace().lengths[value.axis.count] = terms.evaluate(value.axis.count).item()
        return torch.ops.aten.slice.Tensor(padded, value.at, 0, workspace().lengths[value.axis.count])


@dataclasses.dataclass
class Items:
    """What a loop goes through, if any of it can be asked for by its position."""

    count: Any
    at: Callable[[Any], Any]

    def __iter__(self) -> Iterator[Any]:
        return map(self.at, range(self.count))

    def __len__(self) -> int:
        return self.count.__index__()

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, Number):
            return list(self)[index]
        is_negative: Any = index < 0  # type: ignore[operator]
        return self.at(index if is_negative is False else index + is_negative * self.count)


class Listed(list[Any]):
    """A list of numbers, of lists of them, or of tensors, which `rows` has along its first axis.

    Tensors of unknown length are there end to end, and `length` says how many they are.
    """

    def __init__(self, rows: Staged, has_numbers: bool, length: Term | None = None) -> None:
        super().__init__([rows])  # for PyTorch's argument parser, which reads the list itself
        self.rows, self.has_numbers, self.length = rows, has_numbers, length

    @staticmethod
    def repeating(items: list[Any], count: Number) -> "Listed":
        if len(items) != 1 or not isinstance(items[0], Number | int | float):
            raise Unstageable("a list is repeated a number of times that depends on data")
        return Listed(Staged(terms.reshaped(term_of(items[0]), [1]), Axis.of_range(count.term)), True)

    def size(self) -> Any:
        return number(self.length or length_of(self.rows))

    def __len__(self) -> int:
        return self.size().__index__()

    def __getitem__(self, index: Any) -> Any:
        if self.length is not None:
            raise Unstageable("one is taken from a list of tensors whose sizes depend on data")
        return self.holding(self.rows[index], isinstance(index, slice))

    def holding(self, part: Any, is_list: bool) -> Any:
        part = staged(part)
        if is_list or (self.has_numbers and part.ndim):
            return Listed(part, self.has_numbers)
        return number(part.term) if self.has_numbers else part

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise Unstageable("a list that depends on data is changed, searched or compared")

    def __add__(self, other: Any) -> Any:
        return [*self, *other]

    def __radd__(self, other: Any) -> Any:
        return [*other, *self]

    append = extend = insert = pop = remove = sort = reverse = clear = copy = index = count = _refuse
    __setitem__ = __delitem__ = __iadd__ = __mul__ = __rmul__ = __imul__ = __contains__ = __reversed__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __repr__ = _refuse
