"""One over the square root of positive values."""

import jax

size = 256


def rsqrt(x):
    return jax.lax.rsqrt(x)


def get_inputs():
    return [jax.random.uniform(jax.random.key(0), (size, size), minval=0.01, maxval=4.0)]
