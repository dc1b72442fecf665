"""The exponential."""

import jax.numpy as jnp

size = 256


def exp(x):
    return jnp.exp(x)


input_shapes = [(size, size)]
