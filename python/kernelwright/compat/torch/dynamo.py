"""What a back end of `torch.compile` needs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import aot_function
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node

from kernelwright.compat.torch import decompositions
from kernelwright.compat.torch.trees import tree_leaves

Compiler = Callable[[GraphModule, Sequence[Any]], Any]


class TakesOneList:
    """A compiled graph of this class is passed its arguments as one list."""

    def __init__(self) -> None:
        self._boxed_call = True  # on the instance, from which wrappers copy it


def guard_on_hooks() -> None:
    """By default Dynamo goes on without a hook that is added to a layer after the first call."""
    torch._dynamo.config.skip_nnmodule_hook_guards = False


def name_backend(name: str, backend: Callable[..., Any]) -> None:
    """For a source tree, which has no entry point that Dynamo would find the name by."""
    if name not in torch.compiler.list_backends():
        torch._dynamo.register_backend(backend, name=name)


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it at the end of the backward pass that is running, if one is."""
    if torch._C._current_graph_task_id() != -1:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def traced_value(node: Node) -> Any:
    """Of a node in Dynamo's graph, as it was when the trace ended."""
    return node.meta.get("example_value")


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it exists only inside `torch.vmap` or its like."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def needs_gradients(graph: GraphModule) -> bool:
    """Whether autograd follows any tensor that Dynamo's graph computes."""
    values = [traced_value(node) for node in graph.graph.nodes if node.op.startswith("call")]
    return any(getattr(leaf, "grad_fn", None) is not None for leaf in tree_leaves(values))


def keeping_whole(operator: Any) -> AbstractContextManager[None]:
    """Inside, AOTAutograd does not take this composite operator apart."""
    return decompositions.with_composite_rules({operator: decompositions.KEEP_WHOLE})


def through_autograd(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    for_training: Compiler,
    for_inference: Compiler,
    rules: decompositions.Table,
) -> Callable[..., Any]:
    """Splits Dynamo's graph into functional ones, which recompute what is cheap, and compiles each.

    A graph ends with a `copy_` into each argument that it overwrites.
    """
    compiler = aot_autograd(
        fw_compiler=for_training,
        inference_compiler=for_inference,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=rules,
        keep_inference_input_mutations=True,
    )
    return compiler(graph, example_inputs)


class _Partitioned(Exception):
    pass


def passes_of(
    function: Callable[..., Any], fakes: Sequence[torch.Tensor], rules: decompositions.Table
) -> tuple[GraphModule, GraphModule, int]:
    """Its forward and backward graph, and how many of the first's outputs come before those that are saved."""

    def partition(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        passes = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
        raise _Partitioned(*passes, num_fwd_outputs)

    unused: Any = None
    try:
        aot_function(function, unused, unused, partition, rules, keep_inference_input_mutations=True)(*fakes)
    except _Partitioned as partitioned:
        return partitioned.args
    raise AssertionError("AOTAutograd has made no backward graph")
