"""A call to a live module as an emitted file takes it, and which of its sizes earlier calls show to vary."""

import contextlib
import inspect
import keyword
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from kernelwright import _core, remembered
from kernelwright.compat.torch.trees import keystr, tree_flatten_with_path, tree_leaves
from kernelwright.live_function import Function
from kernelwright.plain_values import SIZE_OFFSET, PlainValues

_TAKEN = ("self", "type", "torch", "device", "findings", "call_with_objects")


def signature_of(module: torch.nn.Module) -> inspect.Signature:
    with contextlib.suppress(ValueError):  # a built-in function has none
        if isinstance(module, Function):
            return module.signature()
    return inspect.signature(module.forward)


def positional_names(module: torch.nn.Module) -> list[str]:
    parameters = signature_of(module).parameters.values()
    return [it.name for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]


def autocast_scope(on_gpu: bool) -> str:
    """The scope that the caller is in, as Python; empty for none."""
    device = "cuda" if on_gpu else "cpu"
    if not torch.is_autocast_enabled(device):
        return ""
    return f'torch.autocast("{device}", {torch.get_autocast_dtype(device)})'


class Number(NamedTuple):
    """One that may differ between calls of one form: a tensor's extent, or an argument."""

    path: tuple[Any, ...]
    axis: int | None
    value: Any


@dataclass
class FreeSizes:
    axes: list[str] = field(default_factory=list)  # as `--dynamic-axes` takes them
    integers: list[tuple[Any, ...]] = field(default_factory=list)  # the paths of those that go in as size markers
    ties: list[str] = field(default_factory=list)  # Python that holds of them


class Call:
    """Its arguments come in the order of `names`, forward's positional parameters, however they were passed."""

    def __init__(self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> None:
        named = [name for name in names[len(args) :] if name in kwargs]
        self.keywords = named if len(named) == len(kwargs) else list(dict.fromkeys([*named, *kwargs]))
        self.names = [*names[: len(args)], *(f"input_{i}" for i in range(len(names), len(args))), *self.keywords]
        self.args, self.kwargs, self.device, self.on_gpu = args, kwargs, device, device.type == "cuda"
        self.values = PlainValues(device)
        self.fresh: list[tuple[remembered.Encoding, Any]] = []
        given = (*args, *map(kwargs.get, self.keywords))
        self.plain = [remembered.encoded(self.values, value, self.fresh) for value in given]
        self.autocast = autocast_scope(self.on_gpu)
        self.form = (self.autocast, len(self.names), *self.names, *self.values.form)

    @property
    def parameters(self) -> list[str]:
        """Of the emitted forward."""
        names = [name if name.isidentifier() else f"input_{i}" for i, name in enumerate(self.names)]
        return [f"{name}_" if name in _TAKEN or keyword.iskeyword(name) else name for name in names]

    @property
    def is_on_one_device(self) -> bool:
        return all(leaf.device == self.device for leaf in tree_leaves(self.plain) if isinstance(leaf, torch.Tensor))

    def numbers(self) -> list[Number]:
        found = []
        for path, leaf in tree_flatten_with_path(self.plain, is_leaf=lambda it: isinstance(it, torch.Size))[0]:
            if isinstance(leaf, torch.Tensor):
                found += [Number(path, axis, extent) for axis, extent in enumerate(leaf.shape)]
            elif type(leaf) in (int, float):
                found.append(Number(path, None, leaf))
        return found

    def free_sizes(self, earlier: Sequence[list[Number]]) -> FreeSizes:
        """Those that an earlier call of this form had another value of. Any that have always agreed are tied."""
        free, alike = FreeSizes(), defaultdict(list)
        for now, *before in zip(self.numbers(), *earlier, strict=False):
            history = tuple(number.value for number in (now, *before))
            # An extent of one is broadcast, and takes other paths through forward.
            if len(set(history)) == 1 or type(now.value) is not int or now.value < (0 if now.axis is None else 2):
                continue
            place = self.parameters[now.path[0].idx] + keystr(now.path[1:])
            if now.axis is None:
                free.integers.append(tuple(key.key if hasattr(key, "key") else key.idx for key in now.path))
                free.axes.append(f"{place}['(size)']:0?")
                alike[history].append(f"{place}['(size)'].shape[0] - {SIZE_OFFSET}")
            else:
                free.axes.append(f"{place}:{now.axis}?")
                alike[history].insert(0, f"{place}.shape[{now.axis}]")
        free.ties = [f"{other} == {first}" for first, *others in alike.values() for other in others]
        return free

    def named_axes(self, shapes: Any) -> list[str]:
        """From `dynamic_shapes`, which is True, or has an entry for each argument, by position or by name."""
        if shapes is None or isinstance(shapes, bool):
            return ["auto"] if shapes else []
        if isinstance(shapes, Mapping) and set(shapes) <= set(self.names):
            shapes = [shapes.get(name) for name in self.names]
        if not isinstance(shapes, list | tuple) or len(shapes) != len(self.names):
            raise _core.UserError(f"dynamic_shapes is True, or has an entry for each of {', '.join(self.names)}")
        return [axis for entry in zip(self.parameters, self.plain, shapes, strict=True) for axis in _axes_in(*entry)]


def _axes_in(name: str, value: Any, axes: Any) -> list[str]:
    if axes is None:
        return []
    if not isinstance(axes, Mapping | list | tuple):
        raise _core.UserError(f"dynamic_shapes for {name} is a {type(axes).__name__}: write {{0: Dim('batch')}}")
    entries = axes.items() if isinstance(axes, Mapping) else enumerate(axes)
    if not isinstance(value, torch.Tensor):
        return [axis for key, inner in entries for axis in _axes_in(f"{name}[{key!r}]", value[key], inner)]
    is_fixed = (type(None), int)
    return [f"{name}:{axis}" for axis, d in entries if not isinstance(d, is_fixed) and d != torch.export.Dim.STATIC]
