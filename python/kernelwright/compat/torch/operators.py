"""What an operator declares of itself."""

from typing import Any

import torch
from torch._ops import OpOverload

__all__ = ["OpOverload", "arguments_by_name", "formals_of", "is_mutable", "scaled_mm"]

scaled_mm = torch._scaled_mm


def formals_of(operator: Any) -> list[torch.Argument]:
    return list(operator._schema.arguments)


def arguments_by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All that it declares, in their order, with the defaults of those that are left out."""
    named = {formal.name: formal.default_value for formal in formals_of(operator)}
    return {**named, **dict(zip(named, args, strict=False)), **kwargs}


def is_mutable(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)
