"""A linear layer and its cross entropy as one operator, which holds the logits of only some rows at a time.

The loss is a sum over rows, so its gradients are known in the forward pass but for one factor. Each chunk's are
multiplied out while its logits are there, which takes the same three products as the two passes would.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from kernelwright.backend.tasks import Task, model_source

_MOST_ROWS = 4096  # enough to fill the chip, and to hide reading and writing the weight's gradient
_MOST_BYTES = 1 << 29
_FEWEST_CHUNKS = 2
_ROWS_AT_A_TIME = 256  # a chunk has a multiple of these
JUDGED_ROWS = 1024
# Takes logits and labels, and gives each row's loss and the logits' gradient.
RowStep = Callable[[torch.Tensor, torch.Tensor], Sequence[torch.Tensor]]


def _gradient_scale(dtype: torch.dtype) -> float:
    """Small probabilities would underflow float16."""
    return 2.0**14 if dtype == torch.float16 else 1.0


def row_task(like: torch.Tensor, words: int, ignored: int, smoothing: float) -> Task:
    """The `RowStep`, for any number of rows."""
    picked = f"{1 - smoothing!r} * picked + {smoothing!r} * wide.mean(1)" if smoothing else "picked"
    lines = [
        f"# x0: {like.dtype} of shape [rows, {words}]",
        f"assert x0.shape[0] == x1.shape[0] and x0.shape[1] == {words}",
        f"wide, counts = x0.float(), x1 != {ignored}",
        "picked = x0.gather(1, torch.where(counts, x1, 0)[:, None])[:, 0].float()",
        "total = wide.logsumexp(1)",
        "# An ignored row has no label and no probabilities.",
        "label = torch.where(counts, x1, -1).int()[:, None]",
        "shares = (wide - torch.where(counts, total, math.inf)[:, None]).exp()",
        f"is_label = label == torch.arange({words}, dtype=torch.int32, device=x0.device)",
        f"gradient = torch.where(is_label, shares - {1 - smoothing!r}, shares)",
        *([f"gradient = gradient - counts[:, None] * {smoothing / words!r}"] if smoothing else []),
        f"gradient = (gradient * {_gradient_scale(like.dtype)!r}).to(x0.dtype)",
        f"losses = torch.where(counts, total - ({picked}), 0)",
        "return [losses, gradient]",
    ]
    return Task(model_source(like.device, ["x0", "x1"], lines), [], ["x0:0?", "x1:0?"])


def chunk_rows(rows: int, weight: torch.Tensor) -> int:
    row_bytes = len(weight) * weight.itemsize
    most = max(min(_MOST_ROWS, _MOST_BYTES // row_bytes // _ROWS_AT_A_TIME * _ROWS_AT_A_TIME), _ROWS_AT_A_TIME)
    even = -(-rows // max(-(-rows // most), _FEWEST_CHUNKS))
    return -(-even // _ROWS_AT_A_TIME) * _ROWS_AT_A_TIME


def _multiply(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor, adds: bool) -> None:
    """Into a float32 tensor."""
    if a.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, torch.float32, beta=int(adds), out=total)
    else:
        total.addmm_(a.float(), b.float(), beta=int(adds))


def _results(hidden: torch.Tensor, weight: torch.Tensor, wanted: Sequence[bool]) -> list[torch.Tensor]:
    """Room for each row's loss, and for the gradients of the layer's operands. One that is not wanted is empty."""
    shapes = [
        it if want else (0,) for it, want in zip((hidden.shape, weight.shape, weight.shape[:1]), wanted, strict=True)
    ]
    return [hidden.new_empty(shape, dtype=torch.float32) for shape in [hidden.shape[:1], *shapes]]


def in_chunks(
    row_step: RowStep,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    wanted: Sequence[bool],
) -> list[torch.Tensor]:
    losses, of_hidden, of_weight, of_bias = results = _results(hidden, weight, wanted)
    count = chunk_rows(len(hidden), weight)
    for start in range(0, len(hidden), count):
        rows, x = slice(start, start + count), hidden[start : start + count]
        losses[rows], gradient = row_step(F.linear(x, weight, bias), labels[rows].contiguous())
        if wanted[0]:
            _multiply(of_hidden[rows], gradient, weight, adds=False)
        if wanted[1]:
            _multiply(of_weight, gradient.T, x, adds=start > 0)
        if wanted[2]:
            (of_bias.add_ if start else of_bias.copy_)(gradient.sum(0, dtype=torch.float32))
        del gradient
    return results


# It is only traced: a program calls `in_chunks` in its place.
_LIBRARY = torch.library.Library("kernelwright", "FRAGMENT")
_LIBRARY.define(
    "linear_loss(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, bool[] wanted, int ignored, "
    "float smoothing) -> Tensor[]"
)
OPERATOR = torch.ops.kernelwright.linear_loss.default
torch.library.register_fake(OPERATOR, lambda hidden, weight, bias, labels, wanted, *_: _results(hidden, weight, wanted))


class LinearLoss(torch.autograd.Function):
    """The first three arguments are there for autograd. `cast` has their values as they are multiplied."""

    @staticmethod
    def forward(context: Any, hidden: Any, weight: Any, bias: Any, cast: Any, labels: Any, settings: Any) -> Any:
        ignored, smoothing, is_mean = settings
        context.wanted = list(context.needs_input_grad[:3])
        losses, *gradients = OPERATOR(*cast, labels, context.wanted, ignored, smoothing)
        count = (labels != ignored).sum().float() if is_mean else losses.new_ones(())
        context.save_for_backward(count.clamp(min=1) * _gradient_scale(hidden.dtype), *gradients)
        return losses.sum() / count

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        divisor, *gradients = context.saved_tensors
        share = gradient / divisor
        found = [it * share if wanted else None for it, wanted in zip(gradients, context.wanted, strict=True)]
        return *found, None, None, None
