"""Traces a module to functional ATen, in one run of its `forward` on fake tensors."""

import contextlib
import gc
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kernelwright.capture import decompositions, geometry, results, slices, staging
from kernelwright.capture.attributes import Held, HeldTensors, Key
from kernelwright.capture.layouts import FollowingLayouts
from kernelwright.capture.memories import Memory
from kernelwright.capture.observing import Observed, call_forward, observe
from kernelwright.capture.origins import NotingIndices
from kernelwright.capture.overwriting import KeepingStrides
from kernelwright.capture.sizes import KeepingSizes
from kernelwright.capture.spelling import CaptureError
from kernelwright.capture.windows import WatchingWindows
from kernelwright.compat.torch import modules
from kernelwright.compat.torch import tracing as recorder
from kernelwright.compat.torch.fakes import FakeTensorMode
from kernelwright.compat.torch.functional import FunctionalTensor, FunctionalTensorMode, has_changed_geometry
from kernelwright.compat.torch.tensors import set_is_parameter, version_of
from kernelwright.compat.torch.trees import tree_leaves, tree_map_only


@dataclass
class Trace:
    """The graph takes the arguments' tensors, those `held` and the `memories`. It gives the outputs and the `updated`.

    It takes each argument with its axes in the order that they have in memory.
    """

    program: GraphModule  # a node that a layer of `torch.nn` made has that layer's path as its `meta["layer"]`
    held: HeldTensors
    arguments: list[torch.Tensor]  # as `forward` saw them
    orders: list[list[int]]
    same: Mapping[int, int]  # the inputs that were traced as an earlier one
    memories: Sequence[Memory]
    layouts: FollowingLayouts
    result: Any  # with a Placement for each tensor
    assigned: dict[Key, Any]  # likewise
    read: set[Key]
    filled: set[Key]
    dropped: set[Key]
    updated: list[int]  # the graph's inputs that `forward` overwrites
    squeezes: list[tuple[Any, ...]]  # the shape and any axes of each, also of those that the host's views stand for
    selections: list[tuple[Any, ...]]  # likewise the shape, the axis and the position of each

    @property
    def members(self) -> set[int]:
        return {position for memory in self.memories for position in memory.members}


@dataclass
class Subject:
    """What is traced. `free_axes` has, for each tensor in `inputs`, the axes that may stay symbolic."""

    model: torch.nn.Module
    inputs: Sequence[Any]
    device: str
    free_axes: Sequence[set[int]]
    memories: Sequence[Memory] = ()
    plan: staging.Plan = field(default_factory=staging.Plan)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in tree_leaves(list(self.inputs)) if isinstance(leaf, torch.Tensor)]


def _like(tensor: torch.Tensor, device: str) -> torch.Tensor:
    """Without values, but with its strides and offset."""
    if tensor.layout != torch.strided:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if tensor.storage_offset() == 0 or tensor.numel() == 0:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    memory = torch.empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device=device)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def _fake_memory(mode: FakeTensorMode, memory: Memory, dtype: torch.dtype, device: str) -> torch.Tensor:
    with mode:
        return torch.empty(memory.first + memory.length, dtype=dtype, device=device)[memory.first :].detach()


def _fake_argument(
    mode: FakeTensorMode, tensor: torch.Tensor, order: list[int], position: int, axes: set[int], device: str
) -> Any:
    if not axes:
        with mode:
            return geometry.permuted(_like(tensor, device), order).detach()
    # An axis of one would be taken to stay so.
    shape = [2 if axis in axes and tensor.shape[axis] == 1 else tensor.shape[axis] for axis in order]
    with FakeTensorMode():
        example = torch.empty(shape, dtype=tensor.dtype, device=device)
    return recorder.with_free_sizes(mode, example, f"argument_{position}", [axis in axes for axis in order])


def _fake_held(mode: FakeTensorMode, held: Held, device: str) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(held.tensor):
        raise CaptureError(f"{held.expression} has no shape yet; call the module once, or give its layer a size")
    with mode:
        return _like(held.tensor, device).requires_grad_(held.tensor.requires_grad and held.is_registered)


