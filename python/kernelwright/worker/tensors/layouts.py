"""Copies and converts tensors so that their strides, their offsets and the memory that they share stay as they were."""

from collections.abc import Callable
from typing import Any

import torch

from kernelwright.compat.torch.tensors import storage_id
from kernelwright.compat.torch.trees import tree_leaves, tree_map_only


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _strided_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]


def storages_in(values: Any) -> list[torch.Tensor]:
    """Each storage of the tensors among `values`, once, as a flat tensor with the dtype of the first that is on it."""
    first: dict[int, torch.Tensor] = {}
    for tensor in _strided_in(values):
        first.setdefault(storage_id(tensor), tensor)
    return [whole_storage(tensor) for tensor in first.values()]


def views_in(values: Any) -> list[dict[str, Any]]:
    """Where each tensor lies in `storages_in(values)`. `first` is the first position that holds the same object."""
    storages: dict[int, int] = {}
    objects: dict[int, int] = {}
    return [
        {
            "storage": storages.setdefault(storage_id(tensor), len(storages)),
            "first": objects.setdefault(id(tensor), position),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
            "offset": tensor.storage_offset(),
        }
        for position, tensor in enumerate(_strided_in(values))
    ]


def tensors_on(storages: list[torch.Tensor], views: list[dict[str, Any]]) -> list[torch.Tensor]:
    """The inverse of `storages_in` and `views_in`."""
    tensors: list[torch.Tensor] = []
    for view in views:
        if view["first"] < len(tensors):
            tensors.append(tensors[view["first"]])
            continue
        whole = storages[view["storage"]]
        blank = whole.new_empty(0, dtype=getattr(torch, view["dtype"]))
        tensors.append(blank.set_(whole.untyped_storage(), view["offset"], view["shape"], view["strides"]))
    return tensors


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view as signed integers, for which PyTorch has every operator. Complex numbers stay as they are."""
    kinds = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor if tensor.is_complex() else tensor.view(kinds[tensor.element_size()])


def have_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(bits_of(first), bits_of(second))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it fills its storage, each element once, in some order of axes."""
    return tensor.nbytes == tensor.untyped_storage().nbytes() and tensor.permute(_axis_order(tensor)).is_contiguous()


def are_separate_and_dense(tensors: list[torch.Tensor]) -> bool:
    return all(map(is_dense, tensors)) and len(set(map(storage_id, tensors))) == len(tensors)


def _axis_order(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])


def ordered_like(model: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, dense, with its axes in memory in the order of `model`'s."""
    if model.is_contiguous():
        return tensor.contiguous()
    return torch.empty_permuted(tensor.shape, _axis_order(model), dtype=tensor.dtype, device=tensor.device).copy_(
        tensor
    )


def remade(values: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`values` on new storages. `convert` gets each old one as a flat tensor, and may change its dtype or device."""
    storages: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    made: dict[int, torch.Tensor] = {}

    def make(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            return convert(tensor.detach().resolve_conj().resolve_neg())
        if storage_id(tensor) not in storages:
            storages[storage_id(tensor)] = (whole := whole_storage(tensor)), convert(whole)
        old, new = storages[storage_id(tensor)]
        if tensor.dtype != old.dtype:  # the same bytes as another type, which stay shared unless either is cast
            own = convert(whole_storage(tensor))
            is_cast = new.dtype != old.dtype or own.dtype != tensor.dtype
            new = own if is_cast or new.nbytes % own.element_size() else new.view(own.dtype)
        return new.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()

    def once(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in made:
            made[id(tensor)] = make(tensor)
        return made[id(tensor)]

    return tree_map_only(torch.Tensor, once, values)
