"""Gives a worker the arguments that a segment had in a real call. A judge draws them dozens of times."""

import functools
from typing import Any

import torch

from kernelwright import stand_in
from kernelwright.compat.torch.fakes import is_faking
from kernelwright.worker.tensors import layouts


@functools.lru_cache(1)
def _on_device(description: str, path: str, device: torch.device) -> Any:
    return stand_in.loads(description, path)


def drawn(description: str, path: str) -> Any:
    """As `stand_in.loads`, but only the first draw comes from the file."""
    if is_faking() or (device := torch.empty(0).device).type != "cuda":
        return stand_in.loads(description, path)
    return layouts.remade(_on_device(description, path, device), torch.clone)
