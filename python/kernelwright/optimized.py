"""The module that `optimize` and `compile` return: the user's own, with emitted files for its forward."""

import copy
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from kernelwright import _core, builds
from kernelwright.calls import signature_of
from kernelwright.compat.transformers import COMPILED_CALL, without_own_compiling
from kernelwright.live_function import Function
from kernelwright.serving import Builder, Files


def _save(self: Any, path: str | os.PathLike[str], number: int = 0) -> None:
    file = self._kernelwright.all[number]
    if "in_pieces" in file.build:
        raise _core.UserError(f"a call that is compiled in pieces has no one file: {file.build['in_pieces']}")
    Path(path).write_text(file.build["source"] + file.adapter, encoding="utf-8")


_EXTRAS = {
    "verdict": property(lambda self: self.kernelwright if "status" in self.kernelwright else None),
    "builds": property(lambda self: [file.build for file in self._kernelwright.all]),
    "save": _save,
}


@functools.cache
def _class_for(base: Any, taken: frozenset[str], has_kernels: bool) -> type:
    """`taken` are the names that the module has a use of its own for."""

    @torch.compiler.disable  # it may be part of a model that is compiled
    def with_files(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Then it is a layer of another module, which is being captured. Dynamo would take this to be true.
        if torch.compiler.is_exporting():
            return base.forward(self, *args, **kwargs)
        return self._kernelwright(args, kwargs)

    @functools.wraps(base.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return with_files(self, args, kwargs)

    members = {
        "__slots__": ("_kernelwright", *COMPILED_CALL),  # which are not shared with the original
        "__module__": base.__module__,
        "__reduce_ex__": lambda self, protocol: (_around, (self._kernelwright,)),
        "__deepcopy__": lambda self, memo: _around(copy.deepcopy(self._kernelwright, memo)),
        "kernelwright": property(lambda self: self._kernelwright.all[0].build),
        **({"forward": forward, **without_own_compiling(base)} if has_kernels else {}),
        **{name: member for name, member in _EXTRAS.items() if name not in taken},
    }
    return type(base)(base.__name__, (base,), members)


def _around(files: Files) -> torch.nn.Module:
    """The two modules have one `__dict__`, so a change to either is a change to both."""
    module = files.module
    taken = frozenset(name for name in _EXTRAS if hasattr(module, name))
    base: type = type(module)
    kind = _class_for(base, taken, not builds.keeps_library(files.all[0].build))
    optimized: torch.nn.Module = object.__new__(kind)
    object.__setattr__(optimized, "__dict__", vars(module))
    object.__setattr__(optimized, "_kernelwright", files)
    return optimized


def with_kernels(target: Any, example: Any, shapes: Any, builder: Builder) -> torch.nn.Module:
    if not callable(target) or isinstance(target, type):
        raise _core.UserError(f"Kernelwright takes a torch.nn.Module or a function, not a {type(target).__name__}")
    module = target if isinstance(target, torch.nn.Module) else Function(target)
    if "forward" in vars(module) or hasattr(type(module), "_kernelwright"):
        raise _core.UserError("this module's forward has been replaced; pass the original")
    files = Files(module, shapes, builder)
    if _is_keywords(example, module):
        files.build_for_example((), dict(example))
    else:
        files.build_for_example(tuple(example) if isinstance(example, list | tuple) else (example,), {})
    return _around(files)


def _is_keywords(example: Any, module: torch.nn.Module) -> bool:
    """A dict that forward could not take as keywords is its one argument."""
    if not isinstance(example, Mapping):
        return False
    try:
        signature_of(module).bind(**example)
    except TypeError:
        return False
    return True
