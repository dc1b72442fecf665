"""The parts of `torch.export` that record one run of a function on fake tensors."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.source import LocalSource
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler, _override_builtin_ops
from torch._export.utils import _compiling_state_context
from torch.fx import Graph, GraphModule
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

from kernelwright.compat.torch.fakes import FakeTensorMode, refusing_addresses
from kernelwright.compat.torch.symbols import KeepingUnknowns


def import_lazy_parts() -> None:
    """What a first trace may import, for a process that is forked to trace."""
    for name in ("torch.export._trace", "sympy.tensor.tensor"):  # the second at the first sum of sizes
        importlib.import_module(name)


@contextlib.contextmanager
def exporting(has_free_sizes: bool) -> Iterator[FakeTensorMode]:
    """The scope of one trace. Gives the mode of its tensors, which is not entered."""
    with (
        # Without this, every size is taken to be at least two, and no test for one is recorded.
        symbolic_config.patch(backed_size_oblivious=has_free_sizes),  # type: ignore[attr-defined]
        refusing_addresses(),
        _compiling_state_context(),
        _use_lazy_graph_module(True),
    ):
        yield FakeTensorMode(shape_env=KeepingUnknowns(), allow_non_fake_inputs=True, static_shapes=True, export=True)


def with_free_sizes(mode: FakeTensorMode, example: torch.Tensor, name: str, is_free: Sequence[bool]) -> torch.Tensor:
    """A tensor of `mode` that has a symbol for each axis that is free."""
    kinds = [DimDynamic.DYNAMIC if free else DimDynamic.STATIC for free in is_free]
    context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
    return mode.from_tensor(example, static_shapes=False, source=LocalSource(name), symbolic_context=context)


def record(function: Callable[..., Any], decompositions: dict[Any, Callable[..., Any]], *args: Any) -> GraphModule:
    return make_fx(function, decompositions, _error_on_data_dependent_ops=False)(*args)


def graph_so_far() -> Graph:
    """For a function that is being recorded."""
    return get_proxy_mode().tracer.graph  # type: ignore[union-attr]


@contextlib.contextmanager
def following_python() -> Iterator[None]:
    """Inside, indexing and builtins such as `max` keep sizes symbolic."""
    with _NonStrictTorchFunctionHandler(), _override_builtin_ops():
        yield
