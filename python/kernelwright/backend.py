"""The back end behind `torch.compile(module, backend="kernelwright")`, for inference and for training."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any

import torch
from torch.fx import GraphModule

from kernelwright import _core, api
from kernelwright.compat.torch import dynamo
from kernelwright.compat.torch.fakes import FakeTensorMode
from kernelwright.compat.torch.modes import no_autocast
from kernelwright.compat.torch.tensors import is_dense

_OPTIONS = ("budget", "verbose", "archive")

dynamo.guard_on_hooks()


@functools.cache
def _bytecode(source: str) -> CodeType:
    return compile(source, "<graph>", "exec")


class _Replay(torch.nn.Module):
    """A graph as its Python code, which a worker can load without tracing it again."""

    def __init__(self, graph: GraphModule) -> None:
        super().__init__()
        code = graph.graph.python_code("self")
        imports = {name: value.__name__ for name, value in code.globals.items() if isinstance(value, ModuleType)}
        self._source = "".join(f"import {module} as {name}\n" for name, module in imports.items()) + code.src
        self._names = {name: value for name, value in code.globals.items() if name not in imports}
        for node in graph.graph.find_nodes(op="get_attr"):
            self.register_buffer(str(node.target), getattr(graph, str(node.target)))

    def forward(self, *arguments: Any) -> Any:
        names = dict(vars(self)["_names"])  # read so, the code is not among the settings that each call checks
        exec(_bytecode(vars(self)["_source"]), names)
        return names["forward"](self, *arguments)


def _key(argument: Any) -> Any:
    return (argument.shape, argument.stride(), argument.dtype) if isinstance(argument, torch.Tensor) else argument


def _strides(result: Any) -> tuple[int, ...] | None:
    """Those of a tensor that can be copied into: a broadcast one cannot."""
    return result.stride() if isinstance(result, torch.Tensor) and is_dense(result) else None


def _restrided(result: Any, strides: tuple[int, ...] | None) -> Any:
    if strides is None or result.stride() == strides:
        return result
    return result.new_empty_strided(result.shape, strides).copy_(result)


class _CompiledGraph(dynamo.TakesOneList):
    """Builds kernels when it first meets each set of sizes: only real arguments show the range of an index."""

    def __init__(self, graph: GraphModule, options: Mapping[str, Any]) -> None:
        self.graph, self.options = graph, options
        self.by_sizes: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, arguments: list[Any]) -> Any:
        key = tuple(map(_key, arguments))
        with torch.no_grad(), no_autocast():  # the graph has its casts already
            if key not in self.by_sizes:
                self.by_sizes[key] = self._build(arguments)
            return self.by_sizes[key](*arguments)

    def _build(self, arguments: list[Any]) -> Callable[..., Any]:
        if len(self.by_sizes) >= torch.compiler.config.recompile_limit:
            return self._left_to_pytorch(f"it has met more than {torch.compiler.config.recompile_limit} sets of sizes")
        try:
            module = api.optimize(_Replay(self.graph), arguments, **self.options)
        except _core.UserError as error:
            return self._left_to_pytorch(str(error))
        # The code after this graph counts on the strides of its own trace, which ran on the real device's rules.
        with FakeTensorMode(allow_non_fake_inputs=True):
            strides = list(map(_strides, self.graph(*arguments)))
        return lambda *values: list(map(_restrided, module.forward(*values), strides))

    def _left_to_pytorch(self, reason: str) -> Callable[..., Any]:
        warnings.warn(f"Kernelwright leaves a graph to PyTorch: {reason}", stacklevel=2)
        return self.graph


def backend(
    graph: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Tunes and judges the forward and the backward graph as `optimize` does, whose options it takes."""
    if unknown := sorted(set(options or {}) - set(_OPTIONS)):
        raise _core.UserError(f"the kernelwright back end has no option {unknown[0]!r} (it has: {', '.join(_OPTIONS)})")

    def compile_graph(functional: GraphModule, _: Sequence[Any]) -> _CompiledGraph:
        return _CompiledGraph(functional, options or {})

    return dynamo.forward_and_backward(graph, example_inputs, compile_graph)
