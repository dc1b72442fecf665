"""Makes `x[mask] = f(y[mask])` into `where(mask, f(y), x)`, in which no size depends on data."""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from kernelwright.capture import geometry

aten = torch.ops.aten


def _is_alike(a: Any, b: Any) -> bool:
    """Whether two arguments are computed in the same way, as `x > 0` is when it is written twice."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_is_alike, a, b))
    if a is b or not isinstance(a, Node) or not isinstance(b, Node):
        return type(a) is type(b) and bool(a == b)
    return _is_pointwise(a) and a.target is b.target and a.kwargs == b.kwargs and _is_alike(a.args, b.args)


def _is_pointwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_pointwise = torch.Tag.pointwise in tags or node.target is aten._to_copy.default
    return is_pointwise and torch.Tag.nondeterministic_seeded not in tags


def _only_mask(node: Node) -> Node | None:
    indices: Any = node.args[1]
    return indices[0] if len(indices) == 1 and indices[0].meta["val"].dtype == torch.bool else None


def _selections(values: Node, mask: Node, rank: int) -> list[Node] | None:
    """The selections by `mask` and the elementwise work that lead to `values`, unless anything else has their size."""
    found, waiting = [], [values]
    while waiting:
        node = waiting.pop()
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor):
            return None
        if geometry.has_strides(value):
            if value.dim() >= rank:
                return None
        elif node not in found:
            selects = node.target is aten.index.Tensor and _is_alike(_only_mask(node), mask)
            if value.dim() != rank or not (selects or _is_pointwise(node)):
                return None
            found.append(node)
            waiting += [] if selects else node.all_input_nodes
    return sorted(found)


def without_masked_selections(graph: Graph) -> None:
    def add(target: Any, *args: Any, **kwargs: Any) -> Node:
        node = graph.call_function(target, args, kwargs)
        given, named = map_arg((args, kwargs), lambda operand: operand.meta["val"])
        node.meta["val"] = target(*given, **named)
        return node

    for node in graph.find_nodes(op="call_function", target=aten.index_put.default):
        target, _, values, *accumulates = node.args
        if (mask := _only_mask(node)) is None or any(accumulates) or not geometry.has_strides(target.meta["val"]):
            continue
        others = target.meta["val"].dim() - mask.meta["val"].dim()
        selections = _selections(values, mask, others + 1)
        if not selections:
            continue
        with graph.inserting_before(node):
            whole: dict[Node, Any] = {}
            for it in selections:
                args, kwargs = map_arg((it.args, it.kwargs), lambda operand: whole.get(operand, operand))  # noqa: B023
                whole[it] = it.args[0] if it.target is aten.index.Tensor else add(it.target, *args, **kwargs)
            for _ in range(others):
                mask = add(aten.unsqueeze.default, mask, -1)
            chosen = add(aten.where.self, mask, whole[values], target)
        chosen.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(chosen)
    graph.eliminate_dead_code()
