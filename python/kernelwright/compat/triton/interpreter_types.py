"""Triton builds and checks a type for every value. The interpreter meets the same few again and again."""

from typing import Any

import triton.language as tl
from triton.runtime import interpreter as stock

_build_block_type, _build_tensor = tl.block_type.__init__, tl.tensor.__init__
_find_numpy_dtype = stock._get_np_dtype
_block_types: dict[tuple[Any, ...], dict[str, Any]] = {}
_tensor_fields: dict[str, dict[str, Any]] = {}
_numpy_dtypes: dict[str, Any] = {}


def _block_type(self: Any, element_ty: Any, shape: Any) -> None:
    key = (element_ty.name, *(getattr(extent, "value", extent) for extent in shape))
    if key not in _block_types:
        _build_block_type(self, element_ty, shape)
        _block_types[key] = vars(self)
    self.__dict__ = _block_types[key]


def _tensor(self: Any, handle: Any, type: Any) -> None:
    if type.name not in _tensor_fields:
        _build_tensor(self, None, type)
        _tensor_fields[type.name] = vars(self)
    self.__dict__ = {**_tensor_fields[type.name], "handle": handle}


def _numpy_dtype(dtype: Any) -> Any:
    if dtype.name not in _numpy_dtypes:
        _numpy_dtypes[dtype.name] = _find_numpy_dtype(dtype)
    return _numpy_dtypes[dtype.name]


def remember_within(scope: Any) -> None:
    scope.set_attr(tl.block_type, "__init__", _block_type)
    scope.set_attr(tl.tensor, "__init__", _tensor)
    scope.set_attr(stock, "_get_np_dtype", _numpy_dtype)
