"""What PyTorch knows of a tensor's memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import _prims_common


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for strided tensors that share their memory, while they live."""
    return int(tensor.untyped_storage()._cdata)


def use_count(storage: torch.UntypedStorage) -> int:
    """It grows with each tensor that lies there."""
    return int(torch._C._storage_Use_Count(storage._cdata))


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write to the tensor or to a view of it."""
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """What it is a view of."""
    return tensor._base


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is known to be contiguous with its axes in some order."""
    return _prims_common.is_non_overlapping_and_dense_or_false(tensor)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its values are just what lies in its memory."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested)


def layout_of(tensor: torch.Tensor) -> Any:
    return (tensor.shape, tensor.stride()) if tensor.layout == torch.strided and not tensor.is_nested else None


def layout_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Whether as many distinct tensors are like these in all but their values and where their memory is."""
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def contiguous_strides(shape: Sequence[int]) -> Sequence[int]:
    return _prims_common.make_contiguous_strides_for(list(shape))


def set_is_parameter(tensor: torch.Tensor, is_parameter: bool) -> None:
    """Decides whether a tensor of a subclass is an instance of `torch.nn.Parameter`."""
    vars(tensor)["_is_param"] = is_parameter


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether its class keeps its values in other tensors, as torchao's do."""
    return hasattr(tensor, "__tensor_flatten__") and tensor.layout == torch.strided


def taken_apart(wrapper: Any) -> tuple[Any, ...]:
    """The arguments of `wrapper_of`, the inner tensors first."""
    names, settings = wrapper.__tensor_flatten__()
    inner = {name: getattr(wrapper, name) for name in names}
    return inner, type(wrapper), settings, wrapper.shape, wrapper.stride(), isinstance(wrapper, torch.nn.Parameter)


def wrapper_of(inner: dict[str, Any], kind: Any, settings: Any, shape: Any, strides: Any, is_parameter: bool) -> Any:
    wrapper = kind.__tensor_unflatten__(inner, settings, shape, strides)
    set_is_parameter(wrapper, is_parameter)
    return wrapper


def with_inner_tensors(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`change` of a plain tensor, or a wrapper like this one around `change` of each that is in it."""
    if not is_wrapper(tensor):
        return change(tensor)
    inner, *rest = taken_apart(tensor)
    return wrapper_of({name: with_inner_tensors(it, change) for name, it in inner.items()}, *rest)


def storage_at(address: int, size: int, device: torch.device) -> Any:
    """On memory that PyTorch does not own."""
    return torch._C._construct_storage_from_data_pointer(address, device, size)
