"""The back end behind `torch.compile(module, backend="kernelwright")`, for inference and for training.

AOTAutograd gives functional graphs of ATen operators. Each is cut into segments (`segments`), each distinct segment is
written as a task (`tasks`), tuned and judged (`building`), and called between the operators that stay PyTorch's
(`program`), perhaps all in one CUDA graph (`replay`, `step_replay`).
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from kernelwright import _core, api
from kernelwright.backend import fused_attention, logits, losses, masks, patches, recomputing, windows
from kernelwright.backend.program import Program
from kernelwright.backend.replay import Replay, can_replay
from kernelwright.backend.shortcut import with_shortcut
from kernelwright.backend.step_replay import StepReplay
from kernelwright.compat.torch import dynamo
from kernelwright.compat.triton import startup

_OPTIONS = {"budget": 20, "verbose": False, "archive": False}
# The tuner's seconds, and whether a graph is replayed: None leaves that to a measurement.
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
    if windows.may_write_through_windows(graph):
        return graph.forward
    budget, replays = _MODES[mode]
    settings = {**_OPTIONS, "budget": budget, **(options or {}), "trains": False}
    # A step has many segments, and they are tuned only on request.
    training = {"trains": True, "budget": (options or {}).get("budget", budget if "autotune" in mode else 0)}

    on_gpu = any(getattr(it, "is_cuda", False) for it in example_inputs)
    replayed: list[Replay] = []
    step = StepReplay(always=bool(replays))

    def for_training(functional: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        may_replay = replays is not False and can_replay(functional.graph)
        return step.around(Program(functional, {**settings, **training}, trains=True), functional.graph, may_replay)

    def for_inference(functional: GraphModule, _: Sequence[Any]) -> Program | Replay:
        program = Program(functional, settings, trains=False)
        if replays is False or not can_replay(functional.graph):
            return program
        replayed.append(Replay(program, functional.graph, always=bool(replays)))
        return replayed[-1]

    def with_gradients(examples: Sequence[Any]) -> Callable[..., Any]:
        rules = recomputing.RULES_ON_A_GPU if on_gpu else recomputing.RULES
        return dynamo.through_autograd(graph, examples, for_training, for_inference, rules)

    def without_gradients(examples: Sequence[Any]) -> Callable[..., Any]:
        # Left whole, attention is ours to fuse. A gradient needs the library's own forms of it.
        with dynamo.keeping_whole(torch.ops.aten.scaled_dot_product_attention.default):
            wrapped = dynamo.through_autograd(graph, examples, for_training, for_inference, {})
        return with_shortcut(wrapped, replayed[0]) if replayed and not dynamo.switches_gradients(graph) else wrapped

    dynamo.fix_what_is_no_size(graph)
    masks.drop_constant_masks(graph)
    boundary, trains = logits.Boundary(graph, example_inputs), dynamo.needs_gradients(graph)
    if trains:
        masks.share_keys(graph)
        fused_attention.prefer_flash_dropout(graph)
        patches.rewrite(graph)
        losses.fuse_last_layers(graph, boundary)
    with api.without_collections(), startup.starting() if on_gpu else contextlib.nullcontext():
        return boundary.compiled(with_gradients if trains else without_gradients)


dynamo.guard_on_hooks()
dynamo.name_backend("kernelwright", backend)
