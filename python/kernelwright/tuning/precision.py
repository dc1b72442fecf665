"""Finds whether an eager operator reads the bits of its operands that TF32 drops."""

import functools
from typing import Any

import torch

from kernelwright.tuning.fingerprint import sample
from kernelwright.tuning.program import empty

_SAMPLES = 1 << 16


def growth(target: str, arguments: dict[str, Any], nudge: float, device: str) -> float:
    """The share by which the result grows when all operands, small integers at first, grow by the share `nudge`.

    A slope over many elements, since sums round, and some algorithms add in a different order on each run.
    """
    operands: list[torch.Tensor] = []

    def make(value: Any) -> Any:
        if isinstance(value, list):
            return [make(item) for item in value]
        if not isinstance(value, dict):
            return value
        operands.append(empty(value, device).random_(-8, 9))
        return operands[-1]

    operator: Any = functools.reduce(getattr, target.split("."), torch.ops)
    values = {name: make(value) for name, value in arguments.items()}
    before = sample(operator(**values), _SAMPLES)
    for operand in operands:
        operand.mul_(1 + nudge)
    after = sample(operator(**values), _SAMPLES)
    return float((after - before).dot(before) / before.dot(before))
