"""The tensors that a module holds, how others take their place while it is traced, and what `forward` assigns."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kernelwright.capture.owners import Owner, owners_of
from kernelwright.capture.spelling import attribute
from kernelwright.compat.torch.modules import REGISTRIES, follow_parameters
from kernelwright.compat.torch.tensors import with_inner_tensors
from kernelwright.compat.torch.trees import TreeSpec, keystr, tree_flatten, tree_flatten_with_path, tree_unflatten
from kernelwright.host.watching import inner_tensors

Key = tuple[int, str]  # an owner's number, and the name of its attribute
ABSENT = object()


class Held(NamedTuple):
    key: Key
    path: str
    expression: str  # Python that yields it
    tensor: torch.Tensor
    is_registered: bool  # as a parameter or a buffer


class Contents(NamedTuple):
    """An attribute's value, and what was in it."""

    value: Any
    leaves: list[Any]
    structure: TreeSpec

    @staticmethod
    def of(value: Any) -> "Contents":
        return Contents(value, *tree_flatten(value, is_leaf=_is_size))

    def is_same(self, other: "Contents") -> bool:
        return self.structure == other.structure and all(map(_is_same_leaf, self.leaves, other.leaves))


def _is_same_leaf(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str | torch.dtype | torch.device) and a == b)


def _is_size(value: Any) -> bool:
    """It would come back from a tree as a plain tuple."""
    return isinstance(value, torch.Size)


def _is_container(value: Any) -> bool:
    return isinstance(value, list | dict | tuple) or hasattr(type(value), "__iter__")


class HeldTensors:
    """Plain attributes, also inside lists and dicts, and then the parameters and the buffers.

    A tensor that is held in two places counts twice, so that the kernels follow when it is tied or untied.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.owners: list[Owner] = owners_of(model)
        found = [held for number in range(len(self.owners)) for held in self._held_by(number)]
        self.all = sorted(found, key=lambda held: (held.is_registered, not isinstance(held.tensor, torch.nn.Parameter)))
        self.installed: dict[Key, Contents] = {}

    def expression(self, key: Key) -> str:
        return attribute(self.model, f"{self.owners[key[0]].paths[0]}.{key[1]}")

    def _held_by(self, number: int) -> Iterator[Held]:
        owner = self.owners[number]
        for name, value in owner.attributes().items():
            path = f"{owner.paths[0]}.{name}".removeprefix(".")
            if isinstance(value, torch.Tensor):
                is_registered = owner.table_of(name) is not vars(owner.value)
                for rest, tensor in inner_tensors(value).items():
                    yield Held(
                        (number, name), path + rest, self.expression((number, name)) + rest, tensor, is_registered
                    )
            elif _is_container(value) and not isinstance(value, torch.nn.Module):
                for keys, leaf in tree_flatten_with_path(value, is_leaf=_is_size)[0]:
                    if isinstance(leaf, torch.Tensor):
                        yield Held(
                            (number, name),
                            path + keystr(keys),
                            self.expression((number, name)) + keystr(keys),
                            leaf,
                            False,
                        )

    def contents(self) -> dict[Key, Contents]:
        return {
            (number, name): Contents.of(value)
            for number, owner in enumerate(self.owners)
            for name, value in owner.attributes().items()
        }

    def changes(self, before: dict[Key, Contents]) -> dict[Key, tuple[Contents, Contents]]:
        """The attributes that have been assigned, deleted or changed inside: what they were, and what they are."""
        now, absent = self.contents(), Contents.of(ABSENT)
        pairs = {key: (before.get(key, absent), now.get(key, absent)) for key in {**before, **now}}
        return {key: (old, new) for key, (old, new) in pairs.items() if not old.is_same(new)}

    @contextlib.contextmanager
    def standing_in(self, traced: Sequence[torch.Tensor]) -> Iterator[None]:
        """Puts `traced` in the place of `all`. Afterwards the owners have the attributes that they had before."""
        stand_ins = {(held.key, id(held.tensor)): tensor for held, tensor in zip(self.all, traced, strict=True)}
        saved = [(vars(owner.value), dict(vars(owner.value))) for owner in self.owners]

        def stand_in_for(key: Key, leaf: Any) -> Any:
            if (key, id(leaf)) in stand_ins or not isinstance(leaf, torch.Tensor):
                return stand_ins.get((key, id(leaf)), leaf)
            return with_inner_tensors(leaf, lambda inner: stand_ins.get((key, id(inner)), inner))

        try:
            for number, owner in enumerate(self.owners):
                own = vars(owner.value)
                own.update({name: dict(own[name]) for name in REGISTRIES if name in own})
                for name, value in owner.attributes().items():
                    _, leaves, structure = Contents.of(value)
                    leaves = [stand_in_for((number, name), leaf) for leaf in leaves]
                    owner.table_of(name)[name] = tree_unflatten(leaves, structure)
                if isinstance(owner.value, torch.nn.RNNBase):
                    follow_parameters(owner.value)
            self.installed = self.contents()
            yield
        finally:
            self.installed = {}
            for own, attributes in saved:
                own.clear()
                own.update(attributes)
