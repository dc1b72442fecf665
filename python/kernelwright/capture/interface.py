"""Reads how `forward` is called."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from kernelwright.capture.spelling import Guard, guard, literal
from kernelwright.compat.torch.trees import keystr, tree_flatten_with_path


class Signature:
    """The parameters of `forward`, where each tensor is among them, and guards on all else that it was passed."""

    def __init__(self, module: torch.nn.Module, inputs: Sequence[Any]) -> None:
        signature = inspect.signature(module.forward)
        bound = signature.bind(*inputs)
        plain = [_with_plain_default(parameter) for parameter in signature.parameters.values()]
        self.names = list(signature.parameters)
        self.parameters = str(inspect.Signature(plain))[1:-1]
        self.tensors: list[str] = []
        self.guards: list[Guard] = []
        for parameter in plain:
            if parameter.name in bound.arguments:
                self._add(parameter.name, bound.arguments[parameter.name])
            elif parameter.default is parameter.empty:
                self.guards.append((f"len({parameter.name})", "0"))
            else:
                self.guards.append((parameter.name, repr(parameter.default)))

    def _add(self, expression: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.append(expression)
        elif not any(isinstance(leaf, torch.Tensor) for _, leaf in tree_flatten_with_path(value)[0]):
            self.guards.append(guard(expression, value))
        else:
            self.guards.append((f"len({expression})", str(len(value))))
            for path, child in tree_flatten_with_path(value, is_leaf=lambda item: item is not value)[0]:
                self._add(expression + keystr(path), child)


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def _with_plain_default(parameter: inspect.Parameter) -> inspect.Parameter:
    """A default that has no literal becomes None. The graph holds its effect, and a guard lets nothing else in."""
    default = parameter.default if parameter.default is parameter.empty else _Code(literal(parameter.default))
    return parameter.replace(default=default, annotation=parameter.empty)
