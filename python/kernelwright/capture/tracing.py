"""Traces a module to functional ATen, in one run of its `forward` on fake tensors."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._dynamo.source import LocalSource
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler, _override_builtin_ops
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelwright.capture import decompositions, slices
from kernelwright.capture.attributes import Held, HeldTensors
from kernelwright.capture.observing import observe
from kernelwright.capture.sizes import KeepingSizes
from kernelwright.capture.spelling import CaptureError, Guard


@dataclass
class Trace:
    """The graph takes the arguments' tensors and then those `held`. It gives the results and then the `updated`."""

    program: GraphModule  # a node that a layer of `torch.nn` made has that layer's path as its `meta["layer"]`
    held: list[Held]
    result: str  # Python for what `forward` returns, with {0}, {1}, ... for the graph's outputs
    guards: list[Guard]
    updated: list[int]  # the graph's inputs that `forward` overwrites
    replaced: list[str]  # the attributes that it replaces with something of another shape or dtype


def read_by_strides(graph: torch.fx.Graph) -> list[torch.Tensor]:
    """The traced tensors that `as_strided` and its like are taken of."""
    return [node.args[0].meta["val"] for node in graph.nodes if str(node.target).startswith("aten.as_strided")]


def _fake_argument(mode: FakeTensorMode, tensor: torch.Tensor, position: int, axes: set[int], device: str) -> Any:
    # An axis of one would be taken to stay so.
    shape = [2 if axis in axes and extent == 1 else extent for axis, extent in enumerate(tensor.shape)]
    with FakeTensorMode():
        example = torch.empty(shape, dtype=tensor.dtype, device=device)
    kinds = [DimDynamic.DYNAMIC if axis in axes else DimDynamic.STATIC for axis in range(len(shape))]
    context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
    source = LocalSource(f"argument_{position}")
    return mode.from_tensor(example, static_shapes=False, source=source, symbolic_context=context)


def _fake_held(mode: FakeTensorMode, held: Held, device: str) -> torch.Tensor:
    tensor = held.tensor
    if torch.nn.parameter.is_lazy(tensor):
        raise CaptureError(f"{held.expression} has no shape yet; call the module once, or give its layer a size")
    keeps_strides = held.is_registered and tensor.layout == torch.strided
    strides = tensor.stride() if keeps_strides else torch._prims_common.make_contiguous_strides_for(tensor.shape)
    with mode:
        fake = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
    return fake.requires_grad_(tensor.requires_grad and held.is_registered)


@contextlib.contextmanager
def _naming_layers(model: torch.nn.Module) -> Iterator[None]:
    graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
    layers = {
        id(layer): path for path, layer in model.named_modules() if type(layer).__module__.startswith("torch.nn.")
    }
    call = torch.nn.Module._call_impl

    def named_call(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        last = next(iter(reversed(graph.nodes)))
        result = call(module, *args, **kwargs)
        for node in reversed(graph.nodes):
            if node is last:
                break
            node.meta.setdefault("layer", layers.get(id(module), ""))
        return result

    with mock.patch.object(torch.nn.Module, "_call_impl", named_call):
        yield


def _final(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor


def _updated(fakes: Sequence[torch.Tensor], tracked: Sequence[Any], held: HeldTensors) -> list[int]:
    positions = [i for i, (fake, tensor) in enumerate(zip(fakes, tracked, strict=True)) if _final(tensor) is not fake]
    first_held = len(fakes) - len(held.all)
    for i in positions:
        name = held.all[i - first_held].expression if i >= first_held else "an argument"
        if torch._functionalize_has_metadata_mutation(tracked[i].elem):
            raise CaptureError(f"forward changes the shape or strides of {name} in place; take a view instead")
        if i >= first_held and held.shares_memory(held.all[i - first_held]):
            raise CaptureError(f"forward overwrites {name}, which shares its memory with another attribute")
    return positions


def trace(model: torch.nn.Module, inputs: Sequence[Any], device: str, free_axes: Sequence[set[int]]) -> Trace:
    """`free_axes` has, for each tensor in `inputs`, the axes that stay symbolic unless the module fixes them."""
    if not any(free_axes):
        return _trace(model, inputs, device, free_axes)
    # A slice that may be cut short, such as `x[:512]`, serves more sizes if its length can stay unknown.
    with contextlib.suppress(CaptureError), slices.known_lengths(of_all=False):
        return _trace(model, inputs, device, free_axes)
    with slices.known_lengths(of_all=True):
        return _trace(model, inputs, device, free_axes)


def _trace(model: torch.nn.Module, inputs: Sequence[Any], device: str, free_axes: Sequence[set[int]]) -> Trace:
    held = HeldTensors(model)
    leaves = [leaf for leaf in tree_leaves(list(inputs)) if isinstance(leaf, torch.Tensor)]
    seen: dict[str, Any] = {}

    def run(fakes: list[torch.Tensor]) -> list[torch.Tensor]:
        with FunctionalTensorMode():
            tracked = list(map(FunctionalTensor.to_functional, fakes))
            remaining = iter(tracked)
            arguments = tree_map_only(torch.Tensor, lambda _: next(remaining), list(inputs))
            stand_ins = list(remaining)
            for entry, stand_in in zip(held.all, stand_ins, strict=True):
                vars(stand_in)["_is_param"] = isinstance(entry.tensor, torch.nn.Parameter)
            with (
                held.standing_in(stand_ins),
                _naming_layers(model),
                _NonStrictTorchFunctionHandler(),
                _override_builtin_ops(),
                torch.compiler.set_stance("force_eager"),  # for parts that the user has compiled
                KeepingSizes() if any(free_axes) else contextlib.nullcontext(),
            ):
                outputs, seen["result"], seen["guards"] = observe(model, arguments, device)
            seen["updated"] = _updated(fakes, tracked, held)
            return list(map(_final, [*outputs, *(tracked[i] for i in seen["updated"])]))

    with (
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        # Without this, every size is taken to be at least two, and no test for one is recorded.
        symbolic_config.patch(backed_size_oblivious=any(free_axes)),  # type: ignore[attr-defined]
        torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False),
        _compiling_state_context(),
        _use_lazy_graph_module(True),
        decompositions.dispatching() as table,
    ):
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True, export=True)
        fakes = [_fake_argument(mode, leaf, i, free_axes[i], device) for i, leaf in enumerate(leaves)]
        fakes += [_fake_held(mode, entry, device) for entry in held.all]
        with mode:
            program = make_fx(run, table, _error_on_data_dependent_ops=False)(fakes)
    program.graph.eliminate_dead_code()
    return Trace(program, held.all, replaced=held.replaced, **seen)
