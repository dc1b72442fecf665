"""Turns a call to a live module into a task that workers can load or into an emitted file, and loads such files."""

import contextlib
import functools
import hashlib
import inspect
import json
import tempfile
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from kernelwright import _core, builds, favourites, gpus, plain_values, stand_in
from kernelwright.calls import Call, FreeSizes
from kernelwright.compat.torch.fakes import FakeTensorMode
from kernelwright.compat.torch.modules import without_forward_hooks
from kernelwright.compat.torch.trees import tree_map_only
from kernelwright.compat.transformers import noting_allocations
from kernelwright.compat.triton import startup
from kernelwright.worker.compiling import rehearsal
from kernelwright.worker.compiling.forking import in_other_processes
from kernelwright.worker.loading import sources
from kernelwright.worker.loading.task import TaskError, blamed

_IMPORTS = """import torch

from kernelwright.plain_values import KNOWN_BY_NAME, call_with_objects

findings = set()
"""
# The module is the constructor's argument, so that the emitted file needs nothing of its source.
_CONSTRUCTOR = """

class Model(torch.nn.Module):
    built_under_autocast = {autocast}

    def __init__(self, module):
        super().__init__()
        self.module = module
        self.register_load_state_dict_pre_hook(Model.place_keys)

    def state_dict(self, *args, **kwargs):
        return self.module.state_dict(*args, **kwargs)

    def place_keys(self, state, prefix, *_):
        for key in self.module.state_dict():
            if prefix + key in state:
                state[prefix + "module." + key] = state.pop(prefix + key)
"""
_FORWARD = """
    def forward(self, {parameters}):
        def call({parameters}):
            {autocast}return type(self.module).forward(self.module, {arguments})

        {ties}return call_with_objects(call, [{parameters}], findings)
"""
_VALUES = """

def get_init_inputs():
    from kernelwright.stand_in import loads

    module, known = loads({module!r}, {weights_path!r})
    KNOWN_BY_NAME.update(known)
    return [module]


def get_inputs():
    from kernelwright.stand_in import loads

    return loads({inputs!r}, {inputs_path!r})
"""
_WITH_OBJECTS = """

class ModelNew(ModelNew):
    \"""Takes and gives the objects that the module does.\"""

    def forward(self, {parameters}):
        values = PlainValues(next(self.parameters(), torch.empty(0, device={device!r})).device)
        plain = list(map(values.encoded, [{parameters}]))
        return values.decoded(super().forward(*with_size_markers(plain, {integers}, values.device)))
"""


@dataclass
class Traced:
    """One call of a module, captured in this process."""

    module: torch.nn.Module
    call: Call
    free: FreeSizes
    inputs: list[Any]  # as the file takes them
    model_source: str
    capture: dict[str, Any]
    findings: set[str]  # of `call_with_objects`

    @property
    def has_objects(self) -> bool:
        return self.call.values.has_markers or bool(self.free.integers) or "markers" in self.findings


def _constructor(call: Call) -> str:
    return _CONSTRUCTOR.format(autocast=torch.get_autocast_dtype(call.device.type) if call.autocast else None)


def _model_source(call: Call, free: FreeSizes) -> str:
    parameters, count = call.parameters, len(call.args)
    by_name = ", ".join(f"{name!r}: {it}" for name, it in zip(call.keywords, parameters[count:], strict=True))
    forward = _FORWARD.format(
        parameters=", ".join(parameters),
        arguments=", ".join([*parameters[:count], f"**{{{by_name}}}"]),
        autocast=call.autocast and f"with {call.autocast}: ",
        ties="".join(f"assert {tie}\n        " for tie in free.ties),
    )
    return _IMPORTS + _constructor(call) + forward


def in_users_terms(message: str) -> str:
    """A file has the user's module as an attribute of its own."""
    return message.replace("self.module.", "self.")


def trace(module: torch.nn.Module, call: Call, free: FreeSizes) -> Traced:
    """Raises UserError if the module fails or cannot be captured."""
    allocations: list[Callable[[], None]] = []
    try:
        return _trace(module, call, free, allocations)
    except _core.UserError:
        if not allocations:
            raise
    # A cache that the module holds gets the tensors that this call would give it.
    for allocate in allocations:
        allocate()
    return _trace(module, call, free, [])


def _trace(module: torch.nn.Module, call: Call, free: FreeSizes, allocations: list[Callable[[], None]]) -> Traced:
    from kernelwright import capture
    from kernelwright.capture.owners import owners_of

    text, name = _model_source(call, free), type(module).__name__
    task = sources.execute_task(sources.parse(text, name), text, name)
    inputs = plain_values.with_size_markers(call.plain, free.integers, call.device)

    def capture_on(device: str) -> dict[str, Any]:
        with blamed(name), noting_allocations((it.value for it in owners_of(module)), call.device, allocations):
            return capture.capture_module(task.Model(module), inputs, device, free.axes)

    try:
        with startup.starting() if call.on_gpu else contextlib.nullcontext():
            captured = {**capture.on_either_device(capture_on), "preamble": _constructor(call).lstrip()}
    except TaskError as error:
        cause = error.__cause__ or error
        place = sources.locate_in_imported(cause) or capture.origins.line_of(type(module).forward) or name
        raise _core.UserError(in_users_terms(f"{place}: {sources.cause_of(cause)}")) from error
    return Traced(module, call, free, inputs, text, captured, task.findings)


