"""Runs a graph as its segments' kernels, with PyTorch's own calls between them."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from kernelwright.backend import gradients, linear_loss
from kernelwright.backend.building import (
    LEAST_TRAINING_BUDGET,
    Kernels,
    build_all,
    build_new,
    kernels_for,
    start_workers,
)
from kernelwright.backend.nodes import device_of, is_size, value_of
from kernelwright.backend.segments import Segment, cut
from kernelwright.backend.tasks import task_for
from kernelwright.compat.torch import dynamo
from kernelwright.compat.torch.modes import no_autocast
from kernelwright.compat.torch.symbols import expression_of


def _carrier(like: torch.Tensor, size: int) -> torch.Tensor:
    return like.new_empty((max(size, 0), 0), dtype=torch.bool)


class _Linker:
    """Writes the graph that calls the segments. It takes its arguments out of their list, to free each when it can."""

    def __init__(self, source: Graph) -> None:
        self.graph = Graph()
        given, placeholders = self.graph.placeholder("arguments"), source.find_nodes(op="placeholder")
        self.copies = {it: self.graph.call_function(operator.getitem, (given, i)) for i, it in enumerate(placeholders)}
        self.graph.call_method("clear", (given,))
        self.sizes = {expression_of(value_of(it)): self.copies[it] for it in placeholders if is_size(it)}

    def copy_of(self, node: Node) -> Node:
        if node not in self.copies:
            map_arg((node.args, node.kwargs), self.copy_of)
            self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)
        return self.copies[node]

    def substitute(self, node: Node, function: Callable[..., Any]) -> None:
        self.copies[node] = self.graph.call_function(function, map_arg(node.args, self.copy_of))

    def call(self, function: Callable[..., Any], segment: Segment, sizes: list[Any]) -> None:
        arguments = list(map(self.copy_of, segment.inputs))
        arguments += [self.graph.call_function(_carrier, (arguments[0], self.sizes[size])) for size in sizes]
        results = self.graph.call_function(function, tuple(arguments))
        for number, node in enumerate(segment.outputs):
            self.copies[node] = self.graph.call_function(operator.getitem, (results, number))


class Program(dynamo.TakesOneList):
    """Its first call shows the segments their arguments, and ends with building them all.

    In training that waits for the end of the backward pass. All the step's graphs are then built side by side, and the
    judge has the memory that the saved tensors took.
    """

    def __init__(self, module: GraphModule, settings: Mapping[str, Any], trains: bool) -> None:
        super().__init__()
        if any(it.name.startswith("tangents") for it in module.graph.find_nodes(op="placeholder")):
            gradients.shorten(module.graph)
        device, linker = device_of(module.graph), _Linker(module.graph)
        self.unbuilt: list[Kernels] = []
        for step in cut(module.graph, device, trains, settings["budget"] >= LEAST_TRAINING_BUDGET):
            if isinstance(step, Node) and step.target is linear_loss.OPERATOR:
                linker.substitute(step, self._linear_loss(step, settings))
            elif isinstance(step, Node):
                linker.copy_of(step)
            elif step.needs_kernels and linker.sizes.keys() >= set((task := task_for(step, device)).sizes):
                linker.call(self._caller(kernels_for(task, device, settings)), step, task.sizes)
            else:
                for node in step.nodes:
                    linker.copy_of(node)
        self.forward = GraphModule(module, linker.graph).forward
        # Then even the first call runs the kernels, as it will in a process that finds them on disk.
        self.builds_at_once = (len(self.unbuilt) == 1 and not trains) or torch.are_deterministic_algorithms_enabled()
        self.trains = trains
        if self.unbuilt:
            start_workers(device)

    def _linear_loss(self, node: Node, settings: Mapping[str, Any]) -> Callable[..., Any]:
        arguments: Any = map_arg(node.args, value_of)
        weight, how = arguments[1], arguments[5:]
        kernels = kernels_for(linear_loss.row_task(weight, len(weight), *how), weight.device, settings)
        row_step = self._caller(kernels, linear_loss.JUDGED_ROWS)

        def chunked_loss(*arguments: Any) -> Any:
            return linear_loss.in_chunks(row_step, *arguments[: -len(how)])

        return chunked_loss

    def _caller(self, kernels: Kernels, judged_rows: int | None = None) -> Callable[..., Any]:
        self.unbuilt += [kernels] if kernels.attempts_left and kernels not in self.unbuilt else []

        def segment(*arguments: torch.Tensor) -> Any:
            if kernels.is_new:
                kernels.note([it[:judged_rows].clone() for it in arguments] if judged_rows else arguments)
                build_all([kernels] if self.builds_at_once else [])
            return kernels(*arguments)

        return segment

    def __call__(self, arguments: list[Any]) -> Any:
        with torch.no_grad(), no_autocast():  # the graph has its casts already
            if not self.unbuilt:
                return self.forward(arguments)
            build_all(self.unbuilt)  # if an earlier call left the judge no room, or had no backward pass
            results = self.forward(arguments)
            if self.trains:
                dynamo.after_backward(build_new)
            else:
                build_new()
            self.unbuilt = [kernels for kernels in self.unbuilt if kernels.attempts_left]
            return results
