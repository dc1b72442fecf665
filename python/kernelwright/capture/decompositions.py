"""Takes operators apart into core ATen, but for what the compiler wants whole and what draws random numbers."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from kernelwright import _core
from kernelwright.capture import byte_floats, convolution_gradients, recurrent
from kernelwright.compat.torch import decompositions as rules
from kernelwright.compat.torch.decompositions import Table


def _instance_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, from_input: bool, *rest: Any) -> Any:
    """Its schema hides that it may update the running statistics, so that form has to be taken apart."""
    if mean is None or not from_input:
        return NotImplemented
    return rules.call_composite(
        torch.ops.aten.instance_norm.default, x, weight, bias, mean, variance, from_input, *rest
    )


def _einsum(equation: str, tensors: Any, **options: Any) -> Any:
    """Of one tensor it may give a view, which its schema hides."""
    return (
        NotImplemented
        if len(tensors) > 1
        else rules.call_composite(torch.ops.aten.einsum.default, equation, tensors, **options)
    )


def _with_eagers_margin_loss() -> contextlib.AbstractContextManager[Any]:
    """PyTorch's rule gives one sample's loss an axis that eager's lacks."""

    def reshaped(rule: Any, x: Any, target: Any, *rest: Any) -> Any:
        loss = rule(x, target, *rest)
        return loss if target.dim() else loss.reshape(())

    op = torch.ops.aten.multi_margin_loss.default
    return rules.around_python_rule(op, reshaped) if rules.has_python_rule(op) else contextlib.nullcontext()


@functools.cache
def _tables() -> tuple[Table, Table]:
    """For composite operators, which the dispatcher takes apart before a tracer sees them, and for the others."""
    whole = set(_core.whole_operators())

    def stays(op: Any) -> bool:
        return str(op) in whole or torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())

    others = {op: parts for op, parts in rules.into_core_aten().items() if not stays(op)}
    composites: Table = {}
    for op in rules.composite_operators():
        if op in others:
            composites[op] = others.pop(op)
        elif stays(op) or rules.is_kept_by_export(op):
            composites[op] = rules.KEEP_WHOLE
    composites[torch.ops.aten.instance_norm.default] = _instance_norm
    composites[torch.ops.aten.einsum.default] = _einsum
    others[torch.ops.aten._to_copy.default] = byte_floats.to_copy
    others[torch.ops.aten.convolution_backward.default] = convolution_gradients.backward
    return composites, others


def prepare_tables() -> None:
    """For a process that is forked to trace: they take a quarter of a small trace's time."""
    _tables()


@functools.cache
def is_known(operator: Any) -> bool:
    """Whether the compiler takes it whole, or capture takes it apart."""
    return operator in _tables()[1] or str(operator) in _core.whole_operators()


@contextlib.contextmanager
def _without_vendor_libraries() -> Iterator[None]:
    """With them on, a composite operator may come apart into a library's own operators.

    `torch.export` has such a scope too, but importing it brings in AOTAutograd and networkx.
    """
    with contextlib.ExitStack() as restorer:
        for library in (torch.backends.mkldnn, torch.backends.nnpack, torch.backends.cudnn):
            restorer.callback(library.set_flags, *library.set_flags(False))
        yield


@contextlib.contextmanager
def dispatching() -> Iterator[Table]:
    """Sets the dispatcher up for a trace, and gives the decompositions that are left to the tracer."""
    composites, others = _tables()
    with (
        recurrent.shapes_only(),
        _with_eagers_margin_loss(),
        rules.with_composite_rules(composites),
        _without_vendor_libraries(),
    ):
        yield others
