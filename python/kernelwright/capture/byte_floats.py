"""Casts to and from the 8-bit floats that kernels cannot hold, as integer work on their bits."""

import math
from typing import Any

import torch

# Both have no infinity and no negative zero, whose bits are their one NaN.
_FORMATS = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_NAN = 0x80


def _fields(dtype: torch.dtype) -> tuple[int, int]:
    """How many bits its significand is shorter than float32's, and how much smaller its exponent's bias."""
    significand = {torch.float8_e4m3fnuz: 3, torch.float8_e5m2fnuz: 2}[dtype]
    return 23 - significand, 126 + round(math.log2(torch.finfo(dtype).smallest_normal))


def _decoded(x: torch.Tensor) -> torch.Tensor:
    dropped, bias = _fields(x.dtype)
    bits = x.view(torch.uint8).to(torch.int32)
    size, least = bits & 0x7F, torch.finfo(x.dtype).smallest_normal
    normal = ((size << dropped) + (bias << 23)).view(torch.float32)
    value = torch.where(normal < least, 2 * normal - least, normal)
    return torch.where(bits > _NAN, -value, torch.where(bits == _NAN, math.nan, value))


def _encoded(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    dropped, bias = _fields(dtype)
    size, least = x.abs(), torch.finfo(dtype).smallest_normal
    bits = size.view(torch.int32)
    normal = (bits + ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1 - (bias << 23))) >> dropped
    # Beside this number, float32's last place is that of the format's subnormal numbers.
    large = least * 2**dropped
    subnormal = (size + large).view(torch.int32) - ((127 + round(math.log2(large))) << 23)
    code = torch.where(size < least, subnormal, normal)
    signed = torch.where((x < 0) & (code > 0), code + _NAN, code)
    return torch.where(code < _NAN, signed, _NAN).to(torch.uint8).view(dtype)


def to_copy(x: torch.Tensor, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    if dtype in (None, x.dtype) or not {x.dtype, dtype} & {*_FORMATS} or x.is_complex():
        return NotImplemented
    wide = _decoded(x) if x.dtype in _FORMATS else x.to(torch.float32)
    found = _encoded(wide, dtype) if dtype in _FORMATS else wide.to(dtype)
    return (
        found.contiguous(memory_format=order)
        if (order := options.get("memory_format")) not in (None, torch.preserve_format)
        else found
    )
