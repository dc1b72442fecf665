"""Draws and varies the inputs in the memory that the workers share, and sees what a call has done to them."""

from dataclasses import dataclass
from typing import Any

import torch

from kernelwright.compat.torch.tensors import storage_id
from kernelwright.worker.answers.expectation import Reference
from kernelwright.worker.calling import calls
from kernelwright.worker.calling.exchange import Exchange, Spec, spec_of
from kernelwright.worker.loading.task import TaskError, seed_all
from kernelwright.worker.tensors import comparison, layouts, variation

_GUARD_WORD = 0x7FF5_A5A5_7FF5_A5A5
_MOST_DRAWS = 8
LARGER = 8  # the scale of a trial


@dataclass(frozen=True)
class Variation:
    """How a trial's inputs differ from the task's, if it `renews` them. Fixed ones then get new values too."""

    renews: bool = False
    sign: str = "own"  # or "random", "negative", "positive"
    scale: float = 1
    shifts: bool = False


@dataclass
class FirstDraw:
    """The inputs on which the reference was surveyed. All others must have their layout."""

    seed: int
    form: str
    views: list[dict[str, Any]]
    names: list[str]
    storages: list[Spec]
    samples: list[torch.Tensor]
    outputs: calls.Named


def first_draw(reference: Reference, seed: int = 1) -> FirstDraw:
    """Surveys the reference, on the first seed whose indices are in range."""
    drawn = reference.task.draw_inputs(reference.device, seed)
    form, views, storages = calls.encode_form(drawn), layouts.views_in(drawn), layouts.storages_in(drawn)
    if len(views) != len(calls.tensors_in(drawn)):
        raise NotImplementedError("it has a sparse input")
    specs, samples = [spec_of("input", storage) for storage in storages], list(map(_sample, storages))
    try:
        return FirstDraw(seed, form, views, reference.names_of(drawn), specs, samples, reference.survey(drawn))
    except TaskError as error:
        if seed == _MOST_DRAWS or not isinstance(error.__cause__, IndexError):
            raise
    del drawn, storages
    return first_draw(reference, seed + 1)


def _sample(storage: torch.Tensor) -> torch.Tensor:
    return comparison.sample(storage, 0, 256).view(torch.uint8)


