"""The module that `optimize` and `compile` return: the user's own, with emitted files for its forward."""

import contextlib
import copy
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kernelwright import live_module

# Gives the `source` of a file for a module and its arguments, with its verdict if it has been judged.
Build = Callable[[torch.nn.Module, tuple[Any, ...]], dict[str, Any]]

_MOST_FILES = 8


class _Kernels:
    """The example's file, and another for each later layout of the arguments that no file before it served."""

    def __init__(self, module: torch.nn.Module, build: Build, on_gpu: bool, autocast: str, *results: Any) -> None:
        self.module, self.build, self.on_gpu, self.autocast = module, build, on_gpu, autocast
        self.results: list[dict[str, Any]] = []
        self.forwards: list[tuple[Callable[..., Any], Any]] = []
        for result in results:
            self._add(result)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kernels, (self.module, self.build, self.on_gpu, self.autocast, *self.results)

    def _add(self, result: dict[str, Any], example: tuple[Any, ...] | None = None) -> None:
        file = live_module.load(result["source"])
        emitted = file.ModelNew(self.module)
        emitted.called_as = id(self.module)
        if self.on_gpu and example is not None:
            live_module.precompile(file, emitted, example)
        if hasattr(file, "BUILT_FOR") and example is not None:
            file.watched(emitted, file.BUILT_FOR)  # from here on, a function is not taken for another of its name
        self.results.append(result)
        self.forwards.append((emitted.forward, getattr(file, "LayoutError", ())))

    def serve(self, inputs: tuple[Any, ...]) -> None:
        self._add(self.build(self.module, inputs), inputs)

    def _run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with contextlib.nullcontext() if self.on_gpu else live_module.interpreting():
            return forward(*args, **kwargs)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (scope := live_module.autocast_scope(self.on_gpu)) != self.autocast:
            raise ValueError(f"built for {self.autocast or 'no autocast'}, but called with {scope or 'no autocast'}")
        for forward, layout_error in self.forwards:
            try:
                return self._run(forward, args, kwargs)
            except layout_error:
                if forward is self.forwards[-1][0] and len(self.forwards) >= _MOST_FILES:
                    raise
        self.serve(inspect.signature(self.forwards[0][0]).bind(*args, **kwargs).args)
        return self._run(self.forwards[-1][0], args, kwargs)


def _save(self: Any, path: str | os.PathLike[str]) -> None:
    Path(path).write_text(self.kernelwright["source"], encoding="utf-8")


@functools.cache
def _class_for(base: type, taken: frozenset[str]) -> type:
    """`taken` are the names that the module has a use of its own for."""
    extras = {
        "verdict": property(lambda self: self.kernelwright if "status" in self.kernelwright else None),
        "save": _save,
    }

    @functools.wraps(base.forward)  # type: ignore[attr-defined]
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._kernelwright(args, kwargs)

    members = {
        "__slots__": ("_kernelwright",),
        "__module__": base.__module__,
        "__reduce_ex__": lambda self, protocol: (_around, (self._kernelwright,)),
        "__deepcopy__": lambda self, memo: _around(copy.deepcopy(self._kernelwright, memo)),
        "forward": forward,
        "kernelwright": property(lambda self: self._kernelwright.results[0]),
        **{name: member for name, member in extras.items() if name not in taken},
    }
    return type(base)(base.__name__, (base,), members)


def _around(kernels: _Kernels) -> torch.nn.Module:
    """The two modules have one `__dict__`, so a change to either is a change to both."""
    module = kernels.module
    base: type = type(module)
    taken = frozenset(name for name in ("verdict", "save") if hasattr(module, name))
    optimized: torch.nn.Module = object.__new__(_class_for(base, taken))
    object.__setattr__(optimized, "__dict__", vars(module))
    object.__setattr__(optimized, "_kernelwright", kernels)
    return optimized


def with_kernels(module: torch.nn.Module, inputs: tuple[Any, ...], build: Build) -> torch.nn.Module:
    on_gpu = isinstance(module, torch.nn.Module) and live_module.is_on_gpu(module, inputs)
    kernels = _Kernels(module, build, on_gpu, live_module.autocast_scope(on_gpu))
    kernels.serve(inputs)
    return _around(kernels)
