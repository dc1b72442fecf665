"""The mean squared difference of two matrices."""

import jax.numpy as jnp

size = 256


def mean_squared_error(predicted, target):
    return jnp.mean(jnp.square(predicted - target))


input_shapes = [(size, size), (size, size)]
