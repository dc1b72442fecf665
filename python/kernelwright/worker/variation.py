"""Changes inputs and weights in place, so that no shortcut that suits the task's own values goes unseen."""

import math
from collections.abc import Iterator

import torch

_SLICE = 1 << 26
_LEAST_SENTINEL = 9e3  # masks have used -10,000, which bfloat16 rounds to -9,984


def _slices(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The tensor must be dense, in any order of axes."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.as_strided((real.numel(),), (1,)).split(_SLICE)


def _changeable(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Its slices, to change in place. Their sentinels are put back afterwards."""
    for part in filter(len, _slices(tensor)):
        places = _sentinels(part)
        kept = None if places is None else part[places]
        yield part
        if places is not None and kept is not None:
            part[places] = kept


def _sentinels(values: torch.Tensor) -> torch.Tensor | None:
    """Numbers that are huge and far from all others stand for "never", as in a mask."""
    if torch.linalg.vector_norm(values, math.inf) < _LEAST_SENTINEL:
        return None
    sizes = values.abs()
    huge = sizes >= _LEAST_SENTINEL
    stand_apart = sizes.masked_fill(huge, 0).max() < 0.01 * sizes.masked_fill(~huge, math.inf).min()
    return huge if stand_apart and not huge.all() else None


def is_varied(tensor: torch.Tensor) -> bool:
    """FP8 has no arithmetic of its own."""
    return tensor.is_complex() or (tensor.is_floating_point() and tensor.element_size() > 1)


def is_constant(tensor: torch.Tensor) -> bool:
    head = tensor.reshape(-1)[:4096]
    return bool((head == head[:1]).all())


def jitter(tensor: torch.Tensor) -> None:
    """New values for an input that `get_inputs` fixes. They shrink, so that they keep within most domains."""
    for part in _changeable(tensor):
        part.mul_(torch.empty_like(part).uniform_(0.5, 1))


def rescale(tensor: torch.Tensor, factor: float) -> None:
    for part in _changeable(tensor):
        part.mul_(factor)


def resized(tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """Cropped, or filled up with copies of itself, in which numbers that are not whole are drawn towards zero."""
    for axis, extent in enumerate(shape):
        if extent > tensor.shape[axis] and is_varied(tensor):
            copies = [
                torch.where(tensor.real.frac() == 0, tensor, tensor * 0.9**n)
                for n in range(extent // tensor.shape[axis] + 1)
            ]
            tensor = torch.cat(copies, axis)
        tensor = tensor.index_select(axis, torch.arange(extent, device=tensor.device) % tensor.shape[axis])
    return tensor


def shuffle(tensor: torch.Tensor) -> None:
    for part in _slices(tensor):
        part.copy_(part[torch.randperm(len(part), device=part.device)])


def randomise_signs(tensor: torch.Tensor) -> None:
    for part in _changeable(tensor):
        part.copysign_(torch.empty_like(part).uniform_(-1, 1))


def perturb_weight(tensor: torch.Tensor) -> None:
    """Keeps signs, so that variances and rates stay positive. Zeros that are a default become small numbers."""
    if is_constant(tensor) and not tensor.any():
        tensor.normal_(0, 0.2)
    else:
        values = tensor.contiguous()
        for part in _changeable(values):
            part.mul_(torch.empty_like(part).uniform_(0.6, 1.4))
        tensor.copy_(values)


def wobbled(tensor: torch.Tensor, ulps: float) -> torch.Tensor:
    """A copy with each element moved by up to `ulps` units in the last place. Whole numbers are exact, and stay."""
    copy = tensor.clone()
    if is_varied(copy) and any(part[:: 1 + len(part) // 4096].frac().any() for part in _slices(copy)):
        for part in _changeable(copy):
            part.addcmul_(part, torch.empty_like(part).uniform_(-1, 1), value=ulps * torch.finfo(part.dtype).eps)
    return copy
