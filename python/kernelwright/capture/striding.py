"""Edits a trace where an operator reads strides, since a kernel's tensors are contiguous whatever eager's were."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from kernelwright import _core
from kernelwright.capture import geometry
from kernelwright.capture.spelling import CaptureError
from kernelwright.compat.torch.operators import OpOverload
from kernelwright.host.memory import laid_out, strided_view

aten = torch.ops.aten
_WANT_EAGERS_STRIDES = (aten.view_as_complex, aten._scaled_mm, aten._grouped_mm)


def _value(node: Any) -> Any:
    return node.meta["val"] if isinstance(node, Node) else node


def _insert(graph: Graph, before: Node, target: Callable[..., Any], *args: Any) -> Node:
    with graph.inserting_before(before):
        node = graph.call_function(target, args)
    node.meta["val"] = target(*map(_value, args))
    return node


def _laid_out(graph: Graph, before: Node, tensor: Node) -> Node:
    with graph.inserting_before(before):
        node = graph.call_function(laid_out, (tensor, geometry.stride_order(_value(tensor))))
    node.meta["val"] = _value(tensor)
    return node


def _in_memory_order(graph: Graph, before: Node, tensor: Node) -> Node:
    order = geometry.stride_order(_value(tensor))
    ordered = tensor if geometry.is_in_order(order) else _insert(graph, before, aten.permute.default, tensor, order)
    return _laid_out(graph, before, ordered)


def _root(node: Node) -> Node:
    """What it is a view of."""
    while node.args and isinstance(node.args[0], Node) and isinstance(inner := _value(node.args[0]), torch.Tensor):
        is_view = (
            geometry.storage_of(inner) == geometry.storage_of(_value(node)) and node.target is not aten.copy.default
        )
        if not is_view or inner.dtype != _value(node).dtype:
            break
        node = node.args[0]
    return node


def _address_from_root(graph: Graph, node: Node) -> None:
    """Has `as_strided` count from the start of a contiguous tensor, or else leaves it to the host."""
    result, root = _value(node), _root(node.args[0])  # type: ignore[arg-type]
    skipped = geometry.span_of(result).start - geometry.span_of(_value(root)).start
    if not geometry.is_fixed(result) and skipped != 0:
        raise CaptureError("forward takes as_strided at an offset, which run-time sizes do not allow")
    if geometry.is_dense(_value(root)) and geometry.covers(geometry.span_of(_value(root)), geometry.span_of(result)):
        node.args, node.kwargs = (_in_memory_order(graph, node, root), *node.args[1:3], skipped // result.itemsize), {}
    elif root.op == "placeholder" and geometry.is_fixed(result):
        node.target, node.args, node.kwargs = strided_view, (root, *node.args[1:3], skipped), {}
    else:
        raise CaptureError("forward takes as_strided of a tensor with gaps; call .contiguous() first")


def _write_in_memory_order(graph: Graph, node: Node) -> None:
    """Has `as_strided_scatter` or `as_strided_copy` count from the start of a contiguous tensor."""
    operand: Any = node.args[0]
    whole, writes = _value(operand), node.target is aten.as_strided_scatter.default
    leading, place = node.args[: 1 + writes], node.args[1 + writes :]
    view = whole.as_strided(*map_arg(place, _value), **map_arg(node.kwargs, _value))
    skipped = (geometry.span_of(view).start - geometry.span_of(whole).start) // whole.itemsize
    if not geometry.is_dense(whole) or not geometry.covers(geometry.span_of(whole), geometry.span_of(view)):
        raise CaptureError("forward takes as_strided of a tensor with gaps; call .contiguous() first")
    if not geometry.is_fixed(view) and skipped != 0:
        raise CaptureError("forward takes as_strided at an offset, which run-time sizes do not allow")
    ordered = _in_memory_order(graph, node, operand)
    node.args, node.kwargs = (ordered, *leading[1:], *place[:2], skipped), {}
    if writes and not geometry.is_in_order(geometry.stride_order(whole)):
        with graph.inserting_after(node):
            restored = graph.call_function(aten.permute.default, (node, geometry.inverse(geometry.stride_order(whole))))
        node.replace_all_uses_with(restored, lambda user: user is not restored)
        restored.meta["val"] = _value(node)
        node.meta["val"] = geometry.permuted(_value(node), geometry.stride_order(whole))


@functools.cache
def _trusts_its_caller(target: OpOverload) -> bool:
    """Whether it is private to ATen, which makes its operands contiguous first. That leaves no trace if they were."""
    return target.__name__.startswith("_") and not target.is_view and str(target) not in _core.whole_operators()


def _reads_strides(target: Any, operand: Any) -> bool:
    if not isinstance(target, OpOverload) or not isinstance(operand, torch.Tensor) or not geometry.has_strides(operand):
        return False
    if operand.dim() == 0 or geometry.is_expanded(operand):
        return False
    if target.namespace not in ("aten", "prims", "kernelwright"):  # another library's may assume anything
        return True
    if "attention" in str(target) or target.__name__.startswith(("lstm", "gru", "rnn_")):
        return False
    is_random = torch.Tag.nondeterministic_seeded in target.tags  # it fills its result in the order of memory
    if is_random or target.namespace == "kernelwright" or target.overloadpacket in _WANT_EAGERS_STRIDES:
        return operand.dim() > 1
    return _trusts_its_caller(target) and geometry.is_dense(operand)


def with_eagers_strides(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target is aten.copy_.default:  # by which a decomposition gives its new result eager's strides
            node.target = aten.copy.default
        elif node.target is aten.as_strided.default:
            _address_from_root(graph, node)
        elif node.target in (aten.as_strided_scatter.default, aten.as_strided_copy.default):
            _write_in_memory_order(graph, node)
        else:
            for operand in node.all_input_nodes:
                if _reads_strides(node.target, operand.meta.get("val")):
                    node.replace_input_with(operand, _laid_out(graph, node, operand))
    graph.eliminate_dead_code()
