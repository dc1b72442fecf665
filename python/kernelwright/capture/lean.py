"""Makes a capture one for a lean file: the kernels and their calls as a person would write them, with no checks."""

import ast
from typing import Any

from kernelwright.capture.preamble import unparsed


def _plain_size(expression: str) -> str:
    match ast.parse(expression, mode="eval").body:
        case ast.Call(func=ast.Name(id="size_of"), args=[_, tensor, axis]):
            return f"{ast.unparse(tensor)}.shape[{ast.unparse(axis)}]"
    return expression


def without_checks(capture: dict[str, Any]) -> dict[str, Any]:
    sizes = [{**size, "expression": _plain_size(size["expression"])} for size in capture.get("sizes", ())]
    return {**capture, "lean": True, "guards": [], "built_for": [], "checks": [], "sizes": sizes, "size_conditions": []}


def with_one_class(capture: dict[str, Any]) -> dict[str, Any]:
    """If the preamble ends with the model's class, that becomes the new one, and `forward` follows in it."""
    tree, name = ast.parse(capture["preamble"]), capture["base_class"]
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node.name == name]
    if classes != tree.body[-1:] or any(isinstance(it, ast.Name) and it.id == name for it in classes[0].bases):
        return capture
    classes[0].name = f"{name}New"
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id == name:
            node.id = classes[0].name
    return {**capture, "preamble": unparsed(tree.body).removesuffix("    ...\n"), "base_class": ""}
