"""Notices that a module is no longer what its kernels were built for.

Capture writes a table with an entry for each part that `forward` used: its path, in which `*` stands for every layer of
a container and `1:6:2` for a range of them, and the description of each attribute that was read. Names in brackets are
not attributes.
"""

import enum
import functools
import itertools
import operator
import re
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from kernelwright.host.checks import expect
from kernelwright.host.memory import LayoutError, check_apart


def part_named(holder: Any, name: str) -> Any:
    if type(holder) is list:
        return holder[int(name)] if int(name) < len(holder) else None
    return getattr(holder, name, None)


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Those that hold its values, by the attributes that lead to them. A quantised one has levels and scales."""
    if not hasattr(tensor, "__tensor_flatten__") or tensor.layout != torch.strided:
        return {"": tensor}
    names = tensor.__tensor_flatten__()[0]
    return {f".{name}{rest}": it for name in names for rest, it in inner_tensors(getattr(tensor, name)).items()}


def tensor_description(tensor: torch.Tensor) -> str:
    text = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    if "" in (inner := inner_tensors(tensor)):
        return text
    settings = description_of(tensor.__tensor_flatten__()[1], [])  # type: ignore[attr-defined]
    return f"{type(tensor).__name__} {text} of {', '.join(map(tensor_description, inner.values()))} with {settings}"


def parts_at(path: str, root: Any) -> list[tuple[str, Any]]:
    parts = [("self", root)]
    for name in filter(None, path.split(".")):
        is_range = re.fullmatch(r"\d+(:\d+){1,2}", name)
        keys = list(map(str, range(*map(int, name.split(":"))))) if is_range else [name]
        parts = [
            (f"{where}.{key}", part_named(part, key))
            for where, part in parts
            for key in (getattr(part, "_modules", ()) if name == "*" else keys)
        ]
    return parts


def description_of(value: Any, met: list[Any]) -> Any:
    """A literal that tells settings apart in any process. `met` gets the value and all that is in it."""
    met.append(value)
    if isinstance(value, dict):
        return {repr(description_of(key, met)): description_of(item, met) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [description_of(item, met) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(repr(description_of(item, met)) for item in value)
    if isinstance(value, functools.partial):
        return description_of((value.func, value.args, value.keywords), met)
    if isinstance(value, torch.Tensor):
        return "Tensor"
    if isinstance(value, (enum.Enum, torch.dtype, slice, range, complex, bytes)):
        return str(value)
    if isinstance(value, torch.device) or (type(value) is str and value.split(":")[0] in ("cpu", "cuda", "npu")):
        return "device"
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return description_of(value.tolist(), [])
    if value is None or value is ... or isinstance(value, (int, float, str)):
        return value if value == value else "nan"
    return value.__name__ if callable(value) and hasattr(value, "__name__") else type(value).__name__


def setting_of(part: Any, name: str, met: list[Any]) -> Any:
    """The description of an attribute, `...` if there is none, or of what a name in brackets stands for."""
    if name == "(class)":
        return type(part).__name__
    if name == "(hooks)":
        tables = [getattr(part, table, {}) for table in ("_forward_pre_hooks", "_forward_hooks")]
        met += tables
        return [description_of(hook, met) for table in tables for hook in table.values()]
    if name == "(overrides)":
        return [key for key in getattr(part, "__dict__", ()) if callable(getattr(type(part), key, None))]
    if name in ("_modules", "_parameters", "_buffers"):
        keys = list(getattr(part, name))
        return len(keys) if keys == [str(i) for i in range(len(keys))] else keys
    value = getattr(part, name, ...)
    if isinstance(value, torch.Tensor):
        met += [value] if name in getattr(part, "__dict__", ()) else []
        return tensor_description(value)
    return description_of(value, met)


def runs_hooks(module: Any, part: Any) -> bool:
    """Whether PyTorch has run the part's hooks around this call, as it does those of the module that was called."""
    return part is module or id(part) == getattr(module, "called_as", None)


