"""Functionalization: tensors on which a write in place makes a new value."""

from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode, disable_functional_mode

__all__ = [
    "FunctionalTensor",
    "FunctionalTensorMode",
    "disable_functional_mode",
    "has_changed_geometry",
    "has_known_values",
    "replace_value",
]


def has_changed_geometry(tensor: Any) -> bool:
    """Whether its shape or strides have been changed in place."""
    return bool(torch._functionalize_has_metadata_mutation(tensor.elem))


def has_known_values(tensor: torch.Tensor) -> bool:
    """As a small one has that `forward` makes of Python's numbers."""
    inner = tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor
    return getattr(inner, "constant", inner) is not None


def replace_value(tensor: Any, value: torch.Tensor) -> None:
    """As a write does, so that its views follow."""
    torch._functionalize_replace(tensor.elem, value)
    torch._functionalize_commit_update(tensor.elem)
