"""Drops attention masks that follow from no argument, and that hide nothing or that eager would not have been given.

While it is traced, transformers cannot look at its mask's values, so it passes a causal one where it would pass
`is_causal`, which lets the fused kernels skip half. Any other causal mask stays: under it a hidden NaN spreads.
"""

import operator
import os
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from kernelwright.capture import geometry
from kernelwright.compat.torch import dynamo
from kernelwright.compat.torch.modes import TorchDispatchMode
from kernelwright.compat.torch.tensors import version_of

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_MAKER_OF_STAND_INS = os.path.join("transformers", "masking_utils.py")
_WIDEST_FUSED_HEAD = 128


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
    stands_in = _MAKER_OF_STAND_INS in (mask.stack_trace or "") and len(set(causal.shape)) == 1
    return "none" if values.all() else "causal" if stands_in and (values == causal).all() else "other"


def _unrepeated(node: Any) -> Node | None:
    """`x`, if the node is `x[:, :, None].expand(...).reshape(...)`, which repeats each head."""
    shapes = []
    for target in ("reshape", "expand", operator.getitem):
        if not isinstance(node, Node) or node.target != target or not _is_plain(node):
            return None
        shapes.append(geometry.at_example(dynamo.traced_value(node).shape))
        index, node = node.args[-1], node.args[0]
    whole = slice(None)
    if index not in ((whole, whole, None), (whole, whole, None, whole, whole)) or len(shapes[1]) != 5:
        return None
    batch, heads, repeats, *rest = shapes[1]
    is_repeat = [*shapes[0]] == [batch, heads * repeats, *rest] and [*shapes[2]] == [batch, heads, 1, *rest]
    return node if is_repeat else None


def share_keys(module: GraphModule) -> None:
    """Where a model repeats keys and values for each head of a group, the fused kernels read them in place."""
    for node in module.graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention):
        given, result = {**dict(zip(_PARAMETERS, node.args, strict=False)), **node.kwargs}, dynamo.traced_value(node)
        key, value = _unrepeated(given["key"]), _unrepeated(given["value"])
        if not key or not value or given.get("attn_mask") is not None or not result.is_cuda or result.itemsize != 2:
            continue
        shapes = [
            geometry.at_example(dynamo.traced_value(it).shape) for it in (given["query"], given["key"], key, value)
        ]
        is_fused = shapes[2] == shapes[3] and shapes[0] == shapes[1] and shapes[0][-1] <= _WIDEST_FUSED_HEAD
        if (
            is_fused
            and torch.backends.cuda.flash_sdp_enabled()
            and torch.cuda.get_device_capability(result.device)[0] >= 8
        ):
            node.args, node.kwargs = (), {**given, "key": key, "value": value, "enable_gqa": True}
    module.recompile()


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
