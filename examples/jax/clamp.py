"""Limits each value to the range from -1 to 1."""

import jax.numpy as jnp

size = 256


def clamp(x):
    return jnp.clip(x, -1.0, 1.0)


input_shapes = [(size, size)]
