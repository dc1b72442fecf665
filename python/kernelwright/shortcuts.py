"""Makes a repeated call without its file's Python, whose checks and views take the host longer than the launches.

A file must expect any arguments. One call is followed through its `forward`, and shows which tensors go to the recorded
launches and how the results are returned. A native `Shortcut` does the same for the calls that are like that one.
"""

import dis
import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType, NoneType
from typing import Any

import torch

from kernelwright import _core
from kernelwright.compat.torch import tensors as memory
from kernelwright.compat.torch.modes import is_deterministic
from kernelwright.host.quick_launches import is_observed
from kernelwright.host.updates import overwrite
from kernelwright.launcher import launcher_for

_MOST_SHORTCUTS = 64
_FIRST_FOLLOWED = 2  # the file records a call when it comes for the second time
_LAST_FOLLOWED = 256
_REPLAYS = ("replay", "check_and_replay")
_CONSTANTS = (NoneType, int, float, str, type, enum.Enum, torch.dtype, torch.device, torch.Size)
_OF_LAYOUTS = frozenset(["__get__", "__len__", "dim", "is_contiguous", "numel", "size", "stride", "untyped_storage"])
_VIEWS = frozenset(
    "__getitem__ as_strided contiguous detach expand movedim permute reshape squeeze transpose unsqueeze view".split()  # noqa: SIM905
)
Work = Callable[[list[torch.Tensor]], list[torch.Tensor] | None]


@dataclass
class _Plan:
    """What a `Shortcut` is made from. Tensors are numbered: those in the arguments, then those that `work` makes."""

    arguments: Any
    result: Any
    place_of: Callable[[Any], int | None]  # the number of a tensor in either
    have_layouts: Callable[..., bool]
    before: list[Callable[[], bool]]  # each must give what it does now
    meanwhile: list[Callable[[], bool]]  # likewise, but the work can do no harm, and starts first
    spans: list[tuple[int, bool]]  # for each argument: its bytes, and whether it is overwritten
    weights: list[tuple[torch.Tensor, tuple[int, bool]]]  # which must stay where they are
    taken: list[int]  # by `work`
    work: Work
    address_of: Callable[[torch.Tensor], int] = torch.Tensor.data_ptr
    mark_changed: Callable[..., None] = torch.autograd.graph.increment_version


@dataclass
class _Replayed:
    """The call of the file's `replay`."""

    given: list[torch.Tensor]
    sizes: Sequence[int]
    overwritten: int
    is_harmless: bool
    made: list[torch.Tensor]


