"""PyTorch's own view of NVIDIA's GPUs."""

import torch


def pretend_default_stream() -> None:
    """Without a GPU, for code that asks for the current stream's handle in the quickest way."""
    torch._C._cuda_getCurrentRawStream = lambda device: 0
