"""PyTorch's rules for taking operators apart, and the ways to put others in their place."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _collect_all_valid_cia_ops_for_aten_namespace, _special_op_to_preserve_cia
from torch._subclasses.fake_impls import op_implementations_dict
from torch.export.decomp_utils import PRESERVED_ATEN_CIA_OPS
from torch.export.exported_program import _override_composite_implicit_decomp

Table = dict[Any, Callable[..., Any]]

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_AUTOGRAD = torch._C.DispatchKey.Autograd

# As a composite operator's rule, it keeps the operator whole.
KEEP_WHOLE = _special_op_to_preserve_cia


def into_core_aten() -> Table:
    return dict(_core_aten_decompositions_post_autograd())


def composite_operators() -> set[Any]:
    """Those that the dispatcher takes apart before a tracer sees them, and that could be kept whole."""
    return set(_collect_all_valid_cia_ops_for_aten_namespace())


def is_kept_by_export(operator: Any) -> bool:
    return operator in PRESERVED_ATEN_CIA_OPS


def call_composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """By PyTorch's own rule in C++, whatever has taken its place."""
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


@contextlib.contextmanager
def with_composite_rules(rules: Table) -> Iterator[None]:
    with _override_composite_implicit_decomp(rules), enable_python_dispatcher():
        yield


def has_python_rule(operator: Any) -> bool:
    return _COMPOSITE in operator.py_kernels or _AUTOGRAD in operator.py_kernels


@contextlib.contextmanager
def around_python_rule(operator: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside, an operator that the dispatcher takes apart by a rule in Python is `wrapper(rule, *args)`."""
    key = _COMPOSITE if _COMPOSITE in operator.py_kernels else _AUTOGRAD
    rule = operator.py_kernels[key]

    def wrapped(*args: Any) -> Any:
        return wrapper(rule, *args)

    try:
        with (
            mock.patch.dict(operator.py_kernels, {key: wrapped}),
            mock.patch.dict(decomposition_table, {operator: wrapped}),
        ):
            operator._dispatch_cache.clear()
            yield
    finally:
        operator._dispatch_cache.clear()


def around_fake_rule(operator: Any, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Inside, the operator's result for fake tensors is `wrapper(rule, *args, **kwargs)`."""
    rule = op_implementations_dict[operator]

    def wrapped(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(lambda *given: rule(mode, op, *given), *args, **kwargs)

    return mock.patch.dict(op_implementations_dict, {operator: wrapped})
