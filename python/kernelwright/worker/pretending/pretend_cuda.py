"""Without a GPU, lets users' code believe that its CPU tensors are on one. PyTorch's own code still sees the truth."""

import contextlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from kernelwright.compat.triton.interpreter_ops import Unsupported
from kernelwright.worker.loading import sources
from kernelwright.worker.loading.task import OnDevice


def _for_users(real: Callable[..., Any], pretended: Callable[..., Any]) -> Callable[..., Any]:
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (pretended if sources.is_users(sys._getframe(1).f_code.co_filename) else real)(*args, **kwargs)

    return choose


class _Queue(contextlib.nullcontext[None]):
    """A stream, an event or a device scope: on the CPU all work is done at once, in order."""

    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def _nothing(self, *_: Any, **__: Any) -> "_Queue":
        return self

    synchronize = wait_stream = wait_event = record_event = record = wait = query = _nothing


class _RefusedGraph:
    """A class, since libraries name `CUDAGraph` in annotations that they evaluate on import."""

    def __init__(self, *_: Any, **__: Any) -> None:
        raise Unsupported("CUDA graphs need a GPU")


def install(capability: int = 90, cores: int = 132, name: str = "interpreter", **more: int) -> None:
    properties = SimpleNamespace(
        name=name,
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=cores,
        total_memory=80 << 30,
        **more,
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": properties.name,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_properties": properties,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "set_device": None,
        "synchronize": None,
        "current_stream": _Queue(),
        "default_stream": _Queue(),
        "stream": _Queue(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _for_users(getattr(torch.cuda, name), lambda *_, answer=answer, **__: answer))
    for name in ("Stream", "Event", "device", "device_of"):
        setattr(torch.cuda, name, _Queue)
    for name in ("CUDAGraph", "graph", "make_graphed_callables"):
        setattr(torch.cuda, name, _RefusedGraph)
    for name, value in (("is_cuda", True), ("is_cpu", False), ("device", torch.device("cuda", 0))):
        real = getattr(torch.Tensor, name).__get__
        setattr(torch.Tensor, name, property(_for_users(real, lambda _, value=value: value)))
    start_autocast = torch.autocast.__init__

    def autocast_here(scope: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        start_autocast(scope, "cpu", dtype or (torch.float16 if device_type == "cuda" else None), *args, **kwargs)

    setattr(torch.autocast, "__init__", autocast_here)  # noqa: B010
    backward = torch.autograd.function.BackwardCFunction.apply

    def backward_here(*args: Any) -> Any:
        with OnDevice("cpu"):  # autograd runs outside the modes of its caller
            return backward(*args)

    setattr(torch.autograd.function.BackwardCFunction, "apply", backward_here)  # noqa: B010
    OnDevice("cpu").__enter__()
