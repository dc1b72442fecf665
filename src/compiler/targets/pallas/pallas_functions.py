"""What Pallas's Triton back end lacks, or does otherwise than JAX. A file gets a copy of those that it uses."""

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import triton as plgpu

INTERPRET = False  # each file has its own


def nan_max(a, b):
    """On a GPU, jnp.maximum in a kernel ignores NaN."""
    return jnp.where((a < b) | (b != b), b, a)


def nan_min(a, b):
    """On a GPU, jnp.minimum in a kernel ignores NaN."""
    return jnp.where((b < a) | (b != b), b, a)


def nan_reduce(reduce, x, **over):
    """On a GPU, jnp.max and jnp.min in a kernel ignore NaN."""
    return jnp.where(jnp.max((x != x).astype(jnp.int32), **over) > 0, jnp.nan, reduce(x, **over))


def round_down(x):
    """Towards zero."""
    return jnp.where(x < 0.0, jnp.ceil(x), jnp.floor(x))


def round_even(x):
    below = jnp.floor(x)
    is_odd = jnp.floor(below * 0.5) * 2.0 != below
    return jnp.where((x - below > 0.5) | ((x - below == 0.5) & is_odd), below + 1.0, below)


def erf_f32(x):
    """Polynomials for erf(x) / x below 1 and for log2(1 - erf(|x|)) above it, each fitted to 1e-8."""
    s, t = x * x, jnp.minimum(jnp.abs(x), 4.0)
    p = ((8.00623479e-05 * s - 8.05358233e-04) * s + 5.19294136e-03) * s - 2.68560622e-02
    p = ((p * s + 0.112836345) * s - 0.376126298) * s + 1.12837917
    q = ((2.19604077e-04 * t - 3.76726102e-03) * t + 2.95576934e-02) * t - 0.144669156
    far = 1.0 - jnp.exp2(((q * t - 0.925363651) * t - 1.62319762) * t - 1.19640263e-03)
    return jnp.where(s >= 1.0, jnp.where(x < 0.0, -far, far), x * p)


def mish(x):
    return x * jnp.tanh(jnp.log1p(jnp.exp(x)))


def rounded_add(total, product):
    """Triton would move a plain addition into the matrix unit that made the product, which truncates its sums."""
    return total - product * -1.0


def dot_tf32(a, b):
    return jnp.dot(a, b, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def dot_tf32x3(a, b):
    """Three TF32 products, which are as accurate as one in float32."""
    precision = lax.Precision.HIGHEST if INTERPRET else lax.DotAlgorithmPreset.TF32_TF32_F32_X3
    return jnp.dot(a, b, precision=precision, preferred_element_type=jnp.float32)


def store_where(ref, offsets, value, mask):
    """Interpret mode writes a masked element's old value back, which could undo another element's store."""
    plgpu.store(ref.at[jnp.where(mask, offsets, ref.size) if INTERPRET else offsets], value, mask=mask)
