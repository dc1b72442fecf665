"""Captures one task."""

from typing import Any

import torch

from kernelwright.capture import capture_task
from kernelwright.worker.task import load_task


def trace(task: dict[str, Any]) -> dict[str, Any]:
    return {
        "graph": capture_task(load_task(task)),
        "tf32_matmul": torch.backends.cuda.matmul.allow_tf32,
        "tf32_convolution": torch.backends.cudnn.allow_tf32,
    }
