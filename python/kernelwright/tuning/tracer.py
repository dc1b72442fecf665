"""Captures one task."""

import os
from typing import Any

import torch

from kernelwright.capture import capture_in_pieces
from kernelwright.capture.decompositions import prepare_tables
from kernelwright.capture.observing import refusal_in
from kernelwright.capture.preamble import module_itself
from kernelwright.compat.torch.tracing import import_lazy_parts
from kernelwright.worker.loading.task import TaskError, load_task

import_lazy_parts()
prepare_tables()


def trace(task: dict[str, Any], dynamic_axes: list[str], frozen: bool, lean: bool = False) -> dict[str, Any]:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or exporting would start CUDA, only to save its random state
    loaded = load_task(task)
    if getattr(loaded.module, "is_deterministic", False):  # as the process is that wrote the task
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        graph = capture_in_pieces(loaded, dynamic_axes, frozen, lean)
    except TaskError as error:
        if refusal := refusal_in(error):  # which is no fault of the task's
            raise refusal from None
        raise
    return {
        "graph": graph,
        "itself": module_itself(loaded),
        "tf32_matmul": torch.backends.cuda.matmul.allow_tf32,
        "tf32_convolution": torch.backends.cudnn.allow_tf32,
    }
