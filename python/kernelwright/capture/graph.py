"""Writes a trace's inputs, operators and outputs as plain data."""

import cmath
import json
import math
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kernelwright.capture import geometry, results
from kernelwright.capture.host_code import path_of
from kernelwright.capture.interface import Signature
from kernelwright.capture.masks import without_masked_selections
from kernelwright.capture.sizes import Sizes
from kernelwright.capture.spelling import CaptureError, ControlFlowError, Names, literal, short_name
from kernelwright.capture.striding import with_eagers_strides
from kernelwright.capture.tracing import Trace
from kernelwright.compat.torch.fakes import is_fake
from kernelwright.compat.torch.operators import OpOverload, formals_of
from kernelwright.compat.torch.trees import tree_leaves
from kernelwright.host.memory import laid_out, strided_view

_LARGEST_SPELLED_CONSTANT = 1 << 16
_OF_THE_HOST = (laid_out, strided_view)
_AS_THE_HOSTS = {"kernelwright.attention_among.default": "host.attention_among"}


class _Writer:
    def __init__(self, traced: Trace, signature: Signature, given: list[Any]) -> None:
        self.traced = traced
        self.names = Names(signature.names)
        self.sizes = Sizes(dict(zip(signature.tensors, given, strict=True)), self.names)
        self.inputs: list[dict[str, Any]] = []
        self.operators: list[dict[str, Any]] = []
        self.numbers: dict[Node, int] = {}
        self.count = 0

    def type_of(self, value: Any) -> dict[str, Any] | None:
        if not isinstance(value, torch.Tensor):
            return None
        if not all(isinstance(extent, int) or self.sizes.knows(extent) for extent in value.shape):
            return None
        return {"shape": list(map(self.sizes.extent, value.shape)), "dtype": str(value.dtype).removeprefix("torch.")}

    def add_input(self, node: Node, name: str, expression: str, role: str = "other") -> None:
        described = self.type_of(node.meta["val"]) or {}
        self.inputs.append({"name": name, "expression": expression, "role": role, **described})
        self.numbers[node] = self.count
        self.count += 1

    def add_constant(self, node: Node) -> float | None:
        """Adds it as an input, unless it is one number: that is returned."""
        tensor = getattr(self.traced.program, str(node.target))
        if isinstance(tensor, GraphModule):
            raise ControlFlowError("forward passes a function to torch.cond, flex_attention or their like")
        if not isinstance(tensor, torch.Tensor) or is_fake(tensor) or tensor.numel() > _LARGEST_SPELLED_CONSTANT:
            raise CaptureError("forward reads a tensor that the module does not own; register it as a buffer")
        node.meta["val"] = tensor
        if tensor.numel() == 1:
            return tensor.item()
        if tensor.is_complex():
            values = f"torch.tensor({literal(tensor.tolist())}, dtype={tensor.dtype}, device=device)"
        else:
            values = f'constant("{json.dumps(tensor.tolist())}", {tensor.dtype}, device)'
        self.add_input(node, self.names.fresh("numbers"), values)
        return None

    def value(self, value: Any) -> Any:
        if isinstance(value, Node):
            if self.sizes.knows(value.meta.get("val")):
                return self.sizes.number(value.meta["val"])
            return {"tensor": self.numbers[value]}
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, complex) and cmath.isfinite(value):
            return {"python": repr(value), "real": value.real, "imaginary": value.imag}
        if isinstance(value, complex):
            return {"python": literal(value)}
        return {"device": True} if isinstance(value, torch.device) else {"python": repr(value)}

    def arguments(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[dict[str, Any]]:
        if not isinstance(target, OpOverload):
            return [{"name": "", "value": self.value(value)} for value in args]
        formals = formals_of(target)
        given = {**dict(zip((formal.name for formal in formals), args, strict=False)), **kwargs}
        return [
            {
                "name": formal.name,
                "value": self.value(given.get(formal.name, formal.default_value)),
                "keyword": formal.kwarg_only,
                "default": formal.name not in given,
            }
            for formal in formals
        ]

    def add_operator(self, node: Node, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        target = operator.not_ if target is torch.sym_not else target
        is_aten = isinstance(target, OpOverload)
        if not is_aten and target not in _OF_THE_HOST and getattr(target, "__module__", "") != "_operator":
            raise ControlFlowError(f"forward uses {getattr(target, '__name__', target)}, which no graph holds")
        value = node.meta.get("val")
        types = list(map(self.type_of, value if isinstance(value, list | tuple) else [value]))
        is_counter = self.type_of(value) == {"shape": [], "dtype": "int64"}
        layer = "" if is_counter else node.meta.get("layer", "")
        self.operators.append(
            {
                "target": _AS_THE_HOSTS.get(str(target), str(target))
                if is_aten
                else f"{'host' if target in _OF_THE_HOST else 'python'}.{target.__name__}",
                "name": self.names.fresh(layer or target.__name__.split(".")[0]),
                "short_name": short_name(layer, 1),
                "origin": node.meta.get("origin", ""),
                "arguments": self.arguments(target, args, kwargs),
                "results": types,
                "tuple": isinstance(value, list | tuple),
                "random": is_aten and torch.Tag.nondeterministic_seeded in target.tags,
                "view": target.is_view if is_aten else target in _OF_THE_HOST,
            }
        )
        self.numbers[node] = self.count
        self.count += len(types)


def _moved(expression: str, node: Node) -> str:
    """A number's copy on the device is kept between calls, unless the caller could come by it."""
    is_read = all(
        it.op == "call_function" and torch.Tag.pointwise in getattr(it.target, "tags", ()) for it in node.users
    )
    return f"number_on(device, {expression})" if is_read and not node.meta["val"].dim() else f"{expression}.to(device)"


def _add_inputs(writer: _Writer, signature: Signature, placeholders: list[Node]) -> None:
    traced, count = writer.traced, len(signature.tensors)
    for node, expression, order in zip(placeholders, signature.tensors, traced.orders, strict=False):
        if geometry.is_in_order(order):
            name = expression if expression.isascii() and expression.isidentifier() else writer.names.fresh(expression)
        else:
            name, expression = writer.names.fresh(expression), f"{expression}.permute({', '.join(map(str, order))})"
        writer.add_input(node, name, expression, "argument")
    for position, (node, held) in enumerate(zip(placeholders[count:], traced.held.all, strict=False), count):
        if node.users and held.tensor.layout != torch.strided:
            raise ControlFlowError(f"forward reads {held.expression}, which is sparse")
        if node.users or position in traced.updated:
            # Moving a module leaves its plain attributes behind.
            stays = held.is_registered or position in traced.updated
            expression = held.expression if stays else _moved(held.expression, node)
            role = "argument" if held.key in traced.assigned else "weight" if held.is_registered else "other"
            writer.add_input(node, writer.names.fresh(held.path), expression, role)
            order = geometry.stride_order(node.meta["val"])
            is_permuted = geometry.is_dense(node.meta["val"]) and not geometry.is_in_order(order)
            if is_permuted and position not in traced.layouts.addressed:
                writer.inputs[-1]["order"] = order
        elif held.key in traced.read and held.key not in traced.filled:  # for its shape, or to be handed out
            is_watched = held.is_registered and position not in {*traced.same, *traced.members}
            role = "argument" if held.key in traced.assigned else "weight" if is_watched else "other"
            writer.add_input(node, writer.names.fresh(held.path), held.expression, role)
        else:
            continue
        writer.inputs[-1]["short_name"] = short_name(held.path, 2) or "tensor"
        writer.inputs[-1]["path"] = path_of(held.expression, traced.held.model) if held.is_registered else []
    for node, memory in zip(placeholders[count + len(traced.held.all) :], traced.memories, strict=True):
        writer.add_input(node, writer.names.fresh("memory"), memory.expression, "argument")


def describe_graph(traced: Trace, signature: Signature) -> tuple[dict[str, Any], Sizes]:
    graph = traced.program.graph
    without_masked_selections(graph)
    with_eagers_strides(graph)
    placeholders = graph.find_nodes(op="placeholder")
    writer = _Writer(traced, signature, traced.arguments)
    _add_inputs(writer, signature, placeholders)
    numbers = [
        (n, number) for n in graph.nodes if n.op == "get_attr" and (number := writer.add_constant(n)) is not None
    ]
    for node, number in numbers:
        options = {"dtype": node.meta["val"].dtype, "device": node.meta["val"].device}
        writer.add_operator(node, torch.ops.aten.full.default, (node.meta["val"].shape, number), options)

    for node in graph.nodes:
        if writer.sizes.knows(node.meta.get("val")) or node in writer.numbers:
            continue
        if node.target is operator.getitem:
            writer.numbers[node] = writer.numbers[node.args[0]] + node.args[1]
        elif node.op == "call_function" and (node.users or node.meta.get("val") is not None):
            writer.add_operator(node, node.target, node.args, node.kwargs)

    for shape, *axes in traced.squeezes:
        writer.sizes.keep_axes(shape, *axes)
    for shape, axis, position in traced.selections:
        writer.sizes.keep_position(shape[axis], position)
    inputs = [*signature.tensors, *(held.expression for held in traced.held.all)]
    speller = results.Speller(inputs, writer.sizes.spelled, writer.names.fresh)
    return {
        "inputs": writer.inputs,
        "operators": writer.operators,
        "outputs": [writer.numbers[node] for node in tree_leaves(graph.output_node().args)],
        "updates": [writer.numbers[placeholders[position]] for position in traced.updated],
        "result": speller.spell(traced.result),
        "assignments": [
            {"target": traced.held.expression(key), "value": speller.spell(value)}
            for key, value in traced.assigned.items()
        ],
    }, writer.sizes
