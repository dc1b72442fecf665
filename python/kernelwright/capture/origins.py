"""The lines of the user's own code that operators, conditions on sizes and assignments come from."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any
from unittest import mock

import torch
from torch.fx import Graph
from torch.overrides import TorchFunctionMode

from kernelwright.worker.loading import sources


def _users_frame() -> FrameType | None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((it for it in frames if sources.users_file(it.f_code.co_filename, it.f_globals)), None)


def _spelled(path: str | None, line: int) -> str:
    return f"{os.path.basename(path)}:{line}" if path else ""


def line_of(function: Callable[..., Any]) -> str:
    """Where it is defined, if the user wrote it: "model.py:12"."""
    code = getattr(function, "__code__", None)
    return _spelled(sources.users_file(code.co_filename, function.__globals__), code.co_firstlineno) if code else ""


def line_at(path: str, line: int) -> str:
    """Likewise, for a line of a file that has been run."""
    is_torchs = path.startswith(os.path.dirname(torch.__file__) + os.sep)
    return "" if is_torchs else _spelled(sources.users_file(path, {}), line)


class NotingIndices(TorchFunctionMode):
    """Gives the nodes of each call that may take indices a `meta["origin"]`, for the message of their check."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        last = next(iter(reversed(self.graph.nodes)))
        result = func(*args, **(kwargs or {}))
        for node in reversed(self.graph.nodes):
            if node is last:
                break
            types = (getattr(it.meta.get("val"), "dtype", None) for it in node.all_input_nodes)
            if {torch.int32, torch.int64}.intersection(types) and (frame := _users_frame()):
                path = sources.users_file(frame.f_code.co_filename, frame.f_globals)
                node.meta.setdefault("origin", _spelled(path, frame.f_lineno))
        return result


@contextlib.contextmanager
def noting_assignments() -> Iterator[dict[tuple[int, str], TracebackType]]:
    """By a layer's id and an attribute's name: the line that last assigned it, as an error's traceback."""
    lines: dict[tuple[int, str], TracebackType] = {}
    assign = torch.nn.Module.__setattr__

    def spy(layer: torch.nn.Module, name: str, value: Any) -> None:
        if frame := _users_frame():
            lines[id(layer), name] = TracebackType(None, frame, frame.f_lasti, frame.f_lineno)
        assign(layer, name, value)

    with mock.patch.object(torch.nn.Module, "__setattr__", spy):
        yield lines
