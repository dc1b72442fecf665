"""Run-time sizes: which axes tracing leaves free, and how its symbols are written for the compiler."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import sympy
import torch
from torch.overrides import TorchFunctionMode

from kernelwright.capture.origins import line_at
from kernelwright.capture.spelling import CaptureError, Names
from kernelwright.compat.torch.symbols import Assumptions, as_python, example_of, expression_of

AUTOMATIC = "auto"
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MOST_TRIED = 4096


def free_axes(
    module: torch.nn.Module, names: Sequence[str], tensors: Sequence[torch.Tensor], wanted: Sequence[str]
) -> list[set[int]]:
    """For each argument, its axes among `wanted`: each is "x:0", "0:0" by the argument's position, or "auto".

    With "?" after it, forward may fix the axis.
    """
    axes: list[set[int]] = [set() for _ in tensors]
    for entry in wanted:
        if entry == AUTOMATIC:
            axes = [own | guessed for own, guessed in zip(axes, _batches_and_sequences(module, tensors), strict=True)]
            continue
        position, axis = _parse(entry, names, tensors)
        axes[position].add(axis)
    return axes


def without_ones(axes: Sequence[set[int]], tensors: Sequence[torch.Tensor]) -> list[set[int]]:
    return [{axis for axis in own if tensor.shape[axis] != 1} for own, tensor in zip(axes, tensors, strict=True)]


def _parse(entry: str, names: Sequence[str], tensors: Sequence[torch.Tensor]) -> tuple[int, int]:
    name, _, axis = entry.removesuffix("?").rpartition(":")
    positions = {known: i for i, own in enumerate(names) for known in (own, str(i))}
    if name not in positions:
        raise CaptureError(f"the dynamic axis {entry} names no tensor of forward: write {(names or 'x')[0]}:0")
    rank = tensors[positions[name]].dim()
    if axis not in map(str, range(-rank, rank)):
        raise CaptureError(f"the dynamic axis {entry} is not among the {rank} of {name}")
    return positions[name], int(axis) % rank


def _batches_and_sequences(module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> list[set[int]]:
    """Every axis of up to three. Of more, the first, and the third unless they are an image's."""
    is_image = any(parameter.dim() >= 4 for parameter in module.parameters())
    axes = [range(t.dim()) if t.dim() <= 3 else [0] if is_image or t.dim() > 4 else [0, 2] for t in tensors]
    # Tensors that must agree, as a mask does with its sequence, are free together.
    extents = {t.shape[axis] for t, own in zip(tensors, axes, strict=True) for axis in own if axis and t.dim() > 3}
    extents |= {t.shape[1] for t in tensors if t.dim() in (2, 3) and not is_image}
    # An axis of one is there to be broadcast, unless it is the whole example's batch.
    least = 1 if all(t.shape[:1] in ((), (1,)) for t in tensors) else 2
    return [
        {a for a, extent in enumerate(t.shape) if (a in own or extent in extents) and extent >= (2 if a else least)}
        for t, own in zip(tensors, axes, strict=True)
    ]


