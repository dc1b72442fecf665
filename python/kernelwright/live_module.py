"""Turns a live module into a task that workers can load or into an emitted file, and loads such files."""

import contextlib
import functools
import hashlib
import inspect
import json
import keyword
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import torch

from kernelwright import _core, stand_in
from kernelwright.compat.torch.fakes import FakeTensorMode
from kernelwright.compat.torch.modules import without_forward_hooks
from kernelwright.compat.torch.trees import tree_leaves, tree_map_only
from kernelwright.worker import rehearsal, sources
from kernelwright.worker.forking import in_other_processes
from kernelwright.worker.task import TaskError, blamed

# The module is the constructor's argument, so that the emitted file needs nothing of its source.
_CONSTRUCTOR = """

class Model(torch.nn.Module):
    built_under_autocast = {autocast}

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


def autocast_scope(on_gpu: bool) -> str:
    """The scope that the caller is in, as Python; empty for none."""
    device = "cuda" if on_gpu else "cpu"
    return (
        f'torch.autocast("{device}", {torch.get_autocast_dtype(device)})' if torch.is_autocast_enabled(device) else ""
    )


def _constructor(on_gpu: bool) -> str:
    dtype = torch.get_autocast_dtype("cuda" if on_gpu else "cpu") if autocast_scope(on_gpu) else None
    return _CONSTRUCTOR.format(autocast=dtype)


def _model_source(module: torch.nn.Module, inputs: tuple[Any, ...]) -> str:
    if not isinstance(module, torch.nn.Module):
        raise _core.UserError(f"Kernelwright takes a torch.nn.Module, not a {type(module).__name__}")
    if "forward" in vars(module) or hasattr(type(module), "_kernelwright"):
        raise _core.UserError("this module's forward has been replaced; pass the original")
    scope = autocast_scope(is_on_gpu(module, inputs))
    parameters = ", ".join(_parameter_names(module, len(inputs)))
    return (
        "import torch\n"
        + _constructor(is_on_gpu(module, inputs))
        + _FORWARD.format(parameters=parameters, autocast=scope and f"with {scope}: ")
    )


def task_source(module: torch.nn.Module, inputs: tuple[Any, ...], weights_path: str) -> str:
    model = _model_source(module, inputs)
    unhooked = without_forward_hooks(module)  # its own hooks run around the kernels
    try:
        packed = {
            "module": stand_in.dumps(unhooked, weights_path=weights_path),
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
            graph = {
                **capture.on_either_device(capture_on),
                "preamble": _constructor(on_gpu).lstrip(),
                "frozen": freeze,
            }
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


def interpreting() -> contextlib.AbstractContextManager[None]:
    """Inside, Triton's kernels run on the CPU."""
    from kernelwright.worker import interpreter

    return interpreter.installed()


@functools.cache
def load(source: str) -> Any:
    name = f"kernelwright_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    path = f"{name}.py"
    return sources.execute(sources.parse(source, path), source, path, path, name, {})


def precompile(file: Any, model: torch.nn.Module, inputs: Sequence[Any]) -> None:
    """Fills the caches on all cores, which a first call of `file`'s `model` would do on one."""
    from kernelwright.capture.attributes import HeldTensors

    held = HeldTensors(model)
    stand_ins: dict[str, Any] = {
        "cuda_aligned": lambda *tensors: tensors,
        "replayed": getattr(file, "launched", None),
        "MODULE_WATCHES": {},  # the file's own must not keep fake weights
    }
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    # What a dry run cannot reach is compiled by the first call, which also reports any error.
    with (
        held.standing_in([it.tensor for it in held.all]),  # which undoes what the call assigns
        mock.patch.dict(vars(file), stand_ins),
        in_other_processes(rehearsal.take_templates(vars(file))),
        rehearsal.compiling_on_all_cores(),
        contextlib.suppress(Exception),
        torch.no_grad(),
        fake,
    ):
        model.forward(*tree_map_only(torch.Tensor, fake.from_tensor, tuple(inputs)))
