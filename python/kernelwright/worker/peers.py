"""Other ways to run the reference: torch.compile, with and without CUDA graphs, and with cuDNN's search."""

import contextlib
import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch._inductor import codecache

from kernelwright.worker import calls, channel, layouts, sizing
from kernelwright.worker.exchange import spec_of, tensor_at
from kernelwright.worker.expectation import twin_of
from kernelwright.worker.task import Task

_HOLLOW_FROM_BYTES = 1 << 20
_CALLS_TO_A_REPLAY = 3  # one compiles and warms up, and one records

# The fork server pays for these once.
for _part in ("compile_fx", "codegen.triton", "codegen.cuda_combined_scheduling", "fx_passes.joint_graph", "kernel"):
    importlib.import_module(f"torch._inductor.{_part}")
codecache.torch_key()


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
        code = torch._TorchCompileInductorWrapper(None, None, False)(graph, examples)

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
            for name, parameter in module._parameters.items():
                if parameter is not None:
                    module._parameters[name] = torch.nn.Parameter(self._hollowed(parameter), parameter.requires_grad)
            for name, buffer in module._buffers.items():
                if buffer is not None:
                    module._buffers[name] = self._hollowed(buffer)
        # Only a whole graph is sure not to run anything on the hollow tensors.
        compiled = torch.compile(model, backend=self._inductor, fullgraph=True, dynamic=False)
        with contextlib.suppress(_Compiled):
            storages = [self._hollowed(storage) for storage in layouts.storages_in(fakes)]
            compiled(*calls.with_tensors(fakes, layouts.tensors_on(storages, layouts.views_in(fakes))))
        self._hollow, self._compiled = model, compiled

    def _model(self, kind: str, reference: torch.nn.Module, arguments: tuple[Any, ...]) -> Callable[..., Any]:
        twin = twin_of(reference)
        if kind == "eager":
            return twin
        if kind == "reduce_overhead":
            graphed = torch.compile(twin, dynamic=False, mode="reduce-overhead")
            with channel.gpu_released():
                for _ in range(_CALLS_TO_A_REPLAY):
                    graphed(*arguments)
            return graphed
        if self._hollow is None:
            torch._dynamo.reset()
            compiled = torch.compile(twin, dynamic=False)
            with channel.gpu_released():
                compiled(*arguments)
            return compiled
        for hollow, real in zip(self._hollow.modules(), twin.modules(), strict=True):
            hollow._parameters.update(real._parameters)
            hollow._buffers.update(real._buffers)
        return self._compiled

    def time_round(self, name: str, reference: torch.nn.Module, arguments: list[tuple[Any, ...]]) -> list[float]:
        kind, option, _ = name.partition("_cudnn_benchmark")
        if kind not in self._models:
            self._models[kind] = self._model(kind, reference, arguments[0])

        def timed() -> list[float]:
            calls.settle()  # a new thread has no CUDA context until PyTorch gives it one
            torch.backends.cudnn.benchmark = bool(option)
            try:
                with torch.no_grad():
                    return calls.time_round(self._models[kind], arguments, None, lambda slot, result: None)
            finally:
                torch.backends.cudnn.benchmark = False

        return self._searching.submit(timed).result() if option else timed()
