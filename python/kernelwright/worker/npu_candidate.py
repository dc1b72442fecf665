"""The candidate's worker on a machine with an NPU. To `candidate`, the model on the NPU looks like one on the host."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from kernelwright.compat.torch.modes import no_dispatch_modes
from kernelwright.worker import candidate
from kernelwright.worker.ascend_python import Runner
from kernelwright.worker.tensors import layouts

_own = SimpleNamespace(is_watched=False, replays=False, last={"kernels": []})


def __getattr__(handler: str) -> Any:
    return getattr(candidate, handler)


class ModelOnNpu(torch.nn.Module):
    """Mirrors the state of the runner's model, which is built from the task's own arguments."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()
        self.state, parameters = _own.runner.ask("build")
        self.state.update({name: torch.nn.Parameter(self.state[name], False) for name in parameters})

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[Any]:
        return (item for item in self.state.items() if isinstance(item[1], torch.nn.Parameter))

    def named_buffers(self, *_: Any, **__: Any) -> Iterator[Any]:
        return (item for item in self.state.items() if not isinstance(item[1], torch.nn.Parameter))

    def forward(self, *arguments: Any) -> Any:
        with no_dispatch_modes():
            seed = torch.initial_seed()
            request = {"arguments": arguments, "state": self.state, "seed": seed}
            reply = _own.runner.ask("call", **request, is_watched=_own.is_watched, replays=_own.replays)
            for ours, now in zip(*map(layouts.storages_in, (arguments, reply["arguments"])), strict=True):
                ours.copy_(now)
            for name, tensor in self.state.items():
                tensor.copy_(reply["state"][name])
        _own.last = reply
        return reply["result"]


def load(task: dict[str, Any], text: str, name: str) -> dict[str, int]:
    _own.runner = Runner()
    _own.runner.ask("load", task=task, text=text, name=name)
    return candidate.load(task, f"from {__name__} import ModelOnNpu as ModelNew", name)


def run(seed: int, replay: bool, **_: Any) -> dict[str, Any]:
    _own.is_watched, _own.replays = True, replay
    found = candidate.run(seed, replay=False)
    _own.is_watched = _own.replays = False
    return {**found, "operators": _own.last["operators"], "replay_gaps": [0.0] * _own.last["survives"]}


def triton_kernels(listings: bool) -> list[dict[str, Any]]:
    return [{**kernel, "grid": [], "argument_bytes": 0, "settings": {}} for kernel in _own.last["kernels"]]


def finish_profile() -> str | None:
    summary: str | None = _own.runner.finish()
    return summary
