"""Launches a whole forward as one CUDA graph."""

import _thread
import weakref
from collections.abc import Callable
from typing import Any

import torch

from kernelwright.host.watching import MODULE_WATCHES, ModuleWatch, watched


class GraphReplay:
    """One module's CUDA graph. It is recorded again whenever the module changes or a weight moves in memory."""

    def __init__(self) -> None:
        self.lock = _thread.allocate_lock()
        self.watch: ModuleWatch | None = None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.weights: list[torch.Tensor] = []
        self.addresses: list[int] = []
        self.layouts: list[Any] = []

    def current_layouts(self) -> list[Any]:
        return [(weight.dtype, weight.shape, weight.stride()) for weight in self.weights]

    def record(self, launch: Callable[..., Any], module: Any, arguments: list[torch.Tensor]) -> None:
        self.stream = torch.cuda.current_stream(arguments[0].device)
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(self.stream.device):
            self.arguments = [torch.empty_like(it, memory_format=torch.contiguous_format) for it in arguments]
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self.results = launch(module, *self.arguments)
        self.graph = graph

    def run(self, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        assert self.graph is not None
        stream = torch.cuda.current_stream(arguments[0].device)
        if stream != self.stream:
            stream.wait_stream(self.stream)
            self.stream = stream
        for own, given in zip(self.arguments, arguments, strict=True):
            own.copy_(given)
        self.graph.replay()
        return [result.clone() for result in self.results]

    def __call__(self, launch: Callable[..., Any], module: Any, arguments: list[torch.Tensor], built_for: Any) -> Any:
        is_in_place = self.addresses == list(map(torch.Tensor.data_ptr, self.weights))
        early = self.run(arguments) if built_for is not None and is_in_place and self.graph is not None else None
        watch = MODULE_WATCHES[module] if built_for is None else watched(module, built_for)
        if watch is not self.watch or not is_in_place or self.layouts != self.current_layouts():
            self.watch = self.graph = None
            results = launch(module, *arguments)  # also compiles the kernels, which a recording cannot
            self.watch, self.weights = watch, list(watch.tensors.values())
            self.addresses, self.layouts = list(map(torch.Tensor.data_ptr, self.weights)), self.current_layouts()
            return results
        if self.graph is None:
            self.record(launch, module, arguments)
        return self.run(arguments) if early is None else early


GRAPH_REPLAYS: "weakref.WeakKeyDictionary[Any, GraphReplay]" = weakref.WeakKeyDictionary()


def replayed(launch: Callable[..., Any], module: Any, arguments: list[torch.Tensor], built_for: Any) -> Any:
    """Does `launch` with one launch, from the second call on. The results are copies, and the caller's own.

    A graph that changes nothing starts at once, and the module is checked against `built_for` while it runs. For any
    other the caller has checked it, and gives None.
    """
    if arguments[0].get_device() < 0 or torch.cuda.is_current_stream_capturing():
        return launched(launch, module, arguments, built_for)
    replay = GRAPH_REPLAYS.get(module) or GRAPH_REPLAYS.setdefault(module, GraphReplay())
    with replay.lock:
        return replay(launch, module, arguments, built_for)


def launched(launch: Callable[..., Any], module: Any, arguments: list[torch.Tensor], built_for: Any) -> Any:
    """As `replayed`, without a graph."""
    if built_for is not None:
        watched(module, built_for)
    return launch(module, *arguments)
