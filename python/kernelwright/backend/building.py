"""Gets a judged file for each distinct segment: from this process, from disk, or from the workers, many at once."""

import itertools
import math
import operator
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from kernelwright import _core, builds, live_module, stand_in
from kernelwright.backend.tasks import Task
from kernelwright.capture import geometry
from kernelwright.compat.torch.fakes import FakeTensorMode
from kernelwright.shortcuts import Shortcuts

_MOST_AT_ONCE = 16
_BYTES_FOR_A_JUDGING = 3 << 30
_MOST_ATTEMPTS = 2
_ROOMY = 0.5  # the share of a GPU's memory that is free
# With fewer seconds than this, a tuner would get no further in a segment of a training step than to time the favourite.
LEAST_TRAINING_BUDGET = 10
_TIMING_SECONDS = 0.05  # enough to tell whether kernels are slower than eager's
_SLOWER_THAN_EAGER = 0.98
_INPUTS = """

def get_inputs():
    from kernelwright.saved_arguments import drawn

    return drawn({description!r}, {path!r})
"""


def _warn(reason: str) -> None:
    warnings.warn(f"Kernelwright leaves part of a graph to PyTorch: {reason}", stacklevel=2)


def _is_slower(build: builds.Build) -> bool:
    """Than eager, on the device. In a step the host runs ahead, and beside other judgings its times say little."""
    ours, eagers = (
        ((build.get("timing") or {}).get(side) or {}).get("device_ms") for side in ("candidate", "reference")
    )
    return bool(ours and eagers and eagers < _SLOWER_THAN_EAGER * ours)


def _telling(seed: int, argument: torch.Tensor) -> torch.Tensor:
    """Behind a layer that starts at zero, so do the first step's gradients. Any kernel would pass on those."""
    if not argument.is_floating_point() or argument.itemsize < 2 or not geometry.is_dense(argument) or argument.any():
        return argument
    return torch.empty_like(argument).normal_(generator=torch.Generator(argument.device).manual_seed(seed))


def _saved(arguments: list[torch.Tensor]) -> tuple[str, Any]:
    """The task's `get_inputs`, and the file that it reads."""
    file = tempfile.NamedTemporaryFile(dir=builds.tensors_folder())  # noqa: SIM115
    arguments = list(itertools.starmap(_telling, enumerate(arguments)))
    return _INPUTS.format(description=stand_in.dumps(arguments, weights_path=file.name), path=file.name), file


_savers = ThreadPoolExecutor(_MOST_AT_ONCE)


