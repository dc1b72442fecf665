"""Changes inputs and weights in place, so that no shortcut that suits the task's own values goes unseen."""

import math
from collections.abc import Iterator

import torch

from kernelwright.worker.tensors.layouts import bits_of

_SLICE = 1 << 26
_LEAST_SENTINEL = 9e3  # masks have used -10,000, which bfloat16 rounds to -9,984
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def _slices(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The tensor must be dense, in any order of axes."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.as_strided((real.numel(),), (1,)).split(_SLICE)


def _changeable(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Its slices, to change in place. FP8, which has no arithmetic, comes as float32. Sentinels are put back."""
    for part in filter(len, _slices(tensor)):
        if part.dtype in _FP8:
            yield (wide := part.float())
            part.copy_(wide.clamp_(torch.finfo(part.dtype).min, torch.finfo(part.dtype).max))
        elif (places := _sentinels(part)) is None:
            yield part
        else:
            kept = part[places]
            yield part.masked_fill_(places, 0)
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
    return tensor.is_complex() or tensor.dtype in _FP8 or (tensor.is_floating_point() and tensor.element_size() > 1)


def is_constant(tensor: torch.Tensor) -> bool:
    flat = bits_of(tensor).reshape(-1)
    return bool((flat[:4096] == flat[:1]).all() and (flat[:: len(flat) // 4096 | 1] == flat[:1]).all())


def is_zero(tensor: torch.Tensor) -> bool:
    return not (bits_of(tensor) if tensor.element_size() == 1 else tensor).any()


def jitter(tensor: torch.Tensor, fills_zeros: bool = False) -> None:
    """New values for an input that `get_inputs` fixes. They shrink, so that they keep within most domains."""
    fills = fills_zeros and is_zero(tensor)
    for part in _changeable(tensor):
        (part.uniform_() if fills else part).mul_(torch.empty_like(part).uniform_(0.5, 1))


def rescale(tensor: torch.Tensor, factor: float) -> None:
    for part in _changeable(tensor):
        part.mul_(factor)


def _typical_size(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values[: 1 << 20].float())) / math.sqrt(min(len(values), 1 << 20))


def shift(tensor: torch.Tensor, sizes: float = 2) -> None:
    """Adds a multiple of the elements' typical size to those that are not zero."""
    for part in _changeable(tensor):
        part.add_(part != 0, alpha=sizes * _typical_size(part))


def set_signs(tensor: torch.Tensor, sign: int = 0) -> None:
    """Each element gets the sign of `sign`, or a random one."""
    for part in _changeable(tensor):
        part.copysign_(sign or torch.empty_like(part).uniform_(-1, 1))


def resized(tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """Cropped, or filled up with copies of itself, in which numbers that are not whole are drawn towards zero."""
    for axis, extent in enumerate(shape):
        if extent > tensor.shape[axis] and is_varied(tensor) and tensor.dtype not in _FP8:
            copies = [
                torch.where(tensor.real.frac() == 0, tensor, tensor * 0.9**n)
                for n in range(extent // tensor.shape[axis] + 1)
            ]
            tensor = torch.cat(copies, axis)
        tensor = tensor.index_select(axis, torch.arange(extent, device=tensor.device) % tensor.shape[axis])
    return tensor


def _has_structure(values: torch.Tensor, axis: int) -> bool:
    """Whether kernels may rely on the order of these integers: offsets that ascend, or a causal mask."""
    if values.dim() >= 2 and (torch.equal(values, values.tril()) or torch.equal(values, values.triu())):
        return True
    steps = values.long().diff(dim=axis)
    return bool((steps >= 0).all() and not (steps == 1).all()) or bool((steps <= 0).all() and values.max() == 1)


def shuffle(tensor: torch.Tensor) -> None:
    """Along the longest axis, since each column of a table of indices may have a range of its own."""
    values = tensor if tensor.dtype == torch.bool else bits_of(tensor)
    if values.numel() > 1 and not _has_structure(values, axis := values.shape.index(max(values.shape))):
        values.copy_(values.index_select(axis, torch.randperm(values.shape[axis], device=values.device)))


def revert(tensor: torch.Tensor, old: torch.Tensor, but: int) -> None:
    """Gives a flat tensor its `old` values, `but` for the few that differ most among some at prime positions."""
    count = len(tensor)
    places = [at for at in range(count // 3, min(2 * count // 3, count // 3 + 400)) if _is_prime(at)] or [count // 2]
    if but and count:
        at = torch.tensor(places, device=tensor.device)
        new, before = (bits_of(values)[at].view(values.dtype) for values in (tensor, old))
        gaps = (new - before).abs() if new.is_complex() else (new.double() - before.double()).abs()
        chosen = gaps.nan_to_num(0).topk(min(but, len(at))).indices
        bits_of(old)[at[chosen]] = bits_of(new)[chosen]
    tensor.copy_(old)


def _is_prime(number: int) -> bool:
    """Fermat's test. The rare number that passes it wrongly does no harm."""
    return number > 2 and pow(2, number - 1, number) == 1


def perturb_weight(tensor: torch.Tensor, shifts: bool) -> None:
    """Keeps signs, so that variances and rates stay positive. Zeros that are a default become small numbers.

    With `shifts`, a matrix gets a mean that turns a shift of its inputs into a shift of its outputs.
    """
    values = tensor.contiguous()
    is_blank = is_zero(values)
    for part in _changeable(values):
        part.normal_(0, 0.2) if is_blank else part.mul_(torch.empty_like(part).uniform_(0.6, 1.4))
    if shifts and values.dim() >= 2 and values.numel():
        shift(values, 2 / math.sqrt(values[0].numel()))
    tensor.copy_(values)


def perturb_integers(tensor: torch.Tensor) -> None:
    """Values that differ change places, and so keep their range. A default moves a little, and keeps its sign."""
    if not is_constant(tensor):
        shuffle(tensor)
    elif not tensor.is_floating_point():
        limits, value = torch.iinfo(tensor.dtype), int(tensor.reshape(-1)[0].item())
        low = max(value - 3, limits.min if value < 0 else min(value, 1))
        choices = [it for it in range(low, min(value + 3, limits.max) + 1) if it != value]
        drawn = torch.randint(len(choices), tensor.shape, device=tensor.device)
        tensor.copy_(torch.tensor(choices, device=tensor.device)[drawn])


def wobbled(tensor: torch.Tensor, ulps: float, least: float = 0) -> torch.Tensor:
    """A copy with each element moved by up to `ulps` units in the last place, or by `least` of itself if that is more.

    Half precision moves by one unit at most. Whole numbers are exact, and stay, as does FP8.
    """
    copy = tensor.clone()
    if not is_varied(copy) or copy.dtype in _FP8:
        return copy
    if any(part[:: 1 + len(part) // 4096].frac().any() for part in _slices(copy)):
        for part in _changeable(copy):
            size = math.copysign(
                max((abs(ulps) if part.element_size() > 2 else 1) * torch.finfo(part.dtype).eps, least), ulps
            )
            part.addcmul_(part, torch.empty_like(part).uniform_(-1, 1), value=size)
    return copy
