"""Builds and calls a file's models without memory, to see the arguments and inputs that their modules really get."""

import contextlib
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from kernelwright.worker.process import allowed_paths

_BATCH = 3  # which few other extents are
_MOST_FRUITLESS = 3  # models in a row that show no new class
_MOST_TEXT = 4000
_Call = tuple[tuple[Any, ...], dict[str, Any]]
_made: dict[int, tuple[nn.Module, _Call]] = {}


class _UnspeakableError(Exception):
    pass


class _WithoutWeights(torch.overrides.TorchFunctionMode):
    """Other tensors stay real, since constructors compute rates and widths with them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **{**(kwargs or {}), **({"device": "meta"} if function is torch.empty else {})})


def _recording_new(model_class: type, *args: Any, **kwargs: Any) -> Any:
    module: Any = object.__new__(model_class)
    _made[id(module)] = module, (args, kwargs)
    return module


class _Speller:
    """Python for values, with the imports that it needs."""

    def __init__(self, user: type) -> None:
        self.imports: set[str] = set()
        self._user = user

    def name(self, thing: Any) -> str:
        name = getattr(thing, "__name__", "")
        for public in ("torch.nn", "torch.nn.functional", "torch"):
            if getattr(sys.modules[public], name, None) is thing:
                return f"{public}.{name}"
        if getattr(sys.modules.get(thing.__module__), name, None) is not thing:
            raise _UnspeakableError
        self.imports.add(f"from {thing.__module__} import {name}")
        return name

    def arguments(self, args: Any, kwargs: dict[str, Any]) -> str:
        return ", ".join([*map(self.value, args), *(f"{key}={self.value(value)}" for key, value in kwargs.items())])

    def tensor(self, tensor: torch.Tensor) -> str:
        sizes = ["batch_size" if (axis, size) == (0, _BATCH) else str(size) for axis, size in enumerate(tensor.shape)]
        shape = f"[{', '.join(sizes)}]"
        if tensor.dtype == torch.bool:
            return f"torch.rand({shape}) < 0.5"
        return f"torch.rand({shape})" if tensor.is_floating_point() else f"torch.randint(2, {shape})"

    def settings(self, config: Any) -> str:
        """Those of its attributes that the user's file may read."""
        found = []
        for key in sorted(set(re.findall(r"\.(\w+)", inspect.getsource(sys.modules[self._user.__module__])))):
            if (
                not key.startswith("__")
                and hasattr(config, key)
                and not inspect.ismethod(value := getattr(config, key))
            ):
                with contextlib.suppress(_UnspeakableError):
                    found.append(f"{key}={self.value(value, is_nested=True)}")
        self.imports.add("from _paritybench_helpers import _mock_config")
        return f"_mock_config({', '.join(found)})"

    def value(self, value: Any, is_nested: bool = False) -> str:
        spell = functools.partial(self.value, is_nested=is_nested)
        if value is None or type(value) in (bool, int, float, str, torch.dtype):
            return repr(value)
        if isinstance(value, list | tuple):
            items = ", ".join(map(spell, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        if type(value).__name__ in ("dict", "OrderedDict"):
            text = "{" + ", ".join(f"{spell(key)}: {spell(item)}" for key, item in value.items()) + "}"
            return text if type(value) is dict else f"{self.name(type(value))}({text})"
        if isinstance(value, torch.Tensor):
            return self.tensor(value)
        if isinstance(value, functools.partial):
            return f"{self.name(functools.partial)}({self.arguments((value.func, *value.args), value.keywords)})"
        if inspect.isclass(value) or inspect.isroutine(value):
            return self.name(value)
        if id(value) in _made:
            return f"{self.name(type(value))}({self.arguments(*_made[id(value)][1])})"
        if is_nested or not hasattr(value, "__dict__"):
            raise _UnspeakableError
        return self.settings(value)

    def inputs(self, module: nn.Module, call: _Call) -> str:
        """By position. An optional one that is no plain value or tensor, such as a cache, is left out."""
        signature = inspect.signature(module.forward)
        given = signature.bind(*call[0], **call[1]).arguments
        texts: list[str] = []
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                texts += map(self.value, given.get(name, ()))
            elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD:
                texts.append(self.value(given[name]))
            elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                try:
                    texts.append(self.value(given.get(name, parameter.default), is_nested=True))
                except _UnspeakableError:
                    texts.append(self.value(parameter.default))
        return ", ".join(texts)


def _use_of(module: nn.Module, call: _Call) -> dict[str, str]:
    speller, (args, kwargs) = _Speller(type(module)), _made[id(module)][1]
    kwargs = {key: value for key, value in kwargs.items() if key != "device"}
    arguments, inputs = f"{speller.value(list(args))}, {speller.value(kwargs)}", speller.inputs(module, call)
    if len(arguments) > _MOST_TEXT:
        raise _UnspeakableError
    return {
        "file": inspect.getfile(type(module)),
        "name": type(module).__name__,
        "imports": "\n".join(sorted(speller.imports)),
        "arguments": arguments,
        "inputs": inputs,
    }


def _required(function: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [it for it in parameters if it.default is it.empty and it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]


def _builders(file: Any) -> Iterator[Callable[[], Any]]:
    """Its public functions and models that need no argument, or only a configuration that needs none."""
    for name, thing in list(vars(file).items()):
        is_model = inspect.isclass(thing) and issubclass(thing, nn.Module)
        if name.startswith("_") or not (is_model or inspect.isfunction(thing)) or thing.__module__ != file.__name__:
            continue
        if not _required(thing):
            stored = [key for key in inspect.signature(thing).parameters if key.startswith(("weights", "pretrained"))]
            yield functools.partial(thing, **dict.fromkeys(stored))
        elif len(_required(thing)) == 1 and inspect.isclass(config := getattr(thing, "config_class", None)):
            yield functools.partial(lambda model, settings: model(settings()), thing, config)


def _input_for(model: nn.Module) -> torch.Tensor:
    first: Any = next(it for it in model.modules() if isinstance(getattr(it, "weight", None), torch.Tensor))
    if isinstance(first, nn.Embedding):
        return torch.zeros(_BATCH, 64, dtype=torch.long)
    if hasattr(first, "in_channels"):
        return torch.zeros(_BATCH, first.in_channels, *[[1024], [224, 224], [16, 224, 224]][first.weight.dim() - 3])
    return torch.zeros(_BATCH, 64, first.weight.shape[-1])


def _uses_in(model: nn.Module, wanted: set[type]) -> Iterator[dict[str, str]]:
    """Of the first module of each class that a call reaches. The call need not get to its end."""
    calls: dict[type, tuple[nn.Module, _Call]] = {}

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        calls.setdefault(type(module), (module, (tuple(list(it) if type(it) is list else it for it in args), kwargs)))
        if len(calls) == len(wanted):
            raise StopIteration

    for module in model.modules():
        if type(module) in wanted:
            module.register_forward_pre_hook(note, with_kwargs=True)
    with contextlib.suppress(Exception), torch.device("meta"), torch.no_grad():
        model.eval().to("meta")(*[_input_for(model)] * max(1, len(_required(model.forward))))
    for module, call in calls.values():
        with contextlib.suppress(Exception):
            yield _use_of(module, call)


def uses(folder: str, module: str) -> list[dict[str, str]]:
    """`module` is imported from `folder`."""
    package = module.partition(".")[0]
    if package not in sys.modules:
        allowed_paths.offer([folder if package == module else f"{folder}/{package}"], "")
    file = importlib.import_module(module)
    nn.Module.__new__ = staticmethod(_recording_new)  # type: ignore[assignment]
    found: list[dict[str, str]] = []
    seen: set[type] = set()
    fruitless = 0
    for build in _builders(file):
        _made.clear()
        new: set[type] = set()
        with contextlib.suppress(Exception):
            with _WithoutWeights():
                model = build()
            new = {type(it) for it in model.modules() if type(it).__module__.partition(".")[0] == package} - seen
        seen |= new
        found += _uses_in(model, new) if new else []
        if (fruitless := 0 if new else fruitless + 1) == _MOST_FRUITLESS:
            break
    return found
