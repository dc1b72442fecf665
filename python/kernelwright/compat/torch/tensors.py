"""What PyTorch knows of a tensor's memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import _prims_common


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for strided tensors that share their memory, while they live."""
    return int(tensor.untyped_storage()._cdata)


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write to the tensor or to a view of it."""
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """What it is a view of."""
    return tensor._base


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is known to be contiguous with its axes in some order."""
    return _prims_common.is_non_overlapping_and_dense_or_false(tensor)


def contiguous_strides(shape: Sequence[int]) -> Sequence[int]:
    return _prims_common.make_contiguous_strides_for(list(shape))


def set_is_parameter(tensor: torch.Tensor, is_parameter: bool) -> None:
    """Decides whether a tensor of a subclass is an instance of `torch.nn.Parameter`."""
    vars(tensor)["_is_param"] = is_parameter


def storage_at(address: int, size: int, device: torch.device) -> Any:
    """On memory that PyTorch does not own."""
    return torch._C._construct_storage_from_data_pointer(address, device, size)
