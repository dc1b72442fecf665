"""Turns a live module into a task that workers can load, and the emitted file back into a live module."""

import contextlib
import copy
import functools
import hashlib
import inspect
import json
import keyword
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelwright import _core, stand_in
from kernelwright.worker import rehearsal, sources
from kernelwright.worker.forking import in_other_processes
from kernelwright.worker.task import TaskError, blamed

# The module is the constructor's argument, so that the emitted file needs nothing of its source.
_CONSTRUCTOR = """

class Model(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module
"""
_FORWARD = """
    def forward(self, {parameters}):
        {autocast}return type(self.module).forward(self.module, {parameters})
"""
_VALUES = """

def get_init_inputs():
    from kernelwright.stand_in import loads

    return [loads({module!r}, {weights_path!r})]


def get_inputs():
    from kernelwright.stand_in import loads

    return loads({inputs!r})
"""


def _parameter_names(module: torch.nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:count]
    names += [f"input_{position}" for position in range(len(names), count)]
    return [f"{name}_" if name in ("self", "type") or keyword.iskeyword(name) else name for name in names]


def dynamic_axes(module: torch.nn.Module, inputs: tuple[Any, ...], shapes: Any) -> list[str]:
    """As `--dynamic-axes` takes them. `shapes` is True, or has an entry for each input, by position or by name."""
    if shapes is None or isinstance(shapes, bool):
        return ["auto"] if shapes else []
    names = _parameter_names(module, len(inputs))
    if isinstance(shapes, Mapping) and set(shapes) <= set(names):
        shapes = [shapes.get(name) for name in names]
    if not isinstance(shapes, list | tuple) or len(shapes) != len(inputs):
        raise _core.UserError(f"dynamic_shapes is True, or has an entry for each of {', '.join(names)}")
    return [axis for entry in zip(names, inputs, shapes, strict=True) for axis in _named_axes(*entry)]


def _named_axes(name: str, value: Any, axes: Any) -> list[str]:
    if axes is None:
        return []
    if not isinstance(axes, Mapping | list | tuple):
        raise _core.UserError(f"dynamic_shapes for {name} is a {type(axes).__name__}: write {{0: Dim('batch')}}")
    entries = axes.items() if isinstance(axes, Mapping) else enumerate(axes)
    if not isinstance(value, torch.Tensor):
        return [axis for key, inner in entries for axis in _named_axes(f"{name}[{key!r}]", value[key], inner)]
    is_fixed = (type(None), int)
    return [f"{name}:{axis}" for axis, d in entries if not isinstance(d, is_fixed) and d != torch.export.Dim.STATIC]


def _autocast(on_gpu: bool) -> str:
    """The scope that the caller is in, as Python; empty for none."""
    device = "cuda" if on_gpu else "cpu"
    return (
        f'torch.autocast("{device}", {torch.get_autocast_dtype(device)})' if torch.is_autocast_enabled(device) else ""
    )


def _model_source(module: torch.nn.Module, inputs: tuple[Any, ...]) -> str:
    if not isinstance(module, torch.nn.Module):
        raise _core.UserError(f"Kernelwright takes a torch.nn.Module, not a {type(module).__name__}")
    if "forward" in vars(module):
        raise _core.UserError("this module's forward has been replaced; pass the original")
    scope = _autocast(is_on_gpu(module, inputs))
    parameters = ", ".join(_parameter_names(module, len(inputs)))
    return (
        "import torch\n" + _CONSTRUCTOR + _FORWARD.format(parameters=parameters, autocast=scope and f"with {scope}: ")
    )


def task_source(module: torch.nn.Module, inputs: tuple[Any, ...], weights_path: str) -> str:
    model = _model_source(module, inputs)
    try:
        packed = {
            "module": stand_in.dumps(module, weights_path=weights_path),
            "inputs": stand_in.dumps(list(inputs), redraw_floats=True),
        }
    except Exception as error:
        raise _core.UserError(f"the module and its inputs cannot be copied to a worker: {error}") from error
    return model + _VALUES.format(weights_path=weights_path, **packed)


