"""Where a `torch.nn.Module` keeps its parts, and how it is called."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

PARAMETERS, BUFFERS, LAYERS = REGISTRIES = ("_parameters", "_buffers", "_modules")
# A layer that is called, and so runs its hooks, has one of these read.
CALLERS = frozenset({"_call_impl", "_wrapped_call_impl"})
# What every module has beside its mode and its registries.
BUILT_IN = frozenset({*vars(torch.nn.Module()), "_compiled_call_impl"} - {"training", *REGISTRIES})
# A recurrent layer keeps these in step with its parameters.
DERIVED_IN_RNNS = ("_flat_weights", "_flat_weight_refs")
_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def parameters_of(module: torch.nn.Module) -> dict[str, torch.nn.Parameter | None]:
    """The registry itself, and not a copy."""
    return module._parameters


def buffers_of(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The registry itself, and not a copy."""
    return module._buffers


def has_forward_hooks(value: Any) -> bool:
    return any(getattr(value, table, None) for table in _FORWARD_HOOKS)


def without_forward_hooks(module: torch.nn.Module) -> torch.nn.Module:
    """A shallow copy. Its layers keep theirs."""
    unhooked = object.__new__(type(module))
    vars(unhooked).update(vars(module), **{table: OrderedDict() for table in _FORWARD_HOOKS})
    return unhooked


def follow_parameters(layer: torch.nn.RNNBase) -> None:
    """For a layer whose registry has been changed behind its back."""
    own = vars(layer)
    own["_flat_weights"] = [getattr(layer, name, None) for name in own["_flat_weights_names"]]


def around_calls(wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Inside, a module's call is `wrapper(call, module, *args, **kwargs)`."""
    call = torch.nn.Module._call_impl

    def wrapped(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(call, module, *args, **kwargs)

    return mock.patch.object(torch.nn.Module, "_call_impl", wrapped)


def original_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """What `torch.compile` was given, if the function is its result."""
    is_wrapper = getattr(function, "_torchdynamo_wrapper_id", None) == id(function)
    return vars(function)["_torchdynamo_orig_callable"] if is_wrapper else function