def untuned(traced: Traced, freeze: bool) -> builds.Build:
    """The cost model's choice: its `source` and `library_calls`. All of it happens in this process."""
    chip, capture = gpus.chip_of(traced.call.device), json.dumps({**traced.capture, "frozen": freeze})
    if traced.call.on_gpu:
        with torch.cuda.device(traced.call.device):
            result = favourites.for_gpu(capture, chip, load.__wrapped__)  # a copy, which no call is using
    else:
        result = _core.compile_capture(capture, chip, {}, {}, "triton")
    return {key: result[key] for key in ("source", "library_calls")}


def _task_source(traced: Traced, weights_path: str, inputs_path: str) -> str:
    text = json.dumps(traced.capture)
    known = {name: value for name, value in plain_values.KNOWN_BY_NAME.items() if name in text}
    unhooked = without_forward_hooks(traced.module)  # its own hooks run around the kernels
    # Random numbers would be no mask or cache that the module could meet.
    inputs_path = inputs_path if traced.call.values.has_markers else ""
    try:
        module = stand_in.dumps((unhooked, known), weights_path=weights_path)
        inputs = stand_in.dumps(traced.inputs, redraw_floats=not inputs_path, weights_path=inputs_path)
    except Exception as error:
        raise _core.UserError(f"the module and its inputs cannot be copied to a worker: {error}") from error
    paths = {"weights_path": weights_path, "inputs_path": inputs_path}
    return traced.model_source + _VALUES.format(module=module, inputs=inputs, **paths)


def tuned(traced: Traced, verbose: bool, archive: bool, **options: Any) -> builds.Build:
    """Tuned and judged, unless an earlier process has done that for the same capture."""
    device, name = traced.call.device, type(traced.module).__name__
    trained = [weight.requires_grad for weight in traced.module.parameters()] if options["train"] else []
    place = builds.place_for(device, traced.capture, options, trained)
    if archive or (build := builds.recall(place)) is None:
        new_file = functools.partial(tempfile.NamedTemporaryFile, dir=builds.tensors_folder())
        with new_file() as weights, new_file() as inputs:
            with ThreadPoolExecutor(1) as meanwhile:
                meanwhile.submit(builds.session_for(device).preload, stand_in.installed_homes(traced.module))
                task = _task_source(traced, weights.name, inputs.name)
            options.update(dynamic_axes=traced.free.axes, verbose=verbose, archive=archive)
            build = builds.judged(name, task, device, **options)
        builds.keep(place, {**build, "attempt": None})
    for warning in build["warnings"]:
        warnings.warn(warning, stacklevel=6)
    if build["status"] != "pass":
        warnings.warn(f"the kernels are unverified: {build['message']}", stacklevel=6)
    return build


def adapter_source(traced: Traced) -> str:
    """What follows the emitted file when it is saved, if the call has objects in it."""
    if not traced.has_objects:
        return ""
    call = traced.call
    model = _WITH_OBJECTS.format(
        parameters=", ".join(call.parameters), device=call.device.type, integers=traced.free.integers
    )
    return "\n\n" + inspect.getsource(plain_values) + model


def interpreting() -> contextlib.AbstractContextManager[None]:
    """Inside, Triton's kernels run on the CPU."""
    from kernelwright.compat.triton import interpreter

    return interpreter.installed()


@functools.cache
def load(source: str) -> Any:
    name = f"kernelwright_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    path = f"{name}.py"
    return sources.execute(None, source, path, path, name, {})


def precompile(*calls: tuple[Any, torch.nn.Module, Sequence[Any]]) -> None:
    """For each file, its model and arguments: fills the caches on all cores, which a first call would do on one."""
    from kernelwright.capture.attributes import HeldTensors

    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with contextlib.ExitStack() as scopes:
        templates = []
        for file in {id(file): file for file, _, _ in calls}.values():
            stand_ins: dict[str, Any] = {
                "cuda_aligned": lambda *tensors: tensors,
                "MODULE_WATCHES": {},  # the file's own must not keep fake weights
            }
            scopes.enter_context(mock.patch.dict(vars(file), stand_ins))
            templates += rehearsal.take_templates(vars(file))
        scopes.enter_context(in_other_processes(templates))
        scopes.enter_context(rehearsal.compiling_on_all_cores())
        for _, model, inputs in calls:
            held = HeldTensors(model)
            # What a dry run cannot reach is compiled by the first call, which also reports any error.
            with (
                held.standing_in([it.tensor for it in held.all]),  # which undoes what the call assigns
                contextlib.suppress(Exception),
                torch.no_grad(),
                fake,
            ):
                model.forward(*tree_map_only(torch.Tensor, fake.from_tensor, tuple(inputs)))
