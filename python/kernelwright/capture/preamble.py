"""Cuts a task's source down to its model's constructor, so that the emitted class has the same `state_dict`."""

import ast
import copy
import inspect
from collections.abc import Iterable
from typing import Any, cast

import torch

from kernelwright.capture.spelling import CaptureError, Guard, guard, literal, sequence
from kernelwright.worker.loading.task import Task

_RECORD = "self.built_with"
_OURS_TO_PROVIDE = {"kernelwright", "_paritybench_helpers"}
_FORWARDING_INIT = "def __init__(self, *args, **kwargs):\n    super().__init__(*args, **kwargs)"


def _walk(nodes: Iterable[ast.AST]) -> list[ast.AST]:
    return [inner for node in nodes for inner in ast.walk(node)]


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in _walk(nodes) if isinstance(node, ast.Name)}


def _globals_read(statement: ast.stmt) -> set[str]:
    """Python itself tells a function's globals from its locals."""
    pending = [compile(ast.unparse(statement), "<task>", "exec")]
    used: set[str] = set()
    while pending:
        code = pending.pop()
        used.update(code.co_names)
        pending += [constant for constant in code.co_consts if inspect.iscode(constant)]
    return used & _names([statement])


def _bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.split(".")[0]


def _names_set(statement: ast.AST) -> set[str]:
    """The globals that a statement binds, or may change through an item, an attribute or a method."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.alias):
        return {_bound_name(statement)}
    if isinstance(statement, ast.Name | ast.Attribute | ast.Subscript) and isinstance(statement.ctx, ast.Store):
        return _root(statement) - {"torch"}
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        callee = ast.unparse(statement.value.func)
        changes = "." in callee and (not callee.startswith("torch.") or callee == "torch.set_default_dtype")
        return _root(statement.value.func) if changes else set()
    if isinstance(statement, ast.expr) and not isinstance(statement, ast.Tuple | ast.List | ast.Starred):
        return set()
    if isinstance(statement, ast.If) and "__name__" in _names([statement.test]):
        return set()
    return {name for child in ast.iter_child_nodes(statement) for name in _names_set(child)}


def _root(target: ast.expr) -> set[str]:
    while isinstance(target, ast.Attribute | ast.Subscript):
        target = target.value
    return {target.id} if isinstance(target, ast.Name) else set()


def needed_statements(body: list[ast.stmt], roots: set[str]) -> list[ast.stmt]:
    needed = {*roots, "*", "torch"}
    kept: list[ast.stmt] = []
    while found := [statement for statement in body if statement not in kept and _names_set(statement) & needed]:
        kept += found
        needed.update(*map(_globals_read, found))
    for statement in kept:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            # The emitted file has imported torch already.
            statement.names = [a for a in statement.names if _bound_name(a) in needed and ast.unparse(a) != "torch"]
    return [statement for statement in body if statement in kept and getattr(statement, "names", True)]


def drop_method(model: ast.ClassDef, forward: str) -> None:
    """Removes the method `forward` and the methods that only it calls."""
    methods = {node.name: node for node in model.body if isinstance(node, ast.FunctionDef)}

    def reached(roots: set[str]) -> set[str]:
        mentioned = {n.attr for n in _walk(methods[name] for name in roots) if isinstance(n, ast.Attribute)}
        more = mentioned & methods.keys() - roots
        return reached(roots | more) if more else roots

    of_forward = reached({forward} & methods.keys())
    unused = of_forward - reached(methods.keys() - of_forward)
    model.body = [node for node in model.body if not (isinstance(node, ast.FunctionDef) and node.name in unused)]
    model.body = model.body or [ast.Expr(ast.Constant(...))]


def _record_arguments(model: ast.ClassDef, model_class: type[Any], task: Task) -> list[Guard]:
    """Has the constructor note its arguments: others may build a module that the graph does not describe."""
    args, kwargs = task.init_arguments()
    if not any(isinstance(node, ast.FunctionDef) and node.name == "__init__" for node in model.body):
        if not args and not kwargs and model_class.__init__ is torch.nn.Module.__init__:
            return []
        model.body.append(ast.parse(_FORWARDING_INIT).body[0])
        owner, values = "self", {"args": tuple(args), "kwargs": kwargs}
    else:
        bound = inspect.signature(model_class.__init__).bind(None, *args, **kwargs)
        bound.apply_defaults()
        (owner, _), *given = bound.arguments.items()
        values = dict(given)
    if not values:
        return []
    checks = [guard(name, value) for name, value in values.items()]
    # A list is copied, as the constructor may go on to change it.
    noted = [f"[*{e}]" if isinstance(values.get(e), list) and literal(values[e]) else e for e, _ in checks]
    constructor = [node for node in model.body if isinstance(node, ast.FunctionDef) and node.name == "__init__"][-1]
    record = ast.parse(f"{_RECORD.replace('self', owner)} = {sequence(noted, True)}").body[0]
    constructor.body.insert(ast.get_docstring(constructor) is not None, record)
    return [(_RECORD, sequence([value for _, value in checks], True))]


def _quote_annotations(tree: ast.Module) -> None:
    """Stands in for `from __future__ import annotations`, which only the first line of a file may say."""
    for node in _walk([tree]):
        for field in ("annotation", "returns"):
            if (annotation := getattr(node, field, None)) is not None:
                setattr(node, field, ast.Constant(ast.unparse(annotation)))


def drop_future_import(tree: ast.Module) -> None:
    futures = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    if futures:
        tree.body = [node for node in tree.body if node not in futures]
        _quote_annotations(tree)


def write_preamble(task: Task, model_class: type[Any], is_guarded: bool = True) -> tuple[str, list[Guard]]:
    tree = copy.deepcopy(task.tree)
    drop_future_import(tree)
    if getattr(task.module, task.entry_point) is not model_class:
        raise CaptureError(f"{task.entry_point} must be a subclass of torch.nn.Module")
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == task.entry_point]
    if not classes:
        classes = [cast(ast.ClassDef, ast.parse(f"class {task.entry_point}({task.entry_point}): ...").body[0])]
        tree.body.append(classes[0])
    drop_method(classes[-1], "forward")
    guards = _record_arguments(classes[-1], model_class, task) if is_guarded else []
    return unparsed(needed_statements(tree.body, {task.entry_point})), guards


def module_itself(task: Task) -> str | None:
    """A file whose new model is the task's own, for when no kernel beats it. None if it could not stand alone."""
    tree, name = copy.deepcopy(task.tree), task.entry_point
    drop_future_import(tree)
    kept = needed_statements(tree.body, {name})
    imported = [it.module or "" for it in _walk(kept) if isinstance(it, ast.ImportFrom)]
    imported += [alias.name for it in _walk(kept) if isinstance(it, ast.Import) for alias in it.names]
    if any(module.partition(".")[0] in _OURS_TO_PROVIDE for module in imported):
        return None
    title = f'"""{name} as it is: none of Kernelwright\'s kernels was faster."""'
    return f"{title}\n\nimport torch\n{unparsed(kept)}\n\nclass {name}New({name}):\n    pass\n"


def unparsed(statements: list[ast.stmt]) -> str:
    text = ""
    spaced = False
    for statement in statements:
        is_block = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        text += ("\n\n" if text and (is_block or spaced) else "") + ast.unparse(statement) + "\n"
        spaced = is_block
    return text
