"""Writes the frame of a file for training: its two passes, which call segments, and the module that autograd sees."""

import ast
import inspect
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from kernelwright.backend import gradients, linear_loss
from kernelwright.backend.nodes import device_of, is_write, value_of
from kernelwright.backend.segments import Segment, cut
from kernelwright.backend.tasks import task_for
from kernelwright.capture import geometry
from kernelwright.capture.preamble import needed_statements, unparsed
from kernelwright.capture.spelling import CaptureError, literal, sequence
from kernelwright.compat.torch.operators import OpOverload
from kernelwright.host import checks, memory, watching
from kernelwright.training.joining import segment_name

_LARGEST_SPELLED_CONSTANT = 1 << 16
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # with the shape and strides
Segments = dict[str, list[Layout]]  # by the source of each distinct one's model, its arguments
_MODULE = """

class Passes(torch.autograd.Function):
    @staticmethod
    def forward(context, *tensors):
        context.device = tensors[0].device
        with torch.autocast(context.device.type, enabled=False):  # the passes have the casts in them
            results = forward_pass(list(tensors), context.device)
        context.save_for_backward(*results[{count}:])
        context.mark_non_differentiable({constant})
        return tuple(results[:{count}])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, *gradients):
        with torch.autocast(context.device.type, enabled=False):
            return tuple(backward_pass([*context.saved_tensors, {gradients}], context.device))


class {name}New({name}):
    def forward(self, {parameters}):
        {checks}
        results = Passes.apply(
            {tensors},
        )
        return {result}


# What each part of the module was when the kernels were built.
BUILT_FOR = {{
    {built_for}
}}
"""
_AUTOCAST = """if torch.is_autocast_enabled(device.type):
            expect("autocast", getattr(self, "built_under_autocast", None), torch.get_autocast_dtype(device.type))"""


@dataclass
class Passes:
    """`forward` gives the results and then what is saved. `backward` takes that, and the results' gradients."""

    forward: GraphModule
    backward: GraphModule
    inputs: list[str]  # Python for each of forward's tensors
    trains: list[bool]  # whether backward gives its gradient
    result: str
    has_gradient: list[bool]  # of each result


def spelled(value: Any, outputs: list[torch.Tensor]) -> str:
    """Python that makes `value` from the list `results`. Its tensors are added to `outputs`."""
    if isinstance(value, torch.Tensor):
        outputs.append(value)
        return f"results[{len(outputs) - 1}]"
    if isinstance(value, list | tuple):
        return sequence([spelled(item, outputs) for item in value], isinstance(value, tuple))
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {spelled(item, outputs)}" for key, item in value.items()) + "}"
    return str(literal(value))


class _PassWriter:
    def __init__(self, module: GraphModule, segments: Segments) -> None:
        self.module, self.segments = module, segments
        self.names: dict[Node, str] = {}
        self.lines: list[tuple[str, list[Node]]] = []  # and the values that each reads

    def name(self, node: Node) -> str:
        if node not in self.names:
            self.add_call(node)
        return self.names[node]

    def value(self, value: Any) -> str:
        if isinstance(value, Node):
            return self.name(value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.value, value))}]"
        return "device" if isinstance(value, torch.device) else literal(value) or repr(value)

    def add_call(self, node: Node) -> None:
        arguments = [*map(self.value, node.args), *(f"{name}={self.value(it)}" for name, it in node.kwargs.items())]
        constant = getattr(self.module, str(node.target), None) if node.op == "get_attr" else None
        if isinstance(constant, torch.Tensor) and constant.numel() <= _LARGEST_SPELLED_CONSTANT:
            code = f"torch.tensor({literal(constant.tolist())}, dtype={constant.dtype}, device=device)"
        elif node.target is operator.getitem:
            code = f"{arguments[0]}[{arguments[1]}]"
        elif node.target is linear_loss.OPERATOR:
            code = f"in_chunks({', '.join([self.row_step(node), *arguments[:5]])})"
        elif isinstance(node.target, OpOverload) and all(map(_has_fixed_size, (node, *node.all_input_nodes))):
            code = f"torch.ops.{node.target}({', '.join(arguments)})"
        else:
            raise CaptureError(
                f'a file for training cannot call {node.target}; use torch.compile(backend="kernelwright")'
            )
        self.names[node] = f"{node.name}_"
        self.lines.append((f"{node.name}_ = {code}", node.all_input_nodes))

    def segment_for(self, source: str, layouts: list[Layout]) -> str:
        self.segments.setdefault(source, layouts)
        return segment_name(list(self.segments).index(source))

    def row_step(self, node: Node) -> str:
        """A segment's sizes are fixed, so a shorter last chunk has its own."""
        arguments: Any = map_arg(node.args, value_of)
        rows, weight = len(arguments[0]), arguments[1]
        source, words = linear_loss.row_task(weight, len(weight), *arguments[5:]).source, len(weight)
        most, steps = linear_loss.chunk_rows(rows, weight), []
        for count in dict.fromkeys(min(most, rows - start) for start in range(0, rows, most)):
            layouts: list[Layout] = [((count, words), (words, 1), weight.dtype), ((count,), (1,), torch.int64)]
            steps.append((count, self.segment_for(source.replace("[rows,", f"[{count},"), layouts)))
        if len(steps) == 1:
            return steps[0][1]
        return f"lambda x, labels: ({steps[0][1]} if len(x) == {most} else {steps[1][1]})(x, labels)"

    def add_segment(self, segment: Segment, device: torch.device) -> None:
        arguments = ", ".join(map(self.name, segment.inputs))
        layouts = [(tuple(it.shape), it.stride(), it.dtype) for it in map(value_of, segment.inputs)]
        self.names.update({node: f"{node.name}_" for node in segment.outputs})
        call = f"{self.segment_for(task_for(segment, device).source, layouts)}({arguments})"
        self.lines.append((f"{self.value(segment.outputs)} = {call}", segment.inputs))

    def function(self, name: str) -> str:
        graph = self.module.graph
        placeholders, device = graph.find_nodes(op="placeholder"), device_of(graph)
        self.names.update({node: node.name for node in placeholders})
        for step in cut(graph, device, trains=True, is_tuned=True):
            if isinstance(step, Segment) and step.needs_kernels:
                self.add_segment(step, device)
            elif isinstance(step, Node) and step.op == "output":
                self.lines.append((f"return {self.value(step.args[0])}", step.all_input_nodes))
            else:
                list(map(self.name, step.nodes if isinstance(step, Segment) else [step]))
        last_lines = {node: number for number, (_, read) in enumerate(self.lines) for node in read}
        body = [f"{self.value(placeholders)} = tensors", "tensors.clear()"]
        for number, (line, read) in enumerate(self.lines[:-1]):
            ended = [self.names[node] for node in read if last_lines[node] == number]
            body += [line, *([f"del {', '.join(ended)}"] if ended else [])]
        return "\n    ".join([f"\n\ndef {name}(tensors, device):", *body, self.lines[-1][0]]) + "\n"