class KeepingSizes(TorchFunctionMode):
    """Takes one-dimensional max pools as two-dimensional ones: PyTorch's own fix the length."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "max_pool1d":
            return func(*args, **(kwargs or {}))
        return _max_pool1d(*args, **(kwargs or {}))


def _max_pool1d(
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> torch.Tensor:
    along = zip((1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True)
    window, step, pad, gap = ((across, value if isinstance(value, int) else value[0]) for across, value in along)
    return torch.max_pool2d(input.unsqueeze(-2), window, step, pad, gap, ceil_mode).squeeze(-2)


def _not_one(symbol: sympy.Symbol) -> set[sympy.Basic]:
    return {sympy.Ne(symbol, 1), sympy.Gt(symbol, 1), sympy.Ge(symbol, 2)}


class Sizes:
    """The symbols in the arguments' shapes, and a name for every other factor of an extent."""

    def __init__(self, arguments: dict[str, torch.Tensor], names: Names) -> None:
        self.shapes = [tensor.shape for tensor in arguments.values()]
        self.fresh = names.fresh
        self.names: dict[sympy.Expr, str] = {}
        self.examples: dict[sympy.Symbol, int] = {}
        self.table: list[dict[str, Any]] = []
        self.traced: Assumptions | None = None
        self.assumed: list[sympy.Basic] = []
        self.may_be_one: set[sympy.Symbol] = set()  # whatever tracing assumed
        for expression, tensor in arguments.items():
            for axis, extent in enumerate(tensor.shape):
                if isinstance(extent, torch.SymInt) and expression_of(extent).is_Symbol:
                    self._add_symbol(
                        extent, self._wish(expression, tensor, axis), f"size_of({expression!r}, {expression}, {axis})"
                    )
        if not all(self.knows(extent) for shape in self.shapes for extent in shape if not isinstance(extent, int)):
            raise CaptureError("forward ties a dynamic axis to a size that no argument has: name fewer axes")

    def _wish(self, argument: str, tensor: torch.Tensor, axis: int) -> str:
        """A name for a size, by where it is first met."""
        free = {expression_of(it) for it in tensor.shape[2:] if isinstance(it, torch.SymInt)}
        is_spatial = axis >= 2 and len(free) > 1 and tensor.dim() in (4, 5)
        wish = ("depth", "height", "width")[axis - tensor.dim()] if is_spatial else "length" if axis else "batch"
        return f"{argument}_{wish}" if wish in self.names.values() and argument.isidentifier() else wish

    def _add_symbol(self, extent: torch.SymInt, wish: str, expression: str) -> None:
        if expression_of(extent) not in self.names:
            self.traced = Assumptions(extent)
            self.examples[expression_of(extent)] = example_of(extent)
            self._add(expression_of(extent), wish, expression)

    def _add(self, factor: sympy.Expr, wish: str, expression: str) -> None:
        self.names[factor] = self.fresh(wish)
        self.table.append({"name": self.names[factor], "expression": expression, "example": self._at_example(factor)})

    def _facts(self, factor: sympy.Expr) -> dict[str, Any]:
        """A symbol's range, or the terms of a sum of symbols' products."""
        if factor.is_Symbol and self.traced:
            lower, upper = self.traced.bounds(factor)
            return {"least": 1 if factor in self.may_be_one else int(max(lower, 1))} | (
                {"most": int(upper)} if upper < 2**31 else {}
            )
        terms = []
        for term in sympy.Add.make_args(sympy.expand(factor)):
            times, rest = term.as_coeff_Mul()
            powers = {base: power for base, power in rest.as_powers_dict().items() if base != 1}
            if not times.is_Integer or not all(base.is_Symbol and power > 0 for base, power in powers.items()):
                return {}
            sizes = [self.names[base] for base, power in powers.items() for _ in range(int(power))]
            terms.append({"times": int(times), "sizes": sizes})
        return {"terms": terms}

    def _at_example(self, expression: sympy.Expr) -> int:
        return int(expression.subs(self.examples))

    def knows(self, value: Any) -> bool:
        """Whether it is a symbolic number that follows from the arguments' shapes, and not from data."""
        return (
            bool(self.examples)
            and isinstance(value, _SYMBOLIC)
            and expression_of(value).free_symbols <= {*self.examples}
        )

    def python(self, expression: sympy.Basic) -> str:
        return as_python(expression, self.names)

    def spelled(self, number: int | torch.SymInt) -> str:
        if isinstance(number, int) or expression_of(number).is_number:
            return str(int(number))
        if not self.knows(number):
            raise CaptureError("forward returns a size that depends on a tensor's values; return it as a tensor")
        return self.python(expression_of(number))

    def extent(self, extent: int | torch.SymInt) -> Any:
        """A number, or a multiple of a product of sizes."""
        if isinstance(extent, int) or self._at_example(expression_of(extent)) == 0:
            return int(extent)
        for factor in self._factors(expression_of(extent))[1]:
            if factor not in self.names:
                self._add(factor, "extent", self.python(factor))
        return self.number(extent)

    def _factors(self, expression: sympy.Expr) -> tuple[int, list[sympy.Expr]]:
        times, rest = sympy.factor(expression).as_coeff_Mul()
        factors = [base for base, power in rest.as_powers_dict().items() for _ in range(int(power)) if base != 1]
        is_plain = times.is_Integer and sympy.Mul(*factors) == rest and all(self._at_example(f) > 0 for f in factors)
        return (int(times), sorted(factors, key=str)) if is_plain else (1, [expression])

    def number(self, value: Any) -> Any:
        """An operator's argument: as `extent` writes it where it can, else as Python."""
        if isinstance(value, torch.SymInt):
            times, factors = self._factors(expression_of(value))
            if all(factor in self.names for factor in factors):
                return {"times": times, "sizes": [self.names[factor] for factor in factors]} if factors else times
        return {"python": f"({self.python(expression_of(value))})", "reads_sizes": True}

    def keep_axes(self, shape: torch.Size, axes: int | Sequence[int] | None = None) -> None:
        """For a squeeze, which tracing takes to leave every symbolic axis in place."""
        named = range(len(shape)) if axes is None else [axes] if isinstance(axes, int) else axes
        self.assumed += [sympy.Ne(sympy.sympify(shape[axis]), 1) for axis in named if shape and self.knows(shape[axis])]

    def keep_position(self, extent: int | torch.SymInt, position: Any) -> None:
        """For a selection, where tracing takes an extent such as `length - 1` to be at least one."""
        if isinstance(position, int) and self.knows(extent) and not expression_of(extent).is_Symbol:
            self.assumed.append(sympy.Ge(expression_of(extent), max(position + 1, -position)))

    def conditions(self, ones: Collection[sympy.Symbol] = ()) -> list[sympy.Basic]:
        """What tracing assumed on its way through `forward`, and that no extent is empty. `ones` may be one."""
        waived = {it for symbol in (*ones, *self.may_be_one) for it in _not_one(symbol)}
        return [condition for condition in self._assumptions() if condition not in waived]

    def excluding_one(self) -> list[sympy.Symbol]:
        assumptions = self._assumptions()
        return [symbol for symbol in self.examples if not _not_one(symbol).isdisjoint(assumptions)]

    def anonymous_conditions(self) -> set[sympy.Basic]:
        """With each symbol named for its first axis, so that those of two traces compare."""
        names = {symbol: sympy.Symbol(str(min(self.axes_of({symbol})))) for symbol in self.examples}
        return {condition.xreplace(names) for condition in self._assumptions()}

    def axes_of(self, symbols: Collection[sympy.Symbol]) -> set[tuple[int, int]]:
        """Each an argument's position, and its axis."""
        return {
            (position, axis)
            for position, shape in enumerate(self.shapes)
            for axis, extent in enumerate(shape)
            if sympy.sympify(extent) in symbols
        }

    def values_at(self, symbols: dict[sympy.Symbol, int]) -> dict[str, int]:
        return {name: int(factor.subs(symbols)) for factor, name in self.names.items()}

    def _assumptions(self) -> list[sympy.Basic]:
        if self.traced is None:
            return []
        found = self.traced.conditions() + self.assumed
        for symbol in self.examples:
            lower, upper = self.traced.bounds(symbol)
            found += [sympy.Ge(symbol, lower)] if lower > 1 else []
            found += [sympy.Le(symbol, upper)] if upper < 2**31 else []
        found += [sympy.Ge(factor, 1) for factor in self.names if not factor.is_Symbol]
        return [it for it in dict.fromkeys(found) if it.free_symbols and it.free_symbols <= {*self.examples}]

    def check_serves(self, example: dict[str, torch.Size]) -> None:
        """Raises CaptureError if the file would refuse the arguments that it is built for."""
        if not self.table:
            return
        traced = [list(map(sympy.sympify, shape)) for shape in self.shapes]
        pairs = zip(itertools.chain(*traced), itertools.chain(*example.values()), strict=True)
        at = {extent: given for extent, given in pairs if extent.is_Symbol}
        needs = [
            f"{name} to have the shape {served}"
            for (name, given), shape in zip(example.items(), traced, strict=True)
            if (served := [int(extent.subs(at)) for extent in shape]) != list(given)
        ]
        needs += [self.python(condition) for condition in self.conditions() if not condition.subs(at)]
        if needs:
            raise CaptureError(
                f"a dynamic axis of extent one is traced at two, and the kernels would need {needs[0]}: "
                "give a larger example, or keep that axis fixed"
            )

    def trials(self) -> list[list[list[int]]]:
        """The arguments' shapes at two other sets of sizes that meet the conditions: the least, and odd ones."""
        conditions = self.conditions()
        least = [[*range(1, 9), e // 2, e] for e in self.examples.values()]
        odd = [[e + 3 + 2 * i, e + 8, 2 * e, e - 1, e // 2, e] for i, e in enumerate(self.examples.values())]
        found = []
        for options in (least, odd):
            for values in itertools.islice(itertools.product(*options), _MOST_TRIED):
                at = dict(zip(self.examples, values, strict=True))
                if min(values) > 0 and at != self.examples and all(condition.subs(at) for condition in conditions):
                    found.append([[int(sympy.sympify(e).subs(at)) for e in shape] for shape in self.shapes])
                    break
        return found

    def describe(self) -> dict[str, Any]:
        if not self.table:
            return {}
        spelled = {condition: self.python(condition) for condition in self.conditions()}
        places = self.traced.places() if self.traced else {}
        origins = {text: line_at(*places[condition]) for condition, text in spelled.items() if condition in places}
        conditions = list(spelled.values())
        sizes = [entry | self._facts(factor) for entry, factor in zip(self.table, self.names, strict=True)]
        return {"sizes": sizes, "size_conditions": conditions, "size_origins": origins, "other_shapes": self.trials()}


def check_free(names: Sequence[str], tensors: Sequence[torch.Tensor], wanted: Sequence[str]) -> None:
    """Raises CaptureError if a wanted axis of `tensors`, the traced arguments, can have one size only."""

    def is_free(extent: Any) -> bool:
        return isinstance(extent, torch.SymInt) and not expression_of(extent).is_number

    for entry in wanted:
        if entry.endswith("?"):
            continue
        if entry == AUTOMATIC:
            if not any(is_free(extent) for tensor in tensors for extent in tensor.shape):
                raise CaptureError("no size can be dynamic: forward or the weights fix every axis of the inputs")
            continue
        position, axis = _parse(entry, names, tensors)
        if not is_free(extent := tensors[position].shape[axis]):
            raise CaptureError(f"the axis {entry} cannot be dynamic: forward or the weights fix it at {extent}")
        if isinstance(extent, torch.SymInt) and example_of(extent) == 0:
            raise CaptureError(f"the dynamic axis {entry} is empty in the example: give a larger one")
