"""Makes each gradient of a convolution a segment of its own, so that it is ours only where that beats the library."""

import operator

import torch
from torch.fx import Graph, Node

from kernelwright.backend.nodes import can_lower, tensors_of, value_of
from kernelwright.capture import geometry

BACKWARD = torch.ops.aten.convolution_backward.default
_HALVES = ((0,), (1, 2))  # of its results: the input's gradient, and those of the weight and the bias


def _half(node: Node, places: tuple[int, ...]) -> list[Node]:
    """A call for just these, and what picks them."""
    parts = [it for it in node.users if it.args[1] in places]
    if not parts:
        return []
    wanted = [any(it.args[1] == place for it in parts) for place in range(3)]
    with node.graph.inserting_before(node):
        call = node.graph.call_function(BACKWARD, (*node.args[:-1], wanted))
    call.meta = {**node.meta, "val": tuple(it if wanted[i] else None for i, it in enumerate(value_of(node)))}
    for part in parts:
        part.replace_input_with(node, call)
        node.prepend(part)
    return [call, *parts]


def isolate(graph: Graph, device: torch.device) -> dict[Node, list[Node]]:
    """For each new call, the nodes of its segment."""
    groups = {}
    for node in graph.find_nodes(op="call_function", target=BACKWARD):
        is_plain = all(it.target is operator.getitem and value_of(it) is not None for it in node.users)
        if is_plain and can_lower(node, device) and all(map(geometry.is_fixed, tensors_of(node.all_input_nodes))):
            groups.update({group[0]: group for places in _HALVES if (group := _half(node, places))})
            graph.erase_node(node)
    return groups
