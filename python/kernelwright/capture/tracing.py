"""Exports a module to functional ATen, and watches what else its `forward` depends on."""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelwright import _core
from kernelwright.capture import recurrent
from kernelwright.capture.attributes import TensorAttributes
from kernelwright.capture.data_attribute import FollowingData
from kernelwright.capture.sizes import KeepingSizes
from kernelwright.capture.spelling import CaptureError, Guard, attribute, guard, literal, sequence
from kernelwright.worker.task import OnDevice

_MOST_MODE_GUARDS = 3


@dataclass
class Trace:
    program: torch.export.ExportedProgram
    result: str  # Python for what `forward` returns, with {0}, {1}, ... for the program's outputs
    guards: list[Guard]
    attributes: list[str]  # the plain tensor attributes, which are the program's last inputs
    replaced: list[str]  # those of them that `forward` replaces with something of another shape or dtype
    reads_strides: bool  # whether its results can depend on how the inputs lie in memory


def read_by_strides(graph: torch.fx.Graph) -> list[torch.Tensor]:
    """The traced tensors that `as_strided` and its like are taken of."""
    return [node.args[0].meta["val"] for node in graph.nodes if str(node.target).startswith("aten.as_strided")]


class _Flattened(torch.nn.Module):
    """The module as a function from tensors to tensors. Exported names start with "model."."""

    def __init__(self, model: torch.nn.Module, run: Callable[..., list[torch.Tensor]]) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return self.run(iter(tensors))


def _generator_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2]


def _observe(model: torch.nn.Module, inputs: list[Any], seen: dict[str, Any], device: str) -> list[torch.Tensor]:
    before = {path: (module, dict(vars(module))) for path, module in model.named_modules()}
    paths = {id(module): path for path, (module, _) in before.items()}
    read: dict[tuple[str, str], None] = {}

    def spy(module: torch.nn.Module, name: str) -> Any:
        if id(module) in paths:
            read[paths[id(module)], name] = None
        return object.__getattribute__(module, name)

    generators = _generator_states()
    with mock.patch.object(torch.nn.Module, "__getattribute__", spy), OnDevice(device), FollowingData():
        try:
            output = model(*inputs)
        except (GuardOnDataDependentSymNode, DataDependentOutputException) as error:
            refusal = CaptureError(
                "what forward does next depends on a tensor's values; choose with torch.where, "
                'or compile in pieces with torch.compile(backend="kernelwright")'
            )
            raise refusal.with_traceback(error.__traceback__) from None
    if generators != _generator_states():
        raise CaptureError("forward draws from Python's or NumPy's generator, which a compiled module cannot follow")

    settings = {(path, name): before[path][1][name] for path, name in read if name in before[path][1]}
    changed = {
        (path, name): old for (path, name), old in settings.items() if vars(before[path][0]).get(name) is not old
    }
    for (path, name), old in changed.items():
        if isinstance(old, int | float) and old != vars(before[path][0]).get(name):
            raise CaptureError(f"forward changes {attribute(model, path)}.{name}; keep such state in a buffer")
    outputs: list[torch.Tensor] = []
    seen.update(
        result=_spell_result(output, outputs),
        guards=_guards(model, {key: value for key, value in settings.items() if key not in changed}),
    )
    return outputs


def _guards(model: torch.nn.Module, settings: dict[tuple[str, str], Any]) -> list[Guard]:
    """On the modes that mattered, and on the top module's own settings. The constructor's guard covers the rest."""
    modes = [
        (f"{attribute(model, path)}.training", repr(v)) for (path, name), v in settings.items() if name == "training"
    ]
    if len(modes) > _MOST_MODE_GUARDS and all(module.training == model.training for module in model.modules()):
        modes = [("training_modes(self)", repr({model.training}))]
    own = [
        guard(attribute(model, name), value)
        for (path, name), value in settings.items()
        if not path and name != "training" and not name.startswith("_") and literal(value) is not None
    ]
    return modes + own


def _spell_result(value: Any, outputs: list[torch.Tensor]) -> str:
    if isinstance(value, torch.Tensor):
        outputs.append(value)
        return f"{{{len(outputs) - 1}}}"
    if isinstance(value, list | tuple):
        return sequence([_spell_result(item, outputs) for item in value], isinstance(value, tuple))
    if isinstance(value, dict):
        pairs = [f"{_spell_result(key, outputs)}: {_spell_result(item, outputs)}" for key, item in value.items()]
        return "{{" + ", ".join(pairs) + "}}"
    if (text := literal(value)) is None:
        raise CaptureError(f"forward returns a {type(value).__name__}: return tensors, numbers, tuples, lists or dicts")
    return text.replace("{", "{{").replace("}", "}}")


def _instance_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, from_input: bool, *rest: Any) -> Any:
    """Its schema hides that it may update the running statistics, so that form has to be taken apart."""
    if mean is None or not from_input:
        return NotImplemented
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch.ops.aten.instance_norm.default._op_dk(composite, x, weight, bias, mean, variance, from_input, *rest)


def _decompositions() -> dict[Any, Callable[..., Any]]:
    """To core ATen, but for what the compiler wants whole and what must draw random numbers as eager does."""
    whole = set(_core.whole_operators())
    table = {
        op: decomposition
        for op, decomposition in torch.export.default_decompositions().materialize().items()
        if str(op) not in whole and torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ())
    }
    return {**table, torch.ops.aten.instance_norm.default: _instance_norm}


def trace(model: torch.nn.Module, inputs: Sequence[Any], device: str, free_axes: Sequence[set[int]]) -> Trace:
    """`free_axes` has, for each tensor in `inputs`, the axes that stay symbolic unless the module fixes them."""
    attributes = TensorAttributes(model)
    leaves = [leaf for leaf in tree_leaves(list(inputs)) if isinstance(leaf, torch.Tensor)]
    for position, axes in enumerate(free_axes):
        # An axis of one would be taken to stay so.
        for axis in (axis for axis in axes if leaves[position].shape[axis] == 1):
            leaves[position] = torch.cat([leaves[position]] * 2, axis)
    leaves += attributes.tensors.values()
    tensors = tuple(leaf.detach().clone(memory_format=torch.contiguous_format) for leaf in leaves)
    seen: dict[str, Any] = {"attributes": list(attributes.tensors), "replaced": attributes.replaced}

    def run(remaining: Iterator[torch.Tensor]) -> list[torch.Tensor]:
        arguments = tree_map_only(torch.Tensor, lambda _: next(remaining), list(inputs))
        with attributes.standing_in(list(remaining)), KeepingSizes() if any(free_axes) else contextlib.nullcontext():
            return _observe(model, arguments, seen, device)

    shapes = [dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free_axes] + [{}] * len(attributes.tensors)
    dynamic = (tuple(shapes),) if any(shapes) else None
    # Without this, export takes every size to be at least two, and records no test for one.
    oblivious = symbolic_config.patch(backed_size_oblivious=bool(dynamic))  # type: ignore[attr-defined]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), oblivious, recurrent.shapes_only():
        program = torch.export.export(_Flattened(model, run), tensors, dynamic_shapes=dynamic, strict=False)
        return Trace(
            program.run_decompositions(_decompositions()), reads_strides=bool(read_by_strides(program.graph)), **seen
        )
