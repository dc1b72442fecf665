"""Compiles generated kernels into the shared cache, without the GPU."""

import os
from typing import Any

from kernelwright.tuning.program import Program, compile_steps
from kernelwright.worker import candidate_file, offline

_NICENESS = 5  # whoever holds the GPU needs a core more than a compiler does


def build(program: Program, capability: int) -> dict[str, Any]:
    os.nice(max(0, _NICENESS - os.nice(0)))
    offline.install(capability)
    kernels = compile_steps(candidate_file.load(program["source"], "step.py"), program)
    return {"shared_bytes": max((kernel.metadata.shared for kernel in kernels), default=0)}
