"""Finds a last linear layer with its cross entropy in Dynamo's graph, and puts one operator in the place of both.

Before: `cross_entropy(linear(hidden, weight).float().view(-1, words), labels)`, whose logits are saved, and whose
backward pass makes their gradient in full. After: `linear_loss`, which takes some rows at a time, and multiplies their
gradient out at once. If the graph also returns the logits, as transformers' models do, they are computed only when
something reads them (`logits`).
"""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from kernelwright.backend.linear_loss import LinearLoss
from kernelwright.backend.logits import Boundary, is_deferred
from kernelwright.capture import geometry
from kernelwright.compat.torch.dynamo import ends_at_a_break, traced_value
from kernelwright.compat.torch.fakes import FakeTensor

_FEWEST_LOGITS = 1 << 22
_FEWEST_WORDS = 30000  # of a layer whose loss is not in sight. Layers inside a model are narrower
# These keep each row of logits whole, if they keep the last extent.
KEEP_ROWS = {"view", "reshape", "flatten", "contiguous", "float", "to", "type_as"}
_WRITES = {"setitem", "iadd", "isub", "imul", "itruediv"}
_PLAIN_MODULES = ("torch", F.linear.__module__, "torch.nn.functional", "_operator", "torch.amp.autocast_mode")
_CLASSES_SECOND = [("transpose", 1, 2), ("transpose", 2, 1), ("transpose", -1, -2), ("permute", 0, 2, 1)]


@dataclass
class Match:
    linear: Node
    loss: Node
    between: list[Node]  # from the loss back to the layer
    index: Any  # that picks some rows of the logits as the layer gives them, or None
    settings: dict[str, Any]  # of the loss

    @property
    def how(self) -> tuple[Any, Any, Any]:
        """The arguments of `fused` that follow the labels."""
        given, dtypes = self.settings, (traced_value(self.linear).dtype, traced_value(self.loss).dtype)
        return self.index, dtypes, (given["ignore_index"], given["label_smoothing"], given["reduction"] == "mean")


