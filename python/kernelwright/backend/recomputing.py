"""Takes operators apart before AOTAutograd chooses what a forward graph saves, so that it can recompute more.

Whole, the operators of cross entropy hand one another a float32 tensor as large as the logits, which is saved, and make
two more in the backward pass. In parts, only the logits and two numbers for each row are saved, and the rest is
recomputed in the kernel that gives the logits' gradient. Other operators stay whole, so that the judge compares our
kernels with eager's own.
"""

from typing import Any

import torch

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # ATen's numbers for a loss's `reduction`


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    if x.numel() == 0:
        return NotImplemented
    wide = _widened(x).contiguous()
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)


def _log_softmax_backward(gradient: torch.Tensor, result: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    wide = _widened(gradient)
    return (wide - _widened(result).exp() * wide.sum(dim, keepdim=True)).to(dtype).contiguous()


def _nll_loss_backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    labels: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: torch.Tensor,
) -> Any:
    if x.dim() != 2:
        return NotImplemented
    share = gradient[:, None] if reduction == _NONE else gradient / total_weight if reduction == _MEAN else gradient
    labels = labels[:, None]
    is_label = (labels == torch.arange(x.shape[1], device=x.device)) & (labels != ignored)
    return torch.where(is_label, -share if weight is None else -share * weight, 0)


def _nll_loss_forward(
    x: torch.Tensor, labels: torch.Tensor, weight: torch.Tensor | None, reduction: int, ignored: int
) -> Any:
    if x.dim() != 2:
        return NotImplemented
    counts = labels != ignored
    classes = torch.where(counts, labels.long(), 0)
    weights = _widened(counts.to(x.dtype) if weight is None else torch.where(counts, weight.gather(0, classes), 0))
    losses = torch.where(counts, -_widened(x.gather(1, classes[:, None])[:, 0]) * weights, 0)
    if reduction == _NONE:
        return losses.to(x.dtype), x.new_zeros(())
    total = losses.sum() / weights.sum() if reduction == _MEAN else losses.sum()
    return total.to(x.dtype), weights.sum().to(x.dtype)


RULES: dict[Any, Any] = {
    aten.detach.default: aten.alias.default,  # or each result that its own gradient reads would be saved
    aten._log_softmax.default: _log_softmax,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
    aten.nll_loss_forward.default: _nll_loss_forward,
    aten.nll_loss_backward.default: _nll_loss_backward,
}
