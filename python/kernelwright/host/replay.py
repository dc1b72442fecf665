"""Records a call's launches once its sizes repeat, and makes later calls from the record."""

import _thread
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelwright.host.launching import launched
from kernelwright.host.quick_launches import is_observed, launched_quickly
from kernelwright.host.watching import MODULE_WATCHES, watched


class Recordings:
    """One module's, by what they are good for. They hold until it changes or a weight moves in memory."""

    MOST = 32

    def __init__(self, kind: Any, device: torch.device, watch: Any) -> None:
        self.recorder, self.device, self.watch = kind(device), device, watch
        self.weights: list[torch.Tensor] = list(watch.tensors.values()) if watch else []
        self.addresses = list(map(torch.Tensor.data_ptr, self.weights))
        self.by_key: dict[Any, Any] = {}
        self.calls: dict[Any, tuple[int, ...]] = {}  # when the last three were, counted in calls
        self.places: dict[Any, list[int]] = {}  # of the arguments of the last one that no record served
        self.now = 0
        self.lock = _thread.allocate_lock()

    def are_for(self, device: torch.device, watch: Any) -> bool:
        is_same = device == self.device and watch is self.watch
        return is_same and (not watch or self.addresses == list(map(torch.Tensor.data_ptr, self.weights)))

    def run(self, key: Any, arguments: list[torch.Tensor]) -> Any:
        """The results, or None if no record serves."""
        record = self.by_key.get(key)
        results = record(arguments) if record else None
        if len(self.by_key) == self.MOST and results is not None:
            self.note_call(key)
        return results

    def note_call(self, key: Any) -> None:
        self.now += 1
        self.calls[key] = self.now, *self.calls.get(key, ())[:2]
        if len(self.calls) > 32 * self.MOST:
            self.calls, self.places = {it: self.calls.get(it, (0,)) for it in list(self.by_key)}, {}

    def record(self, key: Any, launch: Any, module: Any, arguments: list[Any], sizes: Any, overwritten: int) -> None:
        earlier = self.places.get(key) or [-1] * len(arguments)
        stayed = [i < overwritten or it.data_ptr() == earlier[i] for i, it in enumerate(arguments)]
        self.by_key[key] = self.recorder.record(launch, module, arguments, sizes, stayed)

    def is_due(self, key: Any) -> bool:
        """An old record gives way only to a call that has just come three times, so few are made in vain."""
        calls = self.calls.get(key, ())
        if not calls or torch.cuda.is_current_stream_capturing():
            return False
        if key not in self.by_key and len(self.by_key) == self.MOST and len(calls) == 3 and self.now - calls[2] < 16:
            del self.by_key[min(self.by_key, key=lambda it: self.calls.get(it, ()))]
        return bool(self.by_key.get(key, len(self.by_key) < self.MOST))


RECORDINGS: "weakref.WeakKeyDictionary[Any, Recordings]" = weakref.WeakKeyDictionary()


def replay(
    kind: Any,
    launch: Callable[..., Any],
    module: Any,
    device: torch.device,
    arguments: list[torch.Tensor],
    sizes: Sequence[int] = (),
    overwritten: int = 0,
    watch: Any = None,
) -> Any:
    """As `launched`, and from the second call like it by a record. The first arguments may be `overwritten`."""
    if device.type != "cuda" or is_observed():
        return launched(launch, module, device, [*arguments, *sizes])
    recordings = RECORDINGS.get(module)
    if recordings is None or not recordings.are_for(device, watch):
        recordings = RECORDINGS[module] = Recordings(kind, device, watch)
    key = sizes, kind.key_of(arguments, overwritten)
    if (results := recordings.run(key, arguments)) is None:
        with recordings.lock, torch.cuda.device(device.index):
            if (results := recordings.run(key, arguments)) is None and recordings.is_due(key):
                recordings.record(key, launch, module, arguments, sizes, overwritten)
                results = recordings.run(key, arguments)
    if results is None:  # this also compiles the kernels and prepares frozen weights, which a recording cannot
        results = launched_quickly(launch, module, device, [*arguments, *sizes])
        recordings.note_call(key)
        recordings.places[key] = list(map(torch.Tensor.data_ptr, arguments))
    return results


def check_and_replay(
    built_for: Any, kind: Any, launch: Any, module: Any, device: torch.device, arguments: Any, sizes: Any = ()
) -> Any:
    """For launches that can do no harm: they start at once, and the module is checked while they run."""
    recordings = RECORDINGS.get(module)
    watch = MODULE_WATCHES.get(module)
    if recordings and watch and recordings.are_for(device, watch) and not is_observed():
        results = recordings.run((sizes, kind.key_of(arguments, 0)), arguments)
        if results is not None and watch.is_current():
            return results
    return replay(kind, launch, module, device, arguments, sizes, watch=watched(module, built_for))