def _name(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _slices_rows(node: Node) -> bool:
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    return all(it is Ellipsis or (isinstance(it, slice) and it.step is None) for it in index)


def _may_write(first: Node, last: Node) -> bool:
    """Whether anything between the two may change a tensor, or what autograd follows."""
    while (first := first.next) is not last:
        is_plain = first.op == "call_method" or getattr(first.target, "__module__", None) in _PLAIN_MODULES
        is_write = _name(first).endswith("_") or _name(first) in _WRITES or {"out", "inplace"} & set(first.kwargs)
        if first.op.startswith("call") and (is_write or not is_plain):
            return True
    return False


def _same(a: Any, b: Any) -> bool:
    return geometry.at_example([a]) == geometry.at_example([b])


def match_of(loss: Node) -> Match | None:
    bound = inspect.signature(F.cross_entropy).bind(*loss.args, **loss.kwargs)
    bound.apply_defaults()
    settings, between, index = bound.arguments, [], None
    node, labels = settings["input"], traced_value(settings["target"])
    if any(settings[name] is not None for name in ("weight", "size_average", "reduce")) or labels.dtype != torch.int64:
        return None
    if settings["reduction"] == "none" or isinstance(settings["label_smoothing"], Node):
        return None
    if isinstance(ignored := settings["ignore_index"], Node):
        if ignored.op != "placeholder" or not isinstance(traced_value(ignored), torch.SymInt):
            return None
        settings["ignore_index"] = int(traced_value(ignored))
    words = traced_value(node).shape[min(1, traced_value(node).dim() - 1)]
    if traced_value(node).dim() == 3:
        if (_name(node), *node.args[1:]) not in _CLASSES_SECOND or len(node.users) > 1:
            return None
        between, node = [node], node.args[0]
    elif traced_value(node).dim() != 2:
        return None
    while node.target is not F.linear and not is_deferred(node):
        if not node.op.startswith("call") or len(node.users) > 1 or not node.args:
            return None
        is_slice = node.target is operator.getitem and index is None and _slices_rows(node)
        if not is_slice and _name(node) not in KEEP_ROWS:
            return None
        given, found = traced_value(node.args[0]), traced_value(node)
        if not isinstance(given, torch.Tensor) or not _same(given.shape[-1], words) or given.device != found.device:
            return None
        if found.dtype not in (given.dtype, torch.float32) or (index is not None and given.dim() != found.dim()):
            return None
        if index is not None and not all(map(_same, given.shape, found.shape)):
            return None
        between.append(node)
        index, node = node.args[1] if is_slice else index, node.args[0]
    is_linear = traced_value(node).is_linked if is_deferred(node) else _is_last_layer(node)
    if not is_linear or sum(it.op != "output" for it in node.users) > 1 or (is_deferred(node) and len(node.users) > 1):
        return None
    is_plain = type(labels) is FakeTensor and traced_value(loss).grad_fn is not None
    return Match(node, loss, between, index, settings) if is_plain and not _may_write(node, loss) else None


def _is_last_layer(linear: Node) -> bool:
    """Whether its result could be logits that are worth some care."""
    logits, operands = traced_value(linear), list(map(traced_value, linear.all_input_nodes))
    if (
        linear.kwargs
        or len(operands) < 2
        or any(type(it) is not FakeTensor for it in operands)
        or operands[1].dim() != 2
    ):
        return False
    is_large = (
        isinstance(logits.shape[-1], int)
        and math.prod(it or 0 for it in geometry.at_example(logits.shape)) >= _FEWEST_LOGITS
    )
    return is_large and logits.dtype in (torch.float16, torch.bfloat16, torch.float32) and logits.grad_fn is not None


def fused(
    operands: Sequence[Any], labels: torch.Tensor, index: Any, dtypes: Any, settings: Any, is_returned: bool
) -> tuple[Any, ...]:
    """The loss, and the layer's operands as they are multiplied. Returned logits follow from those later."""
    hidden = operands[0].to(dtypes[0], copy=is_returned)
    weights = [None if it is None else it.detach().to(dtypes[0], copy=is_returned) for it in operands[1:]]
    if index is not None:
        picked, labels = labels, labels.new_full((*hidden.shape[:-1], 1), settings[0])
        labels[index] = picked.reshape(labels[index].shape)
    rows = hidden.reshape(-1, hidden.shape[-1])
    loss = LinearLoss.apply(rows, *operands[1:], [rows.detach(), *weights], labels.reshape(-1), settings)
    return loss.to(dtypes[1]), hidden, *weights


def _copies(operands: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    return [None if it is None else it.to(dtype, copy=True) for it in operands]


def _call_before(place: Node, linear: Node, count: int, function: Callable[..., Any], *args: Any) -> list[Node]:
    with place.graph.inserting_before(place):
        call = place.graph.call_function(function, args)
        call.meta.update({it: linear.meta[it] for it in ("nn_module_stack", "stack_trace") if it in linear.meta})
        return [place.graph.call_function(operator.getitem, (call, i)) for i in range(count)]


def _replace(match: Match, boundary: Boundary) -> None:
    linear, is_returned = match.linear, len(match.linear.users) > 1
    operands: Any = (*(boundary.operands_of(linear) if is_deferred(linear) else linear.args), None)[:3]
    arguments = operands, match.settings["target"], *match.how, is_returned
    loss, hidden, weight, bias = _call_before(match.loss, linear, 4, fused, *arguments)
    match.loss.replace_all_uses_with(loss)
    for node in (match.loss, *match.between):
        linear.graph.erase_node(node)
    if is_returned:
        boundary.defer(linear, [hidden, *operands[1:]], [hidden, weight, operands[2] and bias])
    if not is_deferred(linear):
        linear.graph.erase_node(linear)


def fuse_last_layers(module: GraphModule, boundary: Boundary) -> None:
    graph = module.graph
    if not isinstance(graph.output_node().args[0], tuple | list):
        return
    for loss in graph.find_nodes(op="call_function", target=F.cross_entropy):
        if match := match_of(loss):
            _replace(match, boundary)
    for linear in graph.find_nodes(op="call_function", target=F.linear) if ends_at_a_break(module) else ():
        if [it.op for it in linear.users] == ["output"] and _is_last_layer(linear):
            operands, logits = (*linear.args, None)[:3], traced_value(linear)
            if logits.shape[-1] >= _FEWEST_WORDS:
                hidden, weight, bias = _call_before(linear, linear, 3, _copies, operands, logits.dtype)
                boundary.defer(linear, *[[hidden, weight, None if operands[2] is None else bias]] * 2)
                graph.erase_node(linear)
