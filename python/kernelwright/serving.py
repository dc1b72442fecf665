"""Finds the emitted file that serves each call to a module, and builds another where none does."""

import contextlib
import functools
import itertools
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelwright import _core, api, builds, live_module
from kernelwright.calls import Call, FreeSizes, Number, autocast_scope, positional_names
from kernelwright.capture.observing import refusal_in
from kernelwright.compat.transformers import move_counters
from kernelwright.host.launch_lists import LaunchLists
from kernelwright.outer_variables import OuterVariables
from kernelwright.plain_values import with_size_markers
from kernelwright.shortcuts import Shortcuts

Builder = Callable[[live_module.Traced], builds.Build]

_MOST_BUILDS = 8  # for calls of one form
_tracing = threading.RLock()  # which changes PyTorch's global state, and the module's


def _on_any_device(backward_pass: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backward_pass)
    def call(tensors: list[torch.Tensor], device: torch.device) -> Any:
        with contextlib.nullcontext() if device.type == "cuda" else live_module.interpreting():
            return backward_pass(tensors, device)

    return call


@dataclass
class File:
    build: builds.Build
    integers: list[tuple[Any, ...]]  # as in FreeSizes
    adapter: str  # what a saved file needs beside its source, if the call has objects in it
    makes_cache: bool = False
    outer_digest: str = ""  # of the variables outside the module that it was built for

    def load(self, module: torch.nn.Module, outer: OuterVariables) -> "Loaded":
        names = live_module.load(self.build["source"])
        names.Snapshot = _core.Snapshot  # the same test as the file's own, in an eighth of the time
        if self.makes_cache:  # of which a CUDA graph would keep a second copy
            names.CudaGraphs = LaunchLists
        model = names.ModelNew(module)
        model.called_as = id(module)
        if hasattr(names, "backward_pass") and not hasattr(names.backward_pass, "__wrapped__"):
            names.backward_pass = _on_any_device(names.backward_pass)
        return Loaded(self, names, model, Shortcuts(names, model), outer if outer.any else None)


@dataclass(eq=False)
class Loaded:
    file: File
    names: Any  # the file's globals
    model: Any
    on_gpu: Shortcuts
    outer: OuterVariables | None

    def fits_the_module(self) -> bool:
        """From a first look on, a function that the module holds is not taken for another of its name."""
        try:
            if hasattr(self.names, "BUILT_FOR"):
                self.names.watched(self.model, self.names.BUILT_FOR)
        except ValueError:
            return False
        return self.outer is None or self.outer.hold()

    def run(self, arguments: Any, device: torch.device) -> Any:
        """Raises ValueError, and changes nothing, if the file does not serve the call."""
        if self.outer is not None and not self.outer.hold():
            raise ValueError("a variable outside the module has changed")
        if self.file.integers:
            arguments = with_size_markers(arguments, self.file.integers, device)
        if device.type == "cuda":
            return self.on_gpu(*arguments)
        with live_module.interpreting():
            return self.model.forward(*arguments)


@dataclass
class _Form:
    """The calls that differ only in their sizes and numbers, and in the state of the module."""

    loaded: list[Loaded] = field(default_factory=list)  # the last to serve comes first
    earlier: list[list[Number]] = field(default_factory=list)  # of each call that none served
    in_pytorch: list[list[Number] | None] = field(default_factory=list)  # those that are left to it; None for any
    in_pieces: bool = False


