"""Runs an operator: by a template on Hopper, and otherwise by compiling its definition."""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelwright import _core, gpus, live_module
from kernelwright.compat.torch.modes import no_autocast, with_autograd_keys
from kernelwright.compat.torch.trees import tree_map
from kernelwright.cuda_launch import CudaKernel

ELEMENTS = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "float"}


def require(holds: Any, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def require_one_device(name: str, *tensors: Tensor | None) -> None:
    devices = {str(tensor.device) for tensor in tensors if tensor is not None}
    require(len(devices) == 1, f"{name}: the tensors are on several devices: {', '.join(sorted(devices))}")


@functools.cache
def hopper_cores(device: torch.device) -> int:
    """0 for any other device."""
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    return torch.cuda.get_device_properties(device).multi_processor_count if is_hopper else 0


@functools.cache
def _kernel(name: str, threads: int, shared_bytes: int, source: str) -> CudaKernel:
    return CudaKernel(name, threads, shared_bytes, _core.cuda_headers(source), source)


def kernel_of(launch: _core.CudaLaunch) -> CudaKernel:
    return _kernel(launch.name, launch.threads, launch.shared_bytes, launch.source)


def prepared(launch: _core.CudaLaunch) -> tuple[Callable[..., None], int]:
    """The kernel with its grid, and the rows of its second operand's tiles."""
    return functools.partial(kernel_of(launch), launch.blocks), launch.tile_rows


@functools.lru_cache(4096)
def planned(launches: Callable[..., list[_core.CudaLaunch]], *problem: Any) -> tuple[Callable[..., None], int]:
    return prepared(launches(*problem)[0])


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(tensor.get_device())


class _Defined(torch.nn.Module):
    def __init__(self, definition: Callable[..., Any]) -> None:
        super().__init__()
        self.definition = definition

    def forward(self, *arguments: Any) -> Any:
        return self.definition(*arguments)


def _emit(definition: Callable[..., Any], signature: tuple[Any, ...], device: torch.device) -> str:
    from kernelwright.capture import capture_module

    arguments = [torch.empty(it[0], dtype=it[1], device="meta") if isinstance(it, tuple) else it for it in signature]
    tensors = [place for place, it in enumerate(signature) if isinstance(it, tuple)]

    def of_tensors(*given: Tensor) -> Any:
        results = definition(*{**dict(enumerate(arguments)), **dict(zip(tensors, given, strict=True))}.values())
        return tree_map(Tensor.contiguous, results)

    capture = capture_module(_Defined(of_tensors), [arguments[place] for place in tensors])
    capture.update(preamble="\nModel = torch.nn.Module\n", base_class="Model", guards=[], built_for=[], checks=[])
    return str(_core.compile_capture(json.dumps(capture), gpus.chip_of(device), {}, {})["source"])


@functools.lru_cache(256)
def _compiled(definition: Callable[..., Any], signature: tuple[Any, ...], device: torch.device) -> Callable[..., Any]:
    with with_autograd_keys():
        source = _emit(definition, signature, device)
    return live_module.load(source).ModelNew().forward


def in_triton(definition: Callable[..., Any], *arguments: Any) -> Any:
    """Compiles once for each set of shapes. CPU tensors run in Triton's interpreter."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    signature = tuple((it.shape, it.dtype) if isinstance(it, Tensor) else it for it in arguments)
    on_gpu = tensors[0].is_cuda
    capability = torch.cuda.get_device_capability(tensors[0].device) if on_gpu else (9, 0)
    uses_fp8 = "fp8" in definition.__name__
    require(capability >= (8, 9) or not uses_fp8, "FP8 needs a GPU of compute capability 8.9 or later")
    with (
        torch.no_grad(),
        no_autocast(),
        contextlib.nullcontext() if on_gpu else live_module.interpreting(),
    ):
        return _compiled(definition, signature, tensors[0].device)(*tensors)
