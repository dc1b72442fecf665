"""Runs the reference in float64."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from kernelwright.compat.torch import attention
from kernelwright.compat.torch.modes import TorchDispatchMode
from kernelwright.compat.torch.operators import is_mutable
from kernelwright.compat.torch.trees import tree_map_only
from kernelwright.worker.answers import fused_attention
from kernelwright.worker.calling.calls import named_state

aten = torch.ops.aten
_WIDE = {torch.complex64: torch.complex128}
# These are tagged as random, but their dropout is off unless asked for.
_SELDOM_RANDOM = ("attention", "rnn", "lstm", "gru")


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else _WIDE.get(dtype, dtype)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(_wide(tensor.dtype))


def _scaled_product(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """`torch._scaled_mm`, which takes nothing but FP8."""
    if out_dtype is None or out_dtype.itemsize == 1:
        raise TypeError("the reference rounds a scaled product to FP8")
    product = widened(a) @ widened(b) * scale_a * scale_b
    return product if bias is None else product + bias


def _grouped_product(
    a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor | None = None, bias: None = None, out_dtype: Any = None
) -> torch.Tensor:
    """`torch._grouped_mm`, which has no float64. `offs` ends each group along the axis that an operand lacks."""
    a, b = widened(a), widened(b)
    if offs is None:
        return a @ b
    groups = [slice(*ends) for ends in itertools.pairwise([0, *offs.tolist()])]
    if a.dim() == b.dim():
        return torch.stack([a[:, group] @ b[group] for group in groups])
    product = a.new_zeros(a.shape[-2], b.shape[-1])
    for index, group in enumerate(groups):
        if a.dim() == 2:
            product[group] = a[group] @ b[index]
        else:
            product[:, group] = a[index] @ b[:, group]
    return product


class _Float64(TorchDispatchMode):
    """Promotes every operator, whatever dtype the task names. Explicit quantisations and random draws stay."""

    def __init__(self, working: torch.dtype) -> None:
        super().__init__()
        self.working = working

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags and not any(word in str(func) for word in _SELDOM_RANDOM):
            return self._draw(func, args, kwargs)
        if func is aten._to_copy.default and (dtype := kwargs.get("dtype")) is not None and dtype.itemsize < 4:
            return widened(func(*args, **kwargs))
        if func is aten._scaled_mm.default:
            return _scaled_product(*args, **kwargs)
        if func is aten._grouped_mm.default:
            return _grouped_product(*args, **kwargs)
        if func in attention.BACKWARD:
            return fused_attention.backward(func, args, kwargs)
        if func in attention.FORWARD and self.working.itemsize == 2:
            narrow, named = self._narrowed((args, kwargs))
            return fused_attention.forward(func, args, kwargs, func(*narrow, **named))
        if func is aten.view.dtype:
            if args[0].is_floating_point():
                raise TypeError("the reference reads the bits of its numbers")
            return func(*args)
        args, kwargs = tree_map_only(torch.dtype, _wide, (args, kwargs))
        if not is_mutable(func) and not func.is_view:
            args, kwargs = tree_map_only(torch.Tensor, widened, (args, kwargs))
        return func(*args, **kwargs)

    def _narrowed(self, values: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda t: t.to(self.working) if t.is_floating_point() else t, values)

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A generator gives other numbers in another dtype."""
        narrow = self._narrowed(args)
        if kwargs.get("dtype") == torch.float64:
            kwargs["dtype"] = self.working
        with _default_dtype(torch.float32):
            result = func(*narrow, **kwargs)
        if func is aten.native_dropout.default and args[2] is not False and args[1] < 1:
            return args[0] * result[1] / (1 - args[1]), result[1]
        if func.overloadpacket.__name__.endswith("_"):
            return args[0].copy_(result)
        return tree_map_only(torch.Tensor, widened, result)


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def in_float64(model: torch.nn.Module, working: torch.dtype) -> Iterator[None]:
    """Inside, `model` and every operator work in float64. `working` is the dtype that the task computes in."""
    originals = [(tensor, tensor.data) for _, tensor in named_state(model)]
    try:
        for tensor, data in originals:
            tensor.data = widened(data)
        with _default_dtype(torch.float64), _Float64(working):
            yield
    finally:
        for tensor, data in originals:
            tensor.data = data