class Files:
    def __init__(self, module: torch.nn.Module, shapes: Any, builder: Builder) -> None:
        self.module, self.shapes, self.builder = module, shapes, builder
        self.names, self.device = positional_names(module), torch.device("cpu")
        self.all: list[File] = []
        self.forms: dict[Any, _Form] = {}
        # The last call, if it had only tensors for arguments: their classes, its autocast, and its file.
        self.shortcut: tuple[tuple[type, ...], str, Loaded] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy gets the files that serve the module as it is now."""
        forms = [
            (
                key,
                [it.file for it in form.loaded if it.fits_the_module()],
                form.earlier,
                form.in_pytorch,
                form.in_pieces,
            )
            for key, form in self.forms.items()
        ]
        return _restored, (self.module, self.shapes, self.builder, self.device, self.all, forms)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (shortcut := self.shortcut) and not kwargs and shortcut[0] == tuple(map(type, args)):
            try:
                if shortcut[1] == autocast_scope(args[0].is_cuda) and args[0].device == self.device:
                    return shortcut[2].run(args, self.device)
            except ValueError:
                pass
        call = Call(self.names, args, kwargs, self.device)
        form = self.forms.get(call.form)
        for loaded in tuple(form.loaded) if form else ():
            try:
                result = loaded.run(call.plain, call.device)
            except ValueError:
                continue
            return self._served(call, loaded, result)
        if form and form.in_pieces:
            return self._pieces(*args, **kwargs)
        if form and form.in_pytorch and (None in form.in_pytorch or call.numbers() in form.in_pytorch):
            return self._in_pytorch(call)
        call = self._placed(args, kwargs)
        return self(args, kwargs) if move_counters(call.values.met, call.device) else self._unserved(call)

    def _served(self, call: Call, loaded: Loaded, result: Any) -> Any:
        form = self.forms[call.form]
        if form.loaded[0] is not loaded:
            form.loaded = [loaded, *(it for it in form.loaded if it is not loaded)]
        if loaded.file.adapter:
            for encoding, value in () if loaded.file.makes_cache else call.fresh:
                encoding.keep(value)
            return call.values.decoded(result)
        if call.args and not call.kwargs and all(map(torch.is_tensor, call.args)):
            self.shortcut = tuple(map(type, call.args)), call.autocast, loaded
        return result

    def _in_pytorch(self, call: Call) -> Any:
        return type(self.module).forward(self.module, *call.args, **call.kwargs)

    @functools.cached_property
    def _pieces(self) -> Callable[..., Any]:
        """Dynamo cuts `forward` wherever Python reads a tensor's values, and the back end builds each piece."""
        from kernelwright.backend import backend

        budget = getattr(self.builder, "keywords", {}).get("budget", 0)
        forward = types.MethodType(type(self.module).forward, self.module)
        if OuterVariables(self.module).may_assign_to_a_class:  # which Dynamo would do only once
            warnings.warn("Kernelwright leaves a call to PyTorch: forward may assign to a class", stacklevel=5)
            return forward
        return torch.compile(forward, backend=backend, options={"budget": budget})

    def _placed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """The call, on the device that it and the module are on now."""
        met = Call(self.names, args, kwargs, self.device).values.met
        tensors = itertools.chain(filter(torch.is_tensor, met), self.module.parameters())
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
        if device != self.device:
            self.device, self.shortcut = device, None
        return Call(self.names, args, kwargs, device)

    def _unserved(self, call: Call) -> Any:
        if not call.is_on_one_device or (call.on_gpu and torch.cuda.is_current_stream_capturing()):
            return self._in_pytorch(call)
        form = self.forms.setdefault(call.form, _Form())
        try:
            if len(form.earlier) >= _MOST_BUILDS:
                raise _core.UserError(f"{_MOST_BUILDS} files have been built for such calls, and none serves this one")
            loaded = self._build(call, form)
            result = None if loaded is None else loaded.run(call.plain, call.device)
        except (_core.UserError, _core.InternalError, ValueError) as error:
            result = self._in_pytorch(call)  # which raises if the call itself is at fault
            form.in_pytorch.append(None if len(form.earlier) >= _MOST_BUILDS else call.numbers())
            form.earlier.append(call.numbers())
            warnings.warn(
                f"Kernelwright leaves a call to PyTorch: {live_module.in_users_terms(str(error))}", stacklevel=5
            )
            return result
        if form.in_pieces:
            return self._pieces(*call.args, **call.kwargs)
        return self._in_pytorch(call) if loaded is None else self._served(call, loaded, result)

    def _free_sizes(self, call: Call, form: _Form) -> Iterator[FreeSizes]:
        """What a file for the call may leave free, the most first."""
        free = call.free_sizes(form.earlier)
        if self.shapes is True or (self.shapes and form is next(iter(self.forms.values()))):
            yield FreeSizes(free.axes + call.named_axes(self.shapes), free.integers, free.ties)
        if self.all and free.axes and self.shapes is not False:
            yield free
        if self.all or not self.shapes:
            yield FreeSizes()

    def _trace(self, call: Call, form: _Form) -> live_module.Traced:
        *hopes, last = self._free_sizes(call, form)
        with _tracing, api.without_collections():
            for free in hopes:
                with contextlib.suppress(_core.UserError):
                    return live_module.trace(self.module, call, free)
            return live_module.trace(self.module, call, last)

    def _whole(self, call: Call, form: _Form, outer: OuterVariables) -> live_module.Traced | str:
        """The trace, or why the call must be compiled in pieces."""
        if outer.iterators:
            return f"forward reads {outer.iterators[0]}, which is an iterator outside the module"
        try:
            traced: live_module.Traced | str = self._trace(call, form)
        except _core.UserError as error:
            if refusal_in(error) is None:
                raise
            traced = str(error)
        finally:
            changed = outer.undo_changes()
        return f"forward changes {changed[0]}, which is outside the module" if changed else traced

    def _build(self, call: Call, form: _Form) -> Loaded | None:
        """None if the call is better left to PyTorch, or is to be compiled in pieces."""
        outer = OuterVariables(self.module)
        if isinstance(traced := self._whole(call, form, outer), str):
            warnings.warn(f"Kernelwright compiles a call in pieces: {traced}", stacklevel=5)
            self.all.append(File({"source": None, "in_pieces": traced}, [], ""))
            form.in_pieces = True
            return None
        # A cache that grows never has these sizes again, and the next call will show which of them to free.
        if self.all and "growth" in traced.findings and not form.earlier and not traced.free.axes:
            form.earlier.append(call.numbers())
            return None
        makes_cache = not traced.findings.isdisjoint(["growth", "filling"])
        adapter = live_module.adapter_source(traced)
        file = File(self.builder(traced), traced.free.integers, adapter, makes_cache, outer.digest)
        self.all.append(file)
        form.earlier.append(call.numbers())
        if builds.keeps_library(file.build):
            form.in_pytorch.append(None if traced.free.axes else call.numbers())
            return None
        loaded = file.load(self.module, outer)
        if call.on_gpu:
            with _tracing:
                live_module.precompile((loaded.names, loaded.model, traced.inputs))
        loaded.fits_the_module()
        form.loaded.insert(0, loaded)
        return loaded

    def build_for_example(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = self._placed(args, kwargs)
        self._build(call, self.forms.setdefault(call.form, _Form()))


def _restored(
    module: torch.nn.Module, shapes: Any, builder: Builder, device: torch.device, every: list[File], forms: list[Any]
) -> Files:
    files = Files(module, shapes, builder)
    files.device, files.all = device, every
    outer = OuterVariables(module)
    files.forms = {
        key: _Form([file.load(module, outer) for file in own if file.outer_digest == outer.digest], *rest)
        for key, own, *rest in forms
    }
    return files
