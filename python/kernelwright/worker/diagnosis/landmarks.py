"""Finds the lines of a candidate's Triton kernels that a diagnosis can point to, such as the store of an output."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kernelwright.compat.triton.kernels import JITFunction, line_of
from kernelwright.worker.loading import sources
from kernelwright.worker.watching.launches import Launch

_BY_FUNCTION = {
    **dict.fromkeys(("max", "min", "argmax", "argmin", "sum"), "reduction"),
    **dict.fromkeys(("exp", "exp2"), "exponential"),
    **dict.fromkeys(("log", "log2", "sqrt", "rsqrt", "sqrt_rn"), "root"),
    "where": "selection",
    "dot": "dot",
}
_NARROW = ("float16", "bfloat16", "half", "autocast", "float8")


@dataclass
class _Scan:
    """One kernel. `pointers` says, for each of its names, which outputs, arguments or weights it points into."""

    kernel: Any
    pointers: dict[str, set[str]]
    depth: int = 0

    def targets(self, node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            return self.pointers.get(node.id, set())
        if isinstance(node, ast.Call) and _called(node) == "load":
            return set()
        return {label for child in ast.iter_child_nodes(node) for label in self.targets(child)}

    def landmarks(self) -> Iterator[tuple[str, int]]:
        start = line_of(self.kernel) - 1
        assigned: dict[str, int] = {}
        nodes = (node for node in ast.walk(ast.parse(self.kernel.src)) if isinstance(node, ast.stmt | ast.expr))
        for node in sorted(nodes, key=lambda it: (it.lineno, it.col_offset)):
            line = start + node.lineno
            if isinstance(node, ast.Assign | ast.AugAssign):
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    if isinstance(target, ast.Name):
                        self.pointers[target.id] = self.targets(target) | self.targets(node.value)
                        assigned[target.id] = line
            elif isinstance(node, ast.For):
                yield "loop", line
                if any(isinstance(inner, ast.Call) and _called(inner) == "store" for inner in ast.walk(node)):
                    yield "storing loop", line
            elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
                yield "division", line
            elif isinstance(node, ast.Call):
                yield from self._of_call(node, line, assigned)

    def _of_call(self, call: ast.Call, line: int, assigned: dict[str, int]) -> Iterator[tuple[str, int]]:
        name, keywords = _called(call), {it.arg: ast.unparse(it.value) for it in call.keywords}
        touched = self.targets(call.func) | (self.targets(call.args[0]) if call.args else set())
        if name in _BY_FUNCTION:
            yield _BY_FUNCTION[name], line
        if name in ("sum", "dot"):
            yield f"last {name}", line
        if name in ("max", "maximum"):
            yield "maximum", line
        is_exact = keywords.get("allow_tf32") == "False" or keywords.get("input_precision", "'tf32'") != "'tf32'"
        if name == "dot" and not is_exact:
            yield "tf32 dot", line
        if name == "load":
            yield from ((f"load {label}", line) for label in touched)
            if "mask" in keywords or len(call.args) > 1:
                yield "masked load", line
        if name == "store" or name.startswith("atomic_"):
            value = call.args[1] if len(call.args) > 1 else None
            if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and value.func.attr == "to":
                value = value.func.value
            result = assigned.get(value.id, line) if isinstance(value, ast.Name) else line
            for label in ("", *touched):
                yield from ((f"store {label}".strip(), line), (f"result {label}".strip(), result))
                if name != "store":
                    yield f"atomic {label}".strip(), line
        callee = self.kernel.get_capture_scope().get(name) if isinstance(call.func, ast.Name) else None
        if isinstance(callee, JITFunction) and self.depth < 4 and sources.is_users(callee.fn.__code__.co_filename):
            passed = dict(zip(callee.arg_names, map(self.targets, call.args), strict=False))
            yield from _Scan(callee, passed, self.depth + 1).landmarks()


def _called(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def landmarks(launches: list[Launch], labels: dict[int, set[str]], text: str) -> dict[str, dict[str, Any]]:
    """Each with its `line` and `kernel`. `labels` names storages by their addresses. Later launches come first."""
    found: dict[str, dict[str, Any]] = {}
    for launch in reversed(launches):
        if not sources.is_users(launch.kernel.fn.__code__.co_filename):
            continue
        pointers = {name: set(labels.get(address, ())) for name, address in launch.addresses.items()}
        lines: dict[str, int] = {}
        for name, line in _Scan(launch.kernel, pointers).landmarks():
            lines[name] = line if name.startswith("last ") else lines.get(name, line)
        if launch.line:
            lines.update(
                {name.replace("store", "launch", 1): launch.line for name in lines if name.startswith("store")}
            )
        for name, line in lines.items():
            found.setdefault(name, {"line": line, "kernel": launch.kernel.__name__})
    attributes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute)]
    for name, words in (("narrow cast", _NARROW), ("fp8 cast", "float8")):
        if casts := [node.lineno for node in attributes if node.attr.startswith(words)]:
            found[name] = {"line": min(casts), "kernel": ""}
    return found
