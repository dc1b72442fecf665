"""Tensors that have a shape, a dtype and a device, but no memory."""

import importlib
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
    UnsupportedFakeTensorException,
    UnsupportedOperatorException,
    is_fake,
)

__all__ = ["UNFAKEABLE_ERRORS", "FakeTensor", "FakeTensorMode", "is_fake", "is_faking", "refusing_addresses"]

# For a kind of tensor, and for an operator, that only real tensors serve.
UNFAKEABLE_ERRORS = (UnsupportedFakeTensorException, UnsupportedOperatorException)


def is_faking() -> bool:
    return torch._guards.active_fake_mode() is not None


def refusing_addresses() -> AbstractContextManager[Any]:
    """`data_ptr` raises for the tensors of a mode that is made inside, where it would give zero."""
    config = importlib.import_module("torch._functorch.config")
    return config.patch(fake_tensor_allow_unsafe_data_ptr_access=False)
