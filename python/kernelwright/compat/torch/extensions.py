"""How PyTorch builds users' CUDA C++."""

import functools
import importlib
import inspect
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.cuda._utils

logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # without a GPU, importing it warns
_extension: Any = importlib.import_module("torch.utils.cpp_extension")

include_paths = _extension.include_paths


class Build(NamedTuple):
    name: str
    sources: list[str]
    flags: list[str]  # the user's, for both compilers
    run: Callable[[], Any]


def nvcc() -> str | None:
    return os.path.join(_extension.CUDA_HOME, "bin", "nvcc") if _extension.CUDA_HOME else None


def around_builds(wrapper: Callable[[Build], Any]) -> None:
    """From now on, `load` and `load_inline` give what `wrapper` does."""
    inner = _extension._jit_compile

    @functools.wraps(inner)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(inner).bind(*args, **kwargs).arguments
        flags = [*(given["extra_cflags"] or []), *(given["extra_cuda_cflags"] or [])]
        flags += [f"-I{folder}" for folder in given["extra_include_paths"] or []]
        return wrapper(Build(given["name"], given["sources"], flags, functools.partial(inner, *args, **kwargs)))

    _extension._jit_compile = wrapped


def decorate_nvrtc(decorator: Callable[[Any], Any]) -> None:
    """The compilation behind `torch.cuda._compile_kernel`."""
    torch.cuda._utils._nvrtc_compile = decorator(torch.cuda._utils._nvrtc_compile)
