"""Intercepting operators, and scopes in which they are not intercepted."""

import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = [
    "TorchDispatchMode",
    "import_lazy_parts",
    "is_deterministic",
    "is_enabled",
    "is_factory",
    "no_autocast",
    "no_dispatch_modes",
    "no_function_modes",
    "set_deterministic",
    "untraced",
    "with_autograd_keys",
]

is_deterministic = torch._C._get_deterministic_algorithms
no_autocast = torch._C._DisableAutocast
no_dispatch_modes = torch._C._DisableTorchDispatch
no_function_modes = torch._C.DisableTorchFunction


@contextmanager
def untraced() -> Iterator[None]:
    """Inside a trace, operators run on real or meta tensors and are not recorded."""
    with no_function_modes(), _disable_current_modes():
        yield


def with_autograd_keys() -> AbstractContextManager[Any]:
    """Inside a custom operator, the dispatcher leaves out keys that tracing needs."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)


def is_enabled(scope: torch.autocast) -> bool:
    return bool(scope._enabled)


def import_lazy_parts() -> None:
    """What a dispatch mode imports on its first use, which takes seconds."""
    importlib.import_module("torch._dynamo")


def is_factory(function: Any) -> bool:
    """Whether it makes a tensor on the default device unless it is given another."""
    return function in _device_constructors()


def set_deterministic(is_on: bool, warn_only: bool) -> None:
    """For eager operators only: the public function imports Inductor to tell it too."""
    torch._C._set_deterministic_algorithms(is_on, warn_only=warn_only)
