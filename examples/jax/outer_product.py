"""The outer product of two vectors."""

import jax.numpy as jnp

size = 256


def outer_product(a, b):
    return jnp.outer(a, b)


input_shapes = [(size,), (size,)]
