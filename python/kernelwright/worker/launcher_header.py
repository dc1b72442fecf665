"""Triton runs gcc for each kernel's launcher, and half of that time goes on the same two headers."""

import contextlib
import hashlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import triton
from triton.backends.nvidia import driver
from triton.runtime.cache import get_cache_manager

# gcc takes this in place of a launcher's first header, and ignores it if it was built another way.
_NAME = "cuda.h.gch"
_HEADER = "#include <cuda.h>\n#define PY_SSIZE_T_CLEAN\n#include <Python.h>\n"


def _cache() -> Any:
    return get_cache_manager(hashlib.sha256(f"{triton.__version__} {sys.version}".encode()).hexdigest())


def precompile() -> None:
    if _cache().get_file(_NAME):
        return
    Path("launcher.h").write_text(_HEADER)
    folders = [f"-I{folder}" for folder in (*driver.include_dirs, sysconfig.get_path("include"))]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        subprocess.check_call([os.environ.get("CC", "gcc"), "launcher.h", "-O3", "-fPIC", "-o", _NAME, *folders])
        _cache().put(Path(_NAME).read_bytes(), _NAME)


def use() -> None:
    if path := _cache().get_file(_NAME):
        driver.include_dirs.insert(0, os.path.dirname(path))
