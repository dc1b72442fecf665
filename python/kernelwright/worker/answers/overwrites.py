"""Settles which write stays where the reference scatters several values to one place. PyTorch leaves that open."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from kernelwright.compat.torch.modes import TorchDispatchMode
from kernelwright.worker.tensors.layouts import bits_of
from kernelwright.worker.tensors.operators import by_name, name_of

Run = Callable[[AbstractContextManager[Any]], list[torch.Tensor]]

LAST = -1
_VALUES_AT = {"scatter": 3, "index_copy": 3, "index_put": 2, "index_put_impl": 2, "put": 2}
_ROUNDINGS = 16


def has_overwrites(operators: set[str]) -> bool:
    return any(name.strip("_") in _VALUES_AT for name in operators)


def _writes_of(name: str, args: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The number of the element that each write goes to, and its value."""
    target, values = args[0], args[_VALUES_AT[name]]
    numbers = torch.arange(target.numel(), device=target.device).view(target.shape)
    if name == "scatter":
        return numbers.gather(args[1], args[2]), values[tuple(map(slice, args[2].shape))]
    if name == "index_copy":
        return numbers.index_select(args[1], args[2]), values
    if name == "put":
        return numbers.take(args[1]), values
    places = torch.ops.aten.index(numbers, args[1])
    return places, values.expand(places.shape)


class Winners(TorchDispatchMode):
    """Of the writes to each place, the one at `rank` stays, counting round."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank, self.most_writes = rank, 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func).strip("_"), kwargs or {}
        if (at := _VALUES_AT.get(name)) and isinstance(args[at], torch.Tensor) and args[at].numel() > 1:
            given = by_name(func, args, kwargs)
            if not given.get("accumulate") and not given.get("reduce"):
                args = (*args[:at], self._agreed(*_writes_of(name, args)), *args[at + 1 :])
        return func(*args, **kwargs)

    def _agreed(self, places: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """With the winner's value in every write to its place."""
        if not places.numel():
            return values
        _, group, counts = places.flatten().unique(return_inverse=True, return_counts=True)
        self.most_writes = max(self.most_writes, int(counts.max()))
        winners = group.argsort(stable=True)[counts.cumsum(0) - counts + self._rank % counts]
        return bits_of(values).flatten()[winners[group]].view(values.dtype).view(values.shape)


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def _gaps(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    first, second = _wide(first), _wide(second)
    is_same = (first == second) | (first.isnan() & second.isnan())
    return (first - second).double().abs().nan_to_num(torch.inf, torch.inf).masked_fill(is_same, 0)


def _nearer(target: torch.Tensor, best: torch.Tensor, outcome: torch.Tensor) -> torch.Tensor:
    if not target.shape == best.shape == outcome.shape:
        return best
    return torch.where(_gaps(target, outcome) < _gaps(target, best), bits_of(outcome), bits_of(best)).view(best.dtype)


def nearest_outcomes(run: Run, answers: list[list[torch.Tensor]], most_ranks: int) -> list[list[torch.Tensor]]:
    """For each answer, element by element, the nearest that some rank gives. Nothing if no place is written twice."""
    last = run(winners := Winners(LAST))
    if winners.most_writes == 1:
        return []
    nearest = [last] * len(answers)
    for rank in range(min(winners.most_writes - 1, most_ranks)):
        outcome = run(Winners(rank))
        pairs = zip(answers, nearest, strict=True)
        nearest = [list(itertools.starmap(_nearer, zip(*pair, outcome, strict=False))) for pair in pairs]
    return nearest


def is_rounding_apart(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or not first.numel():
        return first.shape == second.shape
    epsilon = torch.finfo(first.dtype).eps if first.is_floating_point() else 0
    return bool(_gaps(first, second).max() <= _ROUNDINGS * epsilon * first.double().nan_to_num(0, 0, 0).abs().max())


def moved(got: torch.Tensor, nearest: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """`got`, as far from `expected` as it is from `nearest`. An integer that is not `nearest` stays as it is."""
    if not got.shape == nearest.shape == expected.shape:
        return got
    is_met = _gaps(got, nearest) == 0
    if got.is_floating_point():
        shifted = _wide(got) - _wide(nearest) + _wide(expected)
        got = torch.where(_wide(nearest).isfinite() & _wide(expected).isfinite(), shifted, _wide(got)).to(got.dtype)
    return torch.where(is_met, bits_of(expected), bits_of(got)).view(got.dtype)
