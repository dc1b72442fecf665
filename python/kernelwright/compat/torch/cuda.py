"""PyTorch's own view of NVIDIA's GPUs."""

import contextlib
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch


def raw_stream(device: int) -> int:
    """The handle of its current stream, in a tenth of the time that `current_stream` takes."""
    return torch._C._cuda_getCurrentRawStream(device)


def after(earlier: torch.cuda.Stream | None, device: torch.device) -> torch.cuda.Stream:
    """The current stream, which now follows what `earlier` has been given."""
    if earlier is not None and raw_stream(device.index) == earlier.cuda_stream:
        return earlier
    current = torch.cuda.current_stream(device)
    if earlier is not None:
        current.wait_stream(earlier)
    return current


def new_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch's own come from a pool of 32, and all who get one share its workspace for cuBLAS."""
    from cuda.bindings import driver

    from kernelwright.cuda_launch import cuda_result

    cuda_result(driver.cuCtxPushCurrent(cuda_result(driver.cuDevicePrimaryCtxRetain(device.index))))
    made = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    driver.cuCtxPopCurrent()
    return torch.cuda.ExternalStream(int(cuda_result(made)), device)


def has_own_allocator() -> bool:
    """Under CUDA's, a graph's memory is there only while it runs."""
    return torch.cuda.get_allocator_backend() == "native"


@contextlib.contextmanager
def capturing(pool: Any, side: torch.cuda.Stream) -> Iterator[torch.cuda.CUDAGraph]:
    """Inside, this thread's work goes into the graph. Beginning resets the generator's state on the device."""
    graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(side.device)
    side.wait_stream(current)
    with torch.cuda.stream(side):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            _end_capture(graph, pool, side.device.index)
    current.wait_stream(side)


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any, device: int) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # The allocator and the generator still take the capture to be going on. Only another ends that for the latter.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device, pool)
        (other := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=torch.device("cuda", device))
        other.capture_end()
        raise


def launch_functions() -> SimpleNamespace:
    """The quickest ways to what a launch needs."""
    return SimpleNamespace(
        allocate=torch._C._dynamo.guards._empty_strided_cuda,  # type: ignore[attr-defined]
        address_of=torch.Tensor.data_ptr,
        current_device=torch._C._cuda_getDevice,
        current_stream=torch._C._cuda_getCurrentRawStream,
    )


def pretend_default_stream() -> None:
    """Without a GPU, for code that asks for the current stream's handle in the quickest way."""
    torch._C._cuda_getCurrentRawStream = lambda device: 0


def count_gpus_without_starting_cuda() -> None:
    """From now on, under PYTORCH_NVML_BASED_CUDA_CHECK, this process may ask for the count and still fork.

    Where NVML cannot tell, as for a MIG instance, PyTorch would ask CUDA. So a child asks it, once.
    """
    if torch.cuda._device_count_nvml() >= 0:
        return
    if (child := os.fork()) == 0:
        count = 0
        try:
            count = torch.cuda.device_count()
        finally:
            os._exit(count)
    count = max(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), 0)
    vars(torch.cuda).update(_device_count_nvml=lambda: count)
