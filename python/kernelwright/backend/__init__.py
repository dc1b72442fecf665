"""The back end behind `torch.compile(module, backend="kernelwright")`, for inference and for training.

AOTAutograd gives functional graphs of ATen operators. Each is cut into segments (`segments`), each distinct segment is
written as a task (`tasks`), tuned and judged (`building`), and called between the operators that stay PyTorch's
(`program`), perhaps all in one CUDA graph (`replay`).
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from kernelwright import _core
from kernelwright.backend import masks, recomputing
from kernelwright.backend.program import Program
from kernelwright.backend.replay import Replay, can_replay
from kernelwright.compat.torch import dynamo

_OPTIONS = {"budget": 20, "verbose": False, "archive": False}
# The tuner's seconds, and whether a graph for inference is replayed: None leaves that to a measurement.
_MODES: dict[str, tuple[int, bool | None]] = {
    "default": (20, None),
    "reduce-overhead": (20, True),
    "max-autotune": (120, True),
    "max-autotune-no-cudagraphs": (120, False),
}


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Tunes and judges the forward and the backward graph as `optimize` does, whose options it takes."""
    if unknown := sorted(set(options or {}) - set(_OPTIONS)):
        raise _core.UserError(f"the kernelwright back end has no option {unknown[0]!r} (it has: {', '.join(_OPTIONS)})")
    if mode not in _MODES:
        raise _core.UserError(f"the kernelwright back end has no mode {mode!r} (it has: {', '.join(_MODES)})")
    budget, replays = _MODES[mode]
    settings = {**_OPTIONS, "budget": budget, **(options or {})}

    def for_training(functional: GraphModule, _: Sequence[Any]) -> Program:
        return Program(functional, settings, trains=True)

    def for_inference(functional: GraphModule, _: Sequence[Any]) -> Program | Replay:
        program = Program(functional, settings, trains=False)
        if replays is False or not can_replay(functional.graph):
            return program
        return Replay(program, functional.graph, always=bool(replays))

    masks.drop_constant_masks(graph)
    if dynamo.needs_gradients(graph):
        return dynamo.through_autograd(graph, example_inputs, for_training, for_inference, recomputing.RULES)
    # Left whole, attention is ours to fuse. A gradient needs the library's own forms of it.
    with dynamo.keeping_whole(torch.ops.aten.scaled_dot_product_attention.default):
        return dynamo.through_autograd(graph, example_inputs, for_training, for_inference, {})


dynamo.guard_on_hooks()
dynamo.name_backend("kernelwright", backend)
