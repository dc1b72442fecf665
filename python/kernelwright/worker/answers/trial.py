"""One call of the reference, and the measurement of an answer against it."""

import contextlib
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from kernelwright.worker.answers import choices, jumps, overwrites
from kernelwright.worker.answers.expectation import Reference
from kernelwright.worker.answers.ties import Ties
from kernelwright.worker.calling.calls import named_state
from kernelwright.worker.loading.task import TaskError, seed_all
from kernelwright.worker.tensors import comparison, layouts, variation

Size = dict[str, float]
Mode = AbstractContextManager[Any]


@contextlib.contextmanager
def _nested(outer: Mode | None, inner: Mode | None) -> Iterator[None]:
    with outer or contextlib.nullcontext(), inner or contextlib.nullcontext():
        yield


def _larger(first: Size, second: Size) -> Size:
    return {key: max(value, second[key]) for key, value in first.items()}


class Trial:
    """`expected` and `truth` are the reference's own, until `allow_for_ties` brings them towards the answer."""

    def __init__(self, reference: Reference, arguments: tuple[Any, ...], seed: int) -> None:
        self.reference, self.arguments, self.seed = reference, arguments, seed
        found = reference.run(arguments, seed)
        self.names = [name for name, _ in found]
        self._unwritten = reference.unwritten(arguments, seed)
        self.expected = self.own = self.written([tensor for _, tensor in found])
        self._whole_truth: list[torch.Tensor] | None = None
        self._ties: Ties | None = None
        self._keeps_last_writes = False

    def _under(self, mode: Mode | None) -> Mode:
        return _nested(overwrites.Winners(overwrites.LAST) if self._keeps_last_writes else None, mode)

    def written(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """With zeros wherever the reference leaves an output uninitialised."""
        tensors = list(tensors)
        for index, places in self._unwritten.items():
            if tensors[index].shape == places.shape:
                tensors[index] = layouts.bits_of(tensors[index]).masked_fill(places, 0).view(tensors[index].dtype)
        return tensors

    def run(self, mode: Mode | None = None, arguments: Any = None) -> list[torch.Tensor]:
        found = self.reference.run(self.arguments if arguments is None else arguments, self.seed, self._under(mode))
        return self.written([tensor for _, tensor in found])

    def run_in_float64(self, mode: Mode | None = None) -> list[torch.Tensor]:
        return self.written(self.reference.run_in_float64(self.arguments, self.seed, self._under(mode)))

    def take(self, answer: list[torch.Tensor], truth_share: float, must_fit: bool) -> None:
        """`answer` may leave out the last entries. With a `truth_share` of 0 the reference stands in for the truth."""
        self.got, self.expected, self._ties = self.written(answer), self.own, None
        self.rows: Any = slice(None)
        self.truth, self.has_truth = self.own, False
        self.no_truth = self._find_truth(truth_share, must_fit) if truth_share else None

    def _find_truth(self, share: float, must_fit: bool) -> str | None:
        """Says why, if float64 cannot be had."""
        try:
            if share < 1 and self._whole_truth is None:
                rows = {
                    comparison.difference(ours, theirs, [])["worst_at"] // (theirs.numel() // len(theirs))
                    for ours, theirs in zip(self.got, self.own, strict=False)
                    if theirs.dim() and theirs.numel()
                }
                if part := self.reference.run_rows_in_float64(self.arguments, self.own, share, rows):
                    (self.rows, self.truth), self.has_truth = part, True
                    return None
            self._whole_truth = self._whole_truth or self.run_in_float64()
        except torch.OutOfMemoryError:
            if must_fit:
                raise
            return "it does not fit in memory"
        except TaskError as error:
            return str(error)
        if [tensor.shape for tensor in self._whole_truth] != [tensor.shape for tensor in self.own]:
            return "it gives other shapes"
        self.truth, self.has_truth = self._whole_truth, True
        return None

    def _rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if isinstance(self.rows, slice) else tensor[self.rows]

    def allow_for_overwrites(self, most_ranks: int, leeway: float, must_fit: bool) -> bool:
        """Takes out of the answer what other winners among the writes to one place account for, if there are any.

        If they account for the reference's own answer too, all its runs now have the same winners, so that its races
        do not count as its error.
        """
        is_guided = self.reference.uses_choices
        answers = [self.own] if is_guided else [self.own, self.got]
        if not (found := overwrites.nearest_outcomes(self.run, answers, most_ranks)):
            return False
        if is_guided:
            guided = functools.partial(self._guided, leeway)
            found += overwrites.nearest_outcomes(guided, [self.got], most_ranks) or [self.own]
        nearest_to_own, nearest = found
        is_pinned = not self._keeps_last_writes and all(map(overwrites.is_rounding_apart, self.own, nearest_to_own))
        if is_pinned:
            self._keeps_last_writes, self._whole_truth = True, None
            self.own = self.run()
        if is_pinned or self._ties:
            self.take(self.got, float(self.has_truth), must_fit)
        self.got = list(map(overwrites.moved, self.got, nearest, self.own))
        return True

    def _guided(self, leeway: float, winners: Mode) -> list[torch.Tensor]:
        """The outcome under `winners`, with ties broken as the answer's indices say."""
        return Ties(
            lambda mode: self.run(_nested(winners, mode)),
            lambda mode: self.run_in_float64(_nested(winners, mode)),
            self.got,
            leeway,
        ).guided

    def allow_for_ties(self, leeway: float, searches: bool) -> None:
        """Where scores tie to within their rounding, takes the outcome nearest to the answer as the right one."""
        self._ties = None
        ties = Ties(self.run, self.run_in_float64, self.got, leeway)
        if searches:
            ties.search()
        if all(ours.shape == theirs.shape for ours, theirs in zip(ties.expected, self.own, strict=True)):
            self._ties, self.expected, self.rows = ties, ties.expected, slice(None)
            self.has_truth = self.has_truth and ties.truth is not None
            self.truth = ties.truth if self.has_truth and ties.truth else self.expected

    def allow_for_jumps(self, nearness: jumps.Nearness) -> None:
        """Takes out of the answer what near-ties at the reference's step functions account for."""
        if outcomes := jumps.outcomes_at_jumps(self.run, self.run_in_float64, nearness):
            each = zip(self.got, self.expected, self.own, zip(*outcomes, strict=True), strict=False)
            self.got = [jumps.excused(ours, theirs, own, list(ends)) for ours, theirs, own, ends in each]

    def measure(self, tolerances: list[float]) -> list[dict[str, Any]]:
        outputs = []
        for index, (ours, theirs) in enumerate(zip(self.got, self.expected, strict=False)):
            scale, error, own_error = comparison.errors(self.truth[index], self._rows(ours), self._rows(theirs))
            stray = self._ties.strays[index] if self._ties else {"mean": 0.0, "worst": 0.0}
            outputs.append(
                {
                    "name": self.names[index],
                    "elements": theirs.numel(),
                    "epsilon": torch.finfo(theirs.dtype).eps if theirs.is_floating_point() else 0,
                    "scale": scale,
                    "candidate": error,
                    "reference": _larger(own_error, stray),
                    "stray": stray,
                    "difference": comparison.difference(ours, theirs, tolerances),
                }
            )
        return outputs

    def _wobbled_run(self, seed: int, ulps: float, leeway: float) -> list[torch.Tensor]:
        seed_all(seed)
        move = functools.partial(variation.wobbled, ulps=ulps, least=leeway)
        arguments = layouts.remade(self.arguments, move)
        state = named_state(self.reference.model) if leeway else []
        with self.reference.with_weights({name: move(tensor.contiguous()) for name, tensor in state}):
            return self.run(choices.repeating(self._ties.made) if self._ties else None, arguments)

    def wobble(self, runs: int, ulps: float, leeway: float) -> list[dict[str, Any]]:
        """Reruns the reference with its inputs' last bits changed, or with inputs and weights changed by `leeway`.

        Gives how far it then strays: from the truth, or with `leeway` from its own answer. For an integer output, gives
        how many elements of the answer lie outside the range of all that the reference has given there.
        """
        own = self._ties.guided if self._ties else self.own
        centre = own if leeway or not self.has_truth else self._ties.guided_truth if self._ties else self.truth
        strays = [{"mean": 0.0, "worst": 0.0} for _ in self.got]
        ranges = {i: comparison.Range(own[i]) for i, it in enumerate(self.got) if not it.is_floating_point()}
        for index, seen in ranges.items():
            seen.add(self.expected[index], self.truth[index], *(self._ties.extremes(index) if self._ties else ()))
        for run in range(runs):
            try:  # opposite moves in pairs, so that a tie of two falls both ways
                found = self._wobbled_run(self.seed + 1 + run // 2, ulps * (-1) ** run, leeway)
            except TaskError:
                continue
            for index, (tensor, ours) in enumerate(zip(found, self.got, strict=False)):
                if index in ranges:
                    ranges[index].add(tensor)
                elif tensor.shape == ours.shape:
                    part = tensor if centre[index].shape == tensor.shape else self._rows(tensor)
                    strays[index] = _larger(strays[index], comparison.errors(centre[index], part)[1])
            del found
        return [
            {"stray": stray, "unexcused": ranges[index].count_outside(self.got[index]) if index in ranges else 0}
            for index, stray in enumerate(strays)
        ]
