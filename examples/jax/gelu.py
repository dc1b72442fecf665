"""GELU, in the tanh form that JAX defaults to."""

import jax

size = 256


def gelu(x):
    return jax.nn.gelu(x)


input_shapes = [(size, size)]
