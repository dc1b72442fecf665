"""The C modules through which Triton launches kernels. gcc spends half of its time for each on the same two headers."""

import contextlib
import hashlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton import runtime
from triton.backends.nvidia import driver
from triton.runtime.cache import get_cache_manager

from kernelwright.compat.triton import RELEASE

# gcc takes this in place of a launcher's first header, and ignores it if it was built another way.
_NAME = "cuda.h.gch"
_HEADER = "#include <cuda.h>\n#define PY_SSIZE_T_CLEAN\n#include <Python.h>\n"
_ONE_FOR_EACH_KERNEL = RELEASE < (3, 7)  # later releases launch them all through the driver's module


def _cache() -> Any:
    return get_cache_manager(hashlib.sha256(f"{triton.__version__} {sys.version}".encode()).hexdigest())


def precompile_header() -> None:
    if not _ONE_FOR_EACH_KERNEL or _cache().get_file(_NAME):
        return
    Path("launcher.h").write_text(_HEADER)
    folders = [f"-I{folder}" for folder in (*driver.include_dirs, sysconfig.get_path("include"))]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        subprocess.check_call([os.environ.get("CC", "gcc"), "launcher.h", "-O3", "-fPIC", "-o", _NAME, *folders])
        _cache().put(Path(_NAME).read_bytes(), _NAME)


def use_header() -> None:
    if path := _cache().get_file(_NAME):
        driver.include_dirs.insert(0, os.path.dirname(path))


def build_launcher(source: Any) -> None:
    """Caches a kernel's launcher. Triton would run gcc for it after compiling the kernel, which takes about as long."""
    if not _ONE_FOR_EACH_KERNEL:
        return
    scratch = ("global_scratch_size", "global_scratch_align", "profile_scratch_size", "profile_scratch_align")
    plain = SimpleNamespace(launch_cooperative_grid=False, launch_pdl=False, **dict.fromkeys(scratch, 0))
    runtime.driver.active.launcher_cls(source, plain)


def build_launcher_of(kernel: Any) -> None:
    if _ONE_FOR_EACH_KERNEL and torch.cuda.is_available():
        runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


def build_without_gpu() -> None:
    """After `offline.install`. Building a launcher takes the C compiler, and no CUDA context."""
    runtime.driver.active.launcher_cls = driver.CudaLauncher
