"""What a `@triton.jit` function holds, and how its launches are intercepted."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, KernelInterface

__all__ = [
    "JITFunction",
    "KernelInterface",
    "around_launches",
    "around_trials",
    "compiled_variants",
    "forget_line",
    "is_tuned",
    "line_of",
]


def line_of(kernel: Any) -> int:
    """That of its `def`, below the decorators."""
    decorators = re.split(r"(?m)^\s*def ", "".join(kernel.raw_src))[0]
    return int(kernel.fn.__code__.co_firstlineno) + len(decorators.splitlines())


def forget_line(kernel: Any) -> None:
    """Triton's cache key holds a kernel's line. Without it, one compilation serves every file that has the kernel."""
    kernel.starting_line_number = kernel.def_file_line_number = 1  # the second is from Triton 3.8


def is_tuned(kernel: Any) -> bool:
    """Under any number of `triton.heuristics`."""
    return isinstance(kernel, Autotuner) or (isinstance(kernel, Heuristics) and is_tuned(kernel.fn))


def compiled_variants(kernel: Any) -> list[Any]:
    return [
        compiled for cache, *_ in kernel.device_caches.values() for compiled in cache.values() if compiled is not None
    ]


@contextlib.contextmanager
def _around(owner: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    inner = getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args, **kwargs: wrapper(inner, *args, **kwargs)):
        yield


def around_launches(wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Inside, a launch is `wrapper(launch, kernel, *args, grid=..., warmup=..., **kwargs)`."""
    return _around(JITFunction, "run", wrapper)


def around_trials(wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Inside, an autotuner's times for a configuration are `wrapper(trial, tuner, *args, config=..., **kwargs)`."""
    return _around(Autotuner, "_bench", wrapper)
