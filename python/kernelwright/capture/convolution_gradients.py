"""Takes a convolution's backward pass apart: into a convolution the other way, and a product with its windows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _windows(image: torch.Tensor, counts: Sequence[int], taps: Sequence[int], axes: list[Any]) -> torch.Tensor:
    """As [batch, *counts, *taps, channels]."""
    windows = F.pad(image, [padding for _, padding, _ in reversed(axes) for _ in "lr"])
    for axis, (count, length, (stride, _, dilation)) in enumerate(zip(counts, taps, axes, strict=True), 2):
        windows = windows.unfold(axis, dilation * (length - 1) + 1, stride).narrow(axis, 0, count)[..., ::dilation]
    return windows.movedim(1, -1)


def _of_weight(image: torch.Tensor, result: torch.Tensor, weight: torch.Tensor, axes: Any, groups: int) -> torch.Tensor:
    """One sum over the batch and all positions, which can be cut into slices."""
    taps, pixels = weight.shape[2:], result.shape[0] * math.prod(result.shape[2:])
    windows = _windows(image, result.shape[2:], taps, axes).reshape(pixels, math.prod(taps), groups, -1)
    rows = result.movedim(1, -1).reshape(pixels, groups, -1).permute(1, 2, 0)
    products = rows @ windows.permute(2, 0, 1, 3).flatten(2)
    return products.reshape(len(weight), *taps, -1).movedim(-1, 1)


def backward(gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, _: Any, *settings: Any) -> Any:
    *along, is_transposed, _, groups, wanted = settings
    stride, padding, dilation = along = [list(it) * ((x.dim() - 2) // len(it)) for it in along]
    if not all(isinstance(it, int) for it in x.shape) or x.numel() == 0 or x.is_complex():
        return NotImplemented
    axes, found = list(zip(*along, strict=True)), list[Any]([None] * 3)
    if wanted[0]:
        spans = zip(gradient.shape[2:], weight.shape[2:], axes, strict=True)
        reached = [(count - 1) * step - 2 * pad + apart * (taps - 1) + 1 for count, taps, (step, pad, apart) in spans]
        rest = [0 if is_transposed else size - it for size, it in zip(x.shape[2:], reached, strict=True)]
        whole = torch.convolution(gradient, weight, None, stride, padding, dilation, not is_transposed, rest, groups)
        found[0] = whole[:, :, *(slice(size) for size in x.shape[2:])]
    if wanted[1]:
        found[1] = _of_weight(*((gradient, x) if is_transposed else (x, gradient)), weight, axes, groups)
    order = _CHANNELS_LAST.get(x.dim(), torch.contiguous_format)
    is_last = any(not it.is_contiguous() and it.is_contiguous(memory_format=order) for it in (x, weight))
    laid_out = [
        it if it is None else it.contiguous(memory_format=order if is_last else torch.contiguous_format)
        for it in found[:2]
    ]
    return *laid_out, gradient.sum([0, *range(2, x.dim())]) if wanted[2] else None
