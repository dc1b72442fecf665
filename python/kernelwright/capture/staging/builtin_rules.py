"""Python's built-in functions and logical operators, for numbers and lists that depend on data."""

import ast
import functools
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch

from kernelwright.capture.staging import effects, terms
from kernelwright.capture.staging.choosing import chosen, negated, truth
from kernelwright.capture.staging.loops import items_between, items_of
from kernelwright.capture.staging.terms import Term, elementwise, workspace
from kernelwright.capture.staging.values import Items, Listed, Number, Staged, number, term_of


def _converting(plain: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    def convert(*args: Any) -> Any:
        is_data = len(args) == 1 and isinstance(args[0], Staged | torch.Tensor)
        return number(terms.cast(term_of(args[0]), dtype)) if is_data else plain(*args)

    return convert


def _extreme(plain: Callable[..., Any], function: Callable[..., Any], reduction: Any) -> Callable[..., Any]:
    def better(first: Term, second: Term) -> Term:
        if not (first.dtype.is_floating_point or second.dtype.is_floating_point):
            return elementwise(function, first, second)
        beats = elementwise(torch.gt if plain is max else torch.lt, second, first)  # which no NaN does
        return terms.where(beats, terms.cast(second, torch.float64), terms.cast(first, torch.float64))

    def find(*args: Any, **options: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Listed) and args[0].has_numbers and not options:
            return reduction(args[0].rows).item()
        if options or not any(isinstance(it, Number) for it in args):
            return plain(*args, **options)
        return number(functools.reduce(better, map(term_of, args)))

    return find


def _length(value: Any) -> Any:
    return value.size() if isinstance(value, Listed) else value.shape[0] if isinstance(value, Staged) else len(value)


def _range(*ends: Any) -> Any:
    ends = tuple(number(term_of(it)) if isinstance(it, Staged | torch.Tensor) else it for it in ends)
    if not any(isinstance(it, Number) for it in ends):
        return range(*ends)
    return items_between(*((0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]))


class _Iterated(Items):
    """Outside a `for` statement, it is the iterator that it stands for."""

    def __init__(self, count: Any, at: Callable[[Any], Any], plain: Callable[[], Any]) -> None:
        super().__init__(count, at)
        self.plain = functools.cache(plain)

    def __iter__(self) -> Any:
        return self.plain()

    def __next__(self) -> Any:
        return next(self.plain())


def _enumerate(iterable: Any, start: int = 0) -> Any:
    if (items := items_of(iterable)) is None:
        return enumerate(iterable, start)
    return _Iterated(items.count, lambda i: (i + start, items.at(i)), lambda: enumerate(iterable, start))


def _zip(*iterables: Any, strict: bool = False) -> Any:
    found: list[Any] = list(map(items_of, iterables))
    if not all(it is not None and isinstance(it.count, int) for it in found) or len({it.count for it in found}) != 1:
        return zip(*iterables, strict=strict)
    return _Iterated(found[0].count, lambda i: tuple(it.at(i) for it in found), lambda: zip(*iterables, strict=strict))


def _under(condition: Term, compute: Callable[[], Any]) -> Any:
    with terms.under(terms.both(workspace().guard, condition)), effects.unchanged([compute]):
        return compute()


def _if(test: Any, chosen_one: Callable[[], Any], other: Callable[[], Any]) -> Any:
    condition = truth(test)
    if isinstance(condition, bool):
        return chosen_one() if condition else other()
    return chosen(condition, _under(condition, chosen_one), _under(negated(condition), other))


def _bool(value: Any = False) -> Any:
    condition = truth(value)
    return condition if isinstance(condition, bool) else Number(condition)


def _type(*args: Any, **options: Any) -> Any:
    value = args[0] if len(args) == 1 else None
    return value.kind if isinstance(value, Staged) else list if isinstance(value, Listed) else type(*args, **options)


def _is(value: Any, constant: bool, is_asserted: bool) -> Any:
    if isinstance(value, Number) and value.dtype == torch.bool:
        return value if constant == is_asserted else Number(negated(value.term))
    return (value is constant) == is_asserted


def _is_truth(value: Any) -> bool:
    return isinstance(value, Staged | torch.Tensor) and value.dtype == torch.bool and value.numel() == 1


def _logical(is_and: bool, first: Any, second: Callable[[], Any]) -> Any:
    if isinstance(truth(first), bool) or not _is_truth(first):
        return _if(first, *((second, lambda: first) if is_and else (lambda: first, second)))
    sides = [lambda: _bool(it) if _is_truth(it := second()) else it, lambda: not is_and]
    with effects.unchanged([second]):
        return _if(first, *(sides if is_and else sides[::-1]))


def _with_shape(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch lets a mode see sizes that are not numbers only if they come in a tuple."""

    def call(*args: Any, **kwargs: Any) -> Any:
        is_shape = any(isinstance(it, Number) for it in args) and all(isinstance(it, Number | int) for it in args)
        return (
            function(args, **kwargs)
            if is_shape and isinstance(function, BuiltinFunctionType)
            else function(*args, **kwargs)
        )

    return call


class _Index:
    def __getitem__(self, index: Any) -> Any:
        return index


_TAKING_SHAPES = {"zeros", "ones", "empty", "view", "reshape", "expand"}
CALLS: dict[str, Any] = {
    "int": _converting(int, torch.int64),
    "float": _converting(float, torch.float64),
    "bool": _bool,
    "min": _extreme(min, torch.minimum, torch.min),
    "max": _extreme(max, torch.maximum, torch.max),
    "len": _length,
    "range": _range,
    "enumerate": _enumerate,
    "zip": _zip,
    "type": _type,
}
# No name of the user's has brackets.
BUILTINS = {
    f"<{name}>": it
    for name, it in {
        **CALLS,
        "if": _if,
        "is": _is,
        "logical": _logical,
        "index": _Index(),
        "shape": _with_shape,
    }.items()
}


def _called(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(f"<{name}>", ast.Load()), list(args), [])


def _later(value: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)


class Rewriter(ast.NodeTransformer):
    def __init__(self, function: ast.FunctionDef) -> None:
        self.parameters = [it.arg for it in ast.walk(function.args) if isinstance(it, ast.arg)]
        stored = (it.id for it in ast.walk(function) if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store))
        inner = (it.arg for it in ast.walk(function) if isinstance(it, ast.arg))
        defined = (it.name for it in ast.walk(function) if isinstance(it, ast.FunctionDef | ast.ClassDef))
        imported = (it.asname or it.name for it in ast.walk(function) if isinstance(it, ast.alias))
        self.own = {*inner, *stored, *defined, *imported}

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in CALLS.keys() - self.own:
            node.func.id = f"<{node.func.id}>"
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args:
            node.args = [ast.Name("__class__", ast.Load()), ast.Name(self.parameters[0], ast.Load())]
        if isinstance(node.func, ast.Attribute) and node.func.attr.removeprefix("new_") in _TAKING_SHAPES:
            node.func = _called("shape", node.func)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Not):
            return node
        return ast.copy_location(_called("if", node.operand, *(_later(ast.Constant(it)) for it in (False, True))), node)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        match self.generic_visit(node):
            case ast.Compare(left, [ast.Is() | ast.IsNot() as test], [ast.Constant(bool()) as constant]):
                return ast.copy_location(_called("is", left, constant, ast.Constant(isinstance(test, ast.Is))), node)
        return node

    def _postpones(self, node: ast.expr) -> bool:
        """Whether its parts can go into lambdas."""
        self.generic_visit(node)
        return not any(isinstance(it, ast.NamedExpr) for it in ast.walk(node))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        if not self._postpones(node):
            return node
        return ast.copy_location(_called("if", node.test, _later(node.body), _later(node.orelse)), node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        if not self._postpones(node):
            return node
        is_and = ast.Constant(isinstance(node.op, ast.And))
        found = functools.reduce(lambda rest, first: _called("logical", is_and, first, _later(rest)), node.values[::-1])
        return ast.copy_location(found, node)
