"""Finds the run-time sizes that may be one although `forward` tested that they are not.

Models often test for a batch or a length of one only to skip some work. So `forward` is traced again with those sizes
at one. If that computes the same, the kernels serve it too.
"""

import itertools
import json
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from kernelwright import _core
from kernelwright.capture import sharing
from kernelwright.capture.graph import describe_graph
from kernelwright.capture.interface import Signature
from kernelwright.capture.sizes import Sizes
from kernelwright.capture.tracing import Subject
from kernelwright.compat.torch.trees import tree_map_only

_MOST_SIZES = 2  # each set of them takes a trace
_NO_INTERFACE = {"preamble": "", "base_class": "", "parameters": "", "guards": []}


def served_at_one(subject: Subject, signature: Signature, graph: dict[str, Any], sizes: Sizes) -> set[sympy.Symbol]:
    """Those of the symbols that exclude one for which, alone and together, it makes no difference."""

    def is_same(ones: set[sympy.Symbol]) -> bool:
        at = sizes.examples | dict.fromkeys(ones, 1)
        if not all(condition.subs(at) for condition in sizes.conditions(ones)):
            return False
        try:
            traced = sharing.trace_as_shared(_with_ones(subject, sizes.axes_of(ones)), signature.tensors)
            other_graph, other = describe_graph(traced, signature)
        except Exception:  # whatever forward raises there, it does not do what it does at other sizes
            return False
        if not other.anonymous_conditions() <= sizes.anonymous_conditions():
            return False
        return _meaning(graph, sizes.values_at(at)) == _meaning(other_graph, other.values_at(other.examples))

    served: set[sympy.Symbol] = set()
    for symbol in sizes.excluding_one()[:_MOST_SIZES]:
        companions = (set(some) for count in range(len(served) + 1) for some in itertools.combinations(served, count))
        if all(is_same(some | {symbol}) for some in companions):
            served.add(symbol)
    return served


def _with_ones(subject: Subject, axes: set[tuple[int, int]]) -> Subject:
    """These axes, each of an argument by its position, are fixed at one."""
    positions = itertools.count()

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        position = next(positions)
        kept = tuple(slice(1 if (position, axis) in axes else None) for axis in range(tensor.dim()))
        return torch.empty_like(tensor[kept]) if slice(1) in kept else tensor

    free = [{axis for axis in own if (position, axis) not in axes} for position, own in enumerate(subject.free_axes)]
    return Subject(subject.model, tree_map_only(torch.Tensor, cut, list(subject.inputs)), subject.device, free)


def _meaning(graph: dict[str, Any], values: Mapping[str, int]) -> Any:
    """What it computes at these sizes, however its views were spelled."""

    def fixed(entry: dict[str, Any]) -> Any:
        return int(sympy.prod([entry["times"], *map(values.get, entry["sizes"])])) if "times" in entry else entry

    at_sizes = json.loads(json.dumps(graph), object_hook=fixed)
    inputs = [(it["expression"], it["shape"]) for it in at_sizes["inputs"]]
    text = _core.graph_text(json.dumps(_NO_INTERFACE | at_sizes))
    return text, inputs, graph["result"], graph["updates"], graph["assignments"]
