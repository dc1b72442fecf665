"""Makes each pass of attention in a training graph a segment of its own, where the compiler has templates for it.

Among other work it would spoil the judge's trials, whose new inputs no longer fit their log-sum-exp. Alone, it also
falls back to the library by itself. Its operators pass on a generator's state, which is uninitialised without dropout.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelwright.backend.nodes import value_of
from kernelwright.compat.torch import attention, dynamo
from kernelwright.compat.torch.operators import arguments_by_name

aten = torch.ops.aten
_WIDEST_HEAD = 128  # of the template for the backward pass


def has_templates(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def _with_flash_first(*args: Any, **kwargs: Any) -> torch.Tensor:
    cuda = torch.backends.cuda
    enabled = {
        SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: cuda.math_sdp_enabled(),
    }
    with sdpa_kernel([library for library in enabled if enabled[library]], set_priority=True):
        return functional.scaled_dot_product_attention(*args, **kwargs)


def prefer_flash_dropout(module: GraphModule) -> None:
    """In the graph that Dynamo gives. The templates' dropout is FlashAttention's; cuDNN's is known only to itself."""
    for node in module.graph.find_nodes(op="call_function", target=functional.scaled_dot_product_attention):
        drops = node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p")
        result = dynamo.traced_value(node)
        if drops and has_templates(result.device) and result.shape[-1] <= _WIDEST_HEAD:
            node.target = _with_flash_first
    module.recompile()


def _add(before: Node, value: Any, target: Any, *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta["val"] = value
    return node


def _like(before: Node, factory: Any, value: torch.Tensor) -> Node:
    return _add(before, value, factory, list(value.shape), dtype=value.dtype, device=value.device)


def _viewed(before: Node, node: Node, dtype: torch.dtype) -> Node:
    return _add(before, value_of(node).view(dtype), aten.view.dtype, node, dtype)


def _parts(node: Node) -> list[Node]:
    """Right after it."""
    parts = list(node.users)
    for part in reversed(parts):
        if node.next is not part:
            node.append(part)
    return parts


def _forward(node: Node, drops: bool) -> list[Node]:
    group = [node]
    for part in _parts(node):
        value, users = value_of(part), list(part.users)
        if part.args[1] in (0, 1):
            group.append(part)
        elif drops and part.args[1] == attention.FLASH_STATE:
            # It leaves the segment in a dtype that kernels and the judge can hold.
            group += [part, signed := _viewed(part.next, part, torch.int64)]
            part.replace_all_uses_with(_viewed(signed.next, signed, value.dtype), users.__contains__)
        else:
            part.replace_all_uses_with(_like(part, aten.empty.memory_format, value))
            node.graph.erase_node(part)
    return group


def _backward(node: Node, given: dict[str, Any]) -> list[Node]:
    group = []
    for name in ("philox_seed", "philox_offset"):
        if not isinstance(state := given.get(name), Node):
            continue
        if given["dropout_p"] and name == "philox_seed":
            group.append(_viewed(node, _viewed(node, state, torch.int64), value_of(state).dtype))
        else:
            group.append(_like(node, aten.zeros.default, value_of(state)))
        node.update_arg(list(given).index(name), group[-1])
    return [*group, node, *_parts(node)]


def isolate(graph: Graph, device: torch.device) -> dict[Node, list[Node]]:
    """For each such operator, the nodes of its segment."""
    groups = {}
    for node in [it for it in graph.nodes if it.target in attention.FORWARD + attention.BACKWARD]:
        given = arguments_by_name(node.target, node.args, node.kwargs)
        query, drops = map_arg(given["query"], value_of), bool(given["dropout_p"])
        is_plain = all(it.target is operator.getitem and isinstance(value_of(it), torch.Tensor) for it in node.users)
        if has_templates(device) and is_plain and query.itemsize == 2 and (node.target in attention.FLASH or not drops):
            groups[node] = _forward(node, drops) if node.target in attention.FORWARD else _backward(node, given)
    return groups
