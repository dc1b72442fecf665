"""Runs users' Python text as modules, and says where in it an exception arose."""

import ast
import linecache
import sys
import traceback
from types import ModuleType
from typing import Any

from kernelwright.worker.loading import npu_names

_shown_names: dict[str, str] = {}
_module_names: set[str] = set()
_FRAMEWORKS = {"torch", "triton", "numpy", "jax", "sympy", "kernelwright", *sys.stdlib_module_names}


def is_users(filename: str) -> bool:
    return filename in _shown_names


def parse(text: str, name: str) -> ast.Module:
    _shown_names.setdefault(name, name)
    return ast.parse(text, name)


def _remember(text: str, name: str, path: str) -> None:
    _shown_names[path] = name
    linecache.cache[path] = (len(text), None, [line + "\n" for line in text.split("\n")], path)


def _run(code: ast.Module | str, path: str, module_name: str, names: dict[str, Any]) -> ModuleType:
    module = ModuleType(module_name)
    module.__dict__.update(names)
    sys.modules[module_name] = module
    _module_names.add(module_name)
    exec(compile(code, path, "exec", dont_inherit=True), module.__dict__)
    return module


def execute(
    tree: ast.Module | None, text: str, name: str, path: str, module_name: str, names: dict[str, Any]
) -> ModuleType:
    """Runs `tree` as the file `path`, which messages call `name`, with `names` already defined.

    Without one it runs `text` as it is, in a third of the time.
    """
    _remember(text, name, path)
    return _run(npu_names.as_run_here(tree, text) if tree else text, path, module_name, {**names, "__file__": path})


def execute_task(tree: ast.Module, text: str, name: str) -> ModuleType:
    """Its code names a file that does not exist. Dynamo opens that file, and fails if the sandbox refuses."""
    path = f"task:{name}"
    _remember(text, name, name)
    _remember(text, name, path)
    return _run(npu_names.as_run_here(tree, text), path, "kernelwright_task", {"__file__": name})


def forget() -> None:
    """Of all the files that were run."""
    for name in _module_names:
        sys.modules.pop(name, None)
    for path in _shown_names:
        linecache.cache.pop(path, None)
    _module_names.clear()
    _shown_names.clear()


def running_line() -> tuple[str, int] | None:
    """The innermost line of a user's file that is running now, with that file's path."""
    lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    return next((place for place in lines if is_users(place[0])), None)


def causes(error: BaseException) -> list[BaseException]:
    """The exception and those it was raised from, outermost first."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    return chain


def locate(error: BaseException) -> tuple[str, int] | None:
    """The innermost line of a user's file that led to `error`."""
    place = None
    for link in causes(error):
        for frame, line in traceback.walk_tb(link.__traceback__):
            if is_users(frame.f_code.co_filename):
                place = (_shown_names[frame.f_code.co_filename], line)
        if isinstance(link, SyntaxError) and link.filename in _shown_names:
            place = (_shown_names[link.filename], link.lineno or 1)
        place = _locate_in_kernel(link) or place
    return place


def users_file(path: str, names: dict[str, Any]) -> str | None:
    """What messages call a Python file with these globals, unless it is a framework's, Python's own or generated."""
    package = names.get("__name__", "").partition(".")[0]
    if path == "<dynamic-code>":  # cloudpickle's name for every file
        path = names.get("__file__", f"{package}.py")
    shown = _shown_names.get(path, path)
    return shown if shown.endswith(".py") and (is_users(path) or package not in _FRAMEWORKS) else None


def locate_in_imported(error: BaseException) -> str | None:
    """The innermost line past the user's file that is in neither a framework nor Python's library."""
    place = None
    for link in causes(error):
        for frame, line in traceback.walk_tb(link.__traceback__):
            if is_users(frame.f_code.co_filename):
                place = None
            elif path := users_file(frame.f_code.co_filename, frame.f_globals):
                place = f"{path}:{line}"
    return place


def _locate_in_kernel(error: BaseException) -> tuple[str, int] | None:
    """Triton's compiler counts lines from the kernel's `def`."""
    source, line = getattr(error, "src", None), getattr(getattr(error, "node", None), "lineno", None)
    if not isinstance(source, str) or line is None:
        return None
    header = source.split("\n", 1)[0].strip()
    for path, name in reversed(_shown_names.items()):
        for number, text in enumerate(linecache.getlines(path)):
            if text.strip() == header:
                return name, number + line
    return None


def cause_of(error: BaseException) -> str:
    """One line on what went wrong."""
    root = causes(error)[-1]
    text = root.msg if isinstance(root, SyntaxError) else getattr(root, "error_message", None) or str(root)
    first = next((line.strip() for line in str(text).splitlines() if line.strip()), "")
    return f"{type(root).__name__}: {first[:400]}" if first else type(root).__name__


def describe(error: BaseException) -> str:
    place = locate(error)
    return f"{place[0]}:{place[1]}: {cause_of(error)}" if place else cause_of(error)
