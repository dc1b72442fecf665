"""Refuses what `forward` does with the default random generators, other than drawing from PyTorch's."""

import contextlib
import functools
import itertools
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

from kernelwright.capture import frames
from kernelwright.capture.spelling import CaptureError, ControlFlowError

_READERS = ("initial_seed", "get_rng_state", "get_rng_state_all")
_SETTERS = ("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all")


def _other_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2]


@contextlib.contextmanager
def _refusing(owner: Any, name: str) -> Iterator[None]:
    original, tracing = getattr(owner, name), {threading.get_ident()}

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Checkpointing reads the state too, and only for its backward pass.
        if threading.get_ident() in tracing and (name in _SETTERS or frames.is_users(sys._getframe(1))):
            raise ControlFlowError(f"forward uses the generator's state with {name}, which no graph holds")
        return original(*args, **kwargs)

    try:
        with mock.patch.object(owner, name, call):
            yield
    finally:
        tracing.clear()  # a module that was imported meanwhile may have kept `call`


@contextlib.contextmanager
def watching_generators() -> Iterator[None]:
    before = _other_states()
    with contextlib.ExitStack() as scopes:
        for owner, name in itertools.product((torch, torch.random, torch.cuda), (*_READERS, *_SETTERS)):
            if hasattr(owner, name):
                scopes.enter_context(_refusing(owner, name))
        yield
    if before != _other_states():
        raise CaptureError("forward draws from Python's or NumPy's generator, which a compiled module cannot follow")
