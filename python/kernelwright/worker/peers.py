"""Other ways to run the reference: torch.compile, with and without CUDA graphs, and with cuDNN's search."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from kernelwright.compat.torch import inductor
from kernelwright.compat.torch.modules import buffers_of, parameters_of
from kernelwright.worker.answers.expectation import twin_of
from kernelwright.worker.calling import calls, sizing
from kernelwright.worker.calling.counters import Counters
from kernelwright.worker.calling.exchange import Exchange, spec_of, tensor_at
from kernelwright.worker.loading.task import Task
from kernelwright.worker.process import channel
from kernelwright.worker.tensors import layouts

_HOLLOW_FROM_BYTES = 1 << 20
_CALLS_TO_A_REPLAY = 3  # one compiles and warms up, and one records


class _Compiled(Exception):
    """Stops a call once its code exists, before any of it runs."""


class Peers:
    """Compiles on construction, on tensors that have no memory behind them: the GPU's is needed by others meanwhile."""

    def __init__(self, task: Task, device: str) -> None:
        self._device = device
        self._anchor = torch.zeros(1024, device=device)
        self._searching = ThreadPoolExecutor(1)  # cuDNN's chosen algorithms are remembered by thread
        self._models: dict[str, Callable[..., Any]] = {}
        self._hollow: torch.nn.Module | None = None
        self._rehearsing = True
        with contextlib.suppress(Exception):
            self._rehearse(task)
        self._rehearsing = False

    def _hollowed(self, tensor: torch.Tensor) -> torch.Tensor:
        strides = torch.empty_like(tensor, device="meta").stride()
        size = tensor.numel() * tensor.element_size()
        if size < _HOLLOW_FROM_BYTES:
            return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=self._device).zero_()
        return tensor_at(self._anchor.data_ptr(), size, self._device, {**spec_of("", tensor), "strides": strides})

    def _inductor(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        code = inductor.compile_graph(graph, examples)

        def run(*values: Any) -> Any:
            if self._rehearsing:
                raise _Compiled
            return code(*values)

        return run

    def _rehearse(self, task: Task) -> None:
        with sizing.fake_mode():
            model, fakes = task.build_model(self._device), task.draw_inputs(self._device)
        for module in model.modules():
            if any(isinstance(value, torch.Tensor) for value in vars(module).values()):
                return
            for name, parameter in parameters_of(module).items():
                if parameter is not None:
                    parameters_of(module)[name] = torch.nn.Parameter(self._hollowed(parameter), parameter.requires_grad)
            for name, buffer in buffers_of(module).items():
                if buffer is not None:
                    buffers_of(module)[name] = self._hollowed(buffer)
        # Only a whole graph is sure not to run anything on the hollow tensors.
        compiled = torch.compile(model, backend=self._inductor, fullgraph=True, dynamic=False)
        with contextlib.suppress(_Compiled):
            storages = [self._hollowed(storage) for storage in layouts.storages_in(fakes)]
            compiled(*calls.with_tensors(fakes, layouts.tensors_on(storages, layouts.views_in(fakes))))
        self._hollow, self._compiled = model, compiled

    def _model(self, kind: str, twin: torch.nn.Module, arguments: tuple[Any, ...], counters: Counters) -> Any:
        if kind == "eager":
            return twin
        if kind == "reduce_overhead":
            graphed = torch.compile(twin, dynamic=False, mode="reduce-overhead")
            with channel.gpu_released():
                for _ in range(_CALLS_TO_A_REPLAY):
                    graphed(*arguments)
                    counters.rewind()
            return graphed
        if self._hollow is None:
            torch.compiler.reset()
            compiled = torch.compile(twin, dynamic=False)
            with channel.gpu_released():
                compiled(*arguments)
                counters.rewind()
            return compiled
        for hollow, real in zip(self._hollow.modules(), twin.modules(), strict=True):
            parameters_of(hollow).update(parameters_of(real))
            buffers_of(hollow).update(buffers_of(real))
        return self._compiled

    def time_round(
        self, name: str, reference: torch.nn.Module, arguments: list[tuple[Any, ...]], exchange: Exchange
    ) -> list[float]:
        kind, option, _ = name.partition("_cudnn_benchmark")
        updated = exchange.layout["updated"]
        if kind not in self._models:
            twin = twin_of(reference)
            counters = calls.counters_of(twin, updated, exchange, arguments[0])
            self._models[kind] = self._model(kind, twin, arguments[0], counters)
        model = self._models[kind]

        def timed() -> list[float]:
            calls.settle()  # a new thread has no CUDA context until PyTorch gives it one
            torch.backends.cudnn.benchmark = bool(option)
            try:
                with torch.no_grad():
                    counters = calls.counters_of(model, updated, exchange)
                    return calls.time_round(model, arguments, None, lambda slot, result: None, counters)
            finally:
                torch.backends.cudnn.benchmark = False

        return self._searching.submit(timed).result() if option else timed()
