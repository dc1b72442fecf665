"""The back end behind `torch.compile(module, backend="kernelwright")`, for inference and for training."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule

from kernelwright import _core, api
from kernelwright.capture.graph import is_all_of_its_memory
from kernelwright.capture.tracing import read_by_strides

_OPTIONS = ("budget", "verbose")


@functools.cache
def _bytecode(source: str) -> CodeType:
    return compile(source, "<graph>", "exec")


class _Replay(torch.nn.Module):
    """A graph as its Python code, which a worker can load without tracing it again."""

    def __init__(self, graph: GraphModule) -> None:
        super().__init__()
        # Its views were traced with eager's strides, and capture makes inputs contiguous. Nothing writes through them.
        nodes = copy.deepcopy(graph.graph)
        for node in nodes.nodes:
            if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
                node.target = torch.ops.aten.reshape.default
        code = nodes.python_code("self")
        imports = {name: value.__name__ for name, value in code.globals.items() if isinstance(value, ModuleType)}
        self._source = "".join(f"import {module} as {name}\n" for name, module in imports.items()) + code.src
        self._names = {name: value for name, value in code.globals.items() if name not in imports}
        for node in graph.graph.find_nodes(op="get_attr"):
            self.register_buffer(str(node.target), getattr(graph, str(node.target)))

    def forward(self, *arguments: Any) -> Any:
        names = dict(self._names)
        exec(_bytecode(self._source), names)
        return names["forward"](self, *arguments)


def _key(argument: Any) -> Any:
    return (argument.shape, argument.stride(), argument.dtype) if isinstance(argument, torch.Tensor) else argument


def _strides(result: Any) -> tuple[int, ...] | None:
    """Those of a tensor that can be copied into: a broadcast one cannot."""
    return (
        result.stride() if isinstance(result, torch.Tensor) and is_non_overlapping_and_dense_or_false(result) else None
    )


def _contiguous(values: Sequence[Any]) -> list[Any]:
    return [value.contiguous() if isinstance(value, torch.Tensor) else value for value in values]


def _restrided(result: Any, strides: tuple[int, ...] | None) -> Any:
    if strides is None or result.stride() == strides:
        return result
    return result.new_empty_strided(result.shape, strides).copy_(result)


class _CompiledGraph:
    """Builds kernels when it first meets each set of sizes: only real arguments show the range of an index."""

    def __init__(self, graph: GraphModule, options: Mapping[str, Any]) -> None:
        self._boxed_call = True  # tells AOTAutograd to pass the arguments as one list
        self.graph, self.options = graph, options
        self.by_sizes: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, arguments: list[Any]) -> Any:
        key = tuple(map(_key, arguments))
        with torch.no_grad(), torch._C._DisableAutocast():  # the graph has its casts already
            if key not in self.by_sizes:
                self.by_sizes[key] = self._build(arguments)
            return self.by_sizes[key](*arguments)

    def _build(self, arguments: list[Any]) -> Callable[..., Any]:
        if len(self.by_sizes) >= torch._dynamo.config.recompile_limit:
            return self._left_to_pytorch(f"it has met more than {torch._dynamo.config.recompile_limit} sets of sizes")
        if not all(map(is_all_of_its_memory, read_by_strides(self.graph.graph))):
            return self._left_to_pytorch("it takes as_strided of a tensor that is not contiguous")
        try:
            module = api.optimize(_Replay(self.graph), arguments, **self.options)
        except _core.UserError as error:
            return self._left_to_pytorch(str(error))
        # The code after this graph was traced with eager's strides, and kernels write contiguous tensors.
        with FakeTensorMode(allow_non_fake_inputs=True):
            strides = list(map(_strides, self.graph(*arguments)))
        prepared = _contiguous if read_by_strides(self.graph.graph) else tuple
        return lambda *values: list(map(_restrided, module.forward(*prepared(values)), strides))

    def _left_to_pytorch(self, reason: str) -> Callable[..., Any]:
        warnings.warn(f"Kernelwright leaves a graph to PyTorch: {reason}", stacklevel=2)
        return self.graph


def backend(
    graph: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Tunes and judges the forward and the backward graph as `optimize` does, whose `budget` and `verbose` it takes."""
    if unknown := sorted(set(options or {}) - set(_OPTIONS)):
        raise _core.UserError(f"the kernelwright back end has no option {unknown[0]!r} (it has: {', '.join(_OPTIONS)})")

    def compile_graph(functional: GraphModule, _: Sequence[Any]) -> _CompiledGraph:
        return _CompiledGraph(functional, options or {})

    compiler = aot_autograd(fw_compiler=compile_graph, partition_fn=min_cut_rematerialization_partition)
    return compiler(graph, example_inputs)
