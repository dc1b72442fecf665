"""Compiles generated kernels into their task's cache, without the GPU."""

import functools
from types import ModuleType
from typing import Any

from kernelwright.compat.triton import assembler, launchers, offline
from kernelwright.tuning.program import Program, compile_steps, load_file


@functools.lru_cache(4)
def _file(source: str) -> ModuleType:
    """A network's file is slow to load, and is asked for once for each of its steps."""
    return load_file({"source": source})


_use_launcher_header = functools.cache(launchers.use_header)


def build(program: Program, capability: int) -> dict[str, Any]:
    offline.install(capability)
    _use_launcher_header()
    launchers.build_without_gpu()
    kernels = compile_steps(_file(program["source"]), program)
    if any(map(assembler.is_misassembled, kernels)):
        raise RuntimeError(assembler.FAULT)
    return {"shared_bytes": max((kernel.metadata.shared for kernel in kernels), default=0)}
