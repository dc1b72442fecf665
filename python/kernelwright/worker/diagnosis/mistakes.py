"""The mistakes that kernels often make, each as a change to one of the reference's operators."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kernelwright.compat.torch.operators import is_mutable
from kernelwright.compat.torch.trees import tree_map_only
from kernelwright.worker.tensors.operators import computes, name_of

Given = dict[str, Any]  # a call's arguments by name
_BLOCKS = [16 << power for power in range(10)]
_SOFTMAXES = ("_softmax", "_safe_softmax")
_MAXIMA = {*_SOFTMAXES, "_log_softmax", "logsumexp", "amax", "max", "argmax"}
_VARIANCES = {"var", "std", "var_mean", "std_mean"}
_LEFT_FACTORS = {"mm": "self", "bmm": "self", "addmm": "mat1", "baddbmm": "batch1", "mv": "self"}
_OTHER_FP8 = {torch.float8_e4m3fn: torch.float8_e5m2, torch.float8_e5m2: torch.float8_e4m3fn}


@dataclass
class Mistake:
    """`make` takes the operator, as a function of arguments by name, and those arguments."""

    kind: str
    make: Callable[[Callable[[Given], Any], Given], Any]
    numbers: tuple[float, ...] = ()


def _with(**changes: Any) -> Callable[[Any, Given], Any]:
    return lambda call, given: call({**given, **changes})


def _padded_lengths(count: int) -> list[int]:
    return sorted({-(-count // block) * block for block in _BLOCKS} - {count})


def _partial_spans(count: int) -> list[tuple[int, int]]:
    """Whole blocks only, the first block only, and the last block only."""
    blocks = [block for block in _BLOCKS if block < count]
    spans = [(0, count // it * it) for it in blocks] + [(0, it) for it in blocks]
    spans += [((count - 1) // it * it, count) for it in blocks]
    return [span for span in dict.fromkeys(spans) if span != (0, count)]


def _padded(axis: int, length: int, call: Any, given: Given) -> Any:
    values = given["self"].movedim(axis, -1)
    count = values.shape[-1]
    result = call({**given, "self": torch.nn.functional.pad(values, (0, length - count)).movedim(-1, axis)})

    def cropped(tensor: torch.Tensor) -> torch.Tensor:
        keeps_axis = tensor.dim() == values.dim() and tensor.shape[axis] == length
        return tensor.narrow(axis, 0, count).contiguous() if keeps_axis else tensor

    return tree_map_only(torch.Tensor, cropped, result)


def _within(name: str, axis: int, span: tuple[int, int], neutral: float, call: Any, given: Given) -> Any:
    values = given[name].clone()
    values.movedim(axis, 0)[: span[0]] = values.movedim(axis, 0)[span[1] :] = neutral
    return call({**given, name: values})


def _normalised(extra: int, mean_over: int, variance_over: int, call: Any, given: Given) -> Any:
    """A norm whose variance also counts `extra` zeros, and whose two sums have these divisors."""
    result, values = call(given), given["input"].double()
    by_channel = "training" in given
    values = values.transpose(0, 1).contiguous() if by_channel else values
    rows = values.reshape(result[1].numel(), -1)
    mean = rows.sum(1, keepdim=True) / mean_over
    variance = ((rows - mean).square().sum(1, keepdim=True) + extra * mean.square()) / variance_over
    normal = ((rows - mean) * (variance + given.get("eps", given.get("epsilon"))).rsqrt()).view(values.shape)
    normal = normal.transpose(0, 1).contiguous() if by_channel else normal
    trailing = [] if "normalized_shape" in given else [1] * (values.dim() - 2)
    for name, apply in (("weight", torch.mul), ("bias", torch.add)):
        if given[name] is not None:
            normal = apply(normal, given[name].view(*given[name].shape, *trailing))
    return normal.to(result[0].dtype), *result[1:]


def _with_padding_centred(axis: int, extra: int, is_root: bool, call: Any, given: Given) -> Any:
    """A variance whose mean is right, and whose sum of squares also counts `extra` zeros."""
    result, values = call(given), given["self"]
    divisor = values.shape[axis] - (1 if given["correction"] is None else given["correction"])
    added = (extra * values.mean(axis).square() / divisor).view(result.shape)
    return (result.square() + added).sqrt() if is_root else result + added


def _not_rescaled(block: int, rescales_sum: bool, call: Any, given: Given) -> torch.Tensor:
    """An online softmax whose earlier blocks keep the maximum that was known at the time."""
    scores = given["self"].movedim(given["dim"], -1).double()
    count = scores.shape[-1]
    ends = (torch.arange(count, device=scores.device) // block * block + block - 1).clamp(max=count - 1)
    weights = (scores - scores.cummax(-1).values[..., ends]).exp()
    total = (scores - scores.amax(-1, keepdim=True)).exp() if rescales_sum else weights
    return (weights / total.sum(-1, keepdim=True)).movedim(-1, given["dim"]).to(call(given).dtype).contiguous()


def _of_norms(given: Given) -> Iterator[Mistake]:
    shape = given["input"].shape
    if "normalized_shape" in given:
        count = math.prod(given["normalized_shape"])
    else:
        count = shape.numel() // (shape[0] * given["group"] if "group" in given else shape[1])
    yield Mistake("wrong_variance", functools.partial(_normalised, 0, count, count - 1), (count - 1, count))
    for length in _padded_lengths(count):
        for way in ((length - count, count, count), (length - count, length, length), (0, length, length)):
            yield Mistake("wrong_padding", functools.partial(_normalised, *way), (length - count, count))


def _of_reductions(name: str, given: Given, axis: int) -> Iterator[Mistake]:
    count = given["self"].shape[axis]
    if name in _VARIANCES and "correction" in given:
        right = 1 if given["correction"] is None else int(given["correction"])
        yield Mistake("wrong_variance", _with(correction=int(not right)), (count - (not right), count - right))
    if name == "mean" and count > 1:
        yield Mistake("wrong_variance", lambda call, it: call(it) * count / (count - 1), (count - 1, count))
    if name in _MAXIMA | _VARIANCES | {"mean", "amin", "min", "argmin"}:
        for length in _padded_lengths(count):
            yield Mistake("wrong_padding", functools.partial(_padded, axis, length), (length - count, count))
    for extra in (length - count for length in _padded_lengths(count) if name in ("var", "std")):
        yield Mistake(
            "wrong_padding", functools.partial(_with_padding_centred, axis, extra, name == "std"), (extra, count)
        )
    if name in _MAXIMA | {"sum", "mean", "amin", "min", "argmin", "linalg_vector_norm"}:
        neutral = -math.inf if name in _MAXIMA else math.inf if "min" in name else 0
        for span in _partial_spans(count):
            yield Mistake("short_loop", functools.partial(_within, "self", axis, span, neutral), (*span, count))
    if name in (*_SOFTMAXES, "_log_softmax", "cumsum"):
        for other in set(range(given["self"].dim())) - {axis}:
            yield Mistake("wrong_axis", _with(dim=other), (other, axis))
    for block in (it for it in _BLOCKS if it < count and name in _SOFTMAXES):
        for rescales_sum in (True, False):
            yield Mistake("missing_rescale", functools.partial(_not_rescaled, block, rescales_sum), (block,))


def particular_to(operator: Any, given: Given) -> Iterator[Mistake]:
    name, axes = name_of(operator), given.get("dim")
    if name in ("native_layer_norm", "native_group_norm") or (name.endswith("_batch_norm") and given.get("training")):
        yield from _of_norms(given)
    elif name in _LEFT_FACTORS:
        count = given[_LEFT_FACTORS[name]].shape[-1]
        for span in _partial_spans(count):
            yield Mistake("short_loop", functools.partial(_within, _LEFT_FACTORS[name], -1, span, 0), (*span, count))
    elif name in ("triu", "tril"):
        for step in (1, -1):
            yield Mistake("wrong_boundary", _with(diagonal=given["diagonal"] + step), (step,))
    elif name == "gelu":
        yield Mistake("wrong_formula", _with(approximate="none" if given["approximate"] == "tanh" else "tanh"))
    elif name == "_to_copy" and given.get("dtype") in _OTHER_FP8:
        yield Mistake("wrong_fp8_format", _with(dtype=_OTHER_FP8[given["dtype"]]))
    elif name in ("add", "sub", "add_", "sub_") and "alpha" in given:
        yield Mistake("wrong_sign", _with(alpha=-given["alpha"]))
    elif isinstance(values := given.get("self"), torch.Tensor) and values.is_floating_point() and values.dim():
        axis = axes[0] if isinstance(axes, list | tuple) and len(axes) == 1 else axes
        if isinstance(axis, int) and computes(operator):
            yield from _of_reductions(name, given, axis % values.dim())


def omissions_of(operator: Any, given: Given, result: Any) -> Iterator[Mistake]:
    """The operator is left out, and one of its operands takes the place of its result."""
    first = result[0] if isinstance(result, tuple) and result else result
    if not computes(operator) or not isinstance(first, torch.Tensor) or not first.is_floating_point():
        return

    def passing(name: str, call: Any, it: Given) -> Any:
        if is_mutable(operator):
            return it[name]
        return (it[name].clone(), *call(it)[1:]) if isinstance(result, tuple) else it[name].clone()

    scalars = tuple(value for name in ("other", "exponent") if isinstance(value := given.get(name), int | float))
    for name in ("self", "input") if is_mutable(operator) else ("self", "input", "other"):
        if isinstance(it := given.get(name), torch.Tensor) and (it.shape, it.dtype) == (first.shape, first.dtype):
            yield Mistake("missing_operator", functools.partial(passing, name), scalars)
