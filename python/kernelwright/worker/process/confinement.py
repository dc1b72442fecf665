"""Gives a new worker its scratch folder and caches, and names the paths that its sandbox leaves open."""

import contextlib
import glob
import os
import sys
import tempfile
from pathlib import Path

from kernelwright.compat.triton import compiler
from kernelwright.worker import _native
from kernelwright.worker.process import allowed_paths, readable

gaps: list[str] = []
_trusted_caches: list[str] = []  # only trusted code has written there, as it has Triton's driver module


def move_into(scratch: str, kernel_cache: str, trusted_cache: str) -> None:
    readable.installed_software()  # while HOME is the user's
    readable.hide_projects()
    if trusted_cache:
        _trusted_caches[:] = [os.path.abspath(trusted_cache)]
        compiler.look_first_in(_trusted_caches[0])
    kernel_cache = os.path.abspath(kernel_cache or os.path.join(scratch, "triton"))
    os.makedirs(kernel_cache, exist_ok=True)
    os.environ.update(
        HOME=scratch,
        TMPDIR=scratch,
        PATH=os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]),
        TRITON_CACHE_DIR=kernel_cache,
        TORCHINDUCTOR_CACHE_DIR=os.path.join(scratch, "inductor"),
        TORCH_EXTENSIONS_DIR=os.path.join(scratch, "extensions"),
    )
    tempfile.tempdir = scratch
    os.chdir(scratch)
    with contextlib.suppress(OSError):  # when the machine runs out of memory, workers go first
        Path("/proc/self/oom_score_adj").write_text("1000")


def enter(also_readable: list[str], writable: list[str]) -> None:
    # CUDA's driver names its threads through /proc/self, and fails if it cannot.
    open_anyway = ["/dev/null", "/dev/zero", "/dev/dxg", *glob.glob("/dev/nvidia*"), f"/proc/{os.getpid()}/task"]
    if os.environ.get("ASCEND_RT_VISIBLE_DEVICES"):
        open_anyway += [*glob.glob("/dev/davinci*"), "/dev/devmm_svm", "/dev/hisi_hdc"]
    own = [os.getcwd(), os.environ["TRITON_CACHE_DIR"]]
    software = [*readable.installed_software(), *readable.of_proc(), *_trusted_caches]
    gaps[:] = _native.enter_sandbox(
        [*software, *allowed_paths.offered["allowed"], *also_readable],
        [*open_anyway, *own, *writable],
    )
