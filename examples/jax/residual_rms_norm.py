"""Adds a residual, then divides each row by its root mean square."""

import jax
import jax.numpy as jnp

size = 256


def residual_rms_norm(update, residual, scale):
    x = update + residual
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6) * scale


input_shapes = [(size, size), (size, size), (size,)]
