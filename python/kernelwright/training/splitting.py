"""Traces a task's forward and backward pass, and writes them as a frame that calls segments, each a task of its own."""

import ast
import functools
from dataclasses import dataclass
from typing import Any

import torch

from kernelwright import capture
from kernelwright.backend import recomputing
from kernelwright.capture.attributes import HeldTensors
from kernelwright.capture.interface import Signature
from kernelwright.capture.preamble import write_preamble
from kernelwright.capture.spelling import CaptureError
from kernelwright.compat.torch import dynamo
from kernelwright.compat.torch.fakes import FakeTensorMode, is_faking
from kernelwright.compat.torch.trees import tree_leaves, tree_map_only
from kernelwright.training import frame, joining, last_layers
from kernelwright.worker.loading import sources
from kernelwright.worker.loading.task import OnDevice, Task, TaskError, load_task
from kernelwright.worker.tensors import layouts

_INPUTS = """

def get_inputs():
    from kernelwright.training.splitting import arguments_of

    return arguments_of({name!r}, {layouts}, {whole!r}, {task!r})
"""


@dataclass
class _Reached(Exception):
    arguments: tuple[torch.Tensor, ...]


def _model_and_inputs(task: Task, device: str) -> tuple[torch.nn.Module, list[Any]]:
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            return task.build_model(device), task.draw_inputs(device)
    except TaskError:
        return task.build_model(device), task.draw_inputs(device)


def _trace(model: torch.nn.Module, inputs: list[Any], device: str) -> frame.Passes:
    held, found = HeldTensors(model), dict[str, Any]()
    given = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]

    def forward(*tensors: torch.Tensor) -> list[torch.Tensor]:
        remaining, outputs = iter(tensors), list[torch.Tensor]()
        arguments = tree_map_only(torch.Tensor, lambda _: next(remaining), inputs)
        with held.standing_in(list(remaining)), OnDevice(device):
            found["result"] = frame.spelled(model.forward(*arguments), outputs)
        found["has_gradient"] = [output.requires_grad for output in outputs]
        if not any(found["has_gradient"]):
            raise CaptureError("no result of forward has a gradient")
        return [output.clone() for output in outputs]  # views would need more of AOTAutograd than its graphs

    tensors = [*given, *(it.tensor for it in held.all)]
    trains = [it.is_floating_point() for it in given] + [it.tensor.requires_grad for it in held.all]
    with FakeTensorMode(allow_non_fake_inputs=True) as faking:
        fakes = [torch.empty_strided(it.shape, it.stride(), dtype=it.dtype, device=device) for it in tensors]
    fakes = list(map(torch.Tensor.requires_grad_, fakes, trains))
    with torch.enable_grad():
        with faking:
            fused = last_layers.with_fused_losses(forward, [it.clone() for it in fakes])
        forward_graph, backward_graph, count = dynamo.passes_of(fused, fakes, recomputing.RULES_ON_A_GPU)
    if count != len(found["has_gradient"]):
        raise CaptureError("forward overwrites an argument or a weight, which a file for training cannot follow")
    weights = [it.expression if it.is_registered else f"{it.expression}.to(device)" for it in held.all]
    expressions = [*Signature(model, inputs).tensors, *weights]
    return frame.Passes(forward_graph, backward_graph, expressions, trains, found["result"], found["has_gradient"])


def split(task: dict[str, Any]) -> dict[str, Any]:
    """The `frame`, and for each of its `segments` the source of its `model` and of a `task` for that."""
    device, plain = "cuda" if torch.cuda.is_available() else "cpu", load_task({**task, "train": False})
    model, inputs = _model_and_inputs(plain, device)
    with plain.blamed():
        interface = capture.capture_module(model, inputs, device)
        if interface["assignments"]:
            raise CaptureError(f"forward assigns {interface['assignments'][0]['target']}; change a buffer in place")
        passes = _trace(model, inputs, device)
        preamble, guards = write_preamble(plain, type(model))
        interface["guards"][:0] = [{"expression": expression, "literal": value} for expression, value in guards]
        text, segments = frame.write(passes, {**interface, "preamble": preamble, "base_class": plain.entry_point})
    whole = joining.join(text, list(segments))
    tasks = [
        source + _INPUTS.format(name=joining.segment_name(number), layouts=it, whole=whole, task=task)
        for number, (source, it) in enumerate(segments.items())
    ]
    return {"frame": text, "models": list(segments), "tasks": tasks}


@functools.cache
def _reached(name: str, whole: str, task: str, device: str) -> tuple[torch.Tensor, ...]:
    def stop(*arguments: torch.Tensor) -> None:
        raise _Reached(arguments)

    loaded = load_task(ast.literal_eval(task))
    file = sources.execute(sources.parse(whole, "frame.py"), whole, "frame.py", "frame.py", "kernelwright_frame", {})
    setattr(file, name, stop)
    try:
        loaded.construct(getattr(file, f"{loaded.entry_point}New"), device)(*loaded.draw_inputs(device))
    except _Reached as reached:
        return tuple(argument.detach() for argument in reached.arguments)
    raise AssertionError(f"no pass calls {name}")


def arguments_of(name: str, strided: list[Any], whole: str, task: dict[str, Any]) -> list[torch.Tensor]:
    """What a segment gets when the `whole` file, whose segments are PyTorch's, trains on the task's inputs."""
    if is_faking():
        return [torch.empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in strided]
    return list(layouts.remade(_reached(name, whole, repr(task), torch.empty(0).device.type), torch.clone))
