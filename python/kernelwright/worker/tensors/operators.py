"""What the dispatch modes that watch a model need to know of PyTorch's operators."""

from typing import Any

import torch

from kernelwright.compat.torch.operators import formals_of, is_mutable
from kernelwright.compat.torch.trees import tree_leaves

ALLOCATORS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
FILLED_ALLOCATORS = {"zeros", "zeros_like", "new_zeros", "ones", "ones_like", "full", "full_like", "new_full"}
_MOVERS = {"clone", "copy_", "_to_copy", "_unsafe_view", "fill_", "zero_", "set_", "resize_", "record_stream"}


class Enough(BaseException):
    """Ends a call once a mode has seen all that it came for."""


def name_of(operator: Any) -> str:
    return str(operator.overloadpacket.__name__)


def computes(operator: Any) -> bool:
    """As opposed to allocating, viewing, filling or copying."""
    return not operator.is_view and name_of(operator) not in ALLOCATORS | FILLED_ALLOCATORS | _MOVERS


def by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments under the names of the operator's schema, defaults included."""
    declared = formals_of(operator)
    defaults = {it.name: it.default_value for it in declared if it.has_default_value()}
    return {**defaults, **{it.name: value for it, value in zip(declared, args, strict=False)}, **kwargs}


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if not is_mutable(operator):
        return []
    given = by_name(operator, args, kwargs)
    written = [given.get(it.name) for it in formals_of(operator) if it.alias_info and it.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]
