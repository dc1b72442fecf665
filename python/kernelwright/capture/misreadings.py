"""Keeps `forward` from going on, unnoticed, along a path that it takes only because it is being traced."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from kernelwright.capture import frames
from kernelwright.capture.spelling import CaptureError, ControlFlowError
from kernelwright.compat.torch.fakes import UNFAKEABLE_ERRORS
from kernelwright.compat.torch.symbols import DATA_DEPENDENT_ERRORS, is_from_data

_NEEDING_VALUES = {"numpy", "__array__", "data_ptr"}


class CaughtError(ControlFlowError):
    """`forward` has caught an error that eager would not have raised."""


def overwrites(name: str) -> bool:
    is_operator = name.startswith("__i") and hasattr(torch.Tensor, f"__{name[3:]}") and name != "__index__"
    return name == "__setitem__" or is_operator or (name.endswith("_") and not name.endswith("__"))


def _check_squeeze(tensor: torch.Tensor, *named: Any) -> None:
    """Tracing takes a length that depends on data not to be one."""
    axes = named[0] if named and isinstance(named[0], list | tuple) else named or range(tensor.dim())
    if tensor.dim() and any(is_from_data(tensor.shape[axis]) for axis in axes):
        raise ControlFlowError("whether squeeze drops an axis depends on a tensor's values")


class _Checking(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.needing_values: list[BaseException] = []  # errors that eager would not raise

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("squeeze", "squeeze_"):
            _check_squeeze(*args, *sorted(kwargs.values(), key=torch.is_tensor, reverse=True))
        if name == "_pack_padded_sequence":  # PyTorch's rule for stand-ins gives its result another shape than eager's
            raise ControlFlowError("forward packs sequences, whose lengths no graph holds")
        if any(isinstance(it, torch.Generator) for it in (*args, *kwargs.values())):
            raise ControlFlowError("forward draws from a generator of its own, which no graph holds")
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if isinstance(error, TypeError) and overwrites(name):
                # PyTorch turns this one into NotImplemented, and Python then runs `x = x + y` for `x += y`.
                raise CaptureError(f"{name} cannot be followed: {error}") from error
            if name in _NEEDING_VALUES or isinstance(error, UNFAKEABLE_ERRORS):
                self.needing_values.append(error)
            raise
        if name != "__get__" and isinstance(result, torch.Tensor) and result.layout != torch.strided:
            raise ControlFlowError(f"forward makes a tensor of the layout {result.layout}, which no graph holds")
        return result


def _noting(kind: type[Exception], errors: list[BaseException]) -> contextlib.AbstractContextManager[Any]:
    make, thread = kind.__init__, threading.get_ident()

    def note(error: Exception, *args: Any, **kwargs: Any) -> None:
        make(error, *args, **kwargs)
        errors.extend([error] if threading.get_ident() == thread else [])

    return mock.patch.object(kind, "__init__", note)


def _passing_for(symbolic: type, kind: type) -> contextlib.AbstractContextManager[Any]:
    def get(number: Any, name: str) -> Any:
        is_asked = name == "__class__" and frames.tests_class(sys._getframe(1))
        return kind if is_asked else object.__getattribute__(number, name)

    return mock.patch.object(symbolic, "__getattribute__", get)


@contextlib.contextmanager
def refusing_misreadings(*own_errors: type[Exception]) -> Iterator[None]:
    errors: list[BaseException] = []
    with contextlib.ExitStack() as scopes:
        for kind in (CaptureError, *DATA_DEPENDENT_ERRORS, *own_errors):
            scopes.enter_context(_noting(kind, errors))
        for pair in ((torch.SymInt, int), (torch.SymFloat, float), (torch.SymBool, bool)):
            scopes.enter_context(_passing_for(*pair))
        try:
            with _Checking() as checking:
                yield
        except Exception as error:
            if not any(error is it for it in checking.needing_values):
                raise
            refusal = ControlFlowError(f"forward needs real tensors: {error}")
            raise refusal.with_traceback(error.__traceback__) from None
    errors += checking.needing_values
    checking.needing_values.clear()
    # A traceback starts at the frame that caught it.
    caught = [it.__traceback__ for it in errors if it.__traceback__ and frames.is_users(it.__traceback__.tb_frame)]
    errors.clear()
    if caught:
        raise CaughtError("forward catches an error that it gets only while it is traced").with_traceback(caught[0])
