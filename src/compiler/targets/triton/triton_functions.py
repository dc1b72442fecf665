"""The device functions of Triton's kernels. A file gets a copy of those that it uses."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def await_last_kernel():
    """A kernel starts while the one before it ends. Until here it reads only weights; from here the next may start."""
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wide_zero():
    """Keeps a sum in 32 bits, as LLVM cannot tell that this is zero. ptxas may drop the constant of a 16-bit one."""
    return tl.program_id(2) * 1024


@triton.jit
def prefetch(pointers):
    """Brings these lines of memory into the L2 cache."""
    if tl.target_info.cuda_capability_geq(9):
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def rounded_add(total, product):
    """Triton would move a plain sum into the tensor cores that made the product, and they truncate."""
    return tl.fma(product, 1.0, total)


@triton.jit
def nan_if_infinite(x):
    """An infinite element makes all of its row's softmax NaN."""
    return x * 0.0 + x


@triton.jit
def nan_max(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def nan_min(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def times(a, b):
    return a * b


@triton.jit
def exp_f32(x):
    """Two instructions; results below the normal range are zero."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def sigmoid_f32(x):
    return libdevice.fast_dividef(1.0, 1.0 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def tanh_f32(x):
    """With no branch: a polynomial near zero, where the exponential form would cancel."""
    s = x * x
    near = x + x * s * (((1.5640179e-02 * s - 5.2230928e-02) * s + 0.13313517) * s - 0.33332622)
    return tl.where(s < 0.36, near, 1.0 - libdevice.fast_dividef(2.0, tl.exp2(x * 2.8853900817779268) + 1.0))


@triton.jit
def gelu_f32(x):
    """x * P(Z < x) for a normal Z. The polynomial is log2 P(Z > |x|), fitted to within 2e-8 of the probability."""
    t = tl.abs(x)
    p = ((-2.357492e-06 * t + 3.3898395e-05) * t - 1.6142036e-04) * t - 1.9326093e-04
    p = ((((p * t + 7.1317847e-03) * t - 5.253927e-02) * t - 0.45919567) * t - 1.1511064) * t - 1.0
    tail = tl.exp2(p)
    return x * tl.where(x < 0.0, tail, 1.0 - tail)


@triton.jit
def mish_f32(x):
    """x * tanh(log(1 + exp(x))), with one exponential."""
    e = tl.exp2(tl.minimum(x, 20.0) * 1.4426950408889634)
    n = e * (e + 2.0)
    return x * libdevice.fast_dividef(n, n + 2.0)


@triton.jit
def gelu_f64(x):
    return x * libdevice.normcdf(x)


@triton.jit
def mish_f64(x):
    return x * libdevice.tanh(libdevice.log1p(tl.exp(x)))
