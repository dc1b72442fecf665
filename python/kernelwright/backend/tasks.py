"""Writes a segment as the model of a task. Segments that do the same work get the same text."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from kernelwright.backend.nodes import is_size, is_write, value_of
from kernelwright.backend.segments import Segment
from kernelwright.capture import geometry
from kernelwright.capture.spelling import literal
from kernelwright.compat.torch.symbols import as_python, expression_of

aten = torch.ops.aten
# The strides inside a segment need not be those that let its graph take a view.
_RESHAPES = (aten.view.default, aten._unsafe_view.default)

_MODEL = """import math

import torch

traced_on = {device!r}


class Model(torch.nn.Module):
    def forward(self, {parameters}):
        {body}
"""


@dataclass
class Task:
    """Its `forward` takes the segment's inputs, and then for each of `sizes` an empty tensor that is as long."""

    source: str
    sizes: list[Any]  # the symbols that no input has as an extent
    free_axes: list[str]
    overwrites: bool = False


class _Writer:
    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.names = {node: f"x{number}" for number, node in enumerate(segment.inputs)}
        self.symbols: dict[Any, str] = {}
        self.found_at: dict[Any, str] = {}  # for each symbol, the extent that gives it
        self.free_axes: list[str] = []

    def number(self, number: Any) -> str:
        if isinstance(number, int):
            return str(number)
        for symbol in sorted(expression_of(number).free_symbols - self.symbols.keys(), key=str):
            self.symbols[symbol] = f"n{len(self.symbols)}"
        return as_python(expression_of(number), self.symbols)

    def value(self, value: Any) -> str:
        if isinstance(value, Node):
            return self.number(value_of(value)) if is_size(value) else self.names[value]
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.value, value))}]"
        return "x0.device" if isinstance(value, torch.device) else literal(value) or repr(value)

    def call(self, node: Node) -> str:
        arguments = [*map(self.value, node.args), *(f"{name}={self.value(it)}" for name, it in node.kwargs.items())]
        if node.target is operator.getitem:
            return f"{arguments[0]}[{arguments[1]}]"
        if is_write(node):
            return f"{arguments[0]}.copy_({arguments[1]})"
        function = "torch.reshape" if node.target in _RESHAPES else f"torch.ops.{node.target}"
        return f"{function}({', '.join(arguments)})"

    def inputs(self) -> list[str]:
        """A comment on each, and what ties its extents to the symbols."""
        lines = []
        for node in self.segment.inputs:
            name, tensor = self.names[node], value_of(node)
            shape, strides = (", ".join(map(self.number, numbers)) for numbers in (tensor.shape, tensor.stride()))
            lines.append(f"# {name}: {tensor.dtype} of shape [{shape}] and strides [{strides}]")
            for axis, extent in enumerate(tensor.shape):
                if isinstance(extent, int) or (expression := expression_of(extent)).is_number:
                    continue
                self.free_axes.append(f"{name}:{axis}?")
                if expression.is_Symbol and expression not in self.found_at:
                    self.found_at[expression] = f"{name}.shape[{axis}]"
                else:
                    lines.append(f"assert {name}.shape[{axis}] == {self.number(extent)}")
        return lines

    def work(self) -> list[str]:
        segment, lines = self.segment, []
        last_readers = {operand: node for node in segment.nodes for operand in node.all_input_nodes}
        temporaries = set(segment.nodes) - set(segment.outputs)
        for number, node in enumerate(segment.nodes):
            self.names[node] = f"t{number}"
            lines.append(f"t{number} = {self.call(node)}")
            if ended := [it for it in node.all_input_nodes if it in temporaries and last_readers[it] is node]:
                lines.append(f"del {', '.join(map(self.value, ended))}")
        return [*lines, f"return [{', '.join(map(self.output, segment.outputs))}]"]

    def output(self, node: Node) -> str:
        """In the order that the rest of the graph was traced with."""
        order = geometry.stride_order(value_of(node))
        if geometry.is_in_order(order):
            return f"{self.names[node]}.contiguous()"
        return f"{self.names[node]}.permute({order}).contiguous().permute({geometry.inverse(order)})"


def model_source(device: torch.device, parameters: list[str], lines: list[str]) -> str:
    return _MODEL.format(device=device.type, parameters=", ".join(parameters), body="\n        ".join(lines))


def task_for(segment: Segment, device: torch.device) -> Task:
    writer = _Writer(segment)
    lines = writer.inputs() + writer.work()
    sizes = [symbol for symbol in writer.symbols if symbol not in writer.found_at]
    carriers = [f"size{number}" for number in range(len(sizes))]
    found_at = {**writer.found_at, **{symbol: f"{name}.shape[0]" for symbol, name in zip(sizes, carriers, strict=True)}}
    lines[:0] = [f"{name} = {found_at[symbol]}" for symbol, name in writer.symbols.items()]
    source = model_source(device, [*map(writer.names.__getitem__, segment.inputs), *carriers], lines)
    return Task(
        source, sizes, writer.free_axes + [f"{name}:0?" for name in carriers], any(map(is_write, segment.nodes))
    )
