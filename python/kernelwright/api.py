"""The public functions. Importing this module does not import PyTorch."""

import atexit
import contextlib
import functools
import gc
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kernelwright import _core

if TYPE_CHECKING:
    import torch


_opening = threading.Lock()


@functools.cache
def _session(use_gpu: bool, allow_read: tuple[str, ...], gpu: str) -> _core.Session:
    return _core.Session(sys.executable, use_gpu, allow_read, gpu)


atexit.register(_session.cache_clear)


def open_session(use_gpu: bool, allow_read: tuple[str, ...], gpu: str) -> _core.Session:
    """The first call starts its workers, which takes seconds."""
    with _opening:
        return _session(use_gpu, allow_read, gpu)


def run_request(
    use_gpu: bool = True, allow_read: tuple[str, ...] = (), gpu: str = "", **request: Any
) -> dict[str, Any]:
    """The outcome of a request with the fields of the server's `/v1/jobs`: its `report`, and the `source` judged.

    `gpu` is the one to use, as CUDA_VISIBLE_DEVICES names it; empty for the first.
    """
    return dict(json.loads(open_session(use_gpu, allow_read, gpu).run(json.dumps(request))))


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
    train: bool = False,
    overrides: Mapping[str, Any] | None = None,
    timeout: float = 300,
    allow_library: bool = False,
    profile: bool = False,
    chip: str = "",
    entry_point: str = "",
    author: str = "unknown",
    parent: int | None = None,
    allow_read: Sequence[str | os.PathLike[str]] = (),
    seed: int | None = None,
    archive: bool = True,
) -> dict[str, Any]:
    """The verdict on `candidate`, as `kernelwright judge --json` prints it.

    `task` and `candidate` are each a path, or source text: any string of more than one line. `overrides` sets the
    task's constants. With `train` the gradients are judged too.

    `author` and `parent`, an earlier verdict's `attempt`, go into the archive, unless
    `archive` is false. Calls share their workers, and may come from several threads at once.
    """
    task_name, task_text = _named_text(task, "task.py")
    candidate_name, candidate_text = _named_text(candidate, "candidate.py")
    outcome = run_request(
        allow_read=tuple(map(os.path.abspath, allow_read)),
        task_name=task_name,
        task=task_text,
        candidate_name=candidate_name,
        candidate=candidate_text,
        rules=rules,
        precision=precision,
        train=train,
        overrides={name: repr(value) for name, value in (overrides or {}).items()},
        timeout=timeout,
        allow_library=allow_library,
        profile=profile,
        chip=chip,
        entry_point=entry_point,
        author=author,
        parent=parent,
        seed=seed,
        archive=archive,
    )
    return dict(outcome["report"])


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Importing and tracing make many lasting objects, which Python's collector would go through again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def compile(
    module: "torch.nn.Module | Callable[..., Any]",
    example_inputs: "torch.Tensor | Sequence[Any] | Mapping[str, Any]",
    *,
    dynamic_shapes: Any = None,
    freeze: bool = False,
) -> "torch.nn.Module":
    """As `optimize`, but in seconds: the kernels are the cost model's choice, and are neither tuned nor judged.

    Its `verdict` is None. Raises UserError if the module fails or cannot be captured.
    """
    with without_collections():
        from kernelwright import live_module, optimized

    build = functools.partial(live_module.untuned, freeze=freeze)
    return optimized.with_kernels(module, example_inputs, dynamic_shapes, build)


def optimize(
    module: "torch.nn.Module | Callable[..., Any]",
    example_inputs: "torch.Tensor | Sequence[Any] | Mapping[str, Any]",
    *,
    dynamic_shapes: Any = None,
    freeze: bool = False,
    train: bool = False,
    budget: float = 20,
    verbose: bool = False,
    archive: bool = False,
) -> "torch.nn.Module":
    """A module like `module`, sharing its parameters and buffers, whose forward runs tuned and judged kernels.

    `module` may be a plain function, and `example_inputs` a tensor, a tuple of arguments or a dict of keywords. A file
    is built for that call, and another for each later call that none before serves. Only with `train` do they
    have a backward pass, and then their sizes are fixed. `dynamic_shapes` frees sizes from the start: True as
    `--dynamic` does, or the axes that it names as `torch.export` would read it. False keeps every file's sizes fixed.
    With `freeze`, what follows from the weights alone is computed once.

    Its `verdict` has the plan too, and `save(path)` writes the example's file. With CPU tensors the kernels run in
    Triton's interpreter, which checks them and is slow. Raises UserError if the module fails, cannot be captured, or
    gives outputs that cannot tell a right kernel from a wrong one.

    Only with `archive` is the attempt kept, and with it the module's code, its small weights and its small integer
    inputs, which reports and exports then show.
    """
    with without_collections():
        from kernelwright import live_module, optimized

    build = functools.partial(
        live_module.tuned, freeze=freeze, train=train, budget=budget, verbose=verbose, archive=archive
    )
    if train and dynamic_shapes:
        raise _core.UserError('a file for training has fixed sizes; torch.compile(backend="kernelwright") takes any')
    return optimized.with_kernels(module, example_inputs, False if train else dynamic_shapes, build)
