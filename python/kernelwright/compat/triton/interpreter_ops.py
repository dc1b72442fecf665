"""The operations that Triton's interpreter lacks or computes differently from a GPU."""

import ctypes
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle

Array = np.ndarray[Any, Any]


class Unsupported(Exception):
    """The interpreter cannot model this kernel. A GPU may well run it."""


class IllegalAddress(Exception):
    """A kernel read or wrote outside the tensors that it was given."""


class FailedAssertion(Exception):
    """A `tl.device_assert` failed. The launch raises it as an IndexError."""


# NumPy has none of these: the interpreter holds them as bits.
_PACKED = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}


def _values(handle: Any) -> Array:
    data: Array = handle.data
    if (dtype := _PACKED.get(handle.dtype.scalar)) is None:
        return data
    return torch.from_numpy(np.array(data)).view(dtype).float().numpy()


def _handle(values: Array, dtype: Any) -> Any:
    storage = stock._get_np_dtype(dtype)
    if (packed := _PACKED.get(dtype)) is None:
        return TensorHandle(np.asarray(values).astype(storage, copy=False), dtype)
    wide = torch.from_numpy(np.array(values, dtype=np.float32))
    if packed.itemsize == 1:  # a GPU's conversion to FP8 saturates
        wide = wide.clamp(-torch.finfo(packed).max, torch.finfo(packed).max)
    return TensorHandle(wide.to(packed).view(torch.uint16 if packed.itemsize == 2 else torch.uint8).numpy(), dtype)


def _add_bfloat16(ptrs: Any, values: Any, mask: Any) -> Any:
    """One lane after another, each rounded. Gives what each found."""
    found, terms = np.zeros(ptrs.data.shape, np.uint16), _values(values)
    for lane in zip(*np.nonzero(np.broadcast_to(mask.data, found.shape)), strict=True):
        cell = ctypes.c_uint16.from_address(int(ptrs.data[lane]))
        found[lane] = cell.value
        total = _values(TensorHandle(np.array([cell.value], np.uint16), tl.bfloat16)) + terms[lane]
        cell.value = int(_handle(total, tl.bfloat16).data[0])
    return TensorHandle(found, tl.bfloat16)


def _viewed(handle: Any, kind: str) -> Array:
    """An integer's bits as signed ("i") or unsigned ("u")."""
    bits: Array = handle.data.view(f"{kind}{handle.data.itemsize}")
    return bits


def _by_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Array]:
    return lambda *arrays: function(*(torch.from_numpy(np.array(a, dtype=np.float64)) for a in arrays)).numpy()


def _truncate_to_tf32(values: Array) -> Array:
    return (np.ascontiguousarray(values).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def _round_to_tf32(values: Array) -> Array:
    rounded = _truncate_to_tf32((np.ascontiguousarray(values).view(np.uint32) + np.uint32(0x1000)).view(np.float32))
    return np.where(np.isfinite(values), rounded, values)


def _wide_product(a: Array, b: Array) -> Array:
    product: Array = np.matmul(a.astype(np.float64), b.astype(np.float64))
    return product


def _sum_of_products(leading: Array, *corrections: Array) -> Array:
    """An infinite operand makes the corrections NaN, and Triton then drops them."""
    correction = sum(corrections)
    total: Array = leading + np.where(np.isnan(correction), 0, correction)
    return total


def _tf32x3_product(a: Array, b: Array) -> Array:
    a_high, b_high = _round_to_tf32(a), _round_to_tf32(b)
    a_low, b_low = _truncate_to_tf32(a - a_high), _truncate_to_tf32(b - b_high)
    return _sum_of_products(_wide_product(a_high, b_high), _wide_product(a_low, b_high), _wide_product(a_high, b_low))


def _bfloat16_parts(values: Array, count: int) -> list[Array]:
    high = _values(_handle(values, tl.bfloat16))
    return [high, *(_bfloat16_parts(values - high, count - 1) if count > 1 else [])]


def _bfloat16_product(a: Array, b: Array, count: int) -> Array:
    """bf16x3 takes each operand in two parts and bf16x6 in three. Both leave out the smallest products."""
    a_parts, b_parts = _bfloat16_parts(a, count), _bfloat16_parts(b, count)
    pairs = [(i, j) for i in range(count) for j in range(count - i)]
    return _sum_of_products(*(_wide_product(a_parts[i], b_parts[j]) for i, j in pairs))


_NUMPY_NAMES = "abs floor ceil trunc exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh rint"
_NUMPY_NAMES += " hypot fmod copysign isnan isinf signbit"
_LIBDEVICE: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _NUMPY_NAMES.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: _by_torch(getattr(torch.special, name)) for name in ("erf", "erfc", "erfcx", "erfinv")},
    "lgamma": _by_torch(torch.lgamma),
    "normcdf": _by_torch(torch.special.ndtr),
    "normcdfinv": _by_torch(torch.special.ndtri),
    "cyl_bessel_i0": _by_torch(torch.special.i0),
    "cyl_bessel_i1": _by_torch(torch.special.i1),
    "popc": lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")),
    "popcll": lambda x: np.bitwise_count(x.view(np.uint64)),
    "pow": np.power,
    "powi": np.power,
    "ldexp": np.ldexp,
    "scalbn": np.ldexp,
    "nearbyint": np.rint,
    "llrint": np.rint,
    "float2int_rn": np.rint,
    "finite": np.isfinite,
    "isfinite": np.isfinite,
    "divide": np.divide,
    "div_rn": np.divide,
    "add_rn": np.add,
    "sub_rn": np.subtract,
    "mul_rn": np.multiply,
    "sqrt_rn": np.sqrt,
    "rcp_rn": np.reciprocal,
    "fma": lambda x, y, z: x * y + z,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp10": lambda x: 10**x,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "remainder": lambda x, y: x - np.rint(x / y) * y,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "sinpi": lambda x: np.sin(np.pi * x),
    "cospi": lambda x: np.cos(np.pi * x),
}


