"""What the compiler and the workers need to know of one of this process's GPUs."""

import functools
import os
from typing import Any

import torch

from kernelwright import _core


def limits_of(device: torch.device | None = None) -> dict[str, Any]:
    """As `_core.Chip` takes them. Without a device, the current one's."""
    found: Any = torch.cuda.get_device_properties(device)
    return {
        "name": found.name,
        "capability": 10 * found.major + found.minor,
        "cores": found.multi_processor_count,
        "shared_bytes_per_block": found.shared_memory_per_block_optin,
        "l2_bytes": found.L2_cache_size,
        "memory_bytes_per_s": found.memory_clock_rate * found.memory_bus_width * 250,  # kHz, bits, twice a cycle
    }


@functools.cache
def chip_of(device: torch.device) -> _core.Chip:
    """Kernels for the CPU, where they are interpreted, are an H100's."""
    return _core.Chip(**limits_of(device)) if device.type == "cuda" else _core.Chip("h100")


def visible_name(device: torch.device) -> str:
    """What CUDA_VISIBLE_DEVICES must be for another process to see this GPU alone. Empty for the CPU."""
    if device.type != "cuda":
        return ""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[device.index].strip() if visible else str(device.index)
