"""A worker's side of the conversation with the supervisor: one line of JSON each way."""

import contextlib
import functools
import json
import math
import socket
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

from kernelwright.compat.torch.trees import tree_map_only
from kernelwright.compat.triton import compiler
from kernelwright.worker.loading import sources

_socket: socket.socket
_leased = False
_progress_reported_at = -math.inf

received: list[int] = []  # descriptors that came with requests
attached: list[int] = []  # descriptors to go with the next reply
beside_compiler: list[Callable[[Any], None]] = []  # run on each kernel that Triton compiles; they may fail


def _finite(value: float) -> float:
    """JSON has no infinity or NaN; both become a number past every limit."""
    return value if math.isfinite(value) else -1e300 if value < 0 else 1e300


def _send(message: Any) -> None:
    try:
        text = json.dumps(message, allow_nan=False, ensure_ascii=False)
    except ValueError:
        text = json.dumps(tree_map_only(float, _finite, message), ensure_ascii=False)
    data = text.encode(errors="replace") + b"\n"
    if attached:
        data = data[socket.send_fds(_socket, [data], attached) :]
        attached.clear()
    _socket.sendall(data)


def _receive() -> Any:
    parts = [b""]
    while not parts[-1].endswith(b"\n"):
        part, descriptors, _, _ = socket.recv_fds(_socket, 1 << 16, 1, socket.MSG_CMSG_CLOEXEC)
        if not part:
            raise SystemExit
        parts.append(part)
        received.extend(descriptors)
    return json.loads(b"".join(parts))


def report_progress() -> None:
    """Lets the supervisor tell slow work from a hang, should the time run out."""
    global _progress_reported_at
    if (now := time.monotonic()) > _progress_reported_at + 0.1:
        _progress_reported_at = now
        _send("progress")


@contextlib.contextmanager
def gpu_released() -> Iterator[None]:
    """Lets others use the GPU during host work."""
    global _leased
    if not _leased:
        yield
        return
    _leased = False
    _send("suspend")
    try:
        yield
    finally:
        _send("resume")
        _receive()
        _leased = True


def releasing_gpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def released(*args: Any, **kwargs: Any) -> Any:
        with gpu_released():
            return function(*args, **kwargs)

    return released


@contextlib.contextmanager
def _compiling(source: Any) -> Iterator[None]:
    with gpu_released(), ThreadPoolExecutor() as threads:
        for work in beside_compiler:
            threads.submit(work, source)
        yield


def _report(error: BaseException) -> dict[str, Any]:
    place = sources.locate(error)
    is_task_error = type(error).__name__ == "TaskError"
    return {
        "type": type(error if is_task_error else sources.causes(error)[-1]).__name__,
        "cause": type(sources.causes(error)[-1]).__name__,
        "message": str(error) if is_task_error else sources.describe(error),
        "text": str(sources.causes(error)[-1])[:400],
        "file": place and place[0],
        "line": place and place[1],
        "detail": "".join(traceback.format_exception(error))[-20_000:],
    }


def serve(module: ModuleType, connection: socket.socket) -> None:
    global _socket, _leased
    _socket = connection
    compiler.on_each_miss(_compiling)  # and only then: getting the GPU back can take seconds
    for name in ("run", "call"):  # gcc, nvcc and ninja
        setattr(subprocess, name, releasing_gpu(getattr(subprocess, name)))
    with contextlib.suppress(SystemExit):
        while True:
            request = _receive()
            _leased = request["leased"]
            try:
                _send({"result": getattr(module, request["handler"])(**(request["arguments"] or {}))})
            except BaseException as error:
                _send({"error": _report(error)})
