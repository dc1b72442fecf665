"""Tensors that `forward` writes out as numbers, and numbers that the module holds on the host."""

import functools
import json
from typing import Any

import torch


@functools.cache
def kept_constant(values: str, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(json.loads(values), dtype=dtype, device=device)


def constant(values: str, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Sent to the device once. What a dispatch mode makes may be no real tensor, and is not kept."""
    make = kept_constant.__wrapped__ if torch._C._len_torch_dispatch_stack() else kept_constant
    return make(values, dtype, device)


NUMBERS: dict[Any, torch.Tensor] = {}


def number_on(device: torch.device, number: torch.Tensor) -> torch.Tensor:
    """A copy from the host waits for the device, so the first few values are kept there."""
    if not number.is_cpu or number.dim() or device.type == "cpu" or torch._C._len_torch_dispatch_stack():
        return number.to(device)
    if (kept := NUMBERS.get(key := (repr(number.item()), number.dtype, device))) is None:
        with torch.inference_mode(False):
            kept = number.detach().to(device)
        if len(NUMBERS) < 64:
            NUMBERS[key] = kept
    return kept
