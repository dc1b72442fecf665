"""Tensors that `forward` writes out as numbers."""

import functools
import json

import torch


@functools.cache
def kept_constant(values: str, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(json.loads(values), dtype=dtype, device=device)


def constant(values: str, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Sent to the device once. What a dispatch mode makes may be no real tensor, and is not kept."""
    make = kept_constant.__wrapped__ if torch._C._len_torch_dispatch_stack() else kept_constant
    return make(values, dtype, device)
