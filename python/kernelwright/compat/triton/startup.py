"""What Triton does once in a process, done early."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from triton.compiler import make_backend
from triton.runtime import driver
from triton.runtime.build import platform_key
from triton.runtime.cache import triton_key


def before_forking() -> None:
    """The part that needs no GPU."""
    for name in ("triton.compiler.code_generator", "triton.experimental.gluon"):
        importlib.import_module(name)
    triton_key()
    platform_key()


def start_driver() -> None:
    """Builds the driver's C module, and asks ptxas for its version."""
    make_backend(driver.active.get_current_target()).hash()


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Meanwhile, threads do what Triton does before its first kernel: it builds its driver, and hashes itself."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)  # the hash waits for Python's lock twice for each megabyte
    try:
        with ThreadPoolExecutor() as threads:
            threads.submit(triton_key)
            threads.submit(start_driver)
            yield
    finally:
        sys.setswitchinterval(interval)
