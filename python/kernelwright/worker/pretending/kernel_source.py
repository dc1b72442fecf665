"""Writes one kernel as a module that needs nothing but Triton, for another installation of Triton to compile."""

import ast
from types import ModuleType
from typing import Any

import triton.language as tl

from kernelwright.compat.triton.kernels import JITFunction

_HEADER = """from __future__ import annotations
from importlib import import_module
from math import inf, nan
import triton
"""


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.written: set[str] = set()

    def spell(self, value: Any) -> str:
        if isinstance(value, ModuleType):
            return f"import_module({value.__name__!r})"
        if isinstance(value, tl.constexpr):
            return f"triton.language.constexpr({self.spell(value.value)})"
        if callable(value) and getattr(value, "__module__", "").startswith("triton.language"):
            # What came from CUDA's libdevice stood in for Ascend's.
            home = "triton.language.extra.ascend.libdevice" if "libdevice" in value.__module__ else "triton.language"
            return f"import_module({home!r}).{value.__name__}"
        if isinstance(value, JITFunction):
            self.define(value)
            return str(value.__name__)
        return repr(value)

    def define(self, function: Any) -> None:
        if function.__name__ in self.written:
            return
        self.written.add(function.__name__)
        definition = ast.parse(function.src).body[0]
        assert isinstance(definition, ast.FunctionDef)
        nodes = [node for part in (*definition.body, *definition.args.defaults) for node in ast.walk(part)]
        names = [node for node in nodes if isinstance(node, ast.Name)]
        own = {*function.arg_names, *(node.id for node in names if isinstance(node.ctx, ast.Store))}
        scope = function.get_capture_scope()
        for name in sorted({node.id for node in names} & scope.keys() - own):
            self.lines.append(f"{name} = {self.spell(scope[name])}")
        self.lines.append(f"@triton.jit\n{function.src}")


def standalone(kernel: Any, signature: dict[str, Any], constants: dict[str, Any]) -> str:
    """The module defines KERNEL, and the SIGNATURE and CONSTANTS to compile it with."""
    writer = _Writer()
    values = ", ".join(f"{name!r}: {writer.spell(value)}" for name, value in constants.items())
    footer = f"KERNEL = {writer.spell(kernel)}\nSIGNATURE = {signature!r}\nCONSTANTS = {{{values}}}\n"
    return "\n".join([_HEADER, *writer.lines, footer])
