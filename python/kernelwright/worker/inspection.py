"""Reruns a candidate under one of NVIDIA's tools.

A tool talks to its target over sockets and shared memory, which the sandbox forbids. So the tool runs outside it, and
the target enters it once the tool has attached, before any of the task's or the candidate's code runs.
"""

import importlib
import json
import os
import shutil
import subprocess
import sys
from typing import Any

import torch

from kernelwright.worker import candidate
from kernelwright.worker.process import allowed_paths, confinement


def run_under(command: list[str], **job: Any) -> str | None:
    """The tool's output; None if it is not installed."""
    if shutil.which(command[0]) is None:
        return None
    os.mkdir("target")
    finished = subprocess.run(
        [*command, sys.executable, "-P", "-m", __name__],
        input=json.dumps({**job, "paths": allowed_paths.offered}).encode(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": str(int(command[0] == "compute-sanitizer"))},
    )
    return finished.stdout[-(4 << 20) :].decode(errors="replace")


def _be_target() -> None:
    job = json.load(sys.stdin)
    confinement.move_into(os.path.abspath("target"), "", "")
    allowed_paths.offer(**job.pop("paths"))
    worker = importlib.import_module("kernelwright.pallas.candidate") if job["task"].get("jax") else candidate
    worker.start()
    worker.warm_up()
    torch.cuda.profiler.start()  # Nsight Compute opens the counters at the first kernel that it profiles
    torch.zeros(1, device="cuda")
    torch.cuda.profiler.stop()
    confinement.enter([], [])
    call = worker.load_alone(**job)
    call()
    torch.cuda.synchronize()
    torch.cuda.profiler.start()
    call()
    torch.cuda.synchronize()
    torch.cuda.profiler.stop()


if __name__ == "__main__":
    _be_target()
