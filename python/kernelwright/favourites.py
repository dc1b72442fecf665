"""The cost model's choice of kernels for a capture, made in this process."""

import contextlib
from collections.abc import Callable
from typing import Any

from kernelwright import _core
from kernelwright.compat.triton.assembler import FAULT, is_misassembled
from kernelwright.tuning.program import compile_steps
from kernelwright.worker.compiling import rehearsal
from kernelwright.worker.compiling.forking import in_other_processes


def _misassembled(file: Any, steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    def kernels_of(step: dict[str, Any]) -> list[Any]:
        with contextlib.suppress(Exception):  # the first call reports a kernel that does not compile
            return compile_steps(file, {"steps": [step]})
        return []

    with in_other_processes(rehearsal.take_templates(vars(file))), rehearsal.compiling_on_all_cores():
        for step in steps:
            kernels_of(step)
    return [step for step in steps if any(map(is_misassembled, kernels_of(step)))]


def for_gpu(capture: str, chip: _core.Chip, load: Callable[[str], Any], target: str = "fastest") -> dict[str, Any]:
    """Compiles them for the current device. A step that the assembler would get wrong takes its next schedule."""
    chosen: dict[str, str] = {}
    while True:
        result = _core.compile_capture(capture, chip, {}, chosen, target)
        faulty = _misassembled(load(result["source"]), result["steps"])
        if not faulty:
            return result
        for step in faulty:
            schedules = result["schedules"][step["key"]]
            following = schedules[schedules.index(step["schedule"]) + 1 :]
            if not following:
                raise _core.UserError(f"{step['name']} has no schedule that is safe to run: {FAULT}")
            chosen[step["key"]] = following[0]
