"""Starts JAX in a worker, and moves arrays between it and PyTorch, in which the judge holds and compares them."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch

from kernelwright.compat.jax import interpreter
from kernelwright.worker.calling import calls
from kernelwright.worker.watching import launches


def start(on_gpu: bool, is_for_tpu: bool = False) -> str:
    """Returns PyTorch's name for the device."""
    if not on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        interpreter.install(is_for_tpu)
    jax.config.update("jax_platforms", "cuda,cpu" if on_gpu else "cpu")
    warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
    name = calls.start_device(one_queue=False)
    jax.devices()
    return name


@functools.cache
def _trivial_call() -> Callable[[], Any]:
    return functools.partial(jax.jit(jax.numpy.negative), to_jax(torch.zeros(64, device="cuda")))


def wake() -> None:
    """A JAX call passes through several threads. The side that has just been woken would pay for their sleep."""
    for _ in range(12 if torch.cuda.is_available() else 0):
        _trivial_call()().block_until_ready()


def busy_ms(call: Callable[[], Any]) -> float:
    """The sum of one call's kernels, by the profiler: events on PyTorch's stream would not see JAX's."""
    return sum(event["ms"] for event in launches.trace(lambda: jax.block_until_ready(call())))


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """On the tensor's own memory."""
    return jax.dlpack.from_dlpack(tensor.detach().contiguous())


def to_torch(array: Any) -> Any:
    """A copy. JAX would hand the array's own memory out again without waiting for PyTorch's stream."""
    if not isinstance(array, jax.Array):
        return array
    tensor = torch.from_dlpack(array.block_until_ready()).clone()
    calls.settle()
    return tensor


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    """Raises the error that the supervisor knows."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "out of memory" in str(error).lower():
            raise torch.OutOfMemoryError(str(error)) from None
        raise
