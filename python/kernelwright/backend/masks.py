"""Drops attention masks that follow from no argument and hide either nothing or just the future.

A model that is being traced cannot look at its mask's values, so it passes one that eager would leave out. The fused
kernels then read it and visit every block, in the backward pass too, where `is_causal` lets them skip half.
"""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from kernelwright.compat.torch import dynamo
from kernelwright.compat.torch.modes import TorchDispatchMode
from kernelwright.compat.torch.tensors import version_of

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class _Repeatable(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags:
            raise RuntimeError(f"{func} may give other values at the next call")
        return func(*args, **(kwargs or {}))


def _is_plain(node: Node) -> bool:
    """Whether it gives a tensor that nothing overwrites."""
    value = dynamo.traced_value(node)
    is_tensor = node.op in ("call_function", "call_method") and isinstance(value, torch.Tensor)
    return is_tensor and not value.is_inference() and version_of(value) == 0 and not dynamo.is_transformed(value)


def _constant(mask: Node) -> torch.Tensor | None:
    needed, waiting = {mask}, [mask]
    for node in waiting:
        if not _is_plain(node):
            return None
        waiting += [it for it in node.all_input_nodes if it not in needed]
        needed.update(node.all_input_nodes)
    graph, copies = Graph(), dict[Node, Node]()
    for node in filter(needed.__contains__, mask.graph.nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[mask])
    try:
        with _Repeatable():
            return GraphModule({}, graph).forward()
    except RuntimeError:
        return None


def _meaning(mask: Node) -> str:
    """It is "causal", "none" or "other"."""
    traced = dynamo.traced_value(mask)
    if traced.dtype != torch.bool or traced.dim() < 2 or (values := _constant(mask)) is None:
        return "other"
    causal = torch.ones(values.shape[-2:], dtype=torch.bool, device=values.device).tril()
    return "none" if values.all() else "causal" if len(set(causal.shape)) == 1 and (values == causal).all() else "other"


def drop_constant_masks(module: GraphModule) -> None:
    """In the graph that Dynamo gives."""
    meanings: dict[Node, str] = {}
    for node in module.graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention):
        given = {**dict(zip(_PARAMETERS, node.args, strict=False)), **node.kwargs}
        if not isinstance(mask := given.get("attn_mask"), Node) or given.get("is_causal"):
            continue
        if (meanings.get(mask) or meanings.setdefault(mask, _meaning(mask))) != "other":
            node.args, node.kwargs = (), {**given, "attn_mask": None, "is_causal": meanings[mask] == "causal"}
    module.recompile()
