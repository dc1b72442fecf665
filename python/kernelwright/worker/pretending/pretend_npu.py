"""Without an NPU, runs Triton-Ascend's kernels in the interpreter, and lets users' code believe that it has one."""

from kernelwright.compat.triton import ascend_language, interpreter
from kernelwright.worker.pretending import npu_trace, pretend_cuda


def install(soc: str, cube_cores: int, vector_cores: int, launch_budget_s: float) -> None:
    """For the rest of this process's life."""
    ascend_language.install()
    interpreter.install(launch_budget_s=launch_budget_s, front_end=npu_trace.record)
    pretend_cuda.install(cores=vector_cores, name=soc, cube_core_num=cube_cores, vector_core_num=vector_cores)
    ascend_language.set_device(soc, cube_cores, vector_cores)
