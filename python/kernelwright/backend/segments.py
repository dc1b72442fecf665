"""Cuts a graph into segments: runs of operators that the compiler lowers, between those that stay calls to PyTorch.

Each segment is tuned and judged alone. So an operator that cannot be lowered, or a kernel that the judge rejects, costs
only its own part of the graph; repeated layers are built once; and judging needs the memory of one layer.
"""

import itertools
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from kernelwright.backend import convolutions, fused_attention
from kernelwright.backend.nodes import bytes_of, can_lower, is_pure, is_random, is_size, is_view, is_write, tensors_of
from kernelwright.compat.torch.operators import OpOverload, is_mutable

_FEWEST_IN_A_LAYER = 16  # operators; a cut among fewer would cost fusions
_LARGEST_SHARE = 1 / 16  # of the device's memory, for a segment's arguments and results: the judge needs several copies
_LONGEST_BATCH = 300  # operators
_MOST_SIDE_BYTES = 1 << 16
_CAST = torch.ops.aten._to_copy.default
_LEFT_IN_TRAINING = (torch.ops.aten.convolution.default,)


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
    def __init__(self, graph: Graph, device: torch.device, trains: bool, is_tuned: bool) -> None:
        self.graph = graph
        left = (convolutions.BACKWARD, *(_LEFT_IN_TRAINING if trains and device.type == "cuda" else ()))
        self.alone = fused_attention.isolate(graph, device) | (convolutions.isolate(graph, device) if is_tuned else {})
        self.apart = {node for group in self.alone.values() for node in group}
        kept = {node for node in graph.nodes if node.target in left}
        kept |= {part for node in kept for part in node.users if part.target is operator.getitem}
        self.lowered = {node for node in graph.nodes if can_lower(node, device)} - kept - self.apart
        # These are made again wherever they are read, so that only whole tensors pass between segments.
        self.repeated = {node for node in self.lowered if is_view(node) or _is_constant(node)}
        self.first, self.last = (self.casts_for_library(), self.side_work()) if trains else ({}, {})
        is_gpu = device.type == "cuda"
        self.layer_of = _layers_of(graph)
        self.most_bytes = torch.cuda.get_device_properties(device).total_memory * _LARGEST_SHARE if is_gpu else 1 << 62

    def sources(self, node: Node) -> Iterator[Node]:
        """What it reads, through views."""
        for operand in node.all_input_nodes:
            yield from self.sources(operand) if operand in self.repeated else [operand]

    def readers(self, node: Node) -> Iterator[Node]:
        for user in node.users:
            yield from self.readers(user) if user in self.repeated else [user]

    def casts_for_library(self) -> dict[Node, None]:
        """Of the weights that only library calls read. One segment makes them all, before any other."""
        if any(
            is_mutable(it.target) and not is_write(it) for it in self.graph.nodes if isinstance(it.target, OpOverload)
        ):
            return {}
        casts = [it for it in self.graph.find_nodes(op="call_function", target=_CAST) if it in self.lowered]
        return dict.fromkeys(
            cast
            for cast in casts
            if cast.all_input_nodes[0].op == "placeholder"
            and self.lowered.isdisjoint(readers := list(self.readers(cast)))
            and any(it.op != "output" for it in readers)
        )

    def side_work(self) -> dict[Node, None]:
        """What only updates small buffers, or casts the library's gradients. One segment does it all, after any other.

        Layers that differ only in this work then share their segments, and its small kernels share their launches.
        """
        found: dict[Node, None] = {}
        writes = list(filter(is_write, self.graph.nodes))
        sinks_writes = self.lowered.issuperset(writes) and all(map(_is_small, writes))
        for node in reversed(self.graph.nodes):
            if node not in self.lowered or node in self.repeated or node.target is operator.getitem:
                continue
            readers, sources = list(self.readers(node)), list(self.sources(node))
            is_last_cast = node.target is _CAST and all(it.op == "output" for it in readers)
            if (is_last_cast and self.lowered.isdisjoint(sources) and sources[0].op != "placeholder") or (
                sinks_writes and all(it in found for it in readers) and all(map(_is_small, [node, *sources]))
            ):
                found[node] = None
        return dict.fromkeys(reversed(found))

    def hoist_writes(self) -> None:
        """AOTAutograd leaves them to the end. Next to what computes the value, a write can be done in place."""
        places = {node: place for place, node in enumerate(self.graph.nodes)}
        for write in [it for it in self.graph.nodes if is_write(it) and it in self.lowered and it not in self.last]:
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
        layers = _by_layer(work, self.layer_of)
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

    def batches(self, work: list[Node]) -> Iterator[Segment]:
        for start in range(0, len(work), _LONGEST_BATCH):
            yield from map(self.segment, self.halved(work[start : start + _LONGEST_BATCH]))

    def steps(self) -> Iterator[Node | Segment]:
        work: dict[Node, None] = {}
        yield from self.batches(list(self.first))
        for node in self.graph.nodes:
            if node in self.repeated or node in self.first or node in self.last:
                continue
            if node in self.apart and node not in self.alone:
                continue
            if node in self.lowered:
                work[node] = None
                continue
            if work and (node.op == "output" or not is_pure(node) or any(it in work for it in self.sources(node))):
                yield from map(self.segment, self.pieces(list(work)))
                work = {}
            if node.op == "output":
                yield from self.batches(list(self.last))
            yield self.segment(self.alone[node]) if node in self.alone else node


def _is_small(node: Node) -> bool:
    return bytes_of([node]) <= _MOST_SIDE_BYTES


def _is_constant(node: Node) -> bool:
    return not tensors_of(node.all_input_nodes) and not is_random(node)


def _numbered_paths(node: Node) -> list[str] | None:
    """Of the numbered modules that made it or its gradient, from the outermost."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    paths = (path[: number.end()] for path, _ in stack.values() for number in re.finditer(r"\W\d+\b", path))
    return list(dict.fromkeys(paths)) if stack else None


def _layers_of(graph: Graph) -> dict[Node, str]:
    """The outermost numbered module that has a sibling. One without is a wrapper's, as `args[0]` is."""
    paths = {node: found for node in graph.nodes if (found := _numbered_paths(node)) is not None}
    levels = enumerate(itertools.zip_longest(*paths.values()))
    depth = next((depth for depth, level in levels if len(set(level) - {None}) > 1), 0)
    return {node: "".join(found[depth : depth + 1]) for node, found in paths.items()}


def _by_layer(work: list[Node], layer_of: dict[Node, str]) -> list[list[Node]]:
    layers: list[list[Node]] = [[]]
    current = None
    for node in work:
        is_attached = node.target is operator.getitem or is_write(node)
        if not is_attached and (layer := layer_of.get(node)) not in (None, current):
            current = layer
            layers += [[]] if len(layers[-1]) >= _FEWEST_IN_A_LAYER else []
        layers[-1].append(node)
    return layers


def cut(graph: Graph, device: torch.device, trains: bool, is_tuned: bool) -> list[Node | Segment]:
    """In the order that they must run. Views and constants are left out, for whatever reads them to make."""
    cutter = _Cutter(graph, device, trains, is_tuned)
    # Each part of a tuple follows it, so that no tuple passes between segments.
    for node in reversed(list(graph.nodes)):
        if node.target is operator.getitem and node in cutter.lowered and node.args[0].next is not node:
            node.args[0].append(node)
    cutter.hoist_writes()
    return list(cutter.steps())
