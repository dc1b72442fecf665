"""What an operator declares of itself."""

from typing import Any

import torch
from torch._ops import OpOverload

__all__ = ["OpOverload", "formals_of", "is_mutable", "scaled_mm"]

scaled_mm = torch._scaled_mm


def formals_of(operator: Any) -> list[torch.Argument]:
    return list(operator._schema.arguments)


def is_mutable(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)
