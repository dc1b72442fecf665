"""Runs and times emitted files and single steps for one task after another, between `begin` and `finish`."""

import contextlib
import functools
import gc
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from kernelwright.compat.torch.trees import tree_leaves
from kernelwright.compat.triton import interpreter
from kernelwright.tuning import fingerprint, precision
from kernelwright.tuning.program import Program, compile_steps, compiled_kernels, load_file
from kernelwright.worker.calling.counters import Counters
from kernelwright.worker.calling.stopwatch import device_ms, stopwatch
from kernelwright.worker.loading.task import Task, load_task
from kernelwright.worker.tensors import layouts

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_MOST_MOVING_BYTES = 64 << 20


@dataclass
class _Turn:
    """Everything that one task holds."""

    task: Task
    files: dict[str, ModuleType] = field(default_factory=dict)
    inputs: Iterator[list[Any]] = field(default_factory=lambda: iter(()))
    model: Any = None
    counters: Counters = field(default_factory=lambda: Counters(None, ()))
    caught_step: str | None = None
    arguments: tuple[Any, ...] = ()
    overwritten: list[torch.Tensor] = field(default_factory=list)  # among the arguments
    expected: fingerprint.Fingerprint = field(default_factory=list)


class _CaughtError(Exception):
    """Ends a forward at the step that was wanted."""


_turns: list[_Turn] = []


@functools.cache
def start_device() -> None:
    if _DEVICE == "cuda":
        stopwatch()
    else:
        interpreter.install()


def begin(task: dict[str, Any]) -> dict[str, bool]:
    # The task before may have changed these.
    torch.set_default_dtype(torch.float32)
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.benchmark = False
    torch.set_grad_enabled(False)
    _turns[:] = [_Turn(load_task(task))]
    return {"is_new": start_device.cache_info().currsize == 0}


def finish() -> None:
    _turns.clear()
    gc.collect()
    gc.freeze()  # keeps the next collection short, as others wait for the device meanwhile
    torch.cuda.empty_cache()


def synchronize() -> None:
    """Raises if a kernel has faulted, after which this process is of no more use."""
    if _DEVICE == "cuda":
        torch.cuda.synchronize()


def _file(program: Program) -> ModuleType:
    """The program, with its kernels read from the cache. They reach the device at their first launch."""
    files = _turns[0].files
    if program["source"] not in files:
        file = load_file(program)
        if _DEVICE == "cuda":
            compile_steps(file, program)
        files[program["source"]] = file
    return files[program["source"]]


def load(program: Program) -> None:
    _file(program)


def _resources(program: Program) -> list[dict[str, int]]:
    launched = [kernel for kernel in compiled_kernels(_file(program)) if kernel.module is not None]
    return [{"registers": kernel.n_regs, "spills": kernel.n_spills} for kernel in launched]


def _moving(inputs: list[Any]) -> list[list[Any]]:
    """Real calls bring new tensors, which a CUDA graph must copy in. Only for small ones is that much of a call."""
    is_small = sum(it.nbytes for it in layouts.storages_in(inputs)) <= _MOST_MOVING_BYTES
    return [inputs, list(layouts.remade(inputs, torch.clone))] if is_small else [inputs]


def _forward(program: Program) -> Callable[[], Any]:
    """For one call, unless the turn's counters are rewound after it."""
    turn = _turns[0]
    model_class = getattr(_file(program), f"{turn.task.entry_point}New")
    if turn.model is None:
        inputs = _moving(turn.task.draw_inputs(_DEVICE))
        turn.inputs, turn.model = itertools.cycle(inputs), turn.task.construct(model_class, _DEVICE)
        turn.counters = Counters(turn.model, dict(turn.model.named_buffers()), layouts.storages_in(inputs))
    turn.counters.rewind()
    turn.model.__class__ = model_class  # a task's files differ only in their forward, so they share the weights
    return lambda: turn.model(*next(turn.inputs))


def _whole_ms(call: Callable[[], Any]) -> tuple[float, Any]:
    """The time with the host's launch cost, as the judge takes it, and the result."""
    if _DEVICE == "cuda":
        return stopwatch().whole_ms(call, ())
    start = time.perf_counter()
    result = call()
    return (time.perf_counter() - start) * 1e3, result


class _HostEvent:
    """Stands in for a CUDA event under the interpreter."""

    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end.seconds - self.seconds) * 1e3


def _now() -> Any:
    if _DEVICE != "cuda":
        return _HostEvent()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


