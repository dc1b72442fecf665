"""Finds out what this machine has."""

import importlib.metadata
import importlib.util
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch
import triton

from kernelwright.compat.triton import launchers, startup
from kernelwright.worker import ascend_python
from kernelwright.worker.process import confinement


def _ascend() -> dict[str, Any]:
    if not os.environ.get("KERNELWRIGHT_ASCEND_PYTHON"):
        return {}
    try:
        return dict(ascend_python.probe())
    except (OSError, RuntimeError) as error:
        return {"failure": str(error)}


def probe() -> dict[str, Any]:
    found = {
        "gpu": "",
        "gpu_id": "",
        "capability": 0,
        "memory_bytes": 0,
        "free_bytes": 0,
        "l2_bytes": 0,
        "memory_bytes_per_s": 0,
        "driver": "",
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "cuda": torch.version.cuda or "",
        "ascend": _ascend(),
        "sandbox_gaps": confinement.gaps,
        "jax": importlib.metadata.version("jax") if importlib.util.find_spec("jax") else "",
        "jax_has_cuda": any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)),
    }
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        free, total = torch.cuda.mem_get_info()
        found.update(
            gpu=torch.cuda.get_device_name(), capability=10 * major + minor, memory_bytes=total, free_bytes=free
        )
        device = torch.cuda.get_device_properties()
        found.update(
            gpu_id=str(device.uuid),
            l2_bytes=device.L2_cache_size,
            memory_bytes_per_s=device.memory_clock_rate * device.memory_bus_width * 250,
        )
        module = Path("/proc/driver/nvidia/version")
        if module.exists() and (version := re.search(r"\d+\.\d+[.\d]*", module.read_text())):
            found["driver"] = version[0]
        startup.start_driver()  # for all workers
        launchers.precompile_header()
    return found
