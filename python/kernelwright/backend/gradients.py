"""Takes out of a backward graph what only carries gradients to their weights."""

import torch
from torch.fx import Graph, Node

from kernelwright.backend.nodes import is_view, value_of

aten = torch.ops.aten
_CAST, _EMBEDDING = aten._to_copy.default, aten.embedding_dense_backward.default


def _skip_rounding(result: Node) -> Node:
    """Under autocast a bias's gradient is summed in float32, rounded, and widened again."""
    if result.target is not _CAST or (rounded := result.all_input_nodes[0]).target is not _CAST:
        return result
    exact = rounded.all_input_nodes[0]
    given, wanted = value_of(exact), value_of(result)
    is_same = (given.dtype, given.device, given.dim()) == (wanted.dtype, wanted.device, 1) and given.is_contiguous()
    return exact if is_same and len(exact.users) == 1 and _is_new(exact) else result


def _is_new(node: Node) -> bool:
    """Whether nothing else reads its memory, and the graph has made that."""
    while is_view(node) and len(node.all_input_nodes[0].users) == 1:
        node = node.all_input_nodes[0]
    return not is_view(node) and getattr(node.target, "namespace", None) == "aten"


def _add(graph: Graph, target: object, *args: object) -> Node:
    node = graph.call_function(target, args)  # type: ignore[arg-type]
    node.meta["val"] = target(*(value_of(it) if isinstance(it, Node) else it for it in args))  # type: ignore[operator]
    return node


def _scatter_in_place(result: Node) -> Node:
    """An embedding that shares its weight adds its rows to the other gradient, and not to zeros of that size."""
    if result.target is not aten.add.Tensor or result.kwargs or len(result.all_input_nodes) != 2:
        return result
    dense, sparse = sorted(result.all_input_nodes, key=lambda it: it.target is _EMBEDDING)
    if sparse.target is not _EMBEDDING or len(sparse.users) + len(dense.users) > 2 or not _is_new(dense):
        return result
    rows, tokens, _, padding, scales = sparse.args
    given, wanted = value_of(dense), value_of(result)
    if scales or not given.dtype == wanted.dtype == torch.float32 or given.shape != value_of(sparse).shape:
        return result
    graph = result.graph
    with graph.inserting_before(result):
        tokens = _add(graph, aten.reshape.default, tokens, [-1])
        rows = _add(graph, aten.reshape.default, rows, [-1, given.shape[1]])
        if padding != -1:
            is_padding = _add(graph, aten.unsqueeze.default, _add(graph, aten.eq.Scalar, tokens, padding), 1)
            rows = _add(graph, aten.masked_fill.Scalar, rows, is_padding, 0)
        return _add(graph, aten.index_add_.default, dense, 0, tokens, rows)


def shorten(graph: Graph) -> None:
    """Of a backward graph."""
    output = graph.output_node()
    for result in output.all_input_nodes:
        shorter = _scatter_in_place(_skip_rounding(result)) if len(result.users) == 1 else result
        if shorter is not result:
            output.replace_input_with(result, shorter)
            operands = result.all_input_nodes
            graph.erase_node(result)
            for operand in (it for it in operands if not it.users):
                graph.erase_node(operand)
