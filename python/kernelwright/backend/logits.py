"""Lets logits leave one graph, and enter the next, without being computed.

A graph returns the last layer's operands in their place, and its caller gets a tensor that multiplies them if it is
read. That is for logits that come with their loss, and for those that a graph break parts from it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kernelwright.compat.torch.dynamo import add_argument, symbolic, traced_value
from kernelwright.compat.torch.wrappers import DeferredLinear


class Logits(torch.autograd.Function):
    """`cast` has the operands as they are multiplied, in copies that nothing changes."""

    @staticmethod
    def forward(context: Any, hidden: Any, weight: Any, bias: Any, cast: list[Any]) -> Any:
        context.save_for_backward(*cast[:2])
        operands = [it for it in cast if it is not None]
        return DeferredLinear(operands, (*hidden.shape[:-1], len(weight)), is_linked=cast[1] is weight)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        hidden, weight = context.saved_tensors
        rows, wanted = gradient.reshape(-1, len(weight)), context.needs_input_grad
        of_weight = rows.T @ hidden.reshape(len(rows), -1) if wanted[1] else None
        return gradient @ weight if wanted[0] else None, of_weight, rows.sum(0) if wanted[2] else None, None


def is_deferred(node: Node) -> bool:
    return node.op == "placeholder" and isinstance(traced_value(node), DeferredLinear)


def _plain_like(like: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
    with symbolic(), torch.enable_grad():
        return fake.detach().new_empty(like.shape).requires_grad_(like.requires_grad).clone()


class Boundary:
    """What is changed in the arguments and results of Dynamo's graph, and is undone around each call."""

    def __init__(self, module: GraphModule, example_inputs: Sequence[Any]) -> None:
        self.module, self.examples = module, list(example_inputs)
        self.given = module.graph.find_nodes(op="placeholder")
        self.opened: list[Node] = []
        self.returned: list[list[Node | None]] = []

    def operands_of(self, logits: Node) -> list[Node]:
        """New arguments, for one that is deferred and will not be read."""
        self.opened.append(logits)
        values = [_plain_like(it, it) for it in traced_value(logits).operands]
        self.examples += values
        return [add_argument(self.module.graph, value) for value in values]

    def defer(self, linear: Node, operands: Sequence[Node | None], cast: Sequence[Node | None]) -> None:
        """The first operand is returned in the layer's place."""
        linear.replace_all_uses_with(operands[0])  # type: ignore[arg-type]
        self.returned.append([*operands, *cast])

    def compiled(self, compile_it: Callable[[Sequence[Any]], Callable[..., Any]]) -> Callable[..., Any]:
        deferred = [place for place, node in enumerate(self.given) if is_deferred(node)]
        if not deferred and not self.returned:
            self.module.recompile()
            return compile_it(self.examples)
        opened = [self.given.index(node) for node in self.opened]
        for place in deferred:
            like = traced_value(self.given[place])
            self.examples[place] = like.hidden.new_empty(0) if place in opened else _plain_like(like, like.hidden)
        output = self.module.graph.output_node()
        results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        sources = [results.index(it) if isinstance(it, Node) else i for i, it in enumerate(results)]
        results += dict.fromkeys(it for nodes in self.returned for it in nodes if it and it not in self.given + results)
        output.args = (tuple(results),)
        self.module.recompile()
        places = [[[*results, *self.given, None].index(it) for it in nodes] for nodes in self.returned]
        compiled = compile_it(self.examples)
        for added in self.module.graph.find_nodes(op="placeholder")[len(self.given) :]:  # Dynamo counts them again
            added.replace_all_uses_with(self.given[0])
            self.module.graph.erase_node(added)

        def with_logits(*given: Any) -> Sequence[Any]:
            arguments = [*given, *(it for place in opened for it in given[place].operands)]
            for place in deferred:
                logits = given[place]
                arguments[place] = logits.hidden.new_empty(0) if place in opened else logits.view_as(logits)
            values = [*compiled(*arguments), *given, None]
            for operands in places:
                found = [values[it] for it in operands]
                values[operands[0]] = Logits.apply(*found[:3], found[3:])
            return [values[it] for it in sources]

        return with_logits
