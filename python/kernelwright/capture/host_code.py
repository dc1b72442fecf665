"""What the compiler must know of the Python that capture writes, so that it never has to read any."""

import ast
from collections.abc import Iterator
from typing import Any

import torch


def path_of(expression: str, model: torch.nn.Module) -> list[Any]:
    """The steps from `self` to a weight: an attribute's name, or a layer's position and its container's length.

    Empty if the expression is of another form.
    """
    steps: list[Any] = []
    node = ast.parse(expression, mode="eval").body
    while isinstance(node, ast.Attribute | ast.Subscript):
        steps.insert(0, node.attr if isinstance(node, ast.Attribute) else ast.literal_eval(node.slice))
        node = node.value
    if not isinstance(node, ast.Name):
        return []
    path, part = [], model
    for step in steps:
        path.append(step if isinstance(step, str) else [step, len(part)])  # type: ignore[arg-type]
        part = getattr(part, step) if isinstance(step, str) else part[step]  # type: ignore[index]
    return path


def _verbatim_arguments(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _verbatim_arguments(item)
    elif isinstance(value, dict) and value.get("reads_sizes"):
        yield value["python"]


def names_in(capture: dict[str, Any]) -> set[str]:
    """All that its Python reads or binds, the host's definitions among them."""
    outputs = ["None"] * len(capture["outputs"])
    patterns = [capture["result"], *(it["value"] for it in capture["assignments"])]
    code = [
        *(pattern.format(*outputs) for pattern in patterns),
        *(text for guard in capture["guards"] for text in guard.values()),
        *capture["checks"],
        *capture.get("size_conditions", ()),
        *(it["expression"] for it in capture.get("sizes", ())),
        *(it["expression"] for it in capture["inputs"] if not it.get("path")),
        *_verbatim_arguments([argument["value"] for it in capture["operators"] for argument in it["arguments"]]),
    ]
    return {node.id for node in ast.walk(ast.parse("\n".join(code))) if isinstance(node, ast.Name)}
