"""What a back end of `torch.compile` needs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import aot_function
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from kernelwright.compat.torch import decompositions
from kernelwright.compat.torch.trees import tree_leaves

Compiler = Callable[[GraphModule, Sequence[Any]], Any]
_RESULTS = "kernelwright_results"
_FEWEST_RECOMPUTED = 1 << 24
symbolic = enable_python_dispatcher  # inside, operators take fake tensors of run-time sizes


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


def set_traced_value(node: Node, value: Any) -> None:
    node.meta["example_value"] = value


def add_argument(graph: Graph, value: torch.Tensor) -> Node:
    """To Dynamo's graph, after the others."""
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        node = graph.placeholder("operand")
    node.target, node.meta["example_value"], node._dynamo_source = node.name, value, None
    return node


def fix_what_is_no_size(graph: GraphModule) -> None:
    """Kernels take an integer argument as a size. One below 1 is made a constant, and Dynamo guards on either case."""
    for value in map(traced_value, graph.graph.find_nodes(op="placeholder")):
        if isinstance(value, torch.SymInt) and value.node.hint is not None and value < 1:
            int(value)


def ends_at_a_break(graph: GraphModule) -> bool:
    return bool(getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False))


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it exists only inside `torch.vmap` or its like."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def needs_gradients(graph: GraphModule) -> bool:
    """Whether autograd follows any tensor that Dynamo's graph computes."""
    values = [traced_value(node) for node in graph.graph.nodes if node.op.startswith("call")]
    return any(getattr(leaf, "grad_fn", None) is not None for leaf in tree_leaves(values))


def switches_gradients(graph: GraphModule) -> bool:
    """Whether Dynamo's graph may leave autograd turned on or off otherwise than it found it."""
    states = [node.args[0] for node in graph.graph.nodes if node.target is torch._C._set_grad_enabled]
    return bool(states) and states[-1] != torch.is_grad_enabled()


def keeping_whole(operator: Any) -> AbstractContextManager[None]:
    """Inside, AOTAutograd does not take this composite operator apart."""
    return decompositions.with_composite_rules({operator: decompositions.KEEP_WHOLE})


def _recompute_activations(joint: Graph) -> None:
    """A large GELU's input is saved in any case. Its result would be too, as the next matmul's gradient reads it."""
    aten = torch.ops.aten
    copies = (aten.clone.default, aten.view.default, aten._unsafe_view.default, aten.t.default)
    activations = joint.find_nodes(op="call_function", target=aten.gelu.default)
    nodes = [it for it in activations if _typical_count(it.meta["val"]) >= _FEWEST_RECOMPUTED]
    for node in nodes:
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        nodes += [user for user in node.users if user.target in copies]


def _typical_count(tensor: torch.Tensor) -> int:
    count = tensor.numel()
    return count if isinstance(count, int) else count.node.hint or 0


def _partition(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
    """The cut that saves the fewest bytes. Two of its rules are for the limits of Inductor's fusion, and are off."""
    _recompute_activations(joint.graph)
    with torch._functorch.config.patch(
        ban_recompute_used_far_apart=False,
        ban_recompute_long_fusible_chains=False,
        graphsafe_rng_functionalization=False,  # or a checkpoint draws from its own generator, which no seed resets
    ):
        passes = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    _hoist_saved(passes[0], num_fwd_outputs)
    passes[0].graph.output_node().meta[_RESULTS] = num_fwd_outputs
    return passes


def results_before_saved(graph: Graph) -> int | None:
    """Of a forward graph, how many outputs come before those that are saved for the backward pass."""
    return graph.output_node().meta.get(_RESULTS)


def has_hooks_on_saved() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def _hoist_saved(forward: GraphModule, results: int) -> None:
    """What is computed only to be saved stands at the end. Next to its operands, it can join their kernel."""
    graph = forward.graph
    outputs: Any = graph.output_node().args[0]
    needed = set(tree_leaves(outputs[:results]))
    for node in reversed(graph.nodes):
        if node in needed or (node.op == "call_function" and node.is_impure()):
            needed.update([node, *node.all_input_nodes])
    places = {node: place for place, node in enumerate(graph.nodes)}
    order: dict[Node, None] = dict.fromkeys(graph.find_nodes(op="placeholder"))
    waiting = defaultdict(list)  # by the last node of the forward pass proper that they read
    after: dict[Node, int] = {}
    for node in graph.nodes:
        after[node] = places[node] if node in needed else max(map(after.__getitem__, node.all_input_nodes), default=-1)
        if node not in needed and node.op == "call_function" and after[node] >= len(order):
            waiting[after[node]].append(node)

    def add(node: Node) -> None:
        for operand in (it for it in node.all_input_nodes if it not in order):
            add(operand)
        order[node] = None

    for node in list(graph.nodes)[:-1]:
        for next_one in [node, *waiting[places[node]]]:
            add(next_one)
    output = graph.output_node()
    for node in order:
        output.prepend(node)
    forward.recompile()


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
        partition_fn=_partition,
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
        passes = _partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
        raise _Partitioned(*passes, num_fwd_outputs)

    unused: Any = None
    try:
        aot_function(function, unused, unused, partition, rules, keep_inference_input_mutations=True)(*fakes)
    except _Partitioned as partitioned:
        return partitioned.args
    raise AssertionError("AOTAutograd has made no backward graph")