class Inputs:
    def __init__(self, reference: Reference, exchange: Exchange, first: FirstDraw) -> None:
        self._reference, self._exchange = reference, exchange
        self._first_seed, self._first_samples = first.seed, first.samples
        self._is_fixed: list[bool] | None = None
        self.slots = calls.arguments_in(exchange)
        self._storages = [layouts.storages_in(arguments) for arguments in self.slots]
        self.all = set(range(len(self._storages[0])))

    def reset(self, secret: int) -> None:
        self._exchange.words("inputs").fill_(_GUARD_WORD)
        self._secret = secret
        self.may_shuffle: set[int] = set()  # the storages for which a trial has shown that
        self.may_enlarge: set[int] = set()
        self.before: list[list[torch.Tensor]] = []  # for each slot, the storages that the reference changes
        self.left: dict[str, list[list[torch.Tensor]]] = {}  # and the same after each side's call

    def draw(self, slot: int, seed: int, how: Variation, varied: set[int] | None = None) -> None:
        """`varied` are the storages that `how` applies to. Where the task draws another layout, the first is taken."""
        targets, task, device = self._storages[slot], self._reference.task, self._reference.device
        inputs, is_first = task.draw_inputs(device, seed), seed == self._first_seed
        drawn = layouts.storages_in(inputs)
        if layouts.views_in(inputs) != self._exchange.layout["views"] or [*map(len, drawn)] != [*map(len, targets)]:
            drawn, is_first = layouts.storages_in(task.draw_inputs(device, self._first_seed)), True
        if self._is_fixed is None and not is_first:
            self._is_fixed = list(map(torch.equal, map(_sample, drawn), self._first_samples))
        for index, (target, storage) in enumerate(zip(targets, drawn, strict=True)):
            target.copy_(storage)
            is_fixed = is_first or bool(self._is_fixed and self._is_fixed[index])
            if (varied is None or index in varied) and how.renews and (is_fixed or how != Variation(renews=True)):
                seed_all(self._secret + seed + index)
                self._vary(slot, index, how, is_fixed)

    def _vary(self, slot: int, index: int, how: Variation, is_fixed: bool) -> None:
        storage = self._storages[slot][index]
        shuffles = how.sign == "random" or index in self.may_shuffle
        if not variation.is_varied(storage):
            if is_fixed and shuffles and (whole := self._filling(slot, storage)) is not None:
                variation.shuffle(whole)
            return
        if is_fixed:
            variation.jitter(storage, fills_zeros=shuffles)
        if how.sign != "own":
            variation.set_signs(storage, {"random": 0, "negative": -1, "positive": 1}[how.sign])
        if how.shifts:
            variation.shift(storage)
        if how.scale != 1:
            variation.rescale(storage, how.scale)

    def _filling(self, slot: int, storage: torch.Tensor) -> torch.Tensor | None:
        """The one argument that is all of `storage`. What lies between the elements of another need be no index."""
        tensors = calls.tensors_in(self.slots[slot])
        on_it = {id(tensor): tensor for tensor in tensors if storage_id(tensor) == storage_id(storage)}
        return next((tensor for tensor in on_it.values() if len(on_it) == 1 and layouts.is_dense(tensor)), None)

    def seeds_to_try(self, seed: int) -> list[int]:
        return [seed, seed + (1 << 20), seed + (2 << 20), self._first_seed]

    def usable_seed(self, seed: int) -> int:
        """One whose draw, as the task makes it, has its indices in range."""
        for each in self.seeds_to_try(seed) if self._reference.has_indices else ():
            self.draw(0, each, Variation())
            if self._reference.takes(self.slots[0]):
                return each
        return seed

    def draw_usable(self, slot: int, seed: int, how: Variation) -> None:
        """Draws again, and then leaves out the variation, while the reference would get an index out of range."""
        for each_seed, each_way in [*((it, how) for it in self.seeds_to_try(seed)), (seed, Variation())]:
            self.draw(slot, each_seed, each_way)
            if self._reference.takes(self.slots[slot]):
                return
        self.draw(slot, self._first_seed, Variation())

    def draw_nearly_the_same(self, seed: int, how: Variation) -> None:
        """The first slot keeps its values but for a few, where no sample of them is likely to look."""
        storages = self._storages[0]
        floats = [storage for storage in storages if variation.is_varied(storage)]
        old = [storage.clone() for storage in storages]
        self.draw_usable(0, seed, how)
        for index, (storage, before) in enumerate(zip(storages, old, strict=True)):
            if index in self.may_enlarge and variation.is_varied(storage):
                variation.rescale(storage, LARGER)  # so that the few show in a mean too
            variation.revert(storage, before, but=3 if variation.is_varied(storage) or not floats else 0)
        if not self._reference.takes(self.slots[0]):
            self.draw_usable(0, seed, how)

    def _fingerprint(self) -> torch.Tensor:
        """The sum notices any accident. The secret sample notices a change that was made to keep the sum."""
        words = self._exchange.words("inputs")
        return torch.cat([words.sum()[None], comparison.sample(words, self._secret)])

    def _changed(self, count: int) -> list[list[torch.Tensor]]:
        return [[storages[index] for index in self._reference.changed] for storages in self._storages[:count]]

    def seal(self, count: int) -> None:
        self.before = [[storage.clone() for storage in slot] for slot in self._changed(count)]
        self._sealed = self._fingerprint()

    def restore(self, side: str) -> bool:
        """Keeps what `side` left in the arguments that a call changes. Says whether all else is as it was sealed."""
        changed = self._changed(len(self.before))
        self.left[side] = [[storage.clone() for storage in slot] for slot in changed]
        for storages, contents in zip(changed, self.before, strict=True):
            for storage, content in zip(storages, contents, strict=True):
                storage.copy_(content)
        return side != "candidate" or torch.equal(self._fingerprint(), self._sealed)