class _Following(torch.overrides.TorchFunctionMode):
    """Notices if `forward` goes by anything but its tensors' layouts, or does any work of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.is_paused = False
        self.are_plain: set[bool] = set()  # empty if the caller has turned such modes off

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not self.is_paused:
            is_view = function.__name__ in _VIEWS and result.untyped_storage() is args[0].untyped_storage()
            self.are_plain.add(is_view or function.__name__ in _OF_LAYOUTS)
        return result


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [it for it in _core.leaves_of(value) if isinstance(it, torch.Tensor)]


def _is_plain(value: Any) -> bool:
    leaves = _core.leaves_of(value)
    return all(memory.is_ordinary(it) if torch.is_tensor(it) else isinstance(it, _CONSTANTS) for it in leaves)


def _span(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _place(tensor: torch.Tensor, among: list[torch.Tensor]) -> int | None:
    """Its own, or else that of the only one of which it is a view from the start."""
    same = [i for i, it in enumerate(among) if it is tensor]
    same = same or [i for i, it in enumerate(among) if it.data_ptr() == tensor.data_ptr() and it.numel()]
    return same[0] if len(same) == 1 else None


def _with_updates(launcher: Work, targets: list[Any], results: int) -> Work:
    def work(given: list[torch.Tensor]) -> Any:
        if (made := launcher(given)) is not None:
            overwrite(list(zip((given[it] if type(it) is int else it for it in targets), made[results:], strict=False)))
        return made and made[:results]

    return work


def _work(recordings: Any, call: _Replayed, views: dict[int, torch.Tensor], are_own: list[bool]) -> Work | None:
    """`views` are the results that `forward` returns in other shapes. `are_own` tells arguments from their views."""
    key_of, sizes, overwritten = recordings.recorder.key_of, call.sizes, call.overwritten
    record = recordings.by_key.get((sizes, key_of(call.given, overwritten)))
    layouts = {place: (tuple(it.shape), it.stride()) for place, it in views.items()}
    if hasattr(record, "launches") and all(are_own[it] for it in record.targets if type(it) is int):
        allocations = [(*layouts.get(place, it[:2]), it[2]) for place, it in enumerate(record.allocations)]
        if launcher := launcher_for(record, allocations):
            return _with_updates(launcher, record.targets, record.results) if record.targets else launcher

    def replay(given: list[torch.Tensor]) -> Any:
        if (made := recordings.run((sizes, key_of(given, overwritten)), given)) is not None:
            for place, layout in layouts.items():
                made[place].as_strided_(*layout)
        return made

    return replay if record and all(are_own) else None


def _shortcut(recordings: Any, arguments: tuple[Any, ...], call: _Replayed, result: Any) -> _core.Shortcut | None:
    tensors, watch = _tensors_in(arguments), recordings.watch
    places = {id(it): place for place, it in enumerate(tensors)}
    taken = [place for it in call.given if (place := _place(it, tensors)) is not None]
    if not _is_plain(result) or len(places) < len(tensors) or len(taken) < len(call.given):
        return None
    views = {}
    for tensor in (it for it in _tensors_in(result) if id(it) not in places):
        place = _place(tensor, call.made)
        if place is None or len(tensors) + place in places.values():
            return None
        made = call.made[place]
        if not memory.is_dense(tensor) or (tensor.dtype, tensor.numel()) != (made.dtype, made.numel()):
            return None
        places[id(tensor)] = len(tensors) + place
        views.update({} if tensor is made else {place: tensor})
    work = _work(recordings, call, views, [it is tensors[place] for it, place in zip(call.given, taken, strict=True)])
    if work is None:
        return None
    changed = set(map(id, watch.overwritten.values())) if watch else set()
    looks: list[Callable[[], bool]] = [functools.partial(watch.is_current, may_have_moved=False)] if watch else []
    return _core.Shortcut(
        _Plan(
            arguments,
            result,
            lambda value: places.get(id(value)),
            memory.layout_test(tensors),
            before=[torch.is_grad_enabled, is_deterministic, is_observed, *([] if call.is_harmless else looks)],
            meanwhile=looks if call.is_harmless else [],
            spans=[(_span(it), place in taken[: call.overwritten]) for place, it in enumerate(tensors)],
            weights=[(it, (_span(it), id(it) in changed)) for it in (watch.weights if watch else ())],
            taken=taken,
            work=work,
        )
    )


class Shortcuts:
    """In the place of `model.forward`, on a GPU."""

    def __init__(self, file: Any, model: torch.nn.Module) -> None:
        self.file, self.model, self.forward = file, model, inspect.unwrap(type(model).forward)
        # A file for training has no record, and one that assigns attributes must go on doing so.
        assigns = any(it.opname in ("STORE_ATTR", "STORE_SUBSCR") for it in dis.get_instructions(self.forward))
        self.can_follow = not assigns and any(name in self.forward.__code__.co_names for name in _REPLAYS)
        self.recordings: Any = None  # the file's, for the module as it was when these were made
        self.latest: _core.Shortcut | None = None
        self.by_layouts: dict[Any, _core.Shortcut] = {}
        self.misses: dict[Any, int] = {}

    def __call__(self, *arguments: Any) -> Any:
        if (latest := self.latest) and (served := latest(arguments)):
            return served[0]
        return self._unserved(arguments, latest) if self.can_follow else self.model.forward(*arguments)

    def _unserved(self, arguments: tuple[Any, ...], tried: _core.Shortcut | None) -> Any:
        key = torch.is_grad_enabled(), *map(memory.layout_of, _tensors_in(arguments))
        if (known := self.by_layouts.get(key)) and known is not tried and (served := known(arguments)):
            self.latest = known
            return served[0]
        if len(self.misses) > 16 * _MOST_SHORTCUTS:
            self.misses = {}
        count = self.misses[key] = self.misses.get(key, 0) + 1
        is_due = _FIRST_FOLLOWED <= count <= _LAST_FOLLOWED and count.bit_count() == 1
        # With gradients, results are tied to any weight that may come to require them.
        may_tie = is_due and torch.is_grad_enabled() and next(self.model.parameters(), None) is not None
        has_room = known is not None or len(self.by_layouts) < _MOST_SHORTCUTS
        if not is_due or may_tie or not has_room or is_observed() or not _is_plain(arguments):
            result = self.model.forward(*arguments)
            self._follow_recordings()
            return result
        result, calls = self._followed(arguments)
        self._follow_recordings()
        if len(calls) == 1 and (shortcut := _shortcut(self.recordings, arguments, calls[0], result)):
            self.latest = self.by_layouts[key] = shortcut
        return result

    def _follow_recordings(self) -> None:
        """The file makes new ones when the module has changed. What held the old ones must let their memory go."""
        if (recordings := self.file.RECORDINGS.get(self.model)) is not self.recordings:
            is_first, self.recordings = self.recordings is None, recordings
            self.latest, self.by_layouts, self.misses = None, {}, self.misses if is_first else {}

    def _followed(self, arguments: tuple[Any, ...]) -> tuple[Any, list[_Replayed]]:
        """Makes the call. Gives its result, and its replays if it did nothing else."""
        calls, following, names = [], _Following(), dict(vars(self.file))

        def unobserved(name: str, *args: Any, **options: Any) -> Any:
            following.is_paused = True
            result = getattr(self.file, name)(*args, **options)
            following.is_paused = False
            if name in _REPLAYS:
                sizes, overwritten = options.get("sizes", ()), options.get("overwritten", 0)
                calls.append(_Replayed(args[-1], sizes, overwritten, name != "replay", result))
            return result

        names.update({name: functools.partial(unobserved, name) for name in (*_REPLAYS, "watched")})
        copy = FunctionType(self.forward.__code__, names, None, self.forward.__defaults__)

        def forward(*arguments: Any) -> Any:
            with following:
                return copy(*arguments)

        try:
            result = self.file.inference_only(forward)(self.model, *arguments)
        finally:
            names.clear()  # the wrapper refers to itself, and would keep the call's tensors until a collection
        is_tied = any(it.requires_grad for it in _tensors_in(result)) and torch.is_grad_enabled()
        return result, calls if following.are_plain == {True} and not is_tied and self.recordings is not None else []