def _libdevice_function(symbol: str) -> Callable[..., Array]:
    """Symbols look like __nv_tanhf, __nv_fast_expf, __nv_fdiv_rn and __nv_isnand."""
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    for spelling in (name, name[:-1], name[1:], name[1:-1]):
        if spelling in _LIBDEVICE:
            return _LIBDEVICE[spelling]
    raise Unsupported(f"the interpreter has no libdevice function {symbol}")


class Builder(stock.InterpreterBuilder):
    """`allowed` names the address ranges that the running kernel may touch; None when they cannot be known."""

    allowed: dict[tuple[int, int], str] | None = None

    def get_bf16(self, value: float) -> Any:
        return _handle(np.array([value]), tl.bfloat16)

    def cast_impl(self, src: Any, dst_type: Any) -> Any:
        return _handle(_values(src), dst_type.scalar)

    def create_fp_to_fp(self, src: Any, dst_type: Any, rounding_mode: Any) -> Any:
        if any(t.is_fp8() and t not in _PACKED for t in (src.dtype.scalar, dst_type.scalar)):
            raise Unsupported("the interpreter has only the e4m3 and e5m2 forms of FP8")
        result = self.cast_impl(src, dst_type)
        if rounding_mode == ir.ROUNDING_MODE.RTZ:
            bits = result.data.view(f"u{result.data.itemsize}")
            away = np.abs(_values(result)) > np.abs(_values(src))
            result.data = (bits - away.astype(bits.dtype)).view(result.data.dtype)
        return result

    def binary_op(self, lhs: Any, rhs: Any, op: Any) -> Any:
        if lhs.data.dtype == np.bool_ and op in (np.add, np.subtract):
            op = np.not_equal  # one-bit integers wrap
        result = op(_values(lhs), _values(rhs))
        return TensorHandle(result, tl.int1) if result.dtype == np.bool_ else _handle(result, lhs.dtype.scalar)

    def unary_op(self, arg: Any, op: Any) -> Any:
        return _handle(op(_values(arg)), arg.dtype.scalar)

    def get_all_ones_value(self, dtype: Any) -> Any:
        return TensorHandle(~np.zeros(1, stock._get_np_dtype(dtype)), dtype.scalar)

    def create_ashr(self, lhs: Any, rhs: Any) -> Any:
        return _handle(_viewed(lhs, "i") >> _viewed(rhs, "i"), lhs.dtype.scalar)

    def create_lshr(self, lhs: Any, rhs: Any) -> Any:
        return _handle(_viewed(lhs, "u") >> _viewed(rhs, "u"), lhs.dtype.scalar)

    def create_umulhi(self, lhs: Any, rhs: Any) -> Any:
        bits = 8 * lhs.data.itemsize
        left, right = (_viewed(side, "u").astype(np.uint64 if bits < 64 else object) for side in (lhs, rhs))
        return _handle((left * right >> bits).astype(np.uint64), lhs.dtype.scalar)

    def create_histogram(self, data: Any, bins: int, mask: Any) -> Any:
        values = data.data.astype(np.int64)
        counted = (values >= 0) & (values < bins) & (True if mask is None else mask.data)
        return _handle(np.bincount(values[counted], minlength=bins), tl.int32)

    def create_assert(self, condition: Any, message: str) -> None:
        if not condition:
            raise FailedAssertion(message)

    def create_maxnumf(self, lhs: Any, rhs: Any) -> Any:
        return self.binary_op(lhs, rhs, np.fmax)

    def create_minnumf(self, lhs: Any, rhs: Any) -> Any:
        return self.binary_op(lhs, rhs, np.fmin)

    def create_clampf(self, arg: Any, low: Any, high: Any, propagate_nans: Any) -> Any:
        larger, smaller = (np.maximum, np.minimum) if propagate_nans == ir.PROPAGATE_NAN.ALL else (np.fmax, np.fmin)
        return self.binary_op(self.binary_op(arg, low, larger), high, smaller)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        return _handle(_values(x).astype(np.float64) * _values(y) + _values(z), z.dtype.scalar)

    def create_erf(self, arg: Any) -> Any:
        return self.unary_op(arg, _LIBDEVICE["erf"])

    def create_dot(self, a: Any, b: Any, d: Any, input_precision: Any, max_num_imprecise_acc: Any) -> Any:
        left, right = _values(a), _values(b)
        single = a.dtype.scalar == tl.float32
        if single and input_precision == ir.INPUT_PRECISION.TF32:
            product = _wide_product(_truncate_to_tf32(left), _truncate_to_tf32(right))
        elif single and input_precision == ir.INPUT_PRECISION.TF32x3:
            product = _tf32x3_product(left, right)
        elif single and input_precision in (ir.INPUT_PRECISION.BF16x3, ir.INPUT_PRECISION.BF16x6):
            product = _bfloat16_product(left, right, 2 if input_precision == ir.INPUT_PRECISION.BF16x3 else 3)
        else:
            product = _wide_product(left, right)
        return _handle(product + _values(d), d.dtype.scalar)

    def create_extern_elementwise(self, _: str, __: str, symbol: str, args: list[Any], dtype: Any, pure: bool) -> Any:
        operands = [a.data.astype(np.float64) if a.dtype.scalar.is_floating() else a.data for a in args]
        return _handle(_libdevice_function(symbol)(*operands), dtype.scalar)

    def create_inline_asm(self, text: str, _: str, operands: list[Any], *__: Any) -> Any:
        if text == "prefetch.global.L2 [$1]; mov.u32 $0, 0;":
            return SimpleNamespace(get_result=lambda _: _handle(np.zeros_like(operands[0].data), tl.int32))
        raise Unsupported("the interpreter cannot run inline assembly")

    def create_int_to_ptr(self, src: Any, dst_type: Any) -> Any:
        self.allowed = None
        return self.create_bitcast(src, dst_type)

    def create_masked_load(self, ptrs: Any, mask: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        self._check("load", ptrs, mask)
        return super().create_masked_load(ptrs, mask, other, *args, **kwargs)

    def create_masked_store(self, ptrs: Any, value: Any, mask: Any, *args: Any) -> Any:
        self._check("store", ptrs, mask)
        return super().create_masked_store(ptrs, value, mask, *args)

    def create_atomic_rmw(self, op: Any, ptr: Any, val: Any, mask: Any, sem: Any, scope: Any) -> Any:
        self._check("atomic update", ptr, mask)
        if val.dtype.scalar == tl.bfloat16:
            if op != ir.ATOMIC_OP.FADD:
                raise Unsupported("the interpreter's only bfloat16 atomic is addition")
            return _add_bfloat16(ptr, val, mask)
        return super().create_atomic_rmw(op, ptr, val, mask, sem, scope)

    def _check(self, access: str, ptrs: Any, mask: Any) -> None:
        if self.allowed is None:
            return
        stray = ptrs.data[np.broadcast_to(np.asarray(mask.data, dtype=bool), ptrs.data.shape)]
        if stray.size == 0:
            return
        low, high = int(stray.min()), int(stray.max())
        if any(start <= low and high < end for start, end in self.allowed):
            return
        for start, end in self.allowed:
            stray = stray[(stray < start) | (stray >= end)]
        if stray.size:
            raise IllegalAddress(f"illegal memory access: a {access} of {stray.size} element(s) {self._near(stray)}")

    def _near(self, stray: Array) -> str:
        first, spans = int(stray[0]), (self.allowed or {}).items()
        gaps = [(first - end, "past the end", name) for (_, end), name in spans if first >= end]
        gaps += [(low - first, "before the start", name) for (low, _), name in spans if first < low]
        gap, where, name = min(gaps, default=(1 << 20, "", ""))
        return (
            f"outside every tensor, the first {gap} bytes {where} of {name}"
            if gap < 1 << 12
            else "outside every tensor"
        )


# By identity: hashing a kernel parses it.
_EXTREMES = {id(tl.standard._elementwise_max): np.fmax, id(tl.standard._elementwise_min): np.fmin}


def _tensors(arrays: list[Array], like: tuple[Any, ...]) -> list[Any]:
    return [
        tl.core.tensor(
            TensorHandle(array if array.shape else array.reshape(1), model.dtype),
            tl.block_type(model.dtype, list(array.shape)) if array.shape else model.dtype,
        )
        for array, model in zip(arrays, like, strict=True)
    ]


def _combine(function: Any, left: list[Array], right: list[Array], like: tuple[Any, ...]) -> list[Array]:
    result = function(*_tensors(left, like), *_tensors(right, like))
    parts = result if isinstance(result, tuple | tl.tuple) else (result,)
    return [np.broadcast_to(part.handle.data, left[0].shape) for part in parts]


def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    """Combines neighbours level by level, so that a combiner runs on whole blocks."""
    if isinstance(input, tl.tensor):
        return reduce((input,), axis, combine_fn, keep_dims)[0]
    inputs, axis = tuple(input), tl.core._unwrap_if_constexpr(axis)
    arrays = [t.handle.data.reshape(-1) if axis is None else np.moveaxis(t.handle.data, axis, 0) for t in inputs]
    if combine_fn is tl.standard._sum_combine and inputs[0].dtype not in _PACKED:
        rows = np.ascontiguousarray(np.moveaxis(arrays[0], 0, -1))  # NumPy sums pairwise only along a contiguous axis
        arrays = [rows.sum(-1, dtype=rows.dtype)[None]]
    elif id(combine_fn) in _EXTREMES and inputs[0].dtype not in _PACKED:
        arrays = [_EXTREMES[id(combine_fn)].reduce(arrays[0], keepdims=True)]
    while len(arrays[0]) > 1:
        even = len(arrays[0]) // 2 * 2  # an NPU's blocks may have any length
        pairs = _combine(combine_fn, [a[0:even:2] for a in arrays], [a[1::2] for a in arrays], inputs)
        is_odd = even < len(arrays[0])
        arrays = [np.concatenate([p, a[even:]]) for p, a in zip(pairs, arrays, strict=True)] if is_odd else pairs
    arrays = [np.asarray(array[0]) for array in arrays]
    if keep_dims:
        arrays = [np.expand_dims(a, tuple(range(len(inputs[0].shape))) if axis is None else axis) for a in arrays]
    return tuple(_tensors(arrays, inputs))


def associative_scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
    """Doubles the span that each element has absorbed, as a GPU does."""
    if isinstance(input, tl.tensor):
        return associative_scan((input,), axis, combine_fn, reverse)[0]
    inputs, axis, step = tuple(input), tl.core._unwrap_if_constexpr(axis), -1 if reverse else 1
    arrays = [np.moveaxis(tensor.handle.data, axis, 0)[::step] for tensor in inputs]
    span = 1
    while span < len(arrays[0]):
        earlier = [np.roll(array, span, axis=0) for array in arrays]
        merged = _combine(combine_fn, earlier, arrays, inputs)
        arrays = [np.concatenate([old[:span], new[span:]]) for old, new in zip(arrays, merged, strict=True)]
        span *= 2
    return tuple(_tensors([np.ascontiguousarray(np.moveaxis(a[::step], 0, axis)) for a in arrays], inputs))
