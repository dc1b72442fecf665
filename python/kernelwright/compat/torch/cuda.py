"""PyTorch's own view of NVIDIA's GPUs."""

import os

import torch


def raw_stream(device: int) -> int:
    """The handle of its current stream, in a tenth of the time that `current_stream` takes."""
    return torch._C._cuda_getCurrentRawStream(device)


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
