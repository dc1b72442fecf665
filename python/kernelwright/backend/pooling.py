"""Takes a small max pool apart, so that it saves one byte for each result, and neither its input nor int64 indices.

Both passes become elementwise work on shifted views, which joins the kernels of the norm and the activation before it.
So does the backward pass of a small average pool.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

_MOST_TAPS = 9


@dataclass
class _Axis:
    size: int
    taps: int
    stride: int
    padding: int

    @property
    def windows(self) -> int:
        return (self.size + 2 * self.padding - self.taps) // self.stride + 1


class _Pool:
    """Its tensors are [batch, height, width, channels] if the input lies so, and else [planes, height, width, 1]."""

    def __init__(self, x: torch.Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]) -> None:
        pairs = (([*it] * 2)[:2] for it in (kernel, stride or kernel, padding))
        self.rows, self.columns = itertools.starmap(_Axis, zip(x.shape[-2:], *pairs, strict=True))
        self.device, self.leading = x.device, x.shape[:-2]
        self.is_channels_last = x.dim() == 4 and not x.is_contiguous() and x.permute(0, 2, 3, 1).is_contiguous()
        farthest = (self.rows.taps - 1) * self.columns.size + self.columns.taps - 1
        self.narrow = torch.uint8 if farthest < 2**8 else torch.int16 if farthest < 2**15 else torch.int32

    def arranged(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 2, 3, 1) if self.is_channels_last else x.reshape(-1, *x.shape[-2:], 1)

    def restored(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 3, 1, 2) if self.is_channels_last else x.reshape(*self.leading, *x.shape[1:3])

    def positions(self, rows: int, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
        count = functools.partial(torch.arange, dtype=torch.int32, device=self.device)
        return count(rows)[:, None, None], count(columns)[:, None]

    def corners(self) -> torch.Tensor:
        """The index that each window would have for its first tap."""
        row, column = self.positions(self.rows.windows, self.columns.windows)
        row, column = row * self.rows.stride - self.rows.padding, column * self.columns.stride - self.columns.padding
        return row * self.columns.size + column

    def taps(self, x: torch.Tensor, fill: float) -> Iterator[tuple[int, torch.Tensor]]:
        """Each one's distance from the corner, and what it sees of `x` in every window."""
        rows, columns = self.rows, self.columns
        padded = F.pad(x, (0, 0, columns.padding, columns.padding, rows.padding, rows.padding), value=fill)
        for i, j in itertools.product(range(rows.taps), range(columns.taps)):
            yield (
                i * columns.size + j,
                padded[:, i :: rows.stride, j :: columns.stride][:, : rows.windows, : columns.windows],
            )

    def spread(self, x: torch.Tensor, back: Sequence[int]) -> torch.Tensor:
        """For each position of the input, the value of the window `back` from the last one to start by there."""
        for dim, axis, steps in zip((1, 2), (self.rows, self.columns), back, strict=True):
            after = max(-(-(axis.size + axis.padding) // axis.stride) - axis.windows - steps, 0)
            x = F.pad(x, (0, 0) * (3 - dim) + (steps, after)).unsqueeze(dim + 1)
            x = x.expand(*x.shape[: dim + 1], axis.stride, *x.shape[dim + 2 :]).flatten(dim, dim + 1)
            x = x.narrow(dim, axis.padding, axis.size)
        return x


def _pool_of(x: torch.Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, rounds_up: bool) -> _Pool | None:
    if rounds_up or any(it != 1 for it in dilation) or not all(isinstance(it, int) for it in x.shape[-2:]):
        return None
    pool = _Pool(x, kernel, stride, padding)
    return pool if pool.rows.taps * pool.columns.taps <= _MOST_TAPS and x.is_floating_point() and x.numel() else None


def max_pool(
    x: torch.Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), rounds_up: bool = False
) -> Any:
    if (pool := _pool_of(x, kernel, stride, padding, dilation, rounds_up)) is None:
        return NotImplemented
    taps = list(pool.taps(pool.arranged(x), -torch.inf))
    inside = pool.taps(torch.ones((1, *x.shape[-2:], 1), dtype=torch.bool, device=x.device), False)
    best = functools.reduce(torch.maximum, (seen for _, seen in taps)).contiguous()
    chosen = torch.zeros((), dtype=pool.narrow, device=x.device)
    for (distance, seen), (_, is_inside) in reversed(list(zip(taps, inside, strict=True))):
        chosen = torch.where(((seen == best) & is_inside) | (seen != seen), distance, chosen)
    return pool.restored(best), pool.restored((chosen.contiguous() + pool.corners()).long())


def _summed(pool: _Pool, gradient: torch.Tensor, counts: Callable[..., torch.Tensor], divisor: int = 1) -> torch.Tensor:
    """For each position of the input, the gradients of the windows whose tap (i, j) on it `counts(back, i, j)`."""
    rows, columns = pool.rows, pool.columns
    row, column = pool.positions(rows.size, columns.size)
    wide, shares = torch.promote_types(gradient.dtype, torch.float32), []
    for back in itertools.product(*(range(-(-it.taps // it.stride)) for it in (rows, columns))):
        i = (row + rows.padding) % rows.stride + back[0] * rows.stride
        j = (column + columns.padding) % columns.stride + back[1] * columns.stride
        is_tap = counts(back, i, j) & (j < columns.taps)
        shares.append(torch.where(is_tap, pool.spread(pool.arranged(gradient), back), 0).to(wide))
    total = functools.reduce(torch.add, shares)
    return pool.restored((total if divisor == 1 else total / divisor).to(gradient.dtype).contiguous())


def max_pool_backward(gradient: torch.Tensor, x: torch.Tensor, *settings: Any) -> Any:
    if (pool := _pool_of(x, *settings[:5])) is None:
        return NotImplemented
    chosen = (pool.arranged(settings[5]).int() - pool.corners()).to(pool.narrow)
    return _summed(pool, gradient, lambda back, i, j: pool.spread(chosen, back) == i * pool.columns.size + j)


def average_pool_backward(gradient: torch.Tensor, x: torch.Tensor, *settings: Any) -> Any:
    kernel, stride, padding, rounds_up, counts_padding, divisor = settings
    if (pool := _pool_of(x, kernel, stride, padding, (), rounds_up)) is None or (any(padding) and not counts_padding):
        return NotImplemented
    return _summed(pool, gradient, lambda _, i, j: i < pool.rows.taps, divisor or pool.rows.taps * pool.columns.taps)
