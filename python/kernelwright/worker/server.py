"""The fork server. It imports the frameworks once, and forks a warden and its worker for each request."""

import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import shutil
import socket
import tempfile
import traceback
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from kernelwright.compat.torch.cuda import count_gpus_without_starting_cuda
from kernelwright.compat.triton import startup
from kernelwright.worker import _native
from kernelwright.worker.process import allowed_paths, channel, confinement, preloading, readable

_CONTROL_DESCRIPTOR = 3
_BACKGROUND_NICENESS = 15
_MADV_COLLAPSE = 25


def _announce(supervisor: int, **facts: Any) -> None:
    os.write(supervisor, json.dumps(facts).encode() + b"\n")


def _work(module: ModuleType, request: dict[str, Any], scratch: str, requests: int, output: int) -> None:
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.set_inheritable(requests, False)
    if not request["uses_gpu"]:  # times include the host's work, so whoever is timing must get a core first
        os.nice(_BACKGROUND_NICENESS)
        # Where the kernel schedules by session, it is the session's niceness that counts.
        with contextlib.suppress(OSError), open("/proc/self/autogroup", "w") as session:
            session.write(str(_BACKGROUND_NICENESS))
    origin = os.getcwd() if request["allowed"] else ""
    confinement.move_into(scratch, request["kernel_cache"], request["trusted_cache"])
    allowed_paths.offer(request["allowed"], origin)
    if request["confined"]:
        confinement.enter(request["readable"], request["writable"])
    channel.serve(module, socket.socket(fileno=requests))


def _ward(module: ModuleType, request: dict[str, Any], requests: int, output: int, supervisor: int) -> NoReturn:
    try:
        _native.adopt_orphans()
        scratch = tempfile.mkdtemp(prefix="kernelwright-")
        if (worker := os.fork()) == 0:
            os.setsid()
            _announce(supervisor, pid=os.getpid(), scratch=scratch)
            os.close(supervisor)
            _work(module, request, scratch, requests, output)
        else:
            os.close(requests)
            os.close(output)
            _native.watch_worker(worker, supervisor, request["memory_bytes"])
            shutil.rmtree(scratch, ignore_errors=True)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _reap_wardens() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


@functools.cache
def _imported(name: str) -> ModuleType:
    module = importlib.import_module(name)
    gc.freeze()  # a collection in a worker would copy every page of ours
    # Forking and exiting cost by the page, so the heap is gathered into huge ones. Linux refuses before 6.1.
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, rights, _, _, inode, *_ = line.split()
        if rights == "rw-p" and inode == "0":
            start, end = (int(address, 16) for address in span.split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)
    return module


def main() -> None:
    control = socket.socket(fileno=_CONTROL_DESCRIPTOR)
    control.set_inheritable(False)
    # Each of these is slow once in a process.
    importlib.import_module("torch.utils.serialization")
    startup.before_forking()
    readable.installed_software()
    warnings.filterwarnings(
        "ignore", "This process .* is multi-threaded"
    )  # asking NVIDIA's driver leaves an idle thread
    count_gpus_without_starting_cuda()
    while True:
        message, descriptors, _, _ = socket.recv_fds(control, 1 << 16, 3)
        if not message:
            return
        request = json.loads(message)
        _reap_wardens()
        if not descriptors:  # a later request will want this module, and will be told of any error
            with contextlib.suppress(Exception):
                _imported(request["module"])
            continue
        preloading.preload(request["preloaded"])
        try:
            module = _imported(request["module"])
            if os.fork() == 0:
                control.close()
                _ward(module, request, *descriptors)
        except Exception:
            _announce(descriptors[2], error=traceback.format_exc())
        for descriptor in descriptors:
            os.close(descriptor)
