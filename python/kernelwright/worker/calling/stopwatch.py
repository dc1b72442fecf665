"""The native stopwatch, with a buffer large enough to flush this GPU's L2."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kernelwright.worker._native import Stopwatch


@functools.cache
def _flush_buffer() -> torch.Tensor:
    return torch.empty(3 * torch.cuda.get_device_properties().L2_cache_size, dtype=torch.uint8, device="cuda")


@functools.cache
def stopwatch() -> Stopwatch:
    return Stopwatch(_flush_buffer().data_ptr(), _flush_buffer().nbytes)


def device_ms(call: Callable[[], Any], repeats: int, reset: Callable[[], Any] = lambda: None) -> list[float]:
    """Device-only times of `call`, each from a cold L2 and followed by `reset`."""
    return stopwatch().device_ms(call, repeats, reset)
