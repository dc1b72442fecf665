"""Symbolic sizes: their expressions, and what tracing assumed of them."""

import os
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv, free_unbacked_symbols
from torch.utils._sympy.printers import PythonPrinter

# What tracing raises where the next step depends on a tensor's values.
DATA_DEPENDENT_ERRORS = (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)


def expression_of(number: Any) -> Any:
    return number.node.expr


def example_of(number: Any) -> Any:
    """Its value at the example's sizes, or None if it depends on data."""
    return number.node.hint


def is_from_data(number: Any) -> bool:
    return bool(free_unbacked_symbols(number))


class KeepingUnknowns(ShapeEnv):
    """A size that depends on data stays unknown.

    PyTorch takes one that meets a known size to equal it, though it may be one, and broadcast.
    """

    def __init__(self) -> None:
        super().__init__()
        self.met: dict[sympy.Symbol, sympy.Expr] = {}

    def _set_replacement(self, a: sympy.Symbol, tgt: sympy.Expr, msg: str) -> None:
        if free_unbacked_symbols(a) and not free_unbacked_symbols(tgt):
            self.met[a] = tgt
        else:
            super()._set_replacement(a, tgt, msg)


def has_met_a_known_size(number: Any) -> bool:
    """Of a size that depends on data."""
    return not expression_of(number).free_symbols.isdisjoint(number.node.shape_env.met)


class _Printer(PythonPrinter):
    def __init__(self, names: dict[sympy.Expr, str]) -> None:
        super().__init__()
        self.names = names

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return self.names[symbol]


def as_python(expression: sympy.Basic, names: dict[sympy.Expr, str]) -> str:
    return str(_Printer(names).doprint(expression))


def _only_chooses_a_route(guard: Any) -> bool:
    """Whether it is a test inside PyTorch's own operators, after which both branches give the same values."""
    place = guard.sloc.framework_loc
    if not getattr(place, "filename", "").startswith(os.path.join(os.path.dirname(torch.__file__), "_")):
        return False
    if isinstance(guard.expr, sympy.Ne) and (guard.expr.rhs == 1 or place.name == "conv"):  # is it contiguous?
        return True
    return bool(place.name == "div_rtn")


class Assumptions:
    """Of the trace that `size` belongs to."""

    def __init__(self, size: torch.SymInt) -> None:
        self._env = size.node.shape_env

    def conditions(self) -> list[sympy.Basic]:
        asserted = [entry.expr for entries in self._env.deferred_runtime_asserts.values() for entry in entries]
        guards = [guard.expr for guard in self._env.guards if not _only_chooses_a_route(guard)]
        guards += [sympy.Ne(known, 1) for known in self._env.met.values()]  # or it would be the one to broadcast
        return [self._env.replace(condition) for condition in (*guards, *asserted)]

    def places(self) -> dict[sympy.Basic, tuple[str, int]]:
        """For each condition that came from a test, the file and line of that."""
        lines = {self._env.replace(guard.expr): guard.sloc.framework_loc for guard in reversed(self._env.guards)}
        return {condition: (it.filename, it.lineno) for condition, it in lines.items() if hasattr(it, "filename")}

    def bounds(self, symbol: sympy.Symbol) -> tuple[Any, Any]:
        known = self._env.var_to_range[symbol]
        return known.lower, known.upper
