"""Runs a function statement by statement, so that its loops and branches may depend on data."""

import ast
import builtins
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import torch

from kernelwright.capture.frames import MARK
from kernelwright.capture.staging import effects, terms, writes
from kernelwright.capture.staging.axes import Axis
from kernelwright.capture.staging.builtin_rules import BUILTINS, CALLS
from kernelwright.capture.staging.choosing import Path, Unknown, merged, negated, truth
from kernelwright.capture.staging.definitions import definition_of
from kernelwright.capture.staging.loops import Collector, Loop, items_of
from kernelwright.capture.staging.terms import Term, Unstageable, Var, both, workspace
from kernelwright.capture.staging.values import Staged, number

_RESULT = "<result>"
WHOLE, BUT_THE_LAST, UNROLLED = range(3)

Place = tuple[CodeType, int]


@dataclass
class Plan:
    """What earlier tries have shown."""

    functions: set[CodeType] = field(default_factory=set)  # to run here
    loops: dict[Place, int] = field(default_factory=dict)  # how much of each is staged, if not WHOLE
    staged: list[Place] = field(default_factory=list)  # in this try; one that has failed is the last
    is_used: bool = False


def _nodes(block: Sequence[ast.AST]) -> Iterator[ast.AST]:
    return (node for statement in block for node in ast.walk(statement))