def _has_fixed_size(node: Node) -> bool:
    value = value_of(node)
    return geometry.is_fixed(value) if isinstance(value, torch.Tensor) else not isinstance(value, torch.SymInt)


def _host_code(passes: Passes) -> str:
    parts, needed = (checks, memory, watching, linear_loss), {"checked", "expect", "laid_out", "watched"}
    needed |= (
        {"in_chunks"} if passes.forward.graph.find_nodes(op="call_function", target=linear_loss.OPERATOR) else set()
    )
    body = [statement for part in parts for statement in ast.parse(inspect.getsource(part)).body]
    own = [it for it in body if not (isinstance(it, ast.ImportFrom) and (it.module or "").startswith("kernelwright"))]
    return unparsed(needed_statements(own, needed))


def _laid_out(expression: str, like: torch.Tensor) -> str:
    order = geometry.stride_order(like)
    return f"{expression}.contiguous()" if geometry.is_in_order(order) else f"laid_out({expression}, {order})"


def _module(passes: Passes, interface: dict[str, Any]) -> str:
    inputs = passes.forward.graph.find_nodes(op="placeholder")
    lines = [f"expect({it['expression']!r}, {it['expression']}, {it['literal']})" for it in interface["guards"]]
    lines += ["watched(self, BUILT_FOR)", f"device = {passes.inputs[0]}.device", _AUTOCAST]
    tensors = []
    for expression, node, trains in zip(passes.inputs, inputs, passes.trains, strict=True):
        like = value_of(node)
        tensor = f"checked({expression!r}, {expression}, {tuple(like.shape)}, {like.dtype})"
        if any(is_write(user) and user.args[0] is node for user in node.users):  # a copy would not do
            lines.append(f"expect({f'{expression}.stride()'!r}, {expression}.stride(), {like.stride()})")
            tensors.append(tensor)
        else:
            tensors.append(_laid_out(tensor, like))
        if like.is_floating_point() and not trains:
            lines.append(f"expect({f'{expression}.requires_grad'!r}, {expression}.requires_grad, False)")
    numbers = [number for number, has_gradient in enumerate(passes.has_gradient) if has_gradient]
    tangents = passes.backward.graph.find_nodes(op="placeholder")[-len(numbers) :]
    entries = [f"{it['path']}: {{{', '.join(it['settings'])}}}," for it in interface["built_for"]]
    return _MODULE.format(
        name=interface["base_class"],
        parameters=interface["parameters"],
        count=len(passes.has_gradient),
        constant=", ".join(f"results[{i}]" for i in range(len(passes.has_gradient)) if i not in numbers),
        gradients=", ".join(
            _laid_out(f"gradients[{i}]", value_of(it)) for i, it in zip(numbers, tangents, strict=True)
        ),
        checks="\n        ".join(lines),
        tensors=",\n            ".join(tensors),
        result=passes.result,
        built_for="\n    ".join(entries or ["'': {},"]),
    )


def write(passes: Passes, interface: dict[str, Any]) -> tuple[str, Segments]:
    """The frame, and its segments. `interface` is the capture of the same call."""
    segments: Segments = {}
    gradients.shorten(passes.backward.graph)
    functions = _PassWriter(passes.forward, segments).function("forward_pass")
    functions += _PassWriter(passes.backward, segments).function("backward_pass")
    title = f'"""The forward and backward pass of {interface["base_class"]}, by Kernelwright."""\n\nimport torch\n'
    return f"{title}{interface['preamble']}{functions}{_module(passes, interface)}\n\n{_host_code(passes)}", segments
