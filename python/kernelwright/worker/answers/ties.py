"""Finds, among the outcomes that the reference's ties and near-ties allow, the one that is nearest to an answer."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from kernelwright.worker.answers.choices import Choice, Choices, repeating
from kernelwright.worker.loading.task import TaskError
from kernelwright.worker.tensors import comparison
from kernelwright.worker.tensors.layouts import bits_of

Run = Callable[[AbstractContextManager[Any]], list[torch.Tensor]]

_ERRORS_OF_SLACK = 4
_MOST_PAIRS = 24
_FRUITLESS_PAIRS = 5
_STAND_IN_SEED = 1000


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() > 1 and tensor.numel() else 1)


def _distances(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if not first.is_floating_point():
        return (_rows(first) != _rows(second)).sum(1)
    return (_rows(first).double().nan_to_num(0, 0, 0) - _rows(second).double().nan_to_num(0, 0, 0)).abs().sum(1)


class _Nearest:
    """Row by row, whichever of the outcomes offered is nearest to `target`."""

    def __init__(self, target: torch.Tensor, first: torch.Tensor) -> None:
        self.target, self.found = target, first.clone(memory_format=torch.contiguous_format)
        self._distances = _distances(target, first)
        self.is_replaced = torch.zeros_like(self._distances, dtype=torch.bool)

    def offer(self, outcome: torch.Tensor) -> bool:
        if outcome.shape != self.target.shape:
            return False
        distances = _distances(self.target, outcome)
        is_nearer = 2 * distances < self._distances
        _rows(bits_of(self.found))[is_nearer] = _rows(bits_of(outcome))[is_nearer]
        self._distances = torch.where(is_nearer, distances, self._distances)
        self.is_replaced |= is_nearer
        return bool(is_nearer.any())


class Ties:
    """An answer that returns indices says itself how it broke its ties: the reference is `guided` to do the same.

    For other choices, such as a router's, `search` tries many ways. Two scores tie if they are within a few times the
    error that the reference's own scores have. Exact scores, such as inputs, tie only if they are equal.
    """

    truth: list[torch.Tensor] | None
    guided_truth: list[torch.Tensor]

    def __init__(self, run: Run, run_in_float64: Run, got: list[torch.Tensor], leeway: float) -> None:
        self._run, self._run_in_float64, self._got = run, run_in_float64, got
        self.guided = run(choices := Choices())
        self.made = choices.made
        exact: list[Choice | None] = [*self._find_truth(), *[None] * len(self.made)]
        self._slacks = [self._slack(choice, wide, leeway) for choice, wide in zip(self.made, exact, strict=False)]
        self._proposed: dict[int, torch.Tensor] = {}
        self._linked: set[int] = set()
        self._link()
        if self._proposed:
            self.guided = run(choices := Choices(self._guide))
            self.made = choices.made
            self._find_truth()
        self.expected = self.guided
        self.strays = [{"mean": 0.0, "worst": 0.0} for _ in got]
        self._ranges: dict[int, comparison.Range] = {}

    def _find_truth(self) -> list[Choice]:
        try:
            found = self._run_in_float64(choices := repeating(self.made))
        except (TaskError, torch.OutOfMemoryError):
            self.truth, self.guided_truth = None, self.guided
            return []
        fits = [tensor.shape for tensor in found] == [tensor.shape for tensor in self.guided]
        self.truth = found if fits else None
        self.guided_truth = self.truth or self.guided
        return choices.made

    @staticmethod
    def _slack(choice: Choice, exact: Choice | None, leeway: float) -> float:
        if not (error := choice.error_against(exact)):
            return 0
        return max(_ERRORS_OF_SLACK * error, 2 * max(leeway, torch.finfo(choice.scores.dtype).eps) * choice.size())

    def _link(self) -> None:
        for index, (ours, theirs) in enumerate(zip(self._got, self.guided, strict=False)):
            if theirs.is_floating_point() or theirs.dtype == torch.bool or ours.shape != theirs.shape:
                continue
            for number, choice in reversed(list(enumerate(self.made))):
                own, proposed = choice.picks_in(theirs), choice.picks_in(ours)
                if own is not None and proposed is not None and torch.equal(own, choice.picked[..., : own.shape[-1]]):
                    self._proposed.setdefault(number, proposed)
                    self._linked.add(index)
                    break

    def _guide(self, number: int, choice: Choice) -> torch.Tensor | None:
        proposed = self._proposed.get(number)
        fits = proposed is not None and proposed.shape[:-1] == choice.picked.shape[:-1]
        return choice.accepting(proposed, self._slacks[number]) if fits and proposed is not None else None

    def _shaken(self, seed: int, sign: int, strength: float) -> tuple[list[torch.Tensor], float]:
        """An outcome, and the share of rows in which a choice fell another way."""
        flipped = 0.0

        def steer(number: int, choice: Choice) -> torch.Tensor | None:
            nonlocal flipped
            if number in self._proposed or number >= len(self._slacks):
                return self._guide(number, choice)
            picks = choice.shaken(strength * self._slacks[number], seed and seed * 4096 + number, sign)
            flipped += float((picks != choice.picked).any(-1).float().mean())
            return picks

        return self._run(Choices(steer)), flipped

    def search(self) -> None:
        """Some outcomes stand in for an honest answer. The distance left to them counts as the reference's error."""
        if len(self._proposed) == len(self.made):
            return
        free = [i for i, it in enumerate(self._got) if i not in self._linked and it.shape == self.guided[i].shape]
        nearest = {index: _Nearest(self._got[index], self.guided[index]) for index in free}
        self._ranges = {i: comparison.Range(self.guided[i]) for i in free if not self._got[i].is_floating_point()}
        stand_ins = []
        for outcome, flipped in (self._shaken(_STAND_IN_SEED + n // 2, (-1) ** n, 0.25) for n in range(4)):
            floats = (i for i in free if flipped and i not in self._ranges and outcome[i].shape == self.guided[i].shape)
            stand_ins += [(index, _Nearest(outcome[index], self.guided[index])) for index in floats]
        last_gain = 0
        for pair in range(_MOST_PAIRS):
            for outcome, flipped in (self._shaken(pair, sign, 1 if pair % 2 else 0.4) for sign in (1, -1)):
                for index, each in [*nearest.items(), *stand_ins] if flipped else []:
                    last_gain = pair if each.offer(outcome[index]) else last_gain
                for index in free if flipped else []:
                    self._note(index, outcome[index], flipped)
            if pair - last_gain >= _FRUITLESS_PAIRS:
                break
        for index, each in stand_ins:
            self._add_stray(index, each.found, each.target)
        self.expected = [nearest[i].found if i in nearest else tensor for i, tensor in enumerate(self.guided)]
        if self.truth is not None:
            self.truth = [tensor.clone(memory_format=torch.contiguous_format) for tensor in self.truth]
            for index, each in nearest.items():
                exact = _rows(self.truth[index])
                exact[each.is_replaced] = _rows(each.found).to(exact.dtype)[each.is_replaced]

    def _note(self, index: int, outcome: torch.Tensor, flipped: float) -> None:
        own = self.guided[index]
        if index in self._ranges:
            self._ranges[index].add(outcome)
        elif outcome.shape == own.shape:
            # A choice that reaches many more rows than its own, as through attention or a mean, cannot be matched.
            moved = _distances(outcome, own) > 2 * torch.finfo(own.dtype).eps * _distances(own, torch.zeros_like(own))
            if moved.float().mean() > 4 * flipped:
                self._add_stray(index, own, outcome)

    def _add_stray(self, index: int, first: torch.Tensor, second: torch.Tensor) -> None:
        gap = comparison.errors(first, second)[1]
        self.strays[index] = {key: max(value, gap[key]) for key, value in self.strays[index].items()}

    def extremes(self, index: int) -> tuple[torch.Tensor, ...]:
        """Of an integer output, over the outcomes of the search."""
        return (self._ranges[index].low, self._ranges[index].high) if index in self._ranges else ()
