"""Finds the sides of the reference's clamps and comparisons that a call reaches."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from kernelwright.compat.torch.modes import TorchDispatchMode
from kernelwright.worker.tensors.operators import by_name, name_of

Side = tuple[str, int, int, bool]  # an operator, which call of it, which of its bounds, and whether above that

_BOUNDS = {
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), ("min", "max")),
    **dict.fromkeys(("gt", "ge", "lt", "le", "maximum", "minimum", "fmax", "fmin"), ("other",)),
    "hardtanh": ("min_val", "max_val"),
    "threshold": ("threshold",),
    **dict.fromkeys(("relu", "leaky_relu", "elu", "celu"), (0,)),
    **dict.fromkeys(("hardswish", "hardsigmoid"), (-3, 3)),
}
_ON_SIZES = {"softshrink": "lambd", "hardshrink": "lambd", "smooth_l1_loss": "beta", "huber_loss": "delta"}
_MOST_ELEMENTS = 16


def has_branches(operators: set[str]) -> bool:
    return any(name.rstrip("_") in _BOUNDS.keys() | _ON_SIZES.keys() for name in operators)


def _comparisons(name: str, given: dict[str, Any]) -> Iterator[tuple[torch.Tensor, Any]]:
    if name in _ON_SIZES:
        yield (given["self"] - given.get("target", 0)).abs(), given[_ON_SIZES[name]]
    for bound in _BOUNDS.get(name, ()):
        if (value := given.get(bound) if isinstance(bound, str) else bound) is not None:
            yield given["self"], value


class Branches(TorchDispatchMode):
    """A side counts as reached by enough elements that another draw will reach it too."""

    def __init__(self) -> None:
        super().__init__()
        self.sides: set[Side] = set()
        self.reached: set[Side] = set()
        self._calls: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func).rstrip("_")
        if (name in _BOUNDS or name in _ON_SIZES) and args[0].is_floating_point() and args[0].element_size() > 1:
            self._calls[name] += 1
            for number, (values, bound) in enumerate(_comparisons(name, by_name(func, args, kwargs or {}))):
                for is_above in (False, True):
                    beyond = values > bound if is_above else values < bound
                    self.sides.add(side := (name, self._calls[name], number, is_above))
                    if beyond.count_nonzero() >= min(_MOST_ELEMENTS, max(1, beyond.numel() // 4)):
                        self.reached.add(side)
        return func(*args, **(kwargs or {}))
