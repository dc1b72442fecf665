"""Tensors whose operators are all answered in Python."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from kernelwright.compat.torch.fakes import FakeTensor
from kernelwright.compat.torch.operators import is_mutable
from kernelwright.compat.torch.trees import tree_map_only

_OPERANDS = ("hidden", "weight", "bias")
_FREE_AXES = "_dynamo_weak_dynamic_indices"  # by which a graph tells the next one that sizes vary


def _of_value(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.value, name)(*args, **kwargs)


class DeferredLinear(torch.Tensor):
    """A linear layer's result, computed when its values are first read. Operators on it give plain tensors.

    Until then Dynamo is shown the operands, so that a guard does not read it. With `is_linked` autograd follows them.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    operands: list[torch.Tensor]
    computed: torch.Tensor | None
    is_linked: bool

    def __new__(cls, operands: list[torch.Tensor], shape: Any, is_linked: bool) -> "DeferredLinear":
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=operands[0].dtype, device=operands[0].device)
        tensor.operands, tensor.computed, tensor.is_linked = operands, None, is_linked
        if free_axes := vars(operands[0]).get(_FREE_AXES):
            vars(tensor)[_FREE_AXES] = free_axes - {len(shape) - 1}
        return tensor

    hidden, weight, bias = (property(lambda self, i=i: self.operands[i]) for i in range(3))  # type: ignore[misc]

    @property
    def is_fake(self) -> bool:
        return any(type(it) is FakeTensor for it in self.operands)

    @property
    def value(self) -> torch.Tensor:
        if self.computed is not None:
            return self.computed
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
            value = F.linear(*self.operands)
        if not self.is_fake:  # a trace must find it as it was
            self.operands, self.computed, self.is_linked = [], value, False
        return value

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if is_mutable(func) and isinstance(args[0], cls) and args[0].computed is None and get_proxy_mode():
            raise RuntimeError("another back end cannot overwrite these logits: give it their clone")
        if func is torch.ops.aten.detach.default and args[0].is_fake:  # as Dynamo makes one that has a gradient
            names, form = args[0].__tensor_flatten__()
            return cls.__tensor_unflatten__({name: getattr(args[0], name) for name in names}, form, args[0].shape, None)
        args, kwargs = tree_map_only(DeferredLinear, lambda it: it.value, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[int, bool]]:
        names = list(_OPERANDS[: len(self.operands)]) if self.computed is None else ["value"]
        return names, (len(names), self.is_linked)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, torch.Tensor], form: Any, shape: Any, strides: Any) -> "DeferredLinear":
        tensor = DeferredLinear(list(parts.values()), shape, is_linked=form[1])
        tensor.computed = parts.get("value")
        return tensor

    # These do not go through the dispatcher.
    data_ptr, tolist, numpy = map(_of_value, ("data_ptr", "tolist", "numpy"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.value)
