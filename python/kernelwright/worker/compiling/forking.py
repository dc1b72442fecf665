"""Fills caches from child processes: much of Triton's compiler holds Python's lock, so threads would not do."""

import contextlib
import gc
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Job = Callable[[], Any]

_MOST_PROCESSES = 16  # with their compilers, they stay within the sandbox's limit


def _start(count: int, work: Job) -> int:
    """Forking a large process is slow, so the children share that work too."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the child uses no other thread
        if child := os.fork():
            return child
    try:
        gc.disable()  # a collection would copy every page of the parent's
        children = []
        while count > 1:
            children.append(_start(count // 2, work))
            count -= count // 2
        work()
        for child in children:
            os.waitpid(child, 0)
    finally:
        os._exit(0)


@contextlib.contextmanager
def in_other_processes(jobs: Sequence[Job]) -> Iterator[None]:
    """Starts the jobs, in order and on all cores, and waits for them at the end. Results and errors are lost."""
    if not jobs:
        yield
        return
    with tempfile.TemporaryFile(buffering=0) as tickets:
        tickets.write(b"".join(number.to_bytes(4) for number in range(len(jobs))))
        tickets.seek(0)

        def work() -> None:
            while ticket := tickets.read(4):  # the processes share the file's offset
                with contextlib.suppress(Exception):  # the real run meets the same error, and decides what it means
                    jobs[int.from_bytes(ticket)]()

        child = _start(min(len(os.sched_getaffinity(0)), len(jobs), _MOST_PROCESSES), work)
    try:
        yield
    finally:
        os.waitpid(child, 0)
