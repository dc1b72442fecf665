"""Cuts a graph into segments: runs of operators that the compiler lowers, between those that stay calls to PyTorch.

Each segment is tuned and judged alone. So an operator that cannot be lowered, or a kernel that the judge rejects, costs
only its own part of the graph; repeated layers are built once; and judging needs the memory of one layer.
"""

import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from kernelwright.backend.nodes import bytes_of, can_lower, is_pure, is_random, is_size, is_view, is_write, tensors_of

_FEWEST_IN_A_LAYER = 16  # operators; a cut among fewer would cost fusions
_LARGEST_SHARE = 1 / 16  # of the device's memory, for a segment's arguments and results: the judge needs several copies


@dataclass(eq=False)
class Segment:
    nodes: list[Node]  # with a copy of each view and constant that they read
    inputs: list[Node]
    outputs: list[Node]

    @property
    def needs_kernels(self) -> bool:
        """Constants alone cannot be judged, and a copy alone gains nothing."""
        return bool(self.inputs) and not all(is_write(node) or is_view(node) for node in self.nodes)


class _Cutter:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph = graph
        self.lowered = {node for node in graph.nodes if can_lower(node, device)}
        # These are made again wherever they are read, so that only whole tensors pass between segments.
        self.repeated = {node for node in self.lowered if is_view(node) or _is_constant(node)}
        is_gpu = device.type == "cuda"
        self.most_bytes = torch.cuda.get_device_properties(device).total_memory * _LARGEST_SHARE if is_gpu else 1 << 62

    def sources(self, node: Node) -> Iterator[Node]:
        """What it reads, through views."""
        for operand in node.all_input_nodes:
            yield from self.sources(operand) if operand in self.repeated else [operand]

    def readers(self, node: Node) -> Iterator[Node]:
        for user in node.users:
            yield from self.readers(user) if user in self.repeated else [user]

    def hoist_writes(self) -> None:
        """AOTAutograd leaves them to the end. Next to what computes the value, a write can be done in place."""
        places = {node: place for place, node in enumerate(self.graph.nodes)}
        for write in [node for node in self.graph.nodes if is_write(node) and node in self.lowered]:
            target, value = write.all_input_nodes[0], write.all_input_nodes[-1]
            readers = [node for node in self.readers(target) if node is not write]
            if value.op != "placeholder" and self.lowered.issuperset(readers) and not any(map(is_write, readers)):
                last = max([value, *readers], key=places.__getitem__)
                while last.next.target is operator.getitem:
                    last = last.next
                if last.next is not write:
                    last.append(write)

    def segment(self, work: list[Node]) -> Segment:
        nodes: dict[Node, None] = {}
        inputs: dict[Node, None] = {}

        def add(node: Node) -> None:
            for operand in node.all_input_nodes:
                if operand in self.repeated and operand not in nodes:
                    add(operand)
                elif operand not in nodes and not is_size(operand):
                    inputs[operand] = None
            nodes[node] = None

        for node in work:
            add(node)
        outputs = [node for node in work if any(reader not in nodes for reader in self.readers(node))]
        return Segment(list(nodes), list(inputs), outputs)

    def size_of(self, work: list[Node]) -> int:
        segment = self.segment(work)
        return bytes_of(segment.inputs + segment.outputs)

    def pieces(self, work: list[Node]) -> list[list[Node]]:
        """By layers, if most of them repeat or the whole is too large to judge."""
        layers = _by_layer(work)
        repeats = 2 * len({tuple(node.target for node in layer) for layer in layers}) <= len(layers)
        if not repeats and self.size_of(work) <= self.most_bytes:
            return [work]
        return [half for layer in layers for half in self.halved(layer)]

    def halved(self, work: list[Node]) -> list[list[Node]]:
        middle = next((i for i in range(len(work) // 2, len(work)) if work[i].target is not operator.getitem), 0)
        size, halves = self.size_of(work), [work[:middle], work[middle:]]
        if size <= self.most_bytes or not middle or max(map(self.size_of, halves)) > 0.75 * size:
            return [work]
        return [piece for half in halves for piece in self.halved(half)]

    def steps(self) -> Iterator[Node | Segment]:
        work: dict[Node, None] = {}
        for node in self.graph.nodes:
            if node in self.repeated:
                continue
            if node in self.lowered:
                work[node] = None
                continue
            if work and (node.op == "output" or not is_pure(node) or any(it in work for it in self.sources(node))):
                yield from map(self.segment, self.pieces(list(work)))
                work = {}
            yield node


def _is_constant(node: Node) -> bool:
    return not tensors_of(node.all_input_nodes) and not is_random(node)


def _layer_of(node: Node) -> str | None:
    """The path of the outermost numbered module that made it, or its gradient."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    numbered = (re.match(r".*?\W\d+\b", path) for path, _ in stack.values())
    return next((found[0] for found in numbered if found), "" if stack else None)


def _by_layer(work: list[Node]) -> list[list[Node]]:
    layers: list[list[Node]] = [[]]
    current = None
    for node in work:
        is_attached = node.target is operator.getitem or is_write(node)
        if not is_attached and (layer := _layer_of(node)) not in (None, current):
            current = layer
            layers += [[]] if len(layers[-1]) >= _FEWEST_IN_A_LAYER else []
        layers[-1].append(node)
    return layers


def cut(graph: Graph, device: torch.device) -> list[Node | Segment]:
    """In the order that they must run. Views and constants are left out, for whatever reads them to make."""
    cutter = _Cutter(graph, device)
    # Each part of a tuple follows it, so that no tuple passes between segments.
    for node in reversed(list(graph.nodes)):
        if node.target is operator.getitem and node in cutter.lowered and node.args[0].next is not node:
            node.args[0].append(node)
    cutter.hoist_writes()
    return list(cutter.steps())
