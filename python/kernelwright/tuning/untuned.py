"""Compiles one task inside its worker, for a caller that must outlive whatever the task is."""

import importlib
from typing import Any

from kernelwright import _core
from kernelwright.tuning import tracer


def emit(task: dict[str, Any], chip: dict[str, Any], target: str, decisions: dict[str, str]) -> dict[str, Any]:
    if task.get("jax"):
        traced = importlib.import_module("kernelwright.pallas.capture").trace(task)
    else:
        traced = tracer.trace(task, [], False)
    result = _core.compile_capture(traced["graph"], _core.Chip(**chip), decisions, {}, target)
    return {key: result[key] for key in ("source", "library_calls")}
