"""Calls a module, and watches what its `forward` depends on and changes beside tensors' values."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from kernelwright.capture.attributes import ABSENT, Contents, HeldTensors, Key
from kernelwright.capture.data_attribute import FollowingData
from kernelwright.capture.generators import watching_generators
from kernelwright.capture.misreadings import refusing_misreadings
from kernelwright.capture.origins import noting_assignments
from kernelwright.capture.spelling import CaptureError, ControlFlowError, literal
from kernelwright.capture.staging import Plan, Unstageable, settle, staging
from kernelwright.compat.torch.modules import PARAMETERS, REGISTRIES
from kernelwright.compat.torch.symbols import DATA_DEPENDENT_ERRORS
from kernelwright.worker.loading import sources
from kernelwright.worker.loading.task import OnDevice

_IMMUTABLE_TYPE = 1 << 8


def refusal_in(error: BaseException) -> BaseException | None:
    return next((it for it in sources.causes(error) if isinstance(it, ControlFlowError)), None)


class Observed(NamedTuple):
    result: Any
    read: set[Key]  # the attributes that it read as it found them, absent ones too
    assigned: dict[Key, Any]  # those that each call gives a new value
    filled: dict[Key, list[torch.Tensor]]  # those that it read and then gave another form, as a cache is filled
    dropped: set[Key]  # those that it gave a value that is no state


@contextlib.contextmanager
def _noting_reads(held: HeldTensors, read: set[Key]) -> Iterator[None]:
    numbers = {id(owner.value): number for number, owner in enumerate(held.owners)}
    tables = [vars(owner.value) for owner in held.owners]

    def spy_on(kind: type) -> Any:
        original = kind.__getattribute__

        def spy(owner: Any, name: str) -> Any:
            if (number := numbers.get(id(owner))) is not None and (number, name) not in read:
                found = held.installed.get((number, name))
                if (
                    name not in tables[number]
                    or (found is not None and found.value is tables[number][name])
                    or name in REGISTRIES
                ):
                    read.add((number, name))
            return original(owner, name)  # type: ignore[call-arg]

        return mock.patch.object(kind, "__getattribute__", spy)

    kinds = {
        torch.nn.Module if isinstance(owner.value, torch.nn.Module) else type(owner.value) for owner in held.owners
    }
    with contextlib.ExitStack() as spies:
        for kind in kinds:
            if not kind.__flags__ & _IMMUTABLE_TYPE:
                spies.enter_context(spy_on(kind))
        yield
    for number, owner in enumerate(held.owners):
        if type(owner.value).__flags__ & _IMMUTABLE_TYPE:
            read.update(key for key in held.installed if key[0] == number)


def call_forward(model: torch.nn.Module, inputs: list[Any], device: str, plan: Plan | None) -> Any:
    """The module's own hooks are left out: they run around the emitted forward too."""
    arguments = Contents.of(inputs)
    with (
        watching_generators(),
        OnDevice(device),
        FollowingData(),
        refusing_misreadings(Unstageable),
        staging(plan, device) if plan else contextlib.nullcontext(),
    ):
        try:
            result = settle(model.forward(*inputs))
        except DATA_DEPENDENT_ERRORS as error:
            refusal = ControlFlowError(
                "what forward does next depends on a tensor's values, in a way that no graph holds"
            )
            raise refusal.with_traceback(error.__traceback__) from None
    if not arguments.is_same(Contents.of(inputs)):
        raise CaptureError("forward changes a list or dict that it is given; return the new items instead")
    return result


def _has_form_of(old: Contents, new: Contents) -> bool:
    def is_alike(a: Any, b: Any) -> bool:
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            return (a.shape, a.dtype) == (b.shape, b.dtype)
        return a is b

    return old.structure == new.structure and all(map(is_alike, old.leaves, new.leaves))


def _is_spelled(contents: Contents) -> bool:
    """Whether Python can be written for it, of plain tuples, lists and dicts."""

    def is_plain(value: Any) -> bool:
        if type(value) in (tuple, list, dict):
            return all(map(is_plain, value.items() if isinstance(value, dict) else value))
        return isinstance(value, torch.Tensor) or literal(value) is not None

    return is_plain(contents.value)


def _note_change(held: HeldTensors, key: Key, old: Contents, new: Contents, seen: Observed) -> None:
    owner, name = held.owners[key[0]], held.expression(key) if new.value is not ABSENT else key[1]
    tensors = [leaf for leaf in new.leaves if isinstance(leaf, torch.Tensor)]
    layers = [leaf for leaf in new.leaves if isinstance(leaf, torch.nn.Module)]
    is_registered = owner.table_of(key[1]) is not vars(owner.value)
    if key[1] in vars(owner.value).get(PARAMETERS, ()) or any(list(layer.parameters()) for layer in layers):
        raise CaptureError(f"forward creates the parameter {name.removeprefix('self.')}; create it in the constructor")
    if is_registered and isinstance(old.value, torch.Tensor) and not _has_form_of(old, new):
        raise CaptureError(f"forward assigns {name} a tensor of another shape or dtype")
    if key in seen.read and isinstance(old.value, int | float):
        raise CaptureError(f"forward changes {name}; keep such state in a buffer")
    if key in seen.read and not _has_form_of(old, new):
        seen.filled[key] = tensors
    elif _is_spelled(new):
        seen.assigned[key] = new.value
    elif tensors:
        raise CaptureError(f"forward stores tensors in {name}, which is not a plain tuple, list or dict")
    else:
        seen.dropped.add(key)


def observe(model: torch.nn.Module, held: HeldTensors, inputs: list[Any], device: str, plan: Plan | None) -> Observed:
    read: set[Key] = set()
    with _noting_reads(held, read), noting_assignments() as lines:
        result = call_forward(model, inputs, device, plan)
    seen = Observed(result, read, {}, {}, set())
    for key, (old, new) in held.changes(held.installed).items():
        try:
            _note_change(held, key, old, new, seen)
        except CaptureError as error:
            raise error.with_traceback(lines.get((id(held.owners[key[0]].value), key[1]))) from None
    return seen