class Interpreter:
    def __init__(self, function: FunctionType, code: CodeType, arguments: dict[str, Any], plan: Plan) -> None:
        self.code, self.plan, self.names = code, plan, arguments
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self.outer = {**vars(builtins), **function.__globals__, **BUILTINS}
        for name, cell in cells.items():
            with contextlib.suppress(ValueError):
                self.outer[name] = cell.cell_contents
        for name in CALLS.keys() & {*function.__globals__, *cells} & self.outer.keys():
            self.outer[f"<{name}>"] = self.outer[name]
        for name in (*code.co_varnames, *code.co_cellvars):
            self.outer.pop(name, None)
        # Nested functions and comprehensions find only globals, so the variables are that, and the rest is built in.
        self.scope: dict[str, Any] = {}
        self.fixed = {"__builtins__": self.outer, "__name__": function.__globals__.get("__name__"), MARK: True}
        self.exits: list[tuple[type[ast.stmt], Path]] = []
        self.own_lists: list[Any] = []  # made by `name = []` and not used since, and so known by no other name

    def call(self) -> Any:
        definition, guard = definition_of(self.code), workspace().guard
        assert definition is not None
        if self.run(definition.body):
            self.exits.append((ast.Return, Path(workspace().guard, {_RESULT: None})))
        result = merged([path for _, path in self.exits]).names[_RESULT]
        workspace().guard = guard
        if isinstance(result, Unknown):
            raise Unstageable("the form of a function's result depends on data")
        return result

    def execute(self, node: ast.AST) -> Any:
        used = {id(self.names.get(it.id)) for it in ast.walk(node) if isinstance(it, ast.Name)}
        self.own_lists = [it for it in self.own_lists if id(it) not in used]
        self.scope.clear()
        self.scope.update({name: it for name, it in self.names.items() if not isinstance(it, Unknown)}, **self.fixed)
        if isinstance(node, ast.expr):
            found = eval(compile(ast.Expression(node), self.code.co_filename, "eval"), self.scope)
        else:
            found = exec(compile(ast.Module([node], []), self.code.co_filename, "exec"), self.scope)  # type: ignore[list-item, func-returns-value]
        unknown = {name: it for name, it in self.names.items() if isinstance(it, Unknown)}
        self.names.clear()
        self.names.update(unknown, **{name: it for name, it in self.scope.items() if name not in self.fixed})
        return found

    def bind(self, target: ast.expr, value: Any) -> None:
        self.outer["<value>"] = value
        assignment = ast.Assign([target], ast.Name("<value>", ast.Load()))
        self.execute(ast.fix_missing_locations(ast.copy_location(assignment, target)))

    def take(self, path: Path) -> None:
        workspace().guard = path.guard
        names = dict(path.names)
        self.names.clear()
        self.names.update(names)

    def here(self) -> Path:
        return Path(workspace().guard, dict(self.names))

    def run(self, block: Sequence[ast.stmt]) -> bool:
        """Whether its end can be reached."""
        with contextlib.ExitStack() as scopes:
            for place, node in enumerate(block):
                guard = workspace().guard
                if not self.statement(node):
                    return False
                if workspace().guard is not guard:  # eager may have left
                    scopes.enter_context(self.without_effects(block[place + 1 :]))
        return True

    def statement(self, node: ast.stmt) -> bool:
        if isinstance(node, ast.If):
            return self.branch(node)
        if isinstance(node, ast.For):
            return self.loop(node)
        if isinstance(node, ast.With):
            return self.within(node)
        if isinstance(node, ast.Return):
            result = {_RESULT: node.value and self.execute(node.value)}
            self.exits.append((ast.Return, Path(workspace().guard, result)))
        elif isinstance(node, ast.Continue | ast.Break):
            self.exits.append((type(node), self.here()))
        elif not self.adds_to_item(node):
            self.execute(node)
            if isinstance(node, ast.AnnAssign) or (isinstance(node, ast.Assign) and len(node.targets) == 1):
                self.note_lists(node.target if isinstance(node, ast.AnnAssign) else node.targets[0], node.value)
        return not isinstance(node, ast.Return | ast.Continue | ast.Break)

    def note_lists(self, target: ast.expr, value: ast.expr | None) -> None:
        match target, value:
            case ast.Name(name), ast.List():
                self.own_lists.append(self.names[name])
            case ast.Tuple(targets), ast.Tuple(values) if len(targets) == len(values):
                for pair in zip(targets, values, strict=True):
                    self.note_lists(*pair)

    def adds_to_item(self, node: ast.stmt) -> bool:
        match node:
            case ast.AugAssign(ast.Subscript(ast.Name(name), index), ast.Add(), value) if workspace().loops:
                if isinstance(target := self.names.get(name), torch.Tensor):
                    subscript = ast.Subscript(ast.Name("<index>", ast.Load()), index, ast.Load())
                    at = self.execute(ast.fix_missing_locations(ast.copy_location(subscript, node)))
                    writes.add_to_item(target, at, self.execute(value))
                    return True
        return False

    def within(self, node: ast.With) -> bool:
        with contextlib.ExitStack() as scopes:
            for item in node.items:
                entered = scopes.enter_context(self.execute(item.context_expr))
                if item.optional_vars is not None:
                    self.bind(item.optional_vars, entered)
            return self.run(node.body)

    @contextlib.contextmanager
    def without_effects(self, block: Sequence[ast.stmt]) -> Iterator[None]:
        """For code that eager may run any number of times."""
        self.plan.is_used = True
        attributes = [it for it in _nodes(block) if isinstance(it, ast.Attribute)]
        if any(not isinstance(it.ctx, ast.Load) for it in attributes):
            raise Unstageable("whether an attribute is assigned depends on data")
        names = {it.id for it in _nodes(block) if isinstance(it, ast.Name)}
        values = [self.names.get(name, self.outer.get(name)) for name in names]
        with effects.unchanged(values, [it.attr for it in attributes]):
            yield

    def branch(self, node: ast.If) -> bool:
        condition = truth(self.execute(node.test))
        if isinstance(condition, bool):
            return self.run(node.body if condition else node.orelse)
        start, exits, ends = self.here(), len(self.exits), []
        for holds, block in ((condition, node.body), (negated(condition), node.orelse)):
            self.take(Path(both(start.guard, holds), start.names))
            with self.without_effects(block):
                ends += [self.here()] if self.run(block) else []
        if ends:
            end = merged(ends, condition)
            self.take(Path(start.guard, end.names) if len(self.exits) == exits else end)
        return bool(ends)

    def leaving(self, kind: type[ast.stmt], since: int, paths: list[Path], guard: Term | None) -> bool:
        """Joins the exits of a kind to `paths`. If none of another kind is left, that is back under `guard`."""
        later = self.exits[since:]
        self.exits[since:] = [it for it in later if it[0] is not kind]
        paths = [path for each, path in later if each is kind] + paths
        if paths:
            end = merged(paths)
            self.take(Path(guard, end.names) if len(self.exits) == since else end)
        return bool(paths)

    def iteration(self, node: ast.For, item: Any, guard: Term | None = None) -> bool:
        start, exits = self.here(), len(self.exits)
        workspace().guard = both(start.guard, guard)
        self.exits += [(ast.Continue, Path(both(start.guard, negated(guard)), start.names))] if guard else []
        self.bind(node.target, item)
        with self.without_effects(node.body) if guard else contextlib.nullcontext():
            paths = [self.here()] if self.run(node.body) else []
        return self.leaving(ast.Continue, exits, paths, start.guard)

    def loop(self, node: ast.For) -> bool:
        iterable, place = self.execute(node.iter), (self.code, node.lineno)
        items, how = items_of(iterable), self.plan.loops.get(place, WHOLE)
        is_counted = items is not None and isinstance(items.count, int)
        if is_counted and (workspace().loops or items.count <= (how == BUT_THE_LAST)):  # type: ignore[union-attr]
            how = UNROLLED
        rest: Any = ()
        if isinstance(iterable, Staged) and iterable.axis is not None and iterable.at == 0 and iterable.axis.extent:
            row, counter, is_selected = iterable.axis.in_place(terms.reshaped(iterable.term, iterable.term.shape[1:]))
            if how == UNROLLED:
                each = (
                    terms.substitute((row, is_selected), {counter: terms.constant(i)}) for i in range(counter.extent)
                )
                rest = ((Staged(term), guard) for term, guard in each)
            else:
                self.stage(node, counter, lambda: Staged(row), is_selected)
        elif items is not None and how != UNROLLED:
            peeled = is_counted and how == BUT_THE_LAST
            axis = None if is_counted else Axis(items.count.term)
            counter = axis.position if axis else Var(items.count - peeled)
            self.stage(node, counter, lambda: items.at(number(counter)), axis.is_inside if axis else None, axis)
            rest = [(items.at(items.count - 1), None)] if peeled else []
        else:
            rest = ((item, None) for item in iterable)
        guard, exits = workspace().guard, len(self.exits)
        with contextlib.ExitStack() as scopes:
            goes_on, may_be_left = True, False
            for each in rest:
                if not (goes_on := self.iteration(node, *each)):
                    break
                if not may_be_left and (may_be_left := workspace().guard is not guard):
                    scopes.enter_context(self.without_effects([node]))
            goes_on = goes_on and self.run(node.orelse)
        return self.leaving(ast.Break, exits, [self.here()] if goes_on else [], guard)

    def stage(self, node: ast.For, counter: Var, item: Any, is_inside: Term | None, axis: Axis | None = None) -> None:
        self.plan.staged.append(place := (self.code, node.lineno))
        nodes = list(_nodes([node.target, *node.body]))
        summed = {it.target for it in nodes if isinstance(it, ast.AugAssign) and isinstance(it.target, ast.Name)}
        summed = {it for it in summed if isinstance(self.names.get(it.id), torch.Tensor | list | Collector)}
        assigned = {
            it.id for it in nodes if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store) and it not in summed
        }
        grown = summed | {it.value for it in nodes if isinstance(it, ast.Attribute) and it.attr in ("append", "extend")}
        names = [it for it in nodes if isinstance(it, ast.Name)]
        only_grown = {it.id for it in names} - {it.id for it in names if it not in grown}
        lists = {name for name in only_grown if self.can_collect(self.names.get(name))}
        if any(isinstance(self.names.get(it.id), Collector) and it.id not in lists for it in names):
            raise Unstageable("a loop reads a list that it appends to")
        exits = len(self.exits)

        def body() -> None:
            self.iteration(node, item(), is_inside)
            if len(self.exits) > exits:
                raise Unstageable("a loop is left early")
            if axis is not None:
                loop.check(axis)

        with self.without_effects(node.body):
            (loop := Loop(counter, self.names, assigned, lists)).run(body)
        self.plan.staged.append(place)

    def can_collect(self, value: Any) -> bool:
        return isinstance(value, Collector) or (any(value is it for it in self.own_lists) and not value)