def untuned(module: torch.nn.Module, inputs: tuple[Any, ...], shapes: Any, freeze: bool) -> dict[str, Any]:
    """The cost model's choice: its `source` and `library_calls`. All of it happens in this process."""
    from kernelwright import capture

    text, name = _model_source(module, inputs), type(module).__name__
    model = sources.execute(sources.parse(text, name), text, name, name, "kernelwright_task", {}).Model(module)
    axes, on_gpu = dynamic_axes(module, inputs, shapes), is_on_gpu(module, inputs)

    def capture_on(device: str) -> dict[str, Any]:
        with blamed(name):
            return capture.capture_module(model, inputs, device, axes)

    try:
        with rehearsal.starting_triton() if on_gpu else contextlib.nullcontext():
            graph = {**capture.on_either_device(capture_on), "preamble": _CONSTRUCTOR.lstrip(), "frozen": freeze}
    except TaskError as error:
        raise _core.UserError(str(error)) from error
    chip = (
        _core.Chip(torch.cuda.get_device_name(), *torch.cuda.get_device_capability())
        if on_gpu
        else _core.Chip("", 0, 0)
    )
    result = _core.compile_capture(json.dumps(graph), chip, {}, {}, "fastest" if on_gpu else "triton")
    return {key: result[key] for key in ("source", "library_calls")}


def is_on_gpu(module: torch.nn.Module, inputs: tuple[Any, ...]) -> bool:
    return any(getattr(leaf, "is_cuda", False) for leaf in (*tree_leaves(inputs), *module.parameters()))


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """The interpreter is made for a worker that it owns; here Triton is put back as it was."""
    from triton.runtime import Autotuner, JITFunction, driver

    from kernelwright.worker import interpreter

    patched = (JITFunction, "run"), (JITFunction, "__call__"), (Autotuner, "_bench"), (driver, "_active")
    with contextlib.ExitStack() as restorer:
        for owner, name in patched:
            restorer.enter_context(mock.patch.object(owner, name, getattr(owner, name)))
        interpreter.install()
        yield


class _Forward:
    """An object rather than a closure, so that a deep copy of the module runs on the copy's weights."""

    def __init__(self, emitted: torch.nn.Module, on_gpu: bool) -> None:
        self.emitted = emitted
        self.on_gpu = on_gpu
        self.autocast = _autocast(on_gpu)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (scope := _autocast(self.on_gpu)) != self.autocast:
            raise ValueError(f"built for {self.autocast or 'no autocast'}, but called with {scope or 'no autocast'}")
        # The file makes its own casts.
        with torch._C._DisableAutocast(), contextlib.nullcontext() if self.on_gpu else interpreting():
            return self.emitted.forward(*args, **kwargs)


def _save(source: str, path: str | os.PathLike[str]) -> None:
    Path(path).write_text(source, encoding="utf-8")


def load(source: str) -> Any:
    name = f"kernelwright_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    path = f"{name}.py"
    return sources.execute(sources.parse(source, path), source, path, path, name, {})


def precompile(file: Any, model: Callable[..., Any], inputs: Sequence[Any]) -> None:
    """Fills the caches on all cores, which a first call of `file`'s `model` would do on one."""
    stand_ins = {
        "cuda_aligned": lambda *tensors: tensors,
        "replayed": lambda module, arguments, kept=None: file.launch_all(module, *arguments),
        "PREPARED": {},  # the file's own must not keep fake weights
    }
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    # What a dry run cannot reach is compiled by the first call, which also reports any error.
    with (
        mock.patch.dict(vars(file), stand_ins),
        in_other_processes(rehearsal.take_templates(vars(file))),
        rehearsal.compiling_on_all_cores(),
        contextlib.suppress(Exception),
        torch.no_grad(),
        fake,
    ):
        model(*tree_map_only(torch.Tensor, fake.from_tensor, tuple(inputs)))


def with_kernels(
    module: torch.nn.Module, inputs: tuple[Any, ...], result: dict[str, Any], verdict: dict[str, Any] | None
) -> torch.nn.Module:
    file = load(result["source"])
    if on_gpu := is_on_gpu(module, inputs):
        with torch._C._DisableAutocast():
            precompile(file, file.ModelNew(module).forward, inputs)
    optimized = copy.copy(module)
    vars(optimized).update(forward=_Forward(file.ModelNew(optimized), on_gpu), kernelwright=result)
    for attribute, value in {"verdict": verdict, "save": functools.partial(_save, result["source"])}.items():
        if not hasattr(module, attribute):
            vars(optimized)[attribute] = value
    return optimized
