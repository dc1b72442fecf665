"""What the nodes of a functional ATen graph are, read from their operators and traced values."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from kernelwright.capture import geometry
from kernelwright.capture.decompositions import is_known
from kernelwright.compat.torch.operators import OpOverload, is_mutable
from kernelwright.compat.torch.symbols import is_from_data
from kernelwright.compat.torch.trees import tree_leaves

aten = torch.ops.aten
_FLOATS = (torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DTYPES = {*_FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
# These read their operand's memory, and so need the strides that it was traced with.
_ADDRESSING = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten._reshape_alias)


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def tensors_of(nodes: Iterable[Node]) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(list(map(value_of, nodes))) if isinstance(leaf, torch.Tensor)]


def bytes_of(nodes: Iterable[Node]) -> int:
    """At the example's sizes."""
    return sum(math.prod(geometry.at_example(tensor.shape)) * tensor.itemsize for tensor in tensors_of(nodes))


def device_of(graph: Graph) -> torch.device:
    devices = [tensor.device for tensor in tensors_of(graph.nodes)]
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def is_size(node: Node) -> bool:
    """Whether it is a number that follows from the arguments' shapes."""
    return isinstance(value_of(node), torch.SymInt) and not is_from_data(value_of(node))


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])  # type: ignore[arg-type]
    return isinstance(node.target, OpOverload) and (node.target.is_view or node.target is aten._unsafe_view.default)


def is_write(node: Node) -> bool:
    """Whether it gives an argument of the graph its new value."""
    return node.target is aten.copy_.default and not node.users and node.all_input_nodes[0].op == "placeholder"


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and not _is_plain_attention(node)


def _is_plain_attention(node: Node) -> bool:
    is_attention = node.target is aten.scaled_dot_product_attention.default
    return is_attention and not (node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))


def is_pure(node: Node) -> bool:
    """Whether it may run before nodes that it does not read."""
    if node.op != "call_function" or node.target is operator.getitem or is_size(node):
        return True
    is_aten = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    return is_aten and not is_mutable(node.target) and not is_random(node)


def _is_held_by_kernels(value: Any, device: torch.device) -> bool:
    if isinstance(value, list | tuple):
        return all(item is None or _is_held_by_kernels(item, device) for item in value)
    if not isinstance(value, torch.Tensor):
        return isinstance(value, torch.SymInt) and not is_from_data(value)
    return value.device == device and value.dtype in _DTYPES and geometry.has_strides(value)


def can_lower(node: Node, device: torch.device) -> bool:
    """Whether it may be part of a segment. Any other node is one call to PyTorch."""
    if node.target is operator.getitem:
        return can_lower(node.args[0], device)  # type: ignore[arg-type]
    if not isinstance(target := node.target, OpOverload) or not tensors_of([node]):
        return False
    if not all(_is_held_by_kernels(value_of(it), device) for it in (node, *node.all_input_nodes)):
        return False
    if is_write(node) or _is_plain_attention(node):
        return True
    name = target.overloadpacket.__name__
    # The libraries' own forms of attention also give what their backward pass needs, in layouts of their own.
    if is_mutable(target) or "attention" in name or target.overloadpacket in _ADDRESSING or not is_known(target):
        return False
    results = tensors_of([node])
    is_empty = 0 in geometry.at_example(results[0].shape)
    return not is_empty and (is_view(node) or all(map(geometry.is_dense, results)))
