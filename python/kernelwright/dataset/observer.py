"""Runs a task on the CPU and says what happened: the operators that it called, or how its outputs behave."""

import inspect
import os
from typing import Any

import torch

from kernelwright.compat.torch.modes import TorchDispatchMode
from kernelwright.compat.torch.operators import is_mutable
from kernelwright.compat.torch.tensors import storage_id
from kernelwright.compat.torch.trees import tree_map_only
from kernelwright.worker.answers.truth import in_float64, widened
from kernelwright.worker.calling.calls import named_state, tensors_in
from kernelwright.worker.calling.sizing import fake_mode
from kernelwright.worker.loading.task import OnDevice, Task, TaskError, load_task, seed_all

_MOST_NODES = 100_000


class _Recorder(TorchDispatchMode):
    """A node for each tensor that an operator reads or makes. A view also depends on the last write to its storage."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[dict[str, Any]] = []
        self._made: dict[int, int] = {}
        self._written: dict[int, int] = {}
        self._alive: list[torch.Tensor] = []  # or their ids would be used again

    def add(self, tensor: torch.Tensor, op: str, reads: list[int], **facts: Any) -> None:
        if len(self.nodes) == _MOST_NODES:
            raise OverflowError(f"forward calls more than {_MOST_NODES} operators")
        self._made[id(tensor)] = len(self.nodes)
        self._alive.append(tensor)
        shape = [size if isinstance(size, int) else -1 for size in tensor.shape]
        dtype = str(tensor.dtype).removeprefix("torch.")
        self.nodes.append(dict(op=op, reads=reads, shape=shape, dtype=dtype, width=tensor.element_size(), **facts))

    def nodes_of(self, values: Any) -> list[int]:
        tensors = tensors_in(values)
        for tensor in tensors:
            if id(tensor) not in self._made:
                self.add(tensor, "state", [])
        made = [self._made[id(tensor)] for tensor in tensors]
        writes = [self._written.get(storage_id(tensor), -1) for tensor in tensors]
        return made + [write for write, node in zip(writes, made, strict=True) if write > node]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (results := tensors_in(result)):
            return result
        reads = self.nodes_of((args, kwargs))
        settings = repr(tree_map_only(torch.Tensor, lambda _: ..., (args, kwargs or {})))
        for part, tensor in enumerate(results):
            self.add(tensor, func.overloadpacket.__name__, reads, settings=settings, part=part, is_view=func.is_view)
            if is_mutable(func):
                self._written[storage_id(tensor)] = len(self.nodes) - 1
        return result


def _load(task: dict[str, Any]) -> Task:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_grad_enabled(False)
    return load_task(task)


def _record(task: Task) -> dict[str, Any]:
    model, inputs = task.build_model(), task.draw_inputs()
    recorder = _Recorder()
    for tensor in tensors_in(inputs):
        recorder.add(tensor, "input", [])
    with task.blamed(), OnDevice("cpu"), recorder:
        outputs = model(*inputs)
    return {"outputs": recorder.nodes_of(outputs), "nodes": recorder.nodes}


def trace_shapes(task: dict[str, Any]) -> dict[str, Any]:
    """On fake tensors, so at any size."""
    loaded = _load(task)
    with fake_mode():
        return _record(loaded)


def trace(task: dict[str, Any]) -> dict[str, Any]:
    """On fake tensors, unless the task needs values."""
    try:
        return trace_shapes(task)
    except TaskError:
        return _record(_load(task))


def _flat(outputs: Any) -> torch.Tensor:
    return torch.cat([torch.empty(0, dtype=torch.float64), *(t.flatten().double() for t in tensors_in(outputs))])


def _gap(left: torch.Tensor, right: torch.Tensor) -> float:
    """The mean difference, as a share of the mean size."""
    return float((left - right).abs().mean() / right.abs().mean().clamp_min(1e-30)) if left.shape == right.shape else 1


def run(task: dict[str, Any], with_float64: bool) -> dict[str, Any]:
    loaded = _load(task)
    model, inputs = loaded.build_model(), loaded.draw_inputs(seed=1)
    with loaded.blamed(), OnDevice("cpu"):
        seed_all(0)
        outputs = model(*inputs)
        first, second = _flat(outputs), _flat(model(*loaded.draw_inputs(seed=2)))
        truth = first
        if with_float64:
            wide = tree_map_only(torch.Tensor, widened, loaded.draw_inputs(seed=1))
            with in_float64(model, torch.float32):
                truth = _flat(model(*wide))
    if not first.numel():
        raise TaskError(f"{loaded.name}: the model returns no elements")
    both = torch.cat([first, second])
    return {
        "shapes": [list(tensor.shape) for tensor in tensors_in(outputs)],
        "is_finite": bool(both.isfinite().all()),
        "least": float(both.min()),
        "most": float(both.max()),
        "change": _gap(second, first),
        "noise": _gap(first, truth),
    }


def _required(function: Any) -> list[dict[str, str]]:
    """The parameters after `self` that have no default."""
    return [
        {"name": p.name, "annotation": "" if p.annotation is p.empty else inspect.formatannotation(p.annotation)}
        for p in list(inspect.signature(function).parameters.values())[1:]
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def signatures(task: dict[str, Any]) -> dict[str, Any]:
    loaded = _load(task)
    model_class = getattr(loaded.module, loaded.entry_point)
    if model_class.forward is torch.nn.Module.forward:
        raise TaskError(f"{loaded.name}: it has no forward")
    return {"constructor": _required(model_class.__init__), "forward": _required(model_class.forward)}


def construct(task: dict[str, Any]) -> dict[str, Any]:
    """Builds the model, without memory if it allows that. Gives its size, and its first layer with a weight."""
    loaded = _load(task)
    try:
        model = loaded.build_model("meta")
    except TaskError:
        model = loaded.build_model()
    first = next((m for m in model.modules() if isinstance(getattr(m, "weight", None), torch.Tensor)), None)
    width = (getattr(first, name, None) for name in ("in_channels", "in_features", "num_features", "num_channels"))
    return {
        "weights": sum(tensor.numel() for _, tensor in named_state(model)),
        "layer": type(first).__name__,
        "width": next((size for size in width if isinstance(size, int)), 0),
    }
