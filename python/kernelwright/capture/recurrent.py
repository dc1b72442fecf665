"""The shapes of recurrent layers' results.

PyTorch finds them by tracing every time step. That is slow, fixes the sequence's length, and in PyTorch 2.11 gives an
LSTM's last states an axis too many.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelwright.compat.torch.decompositions import around_python_rule

aten = torch.ops.aten


def _results(stepwise: Callable[..., Any], x: torch.Tensor, first: Any, *settings: Any) -> tuple[torch.Tensor, ...]:
    *_, bidirectional, batch_first = settings
    states = [first] if isinstance(first, torch.Tensor) else first
    # Only the steps themselves show what autocast makes of them.
    dtype = stepwise(x, first, *settings)[0].dtype if torch.is_autocast_enabled(x.device.type) else x.dtype
    width = states[0].shape[2] * (2 if bidirectional else 1)
    output = x.new_empty((x.shape[1 if batch_first else 0], states[0].shape[1], width), dtype=dtype)
    return output.transpose(0, 1) if batch_first else output, *(x.new_empty(s.shape, dtype=dtype) for s in states)


@contextlib.contextmanager
def shapes_only() -> Iterator[None]:
    """Inside, these operators compute nothing, so the trace must keep them whole."""
    with contextlib.ExitStack() as stack:
        for operator in (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input):
            stack.enter_context(around_python_rule(operator, _results))
        yield
