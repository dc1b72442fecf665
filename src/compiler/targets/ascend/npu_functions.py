"""What an NPU's kernels call in place of libdevice. A file gets a copy of those that it uses."""

import triton
import triton.language as tl


@triton.jit
def npu_trunc(x):
    return tl.where(x < 0.0, tl.ceil(x), tl.floor(x))


@triton.jit
def npu_round(x):
    """Ties go to the even neighbour."""
    low = tl.floor(x)
    is_odd = tl.floor(low * 0.5) * 2.0 != low
    return tl.where((x - low > 0.5) | ((x - low == 0.5) & is_odd), low + 1.0, low)


@triton.jit
def npu_fmod(x, y):
    rest = tl.abs(x) % tl.abs(y)
    return tl.where(x < 0.0, -rest, rest)


@triton.jit
def npu_expm1(x):
    p = (((2.4801587e-05 * x + 1.9841270e-04) * x + 1.3888889e-03) * x + 8.3333333e-03) * x + 4.1666667e-02
    return tl.where(tl.abs(x) < 0.5, x + x * x * ((p * x + 0.16666667) * x + 0.5), tl.exp(x) - 1.0)


@triton.jit
def npu_log1p(x):
    """The last factor undoes the rounding of 1 + x."""
    u = 1.0 + x
    return tl.where(u == 1.0, x, tl.log(u) * tl.where(u == x, 1.0, x / (u - 1.0)))


@triton.jit
def npu_tan(x):
    return tl.sin(x) / tl.cos(x)


@triton.jit
def npu_atan(x):
    """A polynomial, after the angle is brought within pi / 8 of a multiple of pi / 4."""
    t = tl.abs(x)
    r = tl.where(t > 2.4142137, -1.0 / t, tl.where(t > 0.41421357, (t - 1.0) / (t + 1.0), t))
    s = r * r
    near = r + r * s * ((((-0.0645905 * s + 0.107462) * s - 0.14264223) * s + 0.1999955) * s - 0.3333333)
    angle = tl.where(t > 2.4142137, near + 1.5707964, tl.where(t > 0.41421357, near + 0.7853982, near))
    return tl.where(x < 0.0, -angle, angle)


@triton.jit
def npu_asin(x):
    return npu_atan(x / tl.sqrt((1.0 - x) * (1.0 + x)))


@triton.jit
def npu_acos(x):
    return 2.0 * npu_atan(tl.sqrt((1.0 - x) / (1.0 + x)))


@triton.jit
def npu_atan2(y, x):
    slope = tl.where(tl.abs(y) == tl.abs(x), tl.where(y == 0.0, 0.0, 1.0), tl.abs(y / x))
    angle = npu_atan(slope)
    angle = tl.where((x < 0.0) | (1.0 / x < 0.0), 3.1415927 - angle, angle)
    return tl.where((y < 0.0) | (1.0 / y < 0.0), -angle, angle)


@triton.jit
def npu_sinh(x):
    s = x * x
    near = x + x * s * (((2.7557319e-06 * s + 1.9841270e-04) * s + 8.3333333e-03) * s + 0.16666667)
    return tl.where(s < 1.0, near, 0.5 * (tl.exp(x) - tl.exp(-x)))


@triton.jit
def npu_cosh(x):
    return 0.5 * (tl.exp(x) + tl.exp(-x))


@triton.jit
def npu_tanh(x):
    """A polynomial near zero, where the exponential form would cancel."""
    s = x * x
    near = x + x * s * (((1.5640179e-02 * s - 5.2230928e-02) * s + 0.13313517) * s - 0.33332622)
    return tl.where(s < 0.36, near, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))


@triton.jit
def npu_gelu(x):
    return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))


@triton.jit
def npu_mish(x):
    e = tl.exp(tl.minimum(x, 20.0))
    n = e * (e + 2.0)
    return x * (n / (n + 2.0))


@triton.jit
def npu_pow(x, y):
    """With |x| = m * 2**e, the whole part of y * e goes straight to the exponent, so no large logarithm is rounded."""
    a = tl.abs(x)
    e = tl.minimum(tl.maximum(tl.floor(tl.log2(a) + 0.5), -126.0), 126.0)
    m = a * tl.cast(tl.cast(127.0 - e, tl.int32) * 8388608, tl.float32, bitcast=True)
    high = tl.floor(y * 1024.0) * 0.0009765625
    whole = tl.minimum(tl.maximum(tl.floor(high * e + 0.5), -126.0), 126.0)
    scale = tl.cast(tl.cast(127.0 + whole, tl.int32) * 8388608, tl.float32, bitcast=True)
    size = tl.exp2(high * e - whole + (y - high) * e + y * tl.log2(m)) * scale
    size = tl.where(tl.abs(y) < 128.0, size, tl.exp2(y * tl.log2(a)))
    size = tl.where((y == 0.0) | (x == 1.0) | ((a == 1.0) & (y == y)), 1.0, size)
    is_whole = tl.floor(y) == y
    size = tl.where(is_whole & (tl.floor(y * 0.5) * 2.0 != y) & ((x < 0.0) | (1.0 / x < 0.0)), -size, size)
    return tl.where((x < 0.0) & (a * 0.5 != a) & ~is_whole, float("nan"), size)
