"""Both sides of a branch on data are run, and what they leave is chosen between."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kernelwright.capture.staging import terms
from kernelwright.capture.staging.axes import Axis
from kernelwright.capture.staging.terms import Term, Unstageable, elementwise, where, workspace
from kernelwright.capture.staging.values import Listed, Number, Staged, length_of, number, row_of, staged, term_of


class Path(NamedTuple):
    """One way to a point of a function."""

    guard: Term | None
    names: dict[str, Any]


def truth(value: Any) -> bool | Term:
    if isinstance(value, Listed):
        value = value.size()
    if isinstance(value, Staged | torch.Tensor):
        value = number(terms.cast(term_of(value), torch.bool))
    return value.term if isinstance(value, Number) else bool(value)


def negated(condition: Term) -> Term:
    return elementwise(torch.logical_not, condition)


def _is_number(value: Any) -> bool:
    return isinstance(value, Number | int | float)


def chosen(condition: Term, a: Any, b: Any) -> Any:
    if a is b or (type(a) is type(b) and isinstance(a, int | float | str | torch.dtype) and a == b):
        return a
    if _is_number(a) and _is_number(b):
        dtype = torch.promote_types(term_of(a).dtype, term_of(b).dtype)
        return number(where(condition, terms.cast(term_of(a), dtype), terms.cast(term_of(b), dtype)))
    if type(a) is type(b) and type(a) in (tuple, list) and len(a) == len(b):
        return type(a)(chosen(condition, *pair) for pair in zip(a, b, strict=True))
    if type(a) is type(b) is dict and list(a) == list(b):
        return {key: chosen(condition, a[key], b[key]) for key in a}
    if _is_number(a) or _is_number(b):
        raise Unstageable("whether a value is a tensor depends on data")
    found = _chosen_tensor(condition, staged(a), staged(b))
    found.is_shared = True
    return found


def _chosen_tensor(condition: Term, a: Staged, b: Staged) -> Staged:
    if a.dtype == b.dtype and (a.axis, a.at, a.term.shape) == (b.axis, b.at, b.term.shape):
        return Staged(where(condition, a.term, b.term), a.axis, a.at)
    if a.dtype != b.dtype or a.at or b.at or not a.ndim or not b.ndim or a.term.shape[1:] != b.term.shape[1:]:
        raise Unstageable("a tensor's shape or dtype depends on data")
    most = max(it.axis.position.extent if it.axis else it.term.shape[0] for it in (a, b))
    axis = Axis(where(condition, length_of(a), length_of(b)), most)
    workspace().most[axis.count] = most
    return Staged(where(condition, row_of(a, axis.position), row_of(b, axis.position)), axis)


def merged(paths: Sequence[Path], condition: Term | None = None) -> Path:
    """A name that has no one form is dropped, which matters only if it is read. `condition` tells two paths apart."""
    guard, names = paths[-1]
    names = dict(names)
    for path in reversed(paths[:-1]):
        assert path.guard is not None and guard is not None
        guard = elementwise(torch.logical_or, path.guard, guard)
        for name, value in path.names.items():
            try:
                names[name] = chosen(condition or path.guard, value, names[name]) if name in names else value
            except Unstageable:
                names[name] = Unknown()
    return Path(guard, names)


class Unknown:
    """A variable whose value capture could not follow. It is taken out of the function's names."""
