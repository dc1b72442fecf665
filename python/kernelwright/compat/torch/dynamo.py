"""What a back end of `torch.compile` needs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule


class TakesOneList:
    """A compiled graph of this class is passed its arguments as one list."""

    _boxed_call = True


def guard_on_hooks() -> None:
    """By default Dynamo goes on without a hook that is added to a layer after the first call."""
    torch._dynamo.config.skip_nnmodule_hook_guards = False


def forward_and_backward(
    graph: GraphModule, example_inputs: Sequence[Any], compile_graph: Callable[[GraphModule, Sequence[Any]], Any]
) -> Callable[..., Any]:
    """Splits Dynamo's graph into functional ones, which recompute what is cheap, and compiles each."""
    compiler = aot_autograd(fw_compiler=compile_graph, partition_fn=min_cut_rematerialization_partition)
    return compiler(graph, example_inputs)