class Snapshot:
    """What some dicts hold under some keys, how long some containers are, and the classes of some objects."""

    def __init__(self, tables: list[Any], keys: list[Any], containers: list[Any], objects: list[Any]) -> None:
        self.tables, self.keys, self.objects = tables, keys, objects
        self.empty, self.filled = [it for it in containers if not it], [it for it in containers if it]
        self.lengths, self.held = list(map(len, self.filled)), list(self.current())

    def current(self) -> Iterator[Any]:
        return itertools.chain(map(dict.get, self.tables, self.keys), map(type, self.objects))

    def holds(self) -> bool:
        is_as_long = not any(self.empty) and list(map(len, self.filled)) == self.lengths
        return is_as_long and all(map(operator.is_, self.current(), self.held))


class ModuleWatch:
    """A module that has been checked against its table, and what a quick look must find unchanged from then on."""

    def __init__(self, module: Any, built_for: dict[str, dict[str, Any]], earlier: "ModuleWatch | None") -> None:
        self.slots: list[tuple[dict[str, Any], Any]] = []
        self.containers: list[Any] = []
        self.parts: list[Any] = []
        self.inherited: list[tuple[type, str]] = []
        self.functions: dict[str, Any] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.overwritten: dict[str, torch.Tensor] = {}
        for path, settings in built_for.items():
            for where, part in parts_at(path, module):
                self.check_part(where, part, built_for.get(settings.get("(like)", path), settings), module)
        if any(isinstance(part, torch.nn.Module) and not runs_hooks(module, part) for part in self.parts):
            hooks = [getattr(torch.nn.modules.module, f"_global_forward_{kind}") for kind in ("pre_hooks", "hooks")]
            expect("the number of hooks on all modules", sum(map(len, hooks)), 0)
            self.containers += hooks
        for name, function in earlier.functions.items() if earlier else ():
            if self.functions.get(name, function) is not function:
                raise ValueError(f"{name} has been replaced since these kernels first ran: compile them again")
        self.by_storage: dict[int, dict[str, torch.Tensor]] = {}
        self.containers = list({id(it): it for it in self.containers}.values())
        self.sequences = [it for it in self.containers if not isinstance(it, dict)]
        tables, keys = [table for table, _ in self.slots], [key for _, key in self.slots]
        self.snapshot = Snapshot(tables, keys, self.containers, self.parts)
        self.weights = list({id(it): it for it in self.tensors.values()}.values())  # the quick test fails on a repeat
        self.layouts, self.has_layouts = self.current_layouts(), True
        self.objects = list(self.current_objects())
        self.frozen: list[torch.Tensor] = []
        self.versioned: list[torch.Tensor] = []
        self.versions: list[Any] = []
        self.prepared: Any = None, None

    def check_part(self, where: str, part: Any, settings: dict[str, Any], module: Any) -> None:
        wanted = dict(settings)
        if part is not module:
            self.parts.append(part)
            wanted.setdefault("(overrides)", [])
        if not runs_hooks(module, part):
            wanted.setdefault("(hooks)", [])
        overwrites, strides = wanted.pop("(overwrites)", []), wanted.pop("(strides)", {})
        ignored = wanted.pop("(ignores)", [])
        own = getattr(part, "__dict__", {})
        registries = [own[name] for name in ("_parameters", "_buffers", "_modules") if name in own]
        self.containers += [own, *registries]
        for name, built_for in wanted.items():
            met: list[Any] = []
            built_for = int(re.findall(r"\.(\d+)\b", where)[-1]) if built_for == "(its number)" else built_for
            expect(f"{where}.{name}".replace(".(", " ("), setting_of(part, name, met), built_for)
            self.keep(f"{where}.{name}", met, name in overwrites)
            if name in own:
                self.slots.append((own, name))
            elif hasattr(type(part), name):
                self.inherited.append((type(part), name))
        for table in registries:
            for name in table.keys() - ignored:
                self.slots.append((table, name))
                self.keep(f"{where}.{name}", [table[name]], name in overwrites)
        for name, built_for in strides.items():
            if getattr(part, name).stride() != built_for:
                raise LayoutError(
                    f"these kernels were built for {where}.{name} with strides {built_for}: compile them again"
                )

    def keep(self, name: str, values: list[Any], is_overwritten: bool) -> None:
        for number, value in enumerate(values):
            key = f"{name} (item {number})" if number else name
            if isinstance(value, dict):
                self.slots += [(value, item) for item in value]
            if isinstance(value, (dict, list, set)):
                self.containers.append(value)
            elif isinstance(value, torch.Tensor) and "" not in (inner := inner_tensors(value)):
                self.slots += [(vars(value), item) for item in vars(value)]
                for path, tensor in inner.items():
                    self.keep(key + path, [tensor], is_overwritten)
            elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
                self.tensors[key] = value
                self.overwritten.update({key: value} if is_overwritten else {})
            elif hasattr(value, "__code__"):
                self.functions[key] = getattr(value, "__func__", value)

    def current_objects(self) -> Iterator[Any]:
        return itertools.chain(*self.sequences, itertools.starmap(getattr, self.inherited))

    def current_layouts(self) -> list[Any]:
        """Also renews PyTorch's quick test of them, which fails for harmless reasons too, such as inference mode."""
        self.guards = torch._C._dynamo.guards.TensorGuards(
            *self.weights, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        return [(weight.dtype, weight.shape, weight.stride()) for weight in self.weights]

    def current_versions(self) -> list[Any]:
        places = map(torch.Tensor.untyped_storage, self.frozen), map(torch.Tensor.storage_offset, self.frozen)
        return [*places[0], *places[1], *map(operator.attrgetter("_version"), self.versioned)]

    def has_versions(self, may_have_moved: bool) -> bool:
        if may_have_moved:
            return self.current_versions() == self.versions
        return list(map(operator.attrgetter("_version"), self.versioned)) == self.versions[2 * len(self.frozen) :]

    def is_current(self, may_have_moved: bool = True) -> bool:
        if not (self.has_layouts and self.guards.check(*self.weights)):
            self.has_layouts = self.current_layouts() == self.layouts
        return (
            self.has_layouts
            and self.snapshot.holds()
            and all(map(operator.is_, self.current_objects(), self.objects))
            and (not self.frozen or self.has_versions(may_have_moved))
        )


MODULE_WATCHES: "weakref.WeakKeyDictionary[Any, ModuleWatch]" = weakref.WeakKeyDictionary()


def watched(module: Any, built_for: dict[str, dict[str, Any]]) -> ModuleWatch:
    """Raises a ValueError that names what has changed, unless the kernels follow it. The watch is then a new one."""
    watch = MODULE_WATCHES.get(module)
    if watch is None or not watch.is_current():
        watch = MODULE_WATCHES[module] = ModuleWatch(module, built_for, watch)
    return watch


def check_apart_from(module: Any, overwritten: dict[str, torch.Tensor], others: dict[str, torch.Tensor]) -> None:
    """As `check_apart`, among the module's own tensors and between those and these arguments."""
    watch = MODULE_WATCHES[module]
    if not watch.by_storage:
        by_storage: dict[int, dict[str, torch.Tensor]] = {}
        for name, tensor in watch.tensors.items():
            by_storage.setdefault(id(tensor.untyped_storage()), {})[name] = tensor
        for name, tensor in watch.overwritten.items():
            check_apart({name: tensor}, by_storage[id(tensor.untyped_storage())])
        watch.by_storage = by_storage
    for name, tensor in (*overwritten.items(), *others.items()):
        if tensor.layout == torch.strided and (near := watch.by_storage.get(id(tensor.untyped_storage()))):
            check_apart({key: it for key, it in near.items() if key in watch.overwritten}, {name: tensor})
            check_apart({name: tensor} if name in overwritten else {}, near)