class Kernels:
    """A segment's forward. It is PyTorch's own operators until the judge has passed a file, or if it passes none."""

    def __init__(self, task: Task, device: torch.device, settings: Mapping[str, Any]) -> None:
        self.task, self.device, self.on_gpu, self.settings = task, device, device.type == "cuda", settings
        self.in_pytorch: Callable[..., Any] = live_module.load(task.source).Model().forward
        self.emitted: Any = None
        self.direct: Callable[..., Any] | None = None
        self.inputs: tuple[Future[tuple[str, Any]], list[torch.Tensor]] | None = None  # saved, and fake
        self.attempts_left = _MOST_ATTEMPTS
        chosen_by = {name: value for name, value in settings.items() if name != "verbose"}
        self.place = builds.place_for(device, task.source, chosen_by)
        if not settings["archive"] and (build := builds.recall(self.place)):
            self._take(build)

    @property
    def is_new(self) -> bool:
        return self.attempts_left > 0 and self.inputs is None

    def __call__(self, *arguments: torch.Tensor) -> Any:
        if self.emitted is not None:
            try:
                if self.direct is not None:
                    return self.direct(*arguments)
                with live_module.interpreting():
                    return self.emitted.forward(*arguments)
            except ValueError as refusal:
                _warn(str(refusal))
        return self.in_pytorch(*arguments)

    def note(self, arguments: Sequence[torch.Tensor]) -> None:
        """The judge starts from these very values: random ones would not be a forward pass's saved tensors."""
        plain = [argument.detach() for argument in arguments]
        builds.tensors_folder()  # before two threads make one each
        if self.on_gpu:
            torch.cuda.current_stream(self.device).synchronize()
        self.inputs = _savers.submit(_saved, plain), list(map(FakeTensorMode().from_tensor, plain))
        # The step goes on while they are written, unless they may change or their memory may be missed.
        if self.task.overwrites or not self.on_gpu or operator.truediv(*torch.cuda.mem_get_info(self.device)) < _ROOMY:
            wait([self.inputs[0]])

    def judged(self, budget: float) -> builds.Build | str:
        assert self.inputs is not None
        try:
            task = self.task.source + self.inputs[0].result()[0]
        except (OSError, RuntimeError) as error:
            return f"its arguments cannot be saved for the judge: {error}"
        options = {**self.settings, "budget": budget, "dynamic_axes": self.task.free_axes}
        is_untuned = options.pop("trains") and budget < LEAST_TRAINING_BUDGET
        options.update({"repeatable": True, "timing": _TIMING_SECONDS} if is_untuned else {})
        try:
            build = builds.judged("graph", task, self.device, **options)
        except (_core.UserError, _core.InternalError) as error:
            return str(error)
        may_give_way = is_untuned and not torch.are_deterministic_algorithms_enabled()
        return {**build, "plan": {"steps": []}} if may_give_way and _is_slower(build) else build

    def _take(self, build: builds.Build) -> None:
        self.attempts_left, self.inputs = 0, None
        self.file = None if builds.keeps_library(build) else live_module.load(build["source"])
        self.emitted = self.file and self.file.ModelNew()
        self.direct = Shortcuts(self.file, self.emitted) if self.emitted and self.on_gpu else None
        if build["rejected"] or build["all_plans_failed"]:
            warnings.warn(f"Kernelwright: {'; '.join(build['warnings'])}", stacklevel=2)

    def settle(self, outcome: builds.Build | str) -> None:
        """A judge that was short of memory tries again before the next call, when this one's tensors have gone."""
        self.attempts_left -= 1
        if not isinstance(outcome, str) and outcome["status"] == "pass":
            builds.keep(self.place, outcome)
            self._take(outcome)
        elif isinstance(outcome, str) or not self.on_gpu or not self.attempts_left:
            self.attempts_left, self.inputs = 0, None
            _warn(outcome if isinstance(outcome, str) else f"{outcome['status']}: {outcome['message']}")


_known: dict[str, Kernels] = {}


def kernels_for(task: Task, device: torch.device, settings: Mapping[str, Any]) -> Kernels:
    key = builds.digest(device, device.index, task.source, dict(settings))
    if key not in _known:
        _known[key] = Kernels(task, device, settings)
    return _known[key]


def start_workers(device: torch.device) -> None:
    """They get ready while the first call runs."""
    if device.type == "cuda":
        builds.tensors_folder()  # before two threads make one each
        _savers.submit(builds.session_for, device)


def _most_at_once(device: torch.device) -> int:
    """Each judging has two CUDA contexts, even while it waits for memory."""
    room = torch.cuda.mem_get_info(device)[0] // _BYTES_FOR_A_JUDGING if device.type == "cuda" else _MOST_AT_ONCE
    return max(min(_MOST_AT_ONCE, len(os.sched_getaffinity(0)), room), 1)


def build_new() -> None:
    """Of every graph, the segments that have seen their arguments and not yet the judge."""
    build_all([kernels for kernels in _known.values() if kernels.attempts_left == _MOST_ATTEMPTS])


def build_all(candidates: Sequence[Kernels]) -> None:
    """Of those that have seen their arguments. They share one budget."""
    waiting = {kernels: kernels.inputs[1] for kernels in candidates if kernels.inputs is not None}
    if not waiting:
        return
    # The longest go first.
    waiting = dict(sorted(waiting.items(), key=lambda item: -sum(it.nbytes for it in item[1])))
    torch.cuda.empty_cache()
    at_once = _most_at_once(next(iter(waiting)).device)
    rounds = math.ceil(len(waiting) / at_once)
    with ThreadPoolExecutor(at_once) as threads:
        outcomes = list(threads.map(lambda kernels: kernels.judged(kernels.settings["budget"] / rounds), waiting))
    for kernels, outcome in zip(waiting, outcomes, strict=True):
        kernels.settle(outcome)
    live_module.precompile(*((it.file, it.emitted, fakes) for it, fakes in waiting.items() if it.on_gpu and it.emitted))
