"""Cuts a task's `forward` in two: the statements that capture can follow, and the rest, which stay Python."""

import ast
import copy
import dataclasses
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from kernelwright.definitions import FOUND, key_of
from kernelwright.worker.loading.task import Task

REST = "rest_of_forward"
_PURPOSE = "What follows the kernels stays Python, since its course depends on the tensors' values."


def _names(statements: Sequence[ast.AST], context: type[ast.expr_context]) -> list[str]:
    nodes = [node for statement in statements for node in ast.walk(statement)]
    found = [it.id for it in nodes if isinstance(it, ast.Name) and isinstance(it.ctx, context)]
    if context is ast.Load:
        return found + [
            it.target.id for it in nodes if isinstance(it, ast.AugAssign) and isinstance(it.target, ast.Name)
        ]
    found += [it.name for it in nodes if isinstance(it, ast.FunctionDef | ast.ClassDef)]
    return found + [(it.asname or it.name).partition(".")[0] for it in nodes if isinstance(it, ast.alias)]


def _forward_in(tree: ast.Module, name: str) -> tuple[ast.ClassDef, ast.FunctionDef] | None:
    for model in (it for it in reversed(tree.body) if isinstance(it, ast.ClassDef) and it.name == name):
        methods = [it for it in model.body if isinstance(it, ast.FunctionDef) and it.name == "forward"]
        return (model, methods[-1]) if methods and not methods[-1].decorator_list else None
    return None


def cuts_of(task: Task, refusal: BaseException) -> Iterator[tuple[Task, Any]]:
    """The latest first: a task whose class has the method REST, and a `forward` that gives that method's arguments."""
    if (found := _forward_in(task.tree, task.entry_point)) is None:
        return
    body, path = found[1].body, getattr(task.module, task.entry_point).forward.__code__.co_filename
    lines = [line for frame, line in traceback.walk_tb(refusal.__traceback__) if frame.f_code.co_filename == path]
    stops = (
        any(it.lineno <= line <= (it.end_lineno or it.lineno) for line in lines)
        or any(isinstance(node, ast.Return) for node in ast.walk(it))
        for it in body
    )
    for cut in reversed(range(1 + next((i for i, stop in enumerate(stops) if stop), len(body) - 1))):
        tree = copy.deepcopy(task.tree)
        model, head = _forward_in(tree, task.entry_point) or found
        owner, *parameters = (it.arg for it in ast.walk(head.args) if isinstance(it, ast.arg))
        read = set(_names(head.body[cut:], ast.Load))
        live = "".join(f"{it}, " for it in dict.fromkeys(parameters + _names(head.body[:cut], ast.Store)) if it in read)
        rest: Any = ast.parse(f"def {REST}({owner}, {live}): {_PURPOSE!r}").body[0]
        rest.body += head.body[cut:]
        model.body.append(rest)
        head = copy.copy(head)
        head.name, head.returns = "head_of_forward", None
        head.body = [*head.body[:cut], ast.increment_lineno(ast.parse(f"return ({live})").body[0], head.lineno)]
        for parameter in (it for it in ast.walk(head.args) if isinstance(it, ast.arg)):
            parameter.annotation = None
        made: dict[str, Any] = {}
        exec(compile(ast.Module([head], []), path, "exec"), vars(task.module), made)
        FOUND[key_of(made[head.name].__code__)] = head
        yield dataclasses.replace(task, tree=tree), made[head.name]
