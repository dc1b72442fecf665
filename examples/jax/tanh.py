"""The hyperbolic tangent."""

import jax.numpy as jnp

size = 256


def tanh(x):
    return jnp.tanh(x)


input_shapes = [(size, size)]
