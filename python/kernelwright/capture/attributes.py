"""The tensors that a module holds, and how others take their place while it is traced."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map

from kernelwright.capture.spelling import CaptureError, attribute

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_BUILT_IN = vars(torch.nn.Module()).keys() - _REGISTRIES


class Held(NamedTuple):
    path: str
    expression: str  # Python that yields it
    tensor: torch.Tensor
    is_registered: bool  # as a parameter or a buffer


def _own(module: torch.nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BUILT_IN}


def _is_size(value: Any) -> bool:
    """It would come back from a tree as a plain tuple."""
    return isinstance(value, torch.Size)


class HeldTensors:
    """Plain attributes, also inside lists and dicts, and then the parameters and the buffers."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._modules = list(model.named_modules())
        for path, module in self._modules:
            if isinstance(module, torch.jit.ScriptModule):
                raise CaptureError(f"{attribute(model, path)} is TorchScript; use the module that it was made from")
        registered = dict((*model.named_parameters(), *model.named_buffers()))
        known = set(map(id, registered.values()))
        plain = [
            Held(expression.removeprefix("self."), expression, tensor, False)
            for expression, tensor in self._plain().items()
            if id(tensor) not in known
        ]
        self.all = plain + [Held(path, attribute(model, path), tensor, True) for path, tensor in registered.items()]
        self.replaced: list[str] = []  # what `forward` replaces with something of another shape or dtype

    def shares_memory(self, held: Held) -> bool:
        others = (other.tensor for other in self.all if other.tensor is not held.tensor)
        is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
        return any(other.layout == torch.strided and is_alias(other, held.tensor) for other in others)

    def _plain(self) -> dict[str, torch.Tensor]:
        return {
            attribute(self._model, f"{path}.{name}") + keystr(keys): leaf
            for path, module in self._modules
            for name, value in _own(module).items()
            if name not in _REGISTRIES
            for keys, leaf in tree_flatten_with_path(value)[0]
            if isinstance(leaf, torch.Tensor)
        }

    def _current(self) -> list[Any]:
        plain = self._plain()
        registered = {
            f"{path}.{name}".removeprefix("."): tensor
            for path, module in self._modules
            for name, tensor in (*module._parameters.items(), *module._buffers.items())
        }
        return [registered.get(held.path) if held.is_registered else plain.get(held.expression) for held in self.all]

    @contextlib.contextmanager
    def standing_in(self, traced: Sequence[torch.Tensor]) -> Iterator[None]:
        """Puts `traced` in the place of `all`. Assigning one meanwhile counts as overwriting it.

        Afterwards the modules have the attributes that they had before, with the same contents.
        """
        by_identity = {id(held.tensor): tensor for held, tensor in zip(self.all, traced, strict=True)}
        saved = [(module, dict(vars(module))) for _, module in self._modules]
        try:
            for module, _ in saved:
                own = tree_map(lambda leaf: by_identity.get(id(leaf), leaf), _own(module), is_leaf=_is_size)
                vars(module).update(own)
            before, known = self._current(), dict(self._model.named_parameters())
            yield
            if created := dict(self._model.named_parameters()).keys() - known:
                raise CaptureError(f"forward creates the parameter {min(created)}; create it in the constructor")
            self._overwrite(before, self._current())
        finally:
            for module, attributes in saved:
                vars(module).clear()
                vars(module).update(attributes)

    def _overwrite(self, before: list[Any], after: list[Any]) -> None:
        updates = []
        for held, old, new in zip(self.all, before, after, strict=True):
            if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                if held.is_registered:
                    raise CaptureError(f"forward assigns {held.expression} a tensor of another shape or dtype")
                self.replaced.append(held.expression)
            elif new is not old and not held.is_registered and self.shares_memory(held):
                self.replaced.append(held.expression)  # as spectral_norm's weight, which starts as the parameter's data
            elif new is not old:
                updates.append((old, new.clone()))
        for old, new in updates:
            old.copy_(new)
