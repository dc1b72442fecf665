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

from kernelwright import gpus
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


def _driver() -> str:
    module = Path("/proc/driver/nvidia/version")
    version = re.search(r"\d+\.\d+[.\d]*", module.read_text()) if module.exists() else None
    return version[0] if version else ""


def _gpu() -> dict[str, Any]:
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return {"driver": _driver(), "gpu_failure": str(error)}
    free, total = torch.cuda.mem_get_info()
    startup.start_driver()  # for all workers
    launchers.precompile_header()
    return {
        "driver": _driver(),
        "gpu": gpus.limits_of(),
        "gpu_id": str(torch.cuda.get_device_properties().uuid),
        "memory_bytes": total,
        "free_bytes": free,
    }


def probe() -> dict[str, Any]:
    found = {
        "gpu": {},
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
    return {**found, **_gpu()} if torch.cuda.is_available() else found
