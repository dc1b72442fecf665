"""Fuses a last linear layer with its cross entropy in a file for training, which has no graph from Dynamo to search.

One call is noted as such a graph, for the back end's own search. In the next, each loss that was found is computed from
its layer's operands, and nothing is left to read the logits.
"""

import collections
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from kernelwright.backend import losses
from kernelwright.compat.torch.dynamo import has_hooks_on_saved, set_traced_value
from kernelwright.compat.torch.trees import tree_leaves

_COUNTED = (F.linear, F.cross_entropy)


class _Noting(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.nodes: dict[torch.Tensor, Node] = {}
        self.checkpointed: set[Node] = set()  # the backward pass runs these again as they are written

    def node_for(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value not in self.nodes:
            self.note(value, self.graph.placeholder("tensor"))
        return self.nodes[value] if isinstance(value, torch.Tensor) else value

    def note(self, tensor: torch.Tensor, node: Node) -> None:
        self.nodes[tensor] = node
        set_traced_value(node, tensor)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.__name__
        is_query = not any(map(torch.is_tensor, tree_leaves(result))) and name != "__setitem__"
        if is_query or (name in losses.KEEP_ROWS and result is args[0]):
            return result
        operands: Any = map_aggregate((args, kwargs or {}), self.node_for)
        if name == "__getitem__":
            node = self.graph.call_function(operator.getitem, *operands)
        elif getattr(torch.Tensor, name, None) is function:
            node = self.graph.call_method(name.strip("_") if name.startswith("__") else name, *operands)
        else:
            node = self.graph.call_function(function, *operands)
        if isinstance(result, torch.Tensor):
            self.note(result, node)
        if has_hooks_on_saved():
            self.checkpointed.add(node)
        return result


class _Fusing(torch.overrides.TorchFunctionMode):
    """`matches` has, by the number of a loss's call, that of its layer's."""

    def __init__(self, matches: dict[int, tuple[int, losses.Match]]) -> None:
        super().__init__()
        self.matches = matches
        self.calls: dict[Any, list[Any]] = collections.defaultdict(list)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _COUNTED:
            self.calls[function].append(args)
        if function is not F.cross_entropy or not (found := self.matches.get(len(self.calls[function]) - 1)):
            return function(*args, **(kwargs or {}))
        layer, match = found
        labels = args[1] if len(args) > 1 else kwargs["target"]
        return losses.fused((*self.calls[F.linear][layer], None)[:3], labels, *match.how, False)[0]


def with_fused_losses(forward: Callable[..., Any], fakes: list[torch.Tensor]) -> Callable[..., Any]:
    """Logits that `forward` also returns are computed in any case, so their loss stays as it is."""
    with _Noting() as noting:
        results = forward(*fakes)
    noting.graph.output(tuple(map(noting.node_for, results)))
    layers, entropies = (list(noting.graph.find_nodes(op="call_function", target=it)) for it in _COUNTED)
    matches = {
        number: (layers.index(match.linear), match)
        for number, loss in enumerate(entropies)
        if loss not in noting.checkpointed and (match := losses.match_of(loss)) and len(match.linear.users) == 1
    }

    def fused(*tensors: torch.Tensor) -> Any:
        with _Fusing(matches):
            return forward(*tensors)

    return fused if matches else forward
