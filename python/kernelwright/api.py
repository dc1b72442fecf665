"""The public functions. Importing this module does not import PyTorch."""

import atexit
import functools
import json
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kernelwright import _core

if TYPE_CHECKING:
    import torch


@functools.cache
def _session(use_gpu: bool) -> _core.Session:
    return _core.Session(sys.executable, use_gpu)


atexit.register(_session.cache_clear)


def _named_text(source: str | os.PathLike[str], name: str) -> tuple[str, str]:
    if isinstance(source, str) and "\n" in source:
        return name, source.removeprefix("\ufeff").replace("\r\n", "\n")
    return os.fspath(source), _core.read_source(os.fspath(source))


def judge(
    task: str | os.PathLike[str],
    candidate: str | os.PathLike[str],
    *,
    rules: str = "strict",
    precision: str = "fp32",
    overrides: Mapping[str, Any] | None = None,
    timeout: float = 300,
    allow_library: bool = False,
    profile: bool = False,
    chip: str = "",
    entry_point: str = "",
    author: str = "unknown",
    parent: int | None = None,
) -> dict[str, Any]:
    """The verdict on `candidate`, as `kernelwright judge --json` prints it.

    `task` and `candidate` are each a path, or source text: any string of more than one line. `overrides` sets the
    task's constants. `author` and `parent`, an earlier verdict's `attempt`, go into the archive. Calls share their
    workers, and may come from several threads at once.
    """
    sources = _named_text(task, "task.py"), _named_text(candidate, "candidate.py")
    literals = {name: repr(value) for name, value in (overrides or {}).items()}
    verdict = _session(True).judge(
        *sources, rules, precision, literals, timeout, allow_library, profile, chip, entry_point, author, parent
    )
    return dict(json.loads(verdict))


def optimize(
    module: "torch.nn.Module",
    example_inputs: "torch.Tensor | Sequence[Any]",
    *,
    budget: float = 20,
    verbose: bool = False,
) -> "torch.nn.Module":
    """A module like `module`, sharing its parameters and buffers, whose forward runs tuned and judged kernels.

    It is built for the shapes and dtypes of `example_inputs` and the module's train or eval mode, and computes no
    gradients. Its attribute `kernelwright` holds the verdict, the plan and the emitted file's `source`. With CPU
    tensors the kernels run in Triton's interpreter, which checks them and is slow. Raises UserError if the module
    fails, cannot be captured, or gives outputs that cannot tell a right kernel from a wrong one.
    """
    from kernelwright import live_module

    inputs = tuple(example_inputs) if isinstance(example_inputs, list | tuple) else (example_inputs,)
    task = live_module.task_source(module, inputs)
    on_gpu = live_module.is_on_gpu(module, inputs)
    result = json.loads(_session(on_gpu).optimize((type(module).__name__, task), budget, verbose))
    for warning in result["warnings"]:
        warnings.warn(warning, stacklevel=2)
    if "source" not in result:
        raise _core.UserError(f"{result['status']}: {result['message']}")
    if result["status"] != "pass":
        warnings.warn(f"the kernels are unverified: {result['message']}", stacklevel=2)
    return live_module.with_kernels(module, result, on_gpu)
