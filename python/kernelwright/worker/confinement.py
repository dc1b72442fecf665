"""Gives a new worker its scratch folder and caches, and names the paths that its sandbox leaves open."""

import contextlib
import glob
import os
import shutil
import sys
import tempfile
from pathlib import Path

from triton import knobs
from triton.runtime.cache import FileCacheManager

from kernelwright.worker import _native, allowed_paths

_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/proc", "/sys", "/dev/urandom", "/dev/random"]
_SYSTEM += [f"/etc/{name}" for name in ("ld.so.cache", "alternatives", "localtime", "passwd", "os-release")]
_SYSTEM += ["/etc/ascend_install.info", "/etc/hdcBasic.cfg"]
_HOME = Path(os.path.expanduser("~"))

gaps: list[str] = []


class _Cache(FileCacheManager):
    """Looks for Triton's driver module first where only trusted code has written."""

    trusted = ""

    def get_file(self, filename: str) -> str | None:
        path = os.path.join(self.trusted, self.key, filename)
        return path if self.trusted and os.path.exists(path) else super().get_file(filename)


def move_into(scratch: str, kernel_cache: str, trusted_cache: str) -> None:
    _Cache.trusted = trusted_cache and os.path.abspath(trusted_cache)
    knobs.cache.manager_class = _Cache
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


def _toolchain() -> list[str]:
    """The installations that hold Python, its packages and the compilers. Never the home folder itself."""
    tools = [shutil.which(os.environ.get(name, tool)) for name, tool in (("CC", "gcc"), ("CXX", "c++"))]
    roots = [str(Path(tool).resolve().parents[1]) for tool in (*tools, shutil.which("nvcc")) if tool]
    roots += [sys.prefix, sys.base_prefix, *sys.path, str(Path(__file__).parents[1]), os.environ.get("CUDA_HOME", "")]
    for tool in filter(None, (os.environ.get("KERNELWRIGHT_ASCEND_PYTHON"), shutil.which("msprof"))):
        roots += [str(path.parent.parent) for path in (Path(tool), Path(tool).resolve())]
    roots += [os.environ.get("ASCEND_HOME_PATH", "")]
    roots += os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    return [root for root in roots if os.path.isabs(root) and not _HOME.is_relative_to(root)]


def enter(readable: list[str], writable: list[str]) -> None:
    # CUDA's driver names its threads through /proc/self, and fails if it cannot.
    open_anyway = ["/dev/null", "/dev/zero", "/dev/dxg", *glob.glob("/dev/nvidia*"), f"/proc/{os.getpid()}/task"]
    if os.environ.get("ASCEND_RT_VISIBLE_DEVICES"):
        open_anyway += [*glob.glob("/dev/davinci*"), "/dev/devmm_svm", "/dev/hisi_hdc"]
    own = [os.getcwd(), os.environ["TRITON_CACHE_DIR"]]
    gaps[:] = _native.enter_sandbox(
        [*_SYSTEM, *_toolchain(), _Cache.trusted, *allowed_paths.offered["allowed"], *readable],
        [*open_anyway, *own, *writable],
    )
