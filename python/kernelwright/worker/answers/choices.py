"""Watches and steers the reference's argmax, top-k and sort, where a tie leaves more than one right answer."""

from collections.abc import Callable
from typing import Any

import torch

from kernelwright.compat.torch.modes import TorchDispatchMode
from kernelwright.worker.tensors import comparison
from kernelwright.worker.tensors.operators import by_name

aten = torch.ops.aten
SELECTORS = {aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim, aten.median.dim}
SELECTORS |= {aten.kthvalue.default, aten.topk.default, aten.sort.default, aten.sort.stable}


class Choice:
    """One call of a selecting operator. `scores` and `picked` have the axis that it selects along last."""

    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any], indices: torch.Tensor) -> None:
        given = by_name(operator, args, kwargs)
        self._select = lambda scores: operator(scores, *args[1:], **kwargs)
        self._axis, self._shape = given["dim"], args[0].shape
        self.is_ordered, self.is_stable = given.get("sorted", True), bool(given.get("stable"))
        self.indices = indices
        self.scores = self._as_rows(args[0]).clone(memory_format=torch.contiguous_format)
        self.picked = self._as_rows(indices).clone()

    def _as_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._axis is None:
            return tensor.reshape(-1)
        return (tensor if tensor.dim() == len(self._shape) else tensor.unsqueeze(self._axis)).movedim(self._axis, -1)

    def from_rows(self, rows: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        return (rows if self._axis is None else rows.movedim(-1, self._axis)).reshape(shape)

    def picks_in(self, output: torch.Tensor) -> torch.Tensor | None:
        """`output` in the form of `picked`, if it has the shape of the indices or of the first few in each row."""
        if output.numel() == self.indices.numel():
            return self._as_rows(output.reshape(self.indices.shape)).long()
        if self._axis is None or output.dim() != self.indices.dim() or not output.numel():
            return None
        rows = self._as_rows(output).long()
        return rows if rows.shape[:-1] == self.picked.shape[:-1] and rows.numel() < self.picked.numel() else None

    def error_against(self, exact: "Choice | None") -> float:
        """Of the scores that are near the picked ones. A masked score's rounding decides nothing."""
        if not self.scores.is_floating_point():
            return 0
        size = self.size()
        if exact is None or exact.scores.shape != self.scores.shape:
            return torch.finfo(self.scores.dtype).eps * size
        return max(
            float((ours - wide).nan_to_num_(0, 0, 0).abs_().masked_fill_(ours.abs() > 16 * size, 0).max())
            for ours, wide in comparison.slices(self.scores, exact.scores, dtype=torch.float64)
        )

    def size(self) -> float:
        return float(self.scores.gather(-1, self.picked).double().nan_to_num(0, 0, 0).abs().max())

    def accepting(self, proposed: torch.Tensor, slack: float) -> torch.Tensor:
        """`picked`, but with each row of `proposed` that selects the same scores to within `slack`."""
        count, extent = proposed.shape[-1], self.scores.shape[-1]
        own, inside = self.picked[..., :count], proposed.clamp(0, extent - 1)
        ours, theirs = (self.scores.gather(-1, picks).double() for picks in (inside, own))
        if not self.is_ordered:
            ours, theirs = ours.sort().values, theirs.sort().values
        is_tied = torch.isclose(ours, theirs, rtol=0, atol=slack, equal_nan=True) & (inside == proposed)
        is_right = is_tied.all(-1, keepdim=True) & (proposed.sort().values.diff() != 0).all(-1, keepdim=True)
        if self.is_stable and slack == 0:
            return self.picked
        return torch.cat([torch.where(is_right, proposed, own), self.picked[..., count:]], -1)

    def shaken(self, slack: float, seed: int, sign: int) -> torch.Tensor:
        """What it picks once each score has moved by up to `slack`. Seed 0 moves them by their position."""
        if self.is_stable and slack == 0:
            return self.picked
        scores = self.scores.double().nan_to_num(1e300, 1e299, -1e299)
        if seed:
            generator = torch.Generator(scores.device).manual_seed(seed)
            noise = torch.empty_like(scores, memory_format=torch.contiguous_format).uniform_(-1, 1, generator=generator)
        else:
            noise = torch.linspace(-1, 1, scores.shape[-1], dtype=torch.float64, device=scores.device)
        moved = scores + sign * noise * (slack + 1e-10 * scores.abs() + 1e-200)
        result = self._select(self.from_rows(moved, self._shape))
        return self._as_rows(result if isinstance(result, torch.Tensor) else result[1])


Steering = Callable[[int, Choice], torch.Tensor | None]


class Choices(TorchDispatchMode):
    """`steer` gets each choice with its number, and may say what to pick instead."""

    def __init__(self, steer: Steering = lambda number, choice: None) -> None:
        super().__init__()
        self.made: list[Choice] = []
        self._steer = steer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in SELECTORS or not args[0].dim():
            return result
        values, indices = (None, result) if isinstance(result, torch.Tensor) else result
        if not indices.numel():
            return result
        choice = Choice(func, args, kwargs or {}, indices)
        if (picks := self._steer(len(self.made), choice)) is not None:
            choice.picked = picks
            indices.copy_(choice.from_rows(picks, indices.shape))
            if values is not None:
                values.copy_(choice.from_rows(choice.scores.gather(-1, picks), values.shape))
        self.made.append(choice)
        return result


def repeating(made: list[Choice]) -> Choices:
    """Picks what was picked before."""

    def steer(number: int, choice: Choice) -> torch.Tensor | None:
        fits = number < len(made) and made[number].scores.shape == choice.scores.shape
        return made[number].picked if fits and made[number].picked.shape == choice.picked.shape else None

    return Choices(steer)
