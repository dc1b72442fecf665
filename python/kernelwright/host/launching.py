"""Runs a file's launches as they are written."""

import os
from collections.abc import Callable
from typing import Any

import torch
from triton import JITFunction


def is_triton_patched() -> bool:
    """As by an interpreter, or by a tool that counts launches."""
    return getattr(JITFunction.run, "__globals__", None) is not JITFunction.__init__.__globals__


def launched(launch: Callable[..., Any], module: Any, device: torch.device, arguments: list[Any]) -> Any:
    if device.type in ("cuda", "npu"):
        with getattr(torch, device.type).device(device.index):
            return launch(module, device, *arguments)
    if not is_triton_patched() and os.environ.get("TRITON_INTERPRET") != "1":
        has_gpu = torch.accelerator.is_available()
        remedy = "move the module and its arguments there" if has_gpu else "PyTorch finds none on this machine"
        raise RuntimeError(f"these kernels run on a GPU or NPU, not on the {device.type} device: {remedy}")
    return launch(module, device, *arguments)
