"""Whose code is running, and what it asks of a value that stands for another."""

import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Any

import torch

MARK = "<staged>"  # among the globals of the code that is run statement by statement


def is_library(module: Any) -> bool:
    """Whether that is the name of a module of PyTorch or Kernelwright."""
    return str(module).partition(".")[0] in ("torch", "kernelwright", "functools")


def is_users(frame: FrameType) -> bool:
    return not is_library(frame.f_globals.get("__name__"))


def caller() -> FrameType | None:
    """The innermost frame that is the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame):
        frame = frame.f_back
    return frame


@functools.cache
def _class_tests(code: CodeType, _table: bytes) -> set[int]:
    """The offsets of its class patterns, and of the calls that start where `isinstance` is named."""
    steps = [(it, (at.lineno, at.col_offset)) for it in dis.get_instructions(code) if (at := it.positions)]
    starts = {at for it, at in steps if it.opname in ("LOAD_GLOBAL", "LOAD_NAME") and it.argval == "isinstance"}
    return {
        it.offset
        for it, at in steps
        if it.opname == "MATCH_CLASS" or (it.opname in ("CALL", "PRECALL") and at in starts and None not in at)
    }


def tests_class(frame: FrameType) -> bool:
    """Whether the user is asking for a class. PyTorch's argument parser asks too, and must be told the truth."""
    if frame.f_globals.get("__name__") == "abc" and frame.f_back:
        return tests_class(frame.f_back)
    if frame.f_code is torch.is_tensor.__code__:
        return True
    return is_users(frame) and frame.f_lasti in _class_tests(frame.f_code, frame.f_code.co_linetable)
