"""Traces each kernel that is launched on a pretended NPU. The supervisor holds the traces against the chip's limits."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from triton import CompilationError

from kernelwright.compat.triton import front_end, interpreter, offline
from kernelwright.compat.triton.interpreter_ops import Unsupported
from kernelwright.compat.triton.kernels import JITFunction, around_launches, around_trials, line_of
from kernelwright.worker.loading import sources
from kernelwright.worker.pretending import kernel_source

# Triton-Ascend's own launch options have these names or prefixes.
_OPTIONS = ["num_", "enable_", "disable_", "limit_auto_", "inject_", "tile_mix_", "force_simt_", "set_workspace_"]
_OPTIONS += ["multibuffer", "debug", "unit_flag", "sync_solver", "compile_mode", "auto_", "optimize_", "sanitize_"]

_traces: dict[Any, dict[str, Any]] = {}
_tuned: set[Any] = set()
_unreported: dict[Any, dict[str, Any]] = {}
_reported: set[Any] = set()


def _trace(kernel: Any, signature: dict[str, Any], constants: dict[str, Any]) -> dict[str, Any]:
    try:
        flat = front_end.listing_of(kernel, signature, constants)
    except CompilationError as error:
        hidden = sources.causes(error)[-1].__context__
        if isinstance(hidden, Unsupported):
            raise hidden from None
        raise
    return {
        "name": kernel.__name__,
        "line": line_of(kernel),
        "types": flat.types,
        "operations": flat.operations,
        "settings": {name: v for name, v in constants.items() if type(v) is int and abs(v) < 2**62},
        "pointers": [spelling for spelling in signature.values() if str(spelling).startswith("*")],
        "standalone": kernel_source.standalone(kernel, signature, constants),
    }


def record(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raises what the compiler's front end raises. Needs no tensor's contents."""
    options = {name: value for name, value in kwargs.items() if name not in kernel.arg_names}
    for name in options:
        if not name.startswith(tuple(_OPTIONS)) and not front_end.is_launch_option(name):
            raise KeyError(f"Keyword argument {name} was specified but unrecognised")
    bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kwargs.keys() - options.keys()})
    bound.apply_defaults()
    signature, constants = front_end.signature_of(kernel, bound.arguments)
    key = (kernel.cache_key, repr(signature), repr(constants))
    if key not in _traces:
        _traces[key] = _trace(kernel, signature, constants)
    extents = grid(bound.arguments) if callable(grid) else grid
    programs = min(math.prod(map(int, (1,) if extents is None else extents)), 2**62)
    launch = {"programs": programs, "multibuffer": bool(options.get("multibuffer", True))}
    if (identity := (key, *launch.values())) not in _reported:
        _unreported[identity] = {**_traces[key], **launch, "is_tuned": kernel.cache_key in _tuned}


def new_launches() -> list[dict[str, Any]]:
    """Those that differ from all that were returned before."""
    found = list(_unreported.values())
    _reported.update(_unreported)
    _unreported.clear()
    return found


@contextlib.contextmanager
def tracing_only() -> Iterator[None]:
    """Inside, a launch is recorded and not run, and an autotuner records every configuration that compiles."""

    def run(_: Any, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        record(kernel, grid, args, kwargs)
        interpreter.note_progress()

    def bench(_: Any, tuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        kernel = tuner.fn
        while not isinstance(kernel, JITFunction):
            kernel = kernel.fn
        _tuned.add(kernel.cache_key)
        try:
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        except offline.SKIPPED_BY_AUTOTUNING:
            return [math.inf] * 3
        return [0.0] * 3

    with around_launches(run), around_trials(bench):
        yield
