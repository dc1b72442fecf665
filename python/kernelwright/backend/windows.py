"""AOTAutograd has the fault that capture refuses in `capture.windows`."""

import torch
from torch.fx import GraphModule, Node

from kernelwright.capture.windows import may_skip_elements
from kernelwright.compat.torch import dynamo
from kernelwright.compat.torch.tensors import base_of, version_of


def may_write_through_windows(graph: GraphModule) -> bool:
    """Whether the graph overwrites memory that it also unfolds into windows which skip elements."""
    for node in graph.graph.nodes:
        name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
        if name == "unfold" and node.args and isinstance(node.args[0], Node):
            windows, tensor = dynamo.traced_value(node), dynamo.traced_value(node.args[0])
            is_view = isinstance(windows, torch.Tensor) and base_of(windows) is not None
            if is_view and version_of(windows) > 0 and may_skip_elements(windows, tensor):
                return True
    return False