@contextlib.contextmanager
def _naming_layers(model: torch.nn.Module) -> Iterator[None]:
    graph = recorder.graph_so_far()
    layers = {
        id(layer): path for path, layer in model.named_modules() if type(layer).__module__.startswith("torch.nn.")
    }

    def named_call(call: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        last = next(iter(reversed(graph.nodes)))
        result = call(module, *args, **kwargs)
        for node in reversed(graph.nodes):
            if node is last:
                break
            node.meta.setdefault("layer", layers.get(id(module), ""))
        return result

    with modules.around_calls(named_call):
        yield


def _final(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor


def _updated(given: Sequence[torch.Tensor | None], tracked: Sequence[Any], names: Sequence[str]) -> list[int]:
    positions = []
    for i, (tensor, name) in enumerate(zip(given, names, strict=True)):
        if has_changed_geometry(tracked[i]):
            raise CaptureError(f"forward changes the shape or strides of {name} in place; take a view instead")
        if tensor is not None and _final(tracked[i]) is not tensor:
            if geometry.is_expanded(tensor):
                raise CaptureError(f"forward overwrites {name}, which is expanded and so shares its memory with itself")
            positions.append(i)
    return positions


def _state_error(held: HeldTensors, key: Key) -> CaptureError:
    return CaptureError(
        f"forward reads {held.expression(key)} and assigns it a tensor of another shape or dtype, or more tensors; "
        "give such state its lasting form before the first call"
    )


def _filled_once(
    subject: Subject, held: HeldTensors, arguments: list[Any], seen: Observed, plan: staging.Plan | None
) -> list[torch.Tensor]:
    """The tensors that a call has put into caches, if a second call leaves them alone."""
    cached = {key: [(tensor, version_of(tensor)) for tensor in tensors] for key, tensors in seen.filled.items()}
    before = held.contents()
    call_forward(subject.model, arguments, subject.device, plan)
    changed = held.changes(before)
    for key, tensors in cached.items():
        if key in changed or any(version_of(tensor) != version for tensor, version in tensors):
            raise _state_error(held, key)
    return [tensor for tensors in seen.filled.values() for tensor in tensors]


def check_caches(subject: Subject, traced: Trace) -> None:
    """What `forward` fills must be the same whichever call fills it, as the kernels compute it at each."""
    graph = trace(replace(subject, memories=traced.memories), traced.same, only_caches=True).program.graph
    inputs = graph.find_nodes(op="placeholder")
    arguments = inputs[: len(traced.arguments)] + inputs[len(inputs) - len(traced.memories) :]
    waiting: list[Node] = graph.output_node().all_input_nodes
    reached = set(waiting)
    for node in waiting:
        if node in arguments or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise _state_error(traced.held, min(traced.filled))
        is_size = not isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
        waiting += [] if is_size else [it for it in node.all_input_nodes if it not in reached]
        reached.update(waiting)


def check_nothing_kept(traced: Trace) -> None:
    """A hook that collects activations would get none from the kernels."""
    hooked = [owner for owner in traced.held.owners[1:] if modules.has_forward_hooks(owner.value)]
    if hooked and any(tensor() is not None for tensor in traced.layouts.made):
        gc.collect()
        if any(tensor() is not None for tensor in traced.layouts.made):
            raise CaptureError(
                f"a hook keeps a tensor, which the kernels would not give it (self.{hooked[0].paths[0]} has hooks): "
                "remove the hook, or return the tensor from forward"
            )


def trace(subject: Subject, same: Mapping[int, int], only_caches: bool = False) -> Trace:
    if not any(subject.free_axes):
        return staging.traced(lambda plan: _trace(subject, same, only_caches, plan), subject.plan)
    # A slice that may be cut short, such as `x[:512]`, serves more sizes if its length can stay unknown.
    with contextlib.suppress(CaptureError), slices.known_lengths(of_all=False):
        return _trace(subject, same, only_caches)
    with slices.known_lengths(of_all=True):
        return _trace(subject, same, only_caches)


def _order_of(tensor: torch.Tensor) -> list[int]:
    is_ordered = geometry.has_strides(tensor) and not geometry.is_expanded(tensor)
    return geometry.stride_order(tensor) if is_ordered else list(range(tensor.dim()))


def _trace(subject: Subject, same: Mapping[int, int], only_caches: bool, plan: staging.Plan | None = None) -> Trace:
    model, device, free_axes, leaves = subject.model, subject.device, subject.free_axes, subject.tensors
    held = HeldTensors(model)
    orders = list(map(_order_of, leaves))
    names = [*["an argument"] * len(leaves), *(it.expression for it in held.all), *(it.name for it in subject.memories)]
    first_memory = len(leaves) + len(held.all)
    found: dict[str, Any] = {}

    def run(fakes: list[torch.Tensor]) -> list[torch.Tensor]:
        given: list[Any] = [*map(geometry.permuted, fakes, map(geometry.inverse, orders)), *fakes[len(leaves) :]]
        found["arguments"] = given[: len(leaves)]
        with FunctionalTensorMode():
            tracked: list[Any] = list(map(FunctionalTensor.to_functional, given))
            for memory, whole in zip(subject.memories, tracked[first_memory:], strict=True):
                for i in memory.members:
                    place = given[i].shape, given[i].stride(), given[i].storage_offset()
                    tracked[i], given[i] = whole.as_strided(*place), None
            for position, earlier in same.items():
                tracked[position], given[position] = tracked[earlier], None
            remaining = iter(tracked[:first_memory])
            arguments = tree_map_only(torch.Tensor, lambda _: next(remaining), list(subject.inputs))
            stand_ins = list(remaining)
            for entry, stand_in in zip(held.all, stand_ins, strict=True):
                set_is_parameter(stand_in, isinstance(entry.tensor, torch.nn.Parameter))
            layouts = FollowingLayouts(
                [it if i < len(leaves) or it.dim() > 1 else None for i, it in enumerate(tracked)]
            )
            with (
                held.standing_in(stand_ins),
                _naming_layers(model),
                NotingIndices(recorder.graph_so_far()),
                recorder.following_python(),
                torch.compiler.set_stance("force_eager"),  # for parts that the user has compiled
                KeepingSizes() if any(free_axes) else contextlib.nullcontext(),
                KeepingStrides(tracked, given),
                WatchingWindows(),
                layouts,
            ):
                seen = observe(model, held, arguments, device, plan)
                cached = _filled_once(subject, held, arguments, seen, plan) if only_caches else []
            (result, assigned), outputs = results.place(
                (seen.result, list(seen.assigned.values())), tracked, len(leaves), layouts
            )
            updated = _updated(given, tracked, names)
            outputs += [geometry.permuted(tracked[i], orders[i] if i < len(orders) else []) for i in updated]
            found.update(result=result, assigned=dict(zip(seen.assigned, assigned, strict=True)), updated=updated)
            found.update(layouts=layouts, read=seen.read, filled=set(seen.filled), dropped=seen.dropped)
            return list(map(_final, cached if only_caches else outputs))

    with (
        torch.inference_mode(False),  # whose tensors count no versions
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        recorder.exporting(any(free_axes)) as mode,
        decompositions.dispatching() as table,
    ):
        fakes = [_fake_argument(mode, leaf, orders[i], i, free_axes[i], device) for i, leaf in enumerate(leaves)]
        fakes += [_fake_held(mode, entry, device) for entry in held.all]
        fakes += [_fake_memory(mode, it, fakes[it.members[0]].dtype, device) for it in subject.memories]
        with mode:
            program = recorder.record(run, table, fakes)
    for name, view in (("squeezes", torch.ops.aten.squeeze), ("selections", torch.ops.aten.select)):
        nodes = [node for node in program.graph.nodes if getattr(node.target, "overloadpacket", None) is view]
        found[name] = [(node.args[0].meta["val"].shape, *node.args[1:]) for node in nodes]
    program.graph.eliminate_dead_code()
    return Trace(program, held, orders=orders, same=same, memories=subject.memories, **found)
