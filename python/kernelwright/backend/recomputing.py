"""Takes operators apart before AOTAutograd chooses what a forward graph saves, so that it can recompute more.

Whole, the operators of cross entropy hand one another a float32 tensor as large as the logits, which is saved, and make
two more in the backward pass. In parts, only the logits and two numbers for each row are saved, and the rest is
recomputed in the kernel that gives the logits' gradient. Likewise a batch norm's result follows from its input and two
numbers for each channel, a max pool saves a byte for each result (`pooling`), and dropout is elementwise work on a
seed. Other operators stay whole, so that the judge compares our kernels with eager's own.
"""

import math
from typing import Any

import torch

from kernelwright.backend import pooling
from kernelwright.capture import geometry

aten = torch.ops.aten
_LONGEST_HELD_ROW = 16384  # a longer one would be read again for its sum, after its maximum
_NONE, _MEAN = 0, 1  # ATen's numbers for a loss's `reduction`


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    if x.numel() == 0:
        return NotImplemented
    wide = _widened(x).contiguous()
    if x.dim() and (geometry.at_example(x.shape)[dim] or 0) > _LONGEST_HELD_ROW:
        result = wide - wide.logsumexp(dim, keepdim=True)
    else:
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


def _batch_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    running_mean: torch.Tensor,
    running_variance: torch.Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if not training or not isinstance(x.shape[1], int) or x.numel() == 0:
        return NotImplemented
    wide, along = _widened(x), [-1] + [1] * (x.dim() - 2)
    variance, mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0, keepdim=True)
    scale, count = (variance + eps).rsqrt(), x.numel() // x.shape[1]
    result = (wide - mean) * (scale if weight is None else scale * weight.view(along))
    result = result if bias is None else result + bias.view(along)
    running = [
        (old * (1 - momentum) + new.view(-1) * momentum).to(old.dtype)
        for old, new in ((running_mean, mean), (running_variance, variance * count / (count - 1)))
    ]
    return result.to(x.dtype), mean.view(-1), scale.view(-1), *running


def _batch_norm_backward(gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor | None, *rest: Any) -> Any:
    _, _, mean, scale, training, _, wanted = rest
    if not training or not isinstance(x.shape[1], int) or x.numel() == 0:
        return NotImplemented
    wide, along, axes = _widened(gradient), [-1] + [1] * (x.dim() - 2), [0, *range(2, x.dim())]
    centred, count = _widened(x) - mean.view(along), x.numel() // x.shape[1]
    total, moment = wide.sum(axes), (wide * centred).sum(axes)
    inner = wide - (total / count).view(along) - centred * (moment / count * scale * scale).view(along)
    found = inner * (scale if weight is None else scale * weight).view(along), moment * scale, total
    dtypes = [(x if like is None else like).dtype for like in (x, weight, weight)]
    return tuple(it.to(dtype) if want else None for it, dtype, want in zip(found, dtypes, wanted, strict=True))


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """One seed comes from PyTorch's generator, and the elements' numbers are SplitMix64's sequence from it."""
    if train is False or not 0 < p < 1 or not x.is_floating_point():
        return NotImplemented
    seed = torch.randint(-(2**63), 2**63 - 1, [1] * x.dim(), device=x.device)
    order = geometry.stride_order(x)
    counts = torch.arange(math.prod(x.shape), device=x.device).view([x.shape[axis] for axis in order])
    state = counts.permute(geometry.inverse(order)) * _signed(0x9E3779B97F4A7C15) + seed
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ ((state >> shift) & (2 ** (64 - shift) - 1))) * _signed(factor)
    stays = (state >> 32) >= round(p * 2**32) - 2**31
    return (_widened(x) * stays * (1 / (1 - p))).to(x.dtype), stays


RULES: dict[Any, Any] = {
    aten.detach.default: aten.alias.default,  # or each result that its own gradient reads would be saved
    aten._log_softmax.default: _log_softmax,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
    aten.nll_loss_forward.default: _nll_loss_forward,
    aten.nll_loss_backward.default: _nll_loss_backward,
    aten._native_batch_norm_legit_functional.default: _batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.avg_pool2d_backward.default: pooling.average_pool_backward,
    aten.max_pool2d_with_indices.default: pooling.max_pool,
    aten.max_pool2d_with_indices_backward.default: pooling.max_pool_backward,
}
# On the CPU, kernels only check what a GPU would run, and dropout draws as eager does.
RULES_ON_A_GPU = {**RULES, aten.native_dropout.default: _dropout}
