"""Makes a module's plain tensor attributes inputs of its graph. Export would take their values as constants."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map

from kernelwright.capture.spelling import attribute


class TensorAttributes:
    """The tensors, also inside lists and dicts, that a module holds but not as parameters or buffers."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._holders = [
            (module, name, value, attribute(model, f"{path}.{name}"))
            for path, module in model.named_modules()
            for name, value in vars(module).items()
            if self._leaves(value)
        ]
        self.tensors = self._current()  # by the Python that yields each
        self.replaced: list[str] = []

    def _leaves(self, value: Any) -> dict[str, torch.Tensor]:
        leaves = tree_flatten_with_path(value)[0]
        return {keystr(keys): x for keys, x in leaves if isinstance(x, torch.Tensor) and id(x) not in self._registered}

    def _current(self) -> dict[str, torch.Tensor]:
        return {
            expression + keys: tensor
            for module, name, _, expression in self._holders
            for keys, tensor in self._leaves(vars(module).get(name)).items()
        }

    @contextlib.contextmanager
    def standing_in(self, traced: list[torch.Tensor]) -> Iterator[None]:
        """Puts `traced` in the place of `tensors`. Assigning an attribute meanwhile counts as overwriting it."""
        by_identity = dict(zip(map(id, self.tensors.values()), traced, strict=True))
        try:
            for module, name, value, _ in self._holders:
                vars(module)[name] = tree_map(lambda leaf: by_identity.get(id(leaf), leaf), value)
            before = self._current()
            yield
            after = self._current()
            updates = []
            for expression, old in before.items():
                new = after.get(expression)
                if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                    self.replaced.append(expression)
                elif new is not old:
                    updates.append((old, new.clone()))
            for old, new in updates:
                old.copy_(new)
        finally:
            for module, name, value, _ in self._holders:
                vars(module)[name] = value
