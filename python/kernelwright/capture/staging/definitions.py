"""The syntax trees of the functions that are run statement by statement."""

import ast
import contextlib
import copy
import functools
import linecache
from types import CodeType

from kernelwright.capture.staging.builtin_rules import Rewriter
from kernelwright.definitions import FOUND, key_of

_NOT_RUN = (ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal)


def _in_its_file(code: CodeType) -> ast.FunctionDef | None:
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
            if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
                continue
            if min([node.lineno, *(it.lineno for it in node.decorator_list)]) == code.co_firstlineno:
                return node
    return None


@functools.cache
def definition_of(code: CodeType) -> ast.FunctionDef | None:
    """Unless it has no source, or is of a kind that cannot be run in that way."""
    node = _in_its_file(code) or FOUND.get(key_of(code))
    if node is None or any(isinstance(it, _NOT_RUN) for it in ast.walk(node)):
        return None
    FOUND[key_of(code)] = node
    return ast.fix_missing_locations(Rewriter(node).visit(copy.deepcopy(node)))
