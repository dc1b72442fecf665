"""Calls a module, and watches what its `forward` depends on beside tensors."""

import random
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from kernelwright.capture.data_attribute import FollowingData
from kernelwright.capture.spelling import CaptureError, Guard, attribute, guard, literal, sequence
from kernelwright.worker.task import OnDevice

_MOST_MODE_GUARDS = 3


class Observed(NamedTuple):
    outputs: list[torch.Tensor]
    result: str  # Python for what `forward` returns, with {0}, {1}, ... for the outputs
    guards: list[Guard]


def _generator_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2]


def observe(model: torch.nn.Module, inputs: list[Any], device: str) -> Observed:
    before = {path: (module, dict(vars(module))) for path, module in model.named_modules()}
    paths = {id(module): path for path, (module, _) in before.items()}
    read: dict[tuple[str, str], None] = {}

    def spy(module: torch.nn.Module, name: str) -> Any:
        if id(module) in paths:
            read[paths[id(module)], name] = None
        return object.__getattribute__(module, name)

    generators = _generator_states()
    with mock.patch.object(torch.nn.Module, "__getattribute__", spy), OnDevice(device), FollowingData():
        try:
            output = model(*inputs)
        except (GuardOnDataDependentSymNode, DataDependentOutputException) as error:
            refusal = CaptureError(
                "what forward does next depends on a tensor's values; choose with torch.where, "
                'or compile in pieces with torch.compile(backend="kernelwright")'
            )
            raise refusal.with_traceback(error.__traceback__) from None
    if generators != _generator_states():
        raise CaptureError("forward draws from Python's or NumPy's generator, which a compiled module cannot follow")

    settings = {(path, name): before[path][1][name] for path, name in read if name in before[path][1]}
    changed = {
        (path, name): old for (path, name), old in settings.items() if vars(before[path][0]).get(name) is not old
    }
    for (path, name), old in changed.items():
        if isinstance(old, int | float) and old != vars(before[path][0]).get(name):
            raise CaptureError(f"forward changes {attribute(model, path)}.{name}; keep such state in a buffer")
    outputs: list[torch.Tensor] = []
    result = _spell_result(output, outputs)
    return Observed(outputs, result, _guards(model, {k: value for k, value in settings.items() if k not in changed}))


def _guards(model: torch.nn.Module, settings: dict[tuple[str, str], Any]) -> list[Guard]:
    """On the modes that mattered, and on the top module's own settings. The constructor's guard covers the rest."""
    modes = [
        (f"{attribute(model, path)}.training", repr(v)) for (path, name), v in settings.items() if name == "training"
    ]
    if len(modes) > _MOST_MODE_GUARDS and all(module.training == model.training for module in model.modules()):
        modes = [("training_modes(self)", repr({model.training}))]
    own = [
        guard(attribute(model, name), value)
        for (path, name), value in settings.items()
        if not path and name != "training" and not name.startswith("_") and literal(value) is not None
    ]
    return modes + own


def _spell_result(value: Any, outputs: list[torch.Tensor]) -> str:
    if isinstance(value, torch.Tensor):
        outputs.append(value)
        return f"{{{len(outputs) - 1}}}"
    if isinstance(value, list | tuple):
        return sequence([_spell_result(item, outputs) for item in value], isinstance(value, tuple))
    if isinstance(value, dict):
        pairs = [f"{_spell_result(key, outputs)}: {_spell_result(item, outputs)}" for key, item in value.items()]
        return "{{" + ", ".join(pairs) + "}}"
    if (text := literal(value)) is None:
        raise CaptureError(f"forward returns a {type(value).__name__}: return tensors, numbers, tuples, lists or dicts")
    return text.replace("{", "{{").replace("}", "}}")
