"""Divides each row by its root mean square, and scales it."""

import jax
import jax.numpy as jnp

size = 256


def rms_norm(x, scale):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6) * scale


input_shapes = [(size, size), (size,)]
