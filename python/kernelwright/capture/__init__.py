"""Captures a module as the JSON that the compiler reads: its ATen operators, and how to write its interface."""

import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch

from kernelwright.capture import (
    autocast,
    geometry,
    host_code,
    lean,
    origins,
    pieces,
    settings,
    sharing,
    sizes,
    tracing,
    unit_sizes,
)
from kernelwright.capture.graph import describe_graph
from kernelwright.capture.interface import Signature
from kernelwright.capture.observing import refusal_in
from kernelwright.capture.preamble import write_preamble
from kernelwright.capture.results import Placement
from kernelwright.capture.spelling import CaptureError, ControlFlowError
from kernelwright.compat.torch.fakes import FakeTensorMode
from kernelwright.compat.torch.trees import tree_leaves
from kernelwright.worker.loading import sources
from kernelwright.worker.loading.task import Task, TaskError


def capture_module(
    module: torch.nn.Module,
    inputs: Sequence[Any],
    device: str = "cpu",
    dynamic_axes: Sequence[str] = (),
    is_lean: bool = False,
) -> dict[str, Any]:
    """The capture of `module(*inputs)`, but for the source of its constructor. Nothing is computed or changed."""
    signature = Signature(module, inputs)
    tensors = [leaf for leaf in tree_leaves(list(inputs)) if isinstance(leaf, torch.Tensor)]
    for name, tensor in zip(signature.tensors, tensors, strict=True):
        if tensor.layout != torch.strided:
            raise ControlFlowError(f"{name} has the layout {tensor.layout}, which no graph holds")
    subject = tracing.Subject(module, inputs, device, sizes.free_axes(module, signature.tensors, tensors, dynamic_axes))
    try:
        traced = sharing.trace_as_shared(subject, signature.tensors)
    except RuntimeError:
        # A free axis of extent one is traced at two, which forward may not take.
        if (longer := sizes.without_ones(subject.free_axes, tensors)) == subject.free_axes:
            raise
        subject = tracing.Subject(module, inputs, device, longer)
        traced = sharing.trace_as_shared(subject, signature.tensors)
    tracing.check_nothing_kept(traced)
    if traced.filled:
        tracing.check_caches(subject, traced)
    table, shared_layers = settings.table_of(traced)
    ranks = [
        (f"{name}.dim()", str(len(order)))
        for name, order in zip(signature.tensors, traced.orders, strict=True)
        if not geometry.is_in_order(order)
    ]
    for placement in tree_leaves(traced.result) if is_lean else ():
        if isinstance(placement, Placement):
            placement.follows = None
    sizes.check_free(signature.tensors, traced.arguments, dynamic_axes)
    graph, found = describe_graph(traced, signature)
    found.may_be_one = unit_sizes.served_at_one(subject, signature, graph, found)
    found.check_serves({name: tensor.shape for name, tensor in zip(signature.tensors, tensors, strict=True)})
    capture = {
        "preamble": "",
        "base_class": type(module).__name__,
        "parameters": signature.parameters,
        "guards": [{"expression": e, "literal": value} for e, value in signature.guards + ranks + shared_layers],
        "built_for": settings.spelled_entries(table),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "checks": sharing.layout_checks(subject, traced, signature.tensors),
        **graph,
        **found.describe(),
    }
    capture = lean.without_checks(capture) if is_lean else capture
    return {**capture, "names": sorted(host_code.names_in(capture).union(signature.names))}


def on_either_device(capture_on: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    """On the CPU, unless the module enters CUDA's autocast, which applies its rules only to its own tensors."""
    with autocast.as_on_a_gpu() as scopes:
        try:
            capture = capture_on("cpu")
        except TaskError:
            if not scopes:
                raise
        return capture_on("cuda") if scopes else capture


def capture_task(task: Task, dynamic_axes: Sequence[str] = (), frozen: bool = False, is_lean: bool = False) -> str:
    """Raises TaskError. Allocates no tensor and uses no GPU, unless the task's own code needs real values."""
    capture_on = functools.partial(_capture_on, task, dynamic_axes, is_lean)
    device = getattr(task.module, "traced_on", None)  # operators below `torch.nn` have rules for each device
    capture = {**capture_on(device), "arguments_move": True} if device else on_either_device(capture_on)
    return json.dumps({**capture, "frozen": frozen})


def capture_in_pieces(task: Task, dynamic_axes: Sequence[str] = (), frozen: bool = False, is_lean: bool = False) -> str:
    """As `capture_task`, but from a statement on whose course no graph holds, the file runs the task's own Python."""
    try:
        return capture_task(task, dynamic_axes, frozen, is_lean)
    except TaskError as error:
        refusal = refusal_in(error)
        for cut, head in pieces.cuts_of(task, refusal) if refusal else ():
            with (
                contextlib.suppress(TaskError),
                mock.patch.object(getattr(task.module, task.entry_point), "forward", head),
            ):
                capture = json.loads(capture_task(cut, dynamic_axes, frozen, is_lean))
                return json.dumps({**capture, "result": f"self.{pieces.REST}(*{capture['result']})"})
        raise


def _capture_on(task: Task, dynamic_axes: Sequence[str], is_lean: bool, device: str) -> dict[str, Any]:
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            module, inputs = task.build_model(device), task.draw_inputs(device)
    except TaskError:
        module, inputs = task.build_model(device), task.draw_inputs(device)
    with task.blamed():
        try:
            capture = capture_module(module, inputs, device, dynamic_axes, is_lean)
        except CaptureError as error:
            if sources.locate(error) or not (line := origins.line_of(type(module).forward)):
                raise
            raise TaskError(f"{line}: {sources.cause_of(error)}") from error
        capture["preamble"], guards = write_preamble(task, type(module), not is_lean)
    capture["base_class"] = task.entry_point
    capture["guards"][:0] = [{"expression": expression, "literal": value} for expression, value in guards]
    return lean.with_one_class(capture) if is_lean else capture
