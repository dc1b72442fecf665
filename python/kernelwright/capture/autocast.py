"""Keeps CUDA's autocast working while a module is captured with no GPU in sight."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from kernelwright.compat.torch.modes import is_enabled


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[list[torch.autocast]]:
    """Gives the enabled CUDA scopes that are entered meanwhile."""
    scopes: list[torch.autocast] = []
    enter = torch.autocast.__enter__

    def noted(scope: Any) -> Any:
        if scope.device == "cuda" and is_enabled(scope):
            scopes.append(scope)
        return enter(scope)

    with (
        mock.patch.object(torch.autocast, "__enter__", noted),
        mock.patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False),
        mock.patch("torch.cuda.is_bf16_supported", return_value=True),
    ):
        yield scopes
