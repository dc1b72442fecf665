"""Finds how far the reference's outputs move if its step functions take the other side at their near-ties.

A right kernel's last bits differ from the reference's, so now and then a `round` or a comparison falls the other way.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from kernelwright.compat.torch.modes import TorchDispatchMode
from kernelwright.worker.tensors import comparison
from kernelwright.worker.tensors.operators import by_name, name_of

Run = Callable[[AbstractContextManager[Any]], list[torch.Tensor]]
Branch = Callable[[torch.Tensor], torch.Tensor]  # differs on the two sides of a jump
Place = tuple[str, int]  # an operator, and which call of it

_STEPS = ("gt", "ge", "lt", "le", "sign", "sgn", "signbit", "heaviside", "floor", "ceil", "round", "trunc")
_BRANCHES: dict[str, Callable[..., torch.Tensor]] = {
    "frac": lambda x, **_: x.trunc(),
    "fmod": lambda x, other, **_: torch.div(x, other, rounding_mode="trunc"),
    "remainder": lambda x, other, **_: torch.div(x, other, rounding_mode="floor"),
    "threshold": lambda x, threshold, **_: x > threshold,
    "hardshrink": lambda x, lambd, **_: x.abs() > lambd,
    "histc": lambda x, bins, min, max, **_: ((x - min) * bins / ((max - min) or torch.inf)).floor(),
}
_DIVISIONS = ("floor_divide", "div", "bucketize")


class Nearness(NamedTuple):
    errors: float  # of the reference's own, within which an operand is near a jump
    most_share: float  # of an operand's elements. Where more are near, the reference itself shows what jumps do
    few: int  # elements, which may be near whatever their share


def has_jumps(operators: set[str]) -> bool:
    return any(name.rstrip("_") in (*_STEPS, *_BRANCHES, *_DIVISIONS, "_to_copy") for name in operators)


def _branch_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Branch | None:
    name = name_of(func).rstrip("_")
    if not args or not isinstance(args[0], torch.Tensor) or not args[0].is_floating_point() or args[0].itemsize == 1:
        return None
    if name in _BRANCHES:
        given = {key: it for key, it in by_name(func, args, kwargs).items() if key != "self"}
        return lambda x: _BRANCHES[name](x, **given)
    dtype = kwargs.get("dtype") if name == "_to_copy" else None
    makes_integers = dtype is not None and not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
    if name in _STEPS or makes_integers or (name in _DIVISIONS and (name != "div" or kwargs.get("rounding_mode"))):
        named = {key: it for key, it in kwargs.items() if key != "out"}
        return lambda x: getattr(torch.ops.aten, name)(x, *args[1:], **named)
    return None


class _Steps(TorchDispatchMode):
    """Shows each step function's operands to `visit`, which may give another first one."""

    def __init__(self, visit: Callable[[Place, list[torch.Tensor], Branch], torch.Tensor | None]) -> None:
        super().__init__()
        self._visit = visit
        self._calls: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (branch := _branch_of(func, args, kwargs)) is not None and args[0].numel():
            self._calls[name := name_of(func)] += 1
            operands = [it for it in args[:2] if isinstance(it, torch.Tensor) and it.is_floating_point() and it.numel()]
            if (first := self._visit((name, self._calls[name]), operands, branch)) is not None:
                args = (args[0].copy_(first) if name.endswith("_") else first, *args[1:])
        return func(*args, **kwargs)


def _samples(run: Run) -> dict[Place, list[torch.Tensor]]:
    found: dict[Place, list[torch.Tensor]] = {}
    run(_Steps(lambda place, operands, _: found.update({place: [comparison.sample(it, 0) for it in operands]})))
    return found


def _rounding_of(own: torch.Tensor, exact: torch.Tensor) -> float:
    """What an output like this would be held to. An exact operand, such as an input, is near nothing."""
    if own.shape != exact.shape:
        return 0
    size, error = (it["worst"] for it in comparison.errors(exact, own))
    return max(error, torch.finfo(own.dtype).eps * size) if error else 0


def outcomes_at_jumps(run: Run, run_in_float64: Run, nearness: Nearness) -> list[list[torch.Tensor]]:
    """The outputs with every near operand just below its jump, and just above. Nothing if no operand is near."""
    if not (own := _samples(run)):
        return []
    exact = _samples(run_in_float64)
    slacks = {at: nearness.errors * sum(map(_rounding_of, it, exact.get(at, ()))) for at, it in own.items()}
    moved: set[Place] = set()

    def outcome(sign: int) -> list[torch.Tensor]:
        def visit(place: Place, operands: list[torch.Tensor], branch: Branch) -> torch.Tensor | None:
            x, slack = operands[0], slacks.get(place, 0)
            # Exact zeros, as from a ReLU, are many, and have no error.
            is_near = (branch(x - slack) != branch(x + slack)) & x.isfinite() & (x != 0)
            if not 0 < is_near.count_nonzero() <= max(nearness.few, nearness.most_share * is_near.numel()):
                return None
            moved.add(place)
            return torch.where(is_near, x + sign * slack, x)

        return run(_Steps(visit))

    below = outcome(-1) if any(slacks.values()) else []
    return [below, outcome(1)] if moved else []


def excused(got: torch.Tensor, expected: torch.Tensor, own: torch.Tensor, outcomes: list[torch.Tensor]) -> torch.Tensor:
    """`got`, less as much of its difference from `expected` as lies between those of the outcomes from `own`."""
    if any(it.shape != own.shape for it in (got, expected, *outcomes)) or (
        own.is_floating_point() and own.itemsize == 1
    ):
        return got
    at = torch.stack([it != own for it in outcomes]).any(0).reshape(-1).nonzero().squeeze(1)
    wide = torch.float64 if own.is_floating_point() else torch.int64
    ours, theirs, start, *ends = (it.reshape(-1)[at].to(wide) for it in (got, expected, own, *outcomes))
    low, high = torch.stack([start, *ends]).aminmax(dim=0)
    part = (ours - theirs).clamp(low - start, high - start)
    result = got.clone(memory_format=torch.contiguous_format)
    result.view(-1)[at] = torch.where(part.isfinite(), ours - part, ours).to(got.dtype)
    return result
