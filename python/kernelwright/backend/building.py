"""Gets a judged file for each distinct segment: from this process, from disk, or from the workers, many at once."""

import math
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from kernelwright import _core, builds, live_module, stand_in
from kernelwright.backend.tasks import Task
from kernelwright.compat.torch.fakes import FakeTensorMode

_MOST_AT_ONCE = 8
_MOST_ATTEMPTS = 2
_INPUTS = """

def get_inputs():
    from kernelwright.stand_in import loads

    return loads({description!r}, {path!r})
"""


def _warn(reason: str) -> None:
    warnings.warn(f"Kernelwright leaves part of a graph to PyTorch: {reason}", stacklevel=2)


class Kernels:
    """A segment's forward. It is PyTorch's own operators until the judge has passed a file, or if it passes none."""

    def __init__(self, task: Task, device: torch.device, settings: Mapping[str, Any]) -> None:
        self.task, self.device, self.on_gpu, self.settings = task, device, device.type == "cuda", settings
        self.in_pytorch: Callable[..., Any] = live_module.load(task.source).Model().forward
        self.emitted: Any = None
        self.inputs: tuple[str, Any, list[torch.Tensor]] | None = None  # the task's text, their file, and fake ones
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
                if self.on_gpu:
                    return self.emitted.forward(*arguments)
                with live_module.interpreting():
                    return self.emitted.forward(*arguments)
            except ValueError as refusal:
                _warn(str(refusal))
        return self.in_pytorch(*arguments)

    def note(self, arguments: Sequence[torch.Tensor]) -> None:
        """The judge starts from these very values: random ones would not be a forward pass's saved tensors."""
        plain = [argument.detach() for argument in arguments]
        try:
            file = tempfile.NamedTemporaryFile(dir=builds.tensors_folder())  # noqa: SIM115
            text = _INPUTS.format(description=stand_in.dumps(plain, weights_path=file.name), path=file.name)
        except (OSError, RuntimeError) as error:
            self.attempts_left = 0
            return _warn(f"its arguments cannot be saved for the judge: {error}")
        self.inputs = self.task.source + text, file, list(map(FakeTensorMode().from_tensor, plain))

    def judged(self, budget: float) -> builds.Build | str:
        assert self.inputs is not None
        options = {**self.settings, "budget": budget, "dynamic_axes": self.task.free_axes}
        try:
            return builds.judged("graph", self.inputs[0], self.device, **options)
        except (_core.UserError, _core.InternalError) as error:
            return str(error)

    def _take(self, build: builds.Build) -> None:
        self.attempts_left, self.inputs = 0, None
        self.file = None if builds.keeps_library(build) else live_module.load(build["source"])
        self.emitted = self.file and self.file.ModelNew()
        if build["rejected"]:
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


def build_new() -> None:
    """Of every graph, the segments that have seen their arguments and not yet the judge."""
    build_all([kernels for kernels in _known.values() if kernels.attempts_left == _MOST_ATTEMPTS])


def build_all(candidates: Sequence[Kernels]) -> None:
    """Of those that have seen their arguments. They share one budget."""
    waiting = {kernels: kernels.inputs[2] for kernels in candidates if kernels.inputs is not None}
    if not waiting:
        return
    torch.cuda.empty_cache()
    at_once = min(_MOST_AT_ONCE, len(os.sched_getaffinity(0)))
    rounds = math.ceil(len(waiting) / at_once)
    with ThreadPoolExecutor(at_once) as threads:
        outcomes = list(threads.map(lambda kernels: kernels.judged(kernels.settings["budget"] / rounds), waiting))
    for kernels, outcome in zip(waiting, outcomes, strict=True):
        kernels.settle(outcome)
    live_module.precompile(*((it.file, it.emitted, fakes) for it, fakes in waiting.items() if it.on_gpu and it.emitted))
