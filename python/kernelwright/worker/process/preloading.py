"""Imports a module's packages in the fork server. Each worker would take as long over transformers as over its work."""

import contextlib
import ctypes
import gc
import importlib
import os
import sys
import threading

import torch

_NOT_INITIALISED = 3  # CUDA's error


def _can_fork() -> bool:
    with contextlib.suppress(OSError):
        if ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALISED:
            return False
    return threading.active_count() == 1 and not torch.cuda.is_initialized()


def preload(names: list[str]) -> None:
    """An import that starts CUDA or a thread cannot be undone. So a child tries, and if it can fork, takes over."""
    if all(name in sys.modules for name in names):
        return
    verdict, childs_end = os.pipe()
    if (child := os.fork()) == 0:
        with contextlib.suppress(BaseException):
            for name in names:
                importlib.import_module(name)
            if _can_fork():
                gc.freeze()
                os.write(childs_end, b"+")
                os.close(childs_end)
                os.close(verdict)
                return
        os._exit(0)
    os.close(childs_end)
    has_taken_over = os.read(verdict, 1)
    os.close(verdict)
    if has_taken_over:
        os._exit(0)
    os.waitpid(child, 0)
