"""Runs and times emitted Pallas files and single steps, as `kernelwright.tuning.timer` does Triton's."""

import functools
import gc
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import jax
import torch

from kernelwright.pallas import device, jaxprs
from kernelwright.pallas.bridge import finished
from kernelwright.pallas.task import JaxTask, load_task
from kernelwright.tuning import fingerprint
from kernelwright.tuning.program import Program
from kernelwright.worker.calling.stopwatch import stopwatch
from kernelwright.worker.loading import candidate_file
from kernelwright.worker.process import channel


@dataclass
class _Loaded:
    """A file, and for its forward and each step the function that gives it compiled."""

    file: Any
    compiled: dict[str, Callable[[], Any]] = field(default_factory=dict)
    outline: Any = None


@dataclass
class _Turn:
    task: JaxTask
    programs: dict[str, _Loaded] = field(default_factory=dict)
    arrays: list[jax.Array] | None = None
    caught_step: str | None = None
    arguments: tuple[Any, ...] = ()
    expected: fingerprint.Fingerprint = field(default_factory=list)


_turns: list[_Turn] = []
_WHOLE = ""


@functools.cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)))


@functools.cache
def start_device() -> str:
    return device.start(torch.cuda.is_available())


def begin(task: dict[str, Any]) -> dict[str, bool]:
    """A task may make arrays as it loads, so JAX starts here."""
    start_device()
    _turns[:] = [_Turn(load_task(task))]
    return {"is_new": False}


def finish() -> None:
    _turns.clear()
    jax.clear_caches()
    gc.collect()
    torch.cuda.empty_cache()


def synchronize() -> None:
    if start_device() == "cuda":
        torch.cuda.synchronize()


def _compiling(traced: Any) -> Callable[[], Any]:
    """Starts on another core, unless XLA would time things on the device to compile it."""
    lowered = traced.lower()
    if jaxprs.has_contraction(traced.jaxpr):
        return functools.cache(lowered.compile)
    future: Future[Any] = _compilers().submit(lowered.compile)

    def wait() -> Any:
        if not future.done():
            with channel.gpu_released():
                future.exception()
        return future.result()

    return wait


def _loaded(program: Program) -> _Loaded:
    turn = _turns[0]
    if program["source"] not in turn.programs:
        loaded = _Loaded(candidate_file.load(program["source"], "model_new.py"))
        names = vars(loaded.file)
        if entry := names.get(f"{turn.task.entry_point}New") or names.get("pallas_kernel"):
            loaded.outline = turn.task.outline(entry)
            loaded.compiled[_WHOLE] = _compiling(loaded.outline.trace())
        for step in program["steps"]:
            kinds = [
                jax.ShapeDtypeStruct(it["shape"], jax.dtypes.canonicalize_dtype(it["dtype"]))
                for it in step["arguments"]
            ]
            loaded.compiled[step["name"]] = _compiling(jax.jit(names[step["name"]]).trace(*kinds))
        turn.programs[program["source"]] = loaded
    return turn.programs[program["source"]]


def load(program: Program) -> None:
    _loaded(program)


def _arrays() -> list[jax.Array]:
    turn = _turns[0]
    if turn.arrays is None:
        turn.arrays = turn.task.construct(turn.task.entry, start_device()).arrays_for(
            turn.task.draw_inputs(start_device())
        )
    return turn.arrays


def _timed(compiled: Callable[[], Any], arguments: Any) -> tuple[float, Any]:
    call = functools.partial(compiled(), *arguments)
    with device.memory_errors():
        if start_device() == "cuda":
            return stopwatch().whole_ms(finished, (call,))
        start = time.perf_counter()
        result = finished(call)
    return 1e3 * (time.perf_counter() - start), result


def _step_by_step(program: Program, run: Callable[..., Any]) -> None:
    """Runs the forward outside its jit, with `run(name, *arguments)` for each step."""
    loaded = _loaded(program)
    steps = {step["name"]: functools.partial(run, step["name"]) for step in program["steps"]}
    with mock.patch.dict(vars(loaded.file), steps, forward=loaded.file.forward.__wrapped__):
        loaded.outline.bound(_arrays())()


def profile_forward(program: Program) -> dict[str, Any]:
    compiled = _loaded(program).compiled
    step_ms = {step["name"]: 0.0 for step in program["steps"]}

    def timed(name: str, *arguments: Any) -> Any:
        ms, result = _timed(compiled[name], arguments)
        step_ms[name] += ms
        return result

    if step_ms:
        _step_by_step(program, timed)
    return {"ms": _timed(compiled[_WHOLE], _arrays())[0], "step_ms": step_ms, "kernels": []}


def time_forward(program: Program, repeats: int) -> list[float]:
    return [_timed(_loaded(program).compiled[_WHOLE], _arrays())[0] for _ in range(repeats)]


def _fingerprint(result: Any) -> fingerprint.Fingerprint:
    return fingerprint.of([device.to_torch(array) for array in jax.tree.leaves(result)])


def catch_arguments(program: Program, step: str) -> fingerprint.Fingerprint:
    turn, compiled = _turns[0], _loaded(program).compiled

    def catch(name: str, *arguments: Any) -> Any:
        result = compiled[name]()(*arguments)
        if name == step:
            turn.caught_step, turn.arguments, turn.expected = step, arguments, _fingerprint(result)
        return result

    if turn.caught_step != step:
        _step_by_step(program, catch)
    return turn.expected


def _step(program: Program) -> Callable[[], Any]:
    return _loaded(program).compiled[program["steps"][0]["name"]]


def try_step(program: Program) -> dict[str, Any]:
    ms, result = _timed(_step(program), _turns[0].arguments)
    return {"ms": ms, "fingerprint": _fingerprint(result), "kernels": []}


def time_step(program: Program, repeats: int) -> list[float]:
    return [_timed(_step(program), _turns[0].arguments)[0] for _ in range(repeats)]
