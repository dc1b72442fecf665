"""Intercepting operators, and scopes in which they are not intercepted."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "TorchDispatchMode",
    "is_enabled",
    "no_autocast",
    "no_dispatch_modes",
    "no_function_modes",
    "with_autograd_keys",
]

no_autocast = torch._C._DisableAutocast
no_dispatch_modes = torch._C._DisableTorchDispatch
no_function_modes = torch._C.DisableTorchFunction


def with_autograd_keys() -> AbstractContextManager[Any]:
    """Inside a custom operator, the dispatcher leaves out keys that tracing needs."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)


def is_enabled(scope: torch.autocast) -> bool:
    return bool(scope._enabled)