@contextlib.contextmanager
def _wrapping(file: ModuleType, names: list[str], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Has the file's `forward` call `wrapper(name, step, *arguments)` in place of each named step."""
    changed: dict[str, Any] = {name: functools.partial(wrapper, name, getattr(file, name)) for name in names}
    if hasattr(file, "is_observed") and _DEVICE == "cuda":
        changed["is_observed"] = lambda: True
    originals = {name: getattr(file, name) for name in changed}
    vars(file).update(changed)
    try:
        yield
    finally:
        vars(file).update(originals)


def _replays(file: ModuleType) -> bool:
    return hasattr(file, "replay") and _DEVICE == "cuda"


def _reset(tensor: torch.Tensor) -> torch.Tensor:
    """What a step finds in an argument that it overwrites. Integers may be positions, of which zero is always one."""
    return tensor.fill_(tensor.is_floating_point())


def _for_repeats(arguments: tuple[Any, ...], result: Any) -> tuple[Any, ...]:
    """A step returns the arguments that it overwrites. Run again, it gets others, and leaves the model's alone."""
    returned = {id(leaf) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)}
    others = {id(it): _reset(torch.empty_like(it)) for it in arguments if id(it) in returned}
    return tuple(others.get(id(it), it) for it in arguments)


def _profile_replay(program: Program) -> dict[str, Any]:
    """A graph has no host between its steps, so each is timed alone on the device, at its first call."""
    file, forward = _file(program), _forward(program)
    first_ms: dict[str, float] = {}
    calls: Counter[str] = Counter()

    def timed(name: str, step: Callable[..., Any], *arguments: Any) -> Any:
        result = step(*arguments)
        if name not in first_ms:
            first_ms[name] = min(device_ms(functools.partial(step, *_for_repeats(arguments, result)), 1))
        calls[name] += 1
        return result

    with _wrapping(file, [step["name"] for step in program["steps"]], timed):
        forward()
    step_ms = {name: ms * calls[name] for name, ms in first_ms.items()}
    _forward(program)()  # the first call runs directly, and the second records
    return {"ms": min(time_forward(program, 2)), "step_ms": step_ms, "kernels": _resources(program)}


def profile_forward(program: Program) -> dict[str, Any]:
    """Runs the forward once, for its time and each step's."""
    if _replays(_file(program)):
        return _profile_replay(program)
    spans: dict[str, list[tuple[Any, Any]]] = {step["name"]: [] for step in program["steps"]}

    def timed(name: str, step: Callable[..., Any], *arguments: Any) -> Any:
        start = _now()
        result = step(*arguments)
        spans[name].append((start, _now()))
        return result

    forward = _forward(program)
    with _wrapping(_file(program), list(spans), timed):
        ms = _whole_ms(forward)[0]
    step_ms = {name: sum(start.elapsed_time(end) for start, end in calls) for name, calls in spans.items()}
    return {"ms": ms, "step_ms": step_ms, "kernels": _resources(program)}


def time_forward(program: Program, repeats: int) -> list[float]:
    forward = _forward(program)
    times = []
    for _ in range(repeats):
        times.append(_whole_ms(forward)[0])
        _turns[0].counters.rewind()
    return times


def _spend(result: Any) -> fingerprint.Fingerprint:
    """Takes a step's fingerprint, then spoils its result: the next schedule gets the same memory, and must fill it."""
    tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    numbers = fingerprint.of(tensors)
    kept = {a.untyped_storage().data_ptr() for a in _turns[0].arguments if isinstance(a, torch.Tensor)}
    for tensor in tensors:
        if any(tensor is argument for argument in _turns[0].overwritten):
            _reset(tensor)
        elif tensor.is_floating_point() and tensor.is_contiguous() and tensor.untyped_storage().data_ptr() not in kept:
            tensor.fill_(torch.nan)
    return numbers


def catch_arguments(program: Program, step: str) -> fingerprint.Fingerprint:
    """Runs the forward as far as `step` and keeps its arguments. Gives the fingerprint of the step's result."""
    turn = _turns[0]

    def catch(name: str, function: Callable[..., Any], *arguments: Any) -> None:
        turn.arguments = arguments
        raise _CaughtError

    if turn.caught_step != step:
        turn.caught_step, turn.arguments, turn.overwritten = None, (), []
        with contextlib.suppress(_CaughtError), _wrapping(_file(program), [step], catch):
            _forward(program)()
        function = getattr(_file(program), step)
        given: tuple[Any, ...] = turn.arguments
        turn.arguments = _for_repeats(given, function(*given))
        turn.overwritten = [own for own, models in zip(turn.arguments, given, strict=True) if own is not models]
        turn.expected = _spend(function(*turn.arguments))
        turn.caught_step = step
    return turn.expected


def _step(program: Program) -> Callable[[], Any]:
    return functools.partial(getattr(_file(program), program["steps"][0]["name"]), *_turns[0].arguments)


def try_step(program: Program) -> dict[str, Any]:
    """Runs the program's one step once on the caught arguments."""
    ms, result = _whole_ms(_step(program))
    return {"ms": ms, "fingerprint": _spend(result), "kernels": _resources(program)}


def time_step(program: Program, repeats: int) -> list[float]:
    step = _step(program)
    times = device_ms(step, repeats) if _DEVICE == "cuda" else [_whole_ms(step)[0] for _ in range(repeats)]
    for tensor in _turns[0].overwritten:
        _reset(tensor)
    return times


def probe_precision(target: str, arguments: dict[str, Any], nudge: float) -> float:
    return precision.growth(target, arguments, nudge, _DEVICE)
