"""Follows, through one run of `forward`, what depends on the strides of its inputs.

An input may come with other strides than the example's wherever the caller could not tell. What is not known here to
be indifferent to strides is taken to depend on them.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from kernelwright.capture import geometry
from kernelwright.compat.torch.modes import no_function_modes
from kernelwright.compat.torch.tensors import base_of, version_of
from kernelwright.compat.torch.trees import tree_leaves


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The result has the order of the first operand, if that has its shape.
_ELEMENTWISE = _names("""
    abs add sub mul div neg exp log sqrt rsqrt sin cos tanh sigmoid relu gelu silu mish elu selu leaky_relu softplus
    hardtanh hardswish hardsigmoid clamp square erf floor ceil round maximum minimum gt lt ge le eq ne
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __neg__ __invert__ __gt__ __lt__ __ge__ __le__
""")
_CONTIGUOUS = _names("""
    linear matmul __matmul__ mm bmm addmm softmax log_softmax layer_norm embedding sum mean amax amin contiguous
""")
# Views of their operand or copies of it, as its strides allow.
_VIEW_OR_COPY = _names("reshape reshape_as flatten ravel contiguous")
_READ_STRIDES = _names("stride is_contiguous dim_order view_as_complex")
_ADDRESS_MEMORY = _names("as_strided as_strided_ as_strided_copy as_strided_scatter")
_DROPOUTS = _names("dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout")


class Dependence(NamedTuple):
    sources: frozenset[int]  # the inputs whose strides may decide this tensor's
    follows: int | None = None  # the one among them whose order it is known to take


_NONE = Dependence(frozenset())


def _drops_nothing(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    given = {**dict(zip(("input", "p", "training"), args, strict=False)), **kwargs}
    return name in _DROPOUTS and (given.get("p") == 0 or not given.get("training", given.get("train", True)))


def _long_axes(tensor: torch.Tensor) -> list[int]:
    """Those longer than one, outermost in memory first."""
    if not geometry.has_strides(tensor):
        return []
    shape = geometry.at_example(tensor.shape)
    return [axis for axis in geometry.stride_order(tensor) if shape[axis] > 1]


def _is_permuted_view(tensor: torch.Tensor) -> bool:
    with no_function_modes():
        return base_of(tensor) is not None and not geometry.is_in_order(_long_axes(tensor))


def _is_made_contiguous(normed: torch.Tensor, kwargs: dict[str, Any]) -> bool:
    """cuDNN's batch norm, like the CPU's, keeps no order but channels last. Tracing would keep any."""
    is_affine = all(kwargs.get(it) is not None for it in ("weight", "bias"))
    with no_function_modes():
        if normed.dim() < 3 or normed.dtype != torch.float32 or not is_affine:
            return False
        axes = _long_axes(normed)
        is_channels_last = normed.dim() > 3 and axes == sorted(axes, key=lambda axis: (axis == 1, axis))
        return not geometry.is_in_order(axes) and not is_channels_last


class FollowingLayouts(TorchFunctionMode):
    """`inputs` are the traced tensors by position, and None for those whose strides are of no account."""

    def __init__(self, inputs: Sequence[torch.Tensor | None]) -> None:
        super().__init__()
        self.pinned: set[int] = set()  # the inputs that must have the example's strides
        self.ordered: set[int] = set()  # those that must have the example's order of axes
        self.followed: set[int] = set()  # those whose order a result takes
        self.addressed: set[int] = set()  # those whose memory may be read by position
        self.pins_offsets = False
        self.made: list[weakref.ref[torch.Tensor]] = []
        self.detached: list[torch.Tensor] = []  # views whose detached aliases no longer say what they are views of
        self._known = WeakTensorKeyDictionary()
        self._undecided: list[tuple[torch.Tensor, torch.Tensor, int, int]] = []
        self._viewed: set[int] = set()  # the inputs whose gaps would turn a view into a copy of another order
        for position, tensor in enumerate(inputs):
            if tensor is not None and tensor not in self._known:
                self._known[tensor] = Dependence(
                    frozenset({position}), None if geometry.is_expanded(tensor) else position
                )

    def dependence(self, tensor: torch.Tensor) -> Dependence:
        return self._known.get(tensor, _NONE)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]
        if args and _drops_nothing(name, args, kwargs):
            return args[0]  # as eager does, where tracing would copy
        if name == "bernoulli" and args and (len(args) > 1 or "p" in kwargs):
            args = (args[0].contiguous(), *args[1:])  # as eager draws, where tracing makes it one with `bernoulli_`
        if name == "index_add_" and _is_permuted_view(args[0]):
            # Tracing gives that sum another order than its target's, and then cannot undo the target's views.
            result = args[0].copy_(torch.index_add(*args, **kwargs))
        else:
            result = func(*args, **kwargs)
        if name == "batch_norm" and _is_made_contiguous(result, kwargs):
            result = result.contiguous()
        if name == "interpolate" and result.dim() == 3:
            result = result.contiguous()  # as eager's is, where tracing would follow the operand
        results = [
            it for it in (result if isinstance(result, tuple | list) else [result]) if isinstance(it, torch.Tensor)
        ]
        if results or name in _READ_STRIDES or name == "storage_offset":
            with no_function_modes():  # the other modes would see each look at a shape
                self._note(name, args, kwargs, results)
        return result

    def _note(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], results: list[torch.Tensor]) -> None:
        operands = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
        sources = frozenset[int]().union(*(self.dependence(operand).sources for operand in operands))
        if name in _READ_STRIDES | _ADDRESS_MEMORY or name == "storage_offset":
            self.pinned |= sources
            self.addressed |= sources if name in _ADDRESS_MEMORY else set()
            has_offset = name in _ADDRESS_MEMORY and (len(args) > 3 or "storage_offset" in kwargs)
            self.pins_offsets |= bool(sources) and (has_offset or name == "storage_offset")
        if sources and (name in _VIEW_OR_COPY or "memory_format" in kwargs) and results:
            self._undecided.append((operands[0], results[0], version_of(operands[0]), version_of(results[0])))
        if results and operands and base_of(operands[0]) is not None and base_of(results[0]) is None:
            is_alias = geometry.storage_of(operands[0]) == geometry.storage_of(results[0])
            self.detached += operands[:1] if is_alias else []
        for tensor in results:
            if not any(tensor is operand for operand in operands):
                self.made.append(weakref.ref(tensor))
                self._known[tensor] = self._dependence_of(tensor, name, operands, sources, kwargs)
            elif name == "contiguous" or "memory_format" in kwargs:
                self._known[tensor] = Dependence(sources)  # with other strides it would have been a copy

    def _dependence_of(
        self, result: torch.Tensor, name: str, operands: list[torch.Tensor], sources: frozenset[int], kwargs: Any
    ) -> Dependence:
        if not sources or not geometry.has_strides(result) or "memory_format" in kwargs:
            return Dependence(sources)
        shape = geometry.at_example(result.shape)
        is_new = geometry.storage_of(result) not in map(geometry.storage_of, operands)
        if is_new and (name in _CONTIGUOUS or (geometry.is_fixed(result) and sum(e > 1 for e in shape) <= 1)):
            return _NONE
        first = operands[0]
        if name in _ELEMENTWISE and geometry.at_example(first.shape) == shape and not geometry.is_expanded(first):
            leading = self.dependence(first)
            return leading if leading.follows is not None or not leading.sources else Dependence(sources)
        return Dependence(sources)

    def keep_order(self, sources: frozenset[int]) -> None:
        self.ordered |= sources
        self.pinned |= sources & self._viewed

    def finish(self, inputs: Sequence[torch.Tensor], handed_out: Sequence[torch.Tensor]) -> None:
        """Pins what decides between a view and a copy, if a write or the caller could tell them apart."""
        given = set(map(geometry.storage_of, inputs))
        returned = [geometry.storage_of(tensor) for tensor in handed_out]
        ordering: set[int] = set()
        for operand, result, *versions in self._undecided:
            before, after = geometry.storage_of(operand), geometry.storage_of(result)
            is_shared = after in returned and (before in given or returned.count(before) > (before == after))
            is_told = is_shared or versions != [version_of(operand), version_of(result)]
            sources = self.dependence(operand).sources
            if before not in given:  # a new tensor takes its order from the inputs, but not their gaps
                ordering |= sources if is_told else set()
            elif is_told:
                self.pinned |= sources
            elif geometry.has_strides(result) and not geometry.is_in_order(geometry.stride_order(result)):
                self._viewed |= sources
        self.keep_order(frozenset(ordering))
        self._undecided.clear()
